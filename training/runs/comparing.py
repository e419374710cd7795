"""What differs between two runs, the first step at which their values part, and why that may be."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...callbacks.core.differences import flattened
from ...callbacks.core.settings import OWN_KEYS
from ...callbacks.spikes.incidents import read_incidents
from ...callbacks.storage.history import last_description
from ...callbacks.storage.run_directory import RunDirectory
from .finding import recorded_config
from .series import Series, read_series
from .values import section

Pairs = dict[str, list[Any]]

# The parts of a description that tell from a run's first step on.
_FROM_THE_START = ("model", "data", "batch_size", "loss", "seed")
_COMPARED = (*_FROM_THE_START, "optimizer", "optimizer_settings", "validation_data")
_SECTIONS = ("hyperparams", "code", "packages", "hardware")
_ROUNDING = 1e-4
_FRAMEWORKS = ("keras", "jax", "torch", "tensorflow", "numpy")


class _Side:
    """What one run has recorded."""

    def __init__(self, directory: RunDirectory) -> None:
        directory.refresh(all_logs=True)
        self.name, self.summary = directory.name, directory.read_summary()
        whole = last_description(directory) or section(self.summary, "description")
        self.parts = {k: dict(flattened(v)) for k, v in whole.items() if k in _COMPARED}
        self.epochs = section(whole, "call").get("epochs")
        config = recorded_config(directory) or {}
        self.hyperparams = dict(flattened({k: v for k, v in config.items() if k != "run_dir"}))
        self.steps, self.windows = read_series(directory.steps), read_series(directory.metrics)
        self.skipped = {r["step"] for r in read_incidents(directory) if r.get("action") == "skip"}
        source, changes = section(self.summary, "source"), _text(directory, "changes.diff")
        self.code = {"commit": source.get("commit"), "uncommitted changes": changes}
        self.code["command"] = " ".join(map(str, source.get("command") or ())) or None
        lines = _text(directory, "packages.txt").splitlines()
        listed = dict(line.partition("==")[::2] for line in lines)
        self.packages = {**section(self.summary, "versions"), **listed}
        hardware = dict(flattened(section(self.summary, "hardware")))
        self.hardware = {key: value for key, value in hardware.items() if key != "memory_mb"}


def compare(one: RunDirectory, other: RunDirectory) -> dict[str, Any]:
    """Return what `fitrig diff --json` prints. docs/many-runs.md lists its keys."""
    a, b = _Side(one), _Side(other)
    parts = {k: _pairs(a.parts[k], b.parts[k]) for k in _COMPARED if k in a.parts and k in b.parts}
    epochs = _pairs({"epochs": a.epochs}, {"epochs": b.epochs}) if a.epochs and b.epochs else {}
    found: dict[str, Any] = {
        "runs": [a.name, b.name],
        "description": {**{k: v for part in parts.values() for k, v in part.items()}, **epochs},
        **{name: _pairs(vars(a)[name], vars(b)[name]) for name in _SECTIONS},
    }
    is_per_step = bool(a.steps.keys() & b.steps.keys())
    logs = (a.steps, b.steps) if is_per_step else (_losses(a.windows), _losses(b.windows))
    step, values, compared = _first_difference(*logs)
    causes = _causes(a, b, step, values, parts, found) if step is not None else iter([None])
    return {
        **found,
        "compared_until_step": compared,
        "every_step_compared": is_per_step,
        "first_different_step": step,
        "values": values,
        "likeliest_cause": next(causes),
    }


def _first_difference(
    one: Mapping[str, Series], other: Mapping[str, Series]
) -> tuple[int | None, Pairs, int | None]:
    """Return the step with the values that differ at it, and the last step that both logs have."""
    firsts: dict[int, Pairs] = {}
    last = None
    for key in (key for key in one if key in other):
        steps, here, there = np.intersect1d(one[key].steps, other[key].steps, return_indices=True)
        x, y = one[key].values[here], other[key].values[there]
        last = max(last or 0, int(steps[-1])) if len(steps) else last
        for at in np.flatnonzero((x != y) & ~(np.isnan(x) & np.isnan(y)))[:1]:
            firsts.setdefault(int(steps[at]), {})[key] = [float(x[at]), float(y[at])]
    step = min(firsts, default=None)
    return step, {} if step is None else firsts[step], last


def _causes(
    a: _Side,
    b: _Side,
    step: int,
    values: Pairs,
    parts: Mapping[str, Pairs],
    found: Mapping[str, Any],
) -> Iterator[str]:
    """Yield what may have made the runs part at a step, the likeliest first."""
    for side, rest in ((a, b), (b, a)):
        changes = [e for e in side.summary.get("changes") or () if 0 < step - e["step"] <= 2]
        for each in (e for e in changes if e not in (rest.summary.get("changes") or ())):
            yield f"{side.name} changed {each['name']} after step {each['step']:,}"
        if step in side.skipped - rest.skipped:
            yield f"{side.name} skipped a batch at this step"
    is_rounding = all(math.isclose(*pair, rel_tol=_ROUNDING) for pair in values.values())
    is_at_the_start = step <= min(int(e.steps[0]) for e in (*a.steps.values(), *a.windows.values()))
    losses_differ = any(key.endswith("loss") for key in values)
    if is_at_the_start and losses_differ:
        yield from (_differs(parts[name]) for name in _FROM_THE_START if parts.get(name))
        if not is_rounding and a.parts.get("seed") == {"seed": None}:
            yield "the script sets no seed, so each run began with other weights"
    if "lr" in values:
        yield "the learning rate differs"
    yield from (_differs(parts[k]) for k in ("optimizer", "optimizer_settings") if parts.get(k))
    for side in (a, b):
        starts = [*(side.summary.get("resumes") or ()), section(side.summary, "parent")]
        for each in (e for e in starts if "step" in e and 0 < step - e["step"] <= 2):
            yield f"{side.name} went on from its checkpoint of step {each['step']:,}, not exactly"
    frameworks = {k: v for k, v in found["packages"].items() if k.lower().startswith(_FRAMEWORKS)}
    if is_rounding and (machine := {**frameworks, **found["hardware"]}):
        yield f"rounding, since {_differs(machine)}"
    yield from (_differs(parts[name]) for name in _FROM_THE_START if parts.get(name))
    own = {k: v for k, v in found["hyperparams"].items() if k.split(".")[0] not in OWN_KEYS}
    if own := {k: v for k, v in own.items() if not k.startswith(("epochs", "callbacks."))}:
        yield _differs(own)
    if found["code"].keys() - {"command"}:
        yield "the code differs"
    if is_rounding:
        yield "rounding, in kernels that do not repeat themselves, such as a GPU's"
    if found["packages"]:
        yield _differs(frameworks or found["packages"])
    yield (
        "something that no run records: randomness that the seed does not reach, the data of a "
        "stream, a callback, or code outside git"
    )


def _differs(pairs: Pairs) -> str:
    first, *rest = pairs
    return f"{first} differs" + f", among {len(pairs):,} values" * bool(rest)


def _pairs(one: Mapping[str, Any], other: Mapping[str, Any]) -> Pairs:
    pairs = ((key, [one.get(key), other.get(key)]) for key in {**one, **other})
    return {key: pair for key, pair in pairs if pair[0] != pair[1]}


def _losses(windows: Mapping[str, Series]) -> dict[str, Series]:
    return {key: series for key, series in windows.items() if key.endswith("loss")}


def _text(directory: RunDirectory, name: str) -> str:
    with contextlib.suppress(OSError):
        return directory.read_product(f"source/{name}").decode(errors="replace")
    return ""
