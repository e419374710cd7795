"""Where a run's time went."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ...runs.formats import duration
from ...runs.series import Floats, Series
from ...runs.values import finite, numbers_in, section
from .markup import Html, card, joined, swatch, table, tag
from .runs import Run

_COLORS = {
    "training steps": "#2f6fde",
    "waiting for input": "#e8772e",
    "callbacks": "#a357d6",
    "compilation": "#a9b3c1",
    "validation": "#1fa187",
    "checkpoints": "#d9b229",
    "lost to restarts": "#d1495b",
    "lost to rollbacks": "#8c5a3c",
}
# The names in the summary's `time_spent`.
_RECORDED = {
    "training steps": "steps",
    "waiting for input": "input",
    "lost to restarts": "restarts",
    "lost to rollbacks": "rollbacks",
}
_SHARES = {"waiting for input": "input_wait_share", "callbacks": "callback_time_share"}


def seconds_by_activity(run: Run) -> dict[str, float]:
    """Return the parts that were measured. Training steps get what the others leave."""
    recorded = numbers_in(section(run.summary, "time_spent"))
    parts = _as_recorded(run, recorded) if recorded else _from_the_rows(run)
    return {activity: parts[activity] for activity in _COLORS if parts.get(activity)}


def _as_recorded(run: Run, recorded: dict[str, float]) -> dict[str, float]:
    parts = {name: recorded.get(_RECORDED.get(name, name), 0.0) for name in _COLORS}
    # Saved checkpoints may have been validated during training, after it, or both.
    parts["validation"] += max(recorded.get("sweep", 0.0), run.validation_seconds)
    steady = sum(parts[name] for name in ("training steps", "waiting for input", "callbacks"))
    lost_steps = sum(resume.lost_steps for resume in run.resumes)
    parts["lost to restarts"] += lost_steps * steady / (finite(run.summary.get("steps")) or 1)
    return parts


def _from_the_rows(run: Run) -> dict[str, float]:
    """For a run of fitrig 0.1, or one that was killed before it could record its time."""
    if not run.seconds:
        return {}
    parts = {}
    if (compilations := run.windows.get("Compilation Time")) is not None:
        parts["compilation"] = min(float(compilations.finite().values.sum()), run.seconds)
    steady = run.seconds - parts.get("compilation", 0)
    for activity, key in _SHARES.items():
        if (share := _mean_over_time(run.windows, key)) is not None:
            parts[activity] = steady * share
    parts["training steps"] = max(run.seconds - sum(parts.values()), 0)
    return {**parts, "validation": run.validation_seconds}


def mean_throughput(windows: Mapping[str, Series]) -> float | None:
    """Return all samples over all time, in which a slow window weighs more than a quick one."""
    return _mean_over_time(windows, "throughput")


def time_card(runs: Sequence[Run]) -> Html | None:
    timed = [(run, parts) for run in runs if (parts := seconds_by_activity(run))]
    if not timed:
        return None
    longest = max(sum(parts.values()) for _, parts in timed)
    if len(runs) == 1:
        parts = timed[0][1]
        rows = [
            (_label(activity), duration(seconds), f"{seconds / longest:.1%}")
            for activity, seconds in parts.items()
        ]
        content = (_bar(parts, longest), table((), rows, numeric=(1, 2)))
        return card(
            "Where time went",
            *content,
            note=f"{duration(longest)} in all, {_kept(parts)} in steps that were kept",
        )
    activities = [a for a in _COLORS if any(a in parts for _, parts in timed)]
    shown = table(
        ("run", *map(_label, activities), "in kept steps", ""),
        [
            (
                run.name,
                *(duration(parts.get(a)) for a in activities),
                _kept(parts),
                _bar(parts, longest),
            )
            for run, parts in timed
        ],
        numeric=range(1, len(activities) + 2),
    )
    return card("Where time went", shown, size="whole")


def _kept(parts: dict[str, float]) -> str:
    return f"{parts.get('training steps', 0) / sum(parts.values()):.0%}"


def _label(activity: str) -> Html:
    return joined([swatch(_COLORS[activity]), activity])


def _bar(parts: dict[str, float], whole: float) -> Html:
    pieces = (
        tag("i", title=a, style=f"width:{seconds / whole:.2%};background:{_COLORS[a]}")
        for a, seconds in parts.items()
    )
    return tag("div", *pieces, class_="bar")


def _mean_over_time(windows: Mapping[str, Series], key: str) -> float | None:
    series = windows.get(key)
    if series is None or not len(series := series.finite()):
        return None
    weights = _window_times(windows, series)
    return float(np.average(series.values, weights=weights if weights.sum() > 0 else None))


def _window_times(windows: Mapping[str, Series], series: Series) -> Floats:
    """Return how long each of a series' windows took, up to a factor: the batch size."""
    ends = np.unique(np.hstack([[0], series.steps, windows.get("loss", series).steps]))
    steps: Floats = series.steps - ends[np.maximum(np.searchsorted(ends, series.steps) - 1, 0)]
    speed = windows.get("throughput")
    if speed is None or not len(speed := speed.at(np.isfinite(speed.values) & (speed.values > 0))):
        return steps
    return steps / np.interp(series.steps, speed.steps, speed.values)
