"""What a dashboard shows of summary.json: the description as config, and the results."""

from __future__ import annotations

from typing import Any, Mapping

from ..core.datasets import VALIDATION, prefix_of
from ..core.differences import flattened
from ..storage.json_files import number_in

_RESULTS = ("epoch_to_target", "steps_to_target", "time_to_target", "optimization_metric")


def config_with_description(
    config: Mapping[str, Any], summary: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the hyperparameters, and the description's values that they do not cover.

    Those are such as `optimizer`, `optimizer.learning_rate`, `batch_size` and `data.samples`.
    """
    parts = dict(summary.get("description") or {})
    described = {"epochs": parts.pop("call", {}).get("epochs")}
    described.update(flattened({"model": parts.pop("model", {})}))
    for part in parts.values():
        described.update(part)
    sections = {key for key, value in config.items() if isinstance(value, Mapping)}
    own = {
        key: value
        for key, value in described.items()
        if value is not None and "._" not in key and key.partition(".")[0] not in sections
    }
    return {**own, **config}


def results_in(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a W&B run's summary."""
    best = summary.get("best") or {}
    prefix = prefix_of(best.get("dataset", VALIDATION))
    values = {
        **{f"best_{key}": best.get(key) for key in ("checkpoint", "step", "epoch")},
        **{f"best_{prefix}{name}": number_in(v) for name, v in best.get("metrics", {}).items()},
        **{f"best_{name}": number_in(v) for name, v in best.get("training", {}).items()},
        **{f"test_{name}": number_in(v) for name, v in (summary.get("test") or {}).items()},
        "target": (summary.get("judged_by") or {}).get("target"),
        "parameters": (summary.get("description") or {}).get("model", {}).get("parameters"),
        **{key: summary.get(key) for key in (*_RESULTS, "stopped_early")},
    }
    return {key: value for key, value in values.items() if value is not None}
