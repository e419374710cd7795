"""Validation by checkpoint: a chart for each metric, and the table behind them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np

from ....callbacks.core.datasets import VALIDATION, split_key
from ...runs.formats import DOT, counted, figure, metric
from ...runs.series import Series, thinned
from .charts import GOOD, INK, Chart, color_of, literal
from .markup import Html, card, part, table
from .runs import Evaluation, Run

_MOST_METRICS = 12
_MOST_POINTS, _FEWEST_POINTS = 2000, 200
_MOST_ROWS = 500
_DOTS_UP_TO = 60

Placed = list[tuple[float, Evaluation]]


def validation_parts(runs: Sequence[Run]) -> Iterator[Html | None]:
    """Yield a part of the page for each data set."""
    yield part("Validation", *validation_cards(runs, dataset=VALIDATION))
    for name in dict.fromkeys(name for run in runs for name in run.datasets):
        yield part(f"Data set {name}", *validation_cards(runs, dataset=name))


def validation_cards(
    runs: Sequence[Run],
    most: int = _MOST_METRICS,
    size: str | None = None,
    dataset: str | None = None,
) -> Iterator[Html]:
    """Yield a chart for each metric, of one data set or of all. Those that judge come first."""
    axis = _axis([e for run in runs for e in run.evaluations if e.values])
    names = [name for run in runs for name in run.datasets]
    keys = [k for k in _keys(runs) if dataset in (None, split_key(k, names)[0] or VALIDATION)][
        :most
    ]
    for key in keys:
        chart = Chart(key, axis)
        for index, run in enumerate(runs):
            _add_run(chart, key, axis, index, run, len(runs))
        criteria = [run.criterion for run in runs if run.criterion.key == key]
        for target in dict.fromkeys(c.target for c in criteria if c.target is not None):
            chart.level(target, f"target {metric(key, target)}", GOOD)
        note = f"{'higher' if criteria[0].mode == 'max' else 'lower'} is better" if criteria else ""
        yield chart.card(key, note, size or ("half" if len(keys) in (2, 4) else "third"))


def checkpoints_card(run: Run) -> Html | None:
    if not run.evaluations:
        return None
    keys = _keys([run])[:_MOST_METRICS]
    cut = len(run.evaluations) - _MOST_ROWS
    listed = [e for at, e in enumerate(run.evaluations) if at >= cut or e == run.best]
    rows = [
        (
            figure(e.step),
            figure(e.epoch),
            *(metric(key, e.values.get(key)) for key in keys),
            PurePosixPath(e.checkpoint).name if e.checkpoint else "not saved",
            _remark(e, is_best=e == run.best),
        )
        for e in listed
    ]
    shown = table(
        ("step", "epoch", *keys, "checkpoint", ""),
        rows,
        numeric=range(len(keys) + 2),
        best=listed.index(run.best) if run.best in listed else None,
    )
    note = f"the last {_MOST_ROWS} of {len(run.evaluations):,}, and the best" if cut > 0 else ""
    return card("Checkpoints", shown, note=note, size="whole")


def _remark(evaluation: Evaluation, is_best: bool) -> str:
    remarks = (
        "best" if is_best else None,
        f"mean of {counted(evaluation.averaged, 'checkpoint')}" if evaluation.averaged else None,
        evaluation.error,
    )
    return DOT.join(filter(None, remarks))


def _keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for e in run.evaluations for key in e.values)
    judged_by = {run.criterion.key for run in runs}
    return sorted(keys, key=lambda key: key not in judged_by)


def _axis(evaluations: Sequence[Evaluation]) -> str:
    """Return what places the most of them. Epochs win a tie: they compare across batch sizes."""
    epochs = sum(e.epoch is not None for e in evaluations)
    steps = sum(e.step is not None for e in evaluations)
    return "step" if steps > epochs else "epoch" if epochs else "checkpoint"


def _add_run(chart: Chart, key: str, axis: str, index: int, run: Run, runs: int) -> None:
    placed: Placed = []
    for order, evaluation in enumerate(run.evaluations, 1):
        x = {"step": evaluation.step, "epoch": evaluation.epoch}.get(axis, order)
        if x is not None and key in evaluation.values:
            placed.append((x, evaluation))
    placed.sort(key=lambda pair: pair[0])
    color = color_of(index)
    name = "" if runs == 1 else f"<b>{literal(run.name)}</b><br>"

    def add(points: Placed, remark: str = "", **style: object) -> None:
        if points:
            xs, ys = [x for x, _ in points], [e.values[key] for _, e in points]
            hover = f"{name}%{{text}}<br>{literal(key)} %{{y}}{remark}"
            chart.add(xs, ys, hover, text=[place_of(e) for _, e in points], meta=index, **style)

    def entry(name: str) -> dict[str, str]:
        return {} if any(trace.get("name") == name for trace in chart.traces) else {"name": name}

    line = [pair for pair in placed if not pair[1].averaged]
    values = Series(np.arange(len(line), dtype=float), np.array([e.values[key] for _, e in line]))
    kept = thinned(values, max(_MOST_POINTS // runs, _FEWEST_POINTS)).steps
    add(
        [line[int(at)] for at in kept],
        mode="lines+markers" if len(line) <= _DOTS_UP_TO else "lines",
        line={"color": color, "width": 2},
        marker={"size": 6},
    )
    add(
        [pair for pair in placed if pair[1].averaged],
        " (a mean of checkpoints)",
        mode="markers",
        marker={"symbol": "diamond", "size": 10, "color": "white", "line": _edge(color, 2)},
        **entry("mean of checkpoints"),
    )
    add(
        [(x, e) for x, e in placed if e == run.best and math.isfinite(e.values[key])],
        " (the best)",
        mode="markers",
        marker=best_marker("#f5b81c" if runs == 1 else color),
        **entry("best checkpoint" if run.best and run.best.checkpoint else "best"),
    )


def best_marker(color: str) -> dict[str, object]:
    return {"symbol": "star", "size": 14, "color": color, "line": _edge(INK, 0.8)}


def place_of(evaluation: Evaluation) -> str:
    known = (("epoch", evaluation.epoch), ("step", evaluation.step))
    return ", ".join(f"{name} {figure(value)}" for name, value in known if value is not None)


def _edge(color: str, width: float) -> dict[str, object]:
    return {"color": color, "width": width}
