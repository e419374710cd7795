"""Charts of what was logged, step by step, for one run or several.

A trace of logged values has their `key`, by which a live page asks for more of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ....callbacks.core.datasets import split_key
from ...runs.formats import DOT, counted, figure
from ...runs.series import Series, means, thinned
from .charts import BAD, MUTED, Chart, color_of, literal, spans_decades
from .incidents import mark_incidents
from .markup import Html, card
from .runs import Run

# A few points for each pixel, shared among the runs, so that the file's size has a bound.
_LOSS_POINTS, _CURVE_POINTS, _FEWEST_POINTS = 8000, 2000, 200
_TREND_FROM, _TREND_POINTS, _SHORTEST_TREND = 100, 250, 5
_MOST_OTHER_KEYS = 24
_DOTS_UP_TO = 40

_MACHINE = {
    "throughput": ("Throughput", "samples a second"),
    "process_memory_mb": ("Memory", "MB in the process"),
    "device_memory_mb": ("Device memory", "MB at peak"),
    "mfu": ("FLOPs utilization", "of the peak"),
}
_SHOWN_ELSEWHERE_OR_DULL = (
    *("loss", "lr", "epoch", "loss_max", "eta_seconds", "Compilation Time", "%CPU memory"),
    *("callback_time_share", "input_wait_share", "flops_per_second", *_MACHINE),
)


def loss_card(runs: Sequence[Run], size: str = "wide") -> Html | None:
    """Return every step's loss, faint under its trend, with the incidents marked."""
    chart, notes, alone = Chart("loss", "step"), [], len(runs) == 1
    most = max(_LOSS_POINTS // len(runs), _FEWEST_POINTS)
    longest = max((len(run.per_step.get("loss", ())) for run in runs), default=0)
    for index, run, series in _having(runs, "loss"):
        color, hover = color_of(index), _hover(run, "loss", alone)
        if "loss" in run.per_step and longest >= _TREND_FROM and len(series) > _DOTS_UP_TO:
            _add_with_trend(chart, index, series, most, hover, alone)
        else:
            _add_line(chart, index, thinned(series, most), hover)
        notes.append("every step" if "loss" in run.per_step else "mean of each window")
        if len(series) > most:
            notes.append("thinned to the lows and highs")
        mark_incidents(chart, index, run, alone)
        if alone and run.incidents:
            notes.append(counted(len(run.incidents), "incident"))
        if (step := first_not_finite(run)) is not None:
            label = f"not finite at step {figure(step)}" if alone else "not finite"
            chart.rules([step], label, BAD if alone else color)
        chart.rules((resume.step for resume in run.resumes), "resumed", MUTED if alone else color)
    return chart.card("Loss", DOT.join(dict.fromkeys(notes)), size) if chart.traces else None


def first_not_finite(run: Run) -> float | None:
    """Return the step at which the loss first stopped being a number."""
    loss = run.series("loss")
    if loss is None:
        return None
    steps = loss.steps[~np.isfinite(loss.values)]
    return float(steps[0]) if len(steps) else None


def learning_rate_card(runs: Sequence[Run]) -> Html | None:
    chart = _curves(runs, "lr")
    # A schedule that ends near zero spans decades too, but only unlike peaks call for a log axis.
    peaks = [max(filter(None, trace["y"]), default=0) for trace in chart.traces]
    chart.y_axis["rangemode"] = "tozero"
    if not spans_decades(peaks, 20):
        chart.y_axis["type"] = "linear"
    return chart.card("Learning rate") if chart.traces else None


def machine_cards(runs: Sequence[Run]) -> Iterator[Html]:
    for key, (title, unit) in _MACHINE.items():
        chart = _curves(runs, key)
        # From zero, or a steady value's noise would fill the chart.
        top = max((y for trace in chart.traces for y in trace["y"] if y is not None), default=0)
        chart.y_axis["range"] = [0, 1.15 * top or 1]
        if chart.traces:
            yield chart.card(title, unit, may_log=False)


def other_cards(runs: Sequence[Run]) -> Iterator[Html]:
    """Yield a chart for each training metric, and each key of the user's own."""
    keys = dict.fromkeys(key for run in runs for key in (*run.per_step, *run.windows))
    datasets = [name for run in runs for name in run.datasets]
    others = [
        k for k in keys if k not in _SHOWN_ELSEWHERE_OR_DULL and not split_key(k, datasets)[0]
    ]
    for key in others[:_MOST_OTHER_KEYS]:
        yield _curves(runs, key).card(key)
    if rest := others[_MOST_OTHER_KEYS:]:
        yield card(f"{counted(len(rest), 'more key')}, not drawn", note=", ".join(rest))


def _curves(runs: Sequence[Run], key: str) -> Chart:
    chart, alone = Chart(key, "step"), len(runs) == 1
    most = max(_CURVE_POINTS // len(runs), _FEWEST_POINTS)
    for index, run, series in _having(runs, key):
        if len(series) > most and key != "lr":  # A schedule has no noise to see through.
            _add_with_trend(chart, index, series, most, _hover(run, key, alone), alone)
        else:
            _add_line(chart, index, thinned(series, most), _hover(run, key, alone))
        if alone:
            chart.rules((resume.step for resume in run.resumes), "resumed", MUTED)
    chart.layout["showlegend"] = False
    return chart


def _having(runs: Sequence[Run], key: str) -> Iterator[tuple[int, Run, Series]]:
    for index, run in enumerate(runs):
        if (series := run.series(key)) is not None:
            yield index, run, series


def _hover(run: Run, key: str, alone: bool) -> str:
    name = "" if alone else f"<b>{literal(run.name)}</b><br>"
    return f"{name}step %{{x:,.0f}}<br>{literal(key)} %{{y}}"


def _add_line(chart: Chart, index: int, series: Series, hover: str) -> None:
    chart.add(
        series.steps,
        series.values,
        hover,
        mode="lines+markers" if len(series.finite()) <= _DOTS_UP_TO else "lines",
        line={"color": color_of(index), "width": 2},
        marker={"size": 5},
        meta=index,
        key=chart.key,
    )


def _add_with_trend(
    chart: Chart, index: int, series: Series, most: int, hover: str, alone: bool
) -> None:
    width = max(len(series) // _TREND_POINTS, _SHORTEST_TREND)
    shown, trend = thinned(series, most), means(series, width)
    if 0 < len(series) % width < width / 2:  # The mean of so few steps would look like a turn.
        trend = trend.at(np.arange(len(trend) - 1))
    faint, bold = ({"color": color_of(index), "width": pixels} for pixels in (1, 2))
    style = {"mode": "lines", "meta": index}
    opacity = 0.4 if alone else 0.2
    chart.add(shown.steps, shown.values, hover, line=faint, opacity=opacity, key=chart.key, **style)
    if alone:
        style["name"] = f"mean of {width:,} steps"
    chart.add(trend.steps, trend.values, f"{hover} (mean of {width:,})", line=bold, **style)
