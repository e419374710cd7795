"""A line on each run and sweep, from its summary and the last lines of its logs."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...callbacks.core.datasets import VALIDATION, prefix_of
from ...callbacks.core.differences import flattened
from ...callbacks.core.errors import BadInputError, did_you_mean
from ...callbacks.core.rows import TIME
from ...callbacks.scores.selection import criterion_in
from ...callbacks.storage.json_files import lines_backwards, parse_row
from ...callbacks.storage.run_directory import RunDirectory
from .finding import Found, recorded_config
from .sweeps import read_sweep

# A line, as `fitrig ls --json` gives it. docs/many-runs.md lists its keys.
Entry = dict[str, Any]

_COLUMNS = {
    **{name: name for name in ("run", "status", "steps", "epoch", "best", "parent")},
    "name": "run",
    "progress": "steps",
    "age": "age_seconds",
    "size": "bytes",
}
_EMPTY = dict.fromkeys(("steps", "epoch", "epochs", "best", "metric", "mode", "parent"))
_NOT_HYPERPARAMS = ("run_dir", "resume", "fork_from", "storage_options")
_DESCRIBED = ("optimizer", "optimizer_settings", "batch_size", "seed")


def list_entries(found: Iterable[Found]) -> list[Entry]:
    """Return an entry for each. Its `hyperparams` are those that differ among the runs."""
    entries, configs, descriptions = [], [], []
    for directory, is_sweep, size in found:
        entry: Entry = {"run": directory.name, "kind": "sweep" if is_sweep else "run"}
        entry.update(status="unreadable", **_EMPTY, age_seconds=None, hyperparams={})
        entries.append({**entry, "bytes": _bytes_in(directory.path) if size is None else size})
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            if is_sweep:
                entries[-1].update(_of_sweep(directory.path))
                continue
            status, summary = directory.status_and_summary()
            entries[-1].update(_of_run(directory, summary), status=status)
            config, parts = recorded_config(directory) or {}, summary.get("description") or {}
            described = {k: v for part in _DESCRIBED for k, v in parts.get(part, {}).items()}
            own = {key: value for key, value in config.items() if key not in _NOT_HYPERPARAMS}
            configs.append((entries[-1], dict(flattened(own))))
            descriptions.append({k.removesuffix(".class"): v for k, v in described.items()})
    columns = _differing([config for _, config in configs])
    shown = {tuple(map(_as_text, values)) for values in columns.values()}
    for key, values in _differing(descriptions).items():  # A script need not pass them.
        is_varied = len({_as_text(value) for value in values if value is not None}) > 1
        if is_varied and key not in columns and tuple(map(_as_text, values)) not in shown:
            columns[key] = values
    for at, (entry, _) in enumerate(configs):
        entry["hyperparams"] = {key: values[at] for key, values in columns.items()}
    return entries


def sorted_by(entries: Sequence[Entry], key: str, reverse: bool = False) -> list[Entry]:
    """Sort by a column or a hyperparameter. `best` puts the best first. Gaps come last."""
    known = {*_COLUMNS, *(name for entry in entries for name in entry["hyperparams"])}
    if key not in known:
        raise BadInputError(
            f"Cannot sort by {key!r}: it is no column, and no hyperparameter that differs."
            + did_you_mean(key, known)
        )
    judged = Counter(entry["metric"] for entry in entries if entry["best"] is not None)

    def value_of(entry: Entry) -> Any:
        value = entry[_COLUMNS[key]] if key in _COLUMNS else entry["hyperparams"].get(key)
        if value is None:
            return None
        if key == "best":  # Values of different metrics are not compared.
            sign = -1 if entry["mode"] == "max" else 1
            return -judged[entry["metric"]], entry["metric"], sign * value
        return (0, value) if isinstance(value, int | float) else (1, _as_text(value))

    having = [entry for entry in entries if value_of(entry) is not None]
    return sorted(having, key=value_of, reverse=reverse) + [
        entry for entry in entries if value_of(entry) is None
    ]


def _of_run(directory: RunDirectory, summary: Mapping[str, Any]) -> Entry:
    row, step = _last_row(directory.metrics), summary.get("steps") or 0
    if summary.get("status") == "running":  # The summary lags behind the logs.
        step = max(step, row.get("step") or 0, _last_row(directory.steps).get("step") or 0)
    parent, changed = summary.get("parent"), row.get(TIME) or directory.summary.stat().st_mtime
    entry = {
        "steps": step,
        "epoch": row.get("epoch"),
        "epochs": ((summary.get("description") or {}).get("call") or {}).get("epochs"),
        "parent": parent and f"{parent['run']}@{parent['step']}",
        "age_seconds": max(time.time() - changed, 0.0),
    }
    by = criterion_in(summary)
    if by is not None and math.isfinite(best := by.value_in(summary["best"]) or 0.0):
        prefix = prefix_of(summary["best"].get("dataset", VALIDATION)) * (by.part == "metrics")
        entry.update(best=best, metric=prefix + by.metric, mode=by.mode)
    return entry


def _of_sweep(folder: Path) -> Entry:
    sweep = read_sweep(folder)
    going = [RunDirectory(t.folder) for t in sweep.trials if t.state == "running" and t.folder]
    is_live = any(run.holds_run and run.is_live for run in going)
    is_cut_off = any(trial.state == "running" for trial in sweep.trials)
    return {
        "status": "running" if is_live else "killed" if is_cut_off else "finished",
        "trials": len(sweep.trials),
        "best": next((trial.score for trial in sweep.scored), None),
        "metric": sweep.objective,
        "mode": "max" if sweep.maximize else "min",
        "age_seconds": max(time.time() - (folder / "sweep.json").stat().st_mtime, 0.0),
    }


def _differing(configs: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for config in configs for key in config)
    columns = ((key, [config.get(key) for config in configs]) for key in keys)
    return {key: values for key, values in columns if any(v != values[0] for v in values)}


def _as_text(value: Any) -> str:
    """A description has a rate in float32, and a config in float64."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value)


def _last_row(path: Path) -> Mapping[str, Any]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return next(filter(None, (parse_row(line) for _, line in lines_backwards(file))), {})
    return {}


def _bytes_in(folder: str | os.PathLike[str]) -> int:
    total = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:  # A live run deletes files.
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            total += _bytes_in(entry) if is_folder else entry.stat(follow_symlinks=False).st_size
    return total
