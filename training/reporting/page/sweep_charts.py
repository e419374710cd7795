"""A sweep's objective, against each parameter and against the order of the trials."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from .charts import BAD, GOOD, MUTED, Chart, color_of, literal, spans_decades
from .evaluations import finite
from .formats import brief_setting, counted, setting, shortened
from .markup import Html
from .sweeps import Sweep, Trial
from .validation import best_marker

_MOST_IN_HOVER = 12
_MOST_TICKS = 7
_GOLDEN_RATIO = 0.618034


def progress_card(sweep: Sweep) -> Html | None:
    in_order = sorted((t.number, t.score) for t in sweep.trials if t.score is not None)
    if not in_order:
        return None
    chart = Chart(sweep.objective, "trial")
    numbers, scores = zip(*in_order, strict=True)
    chart.add(
        numbers,
        itertools.accumulate(scores, max if sweep.maximize else min),
        "best so far %{y}",
        name="best so far",
        mode="lines",
        line={"color": GOOD, "width": 1.5, "shape": "hv"},
    )
    if len(sweep.trials) < 10:
        chart.x_axis["dtick"] = 1
    _add_trials(chart, sweep, {trial.number: trial.number for trial in sweep.trials})
    return chart.card(f"{sweep.objective} by trial", size="wide")


def parameter_card(sweep: Sweep, key: str) -> Html | None:
    trials = [trial for trial in sweep.trials if key in trial.parameters]
    if all(trial.score is None for trial in trials):
        return None
    chart = Chart(sweep.objective, "")
    chart.layout["showlegend"] = False
    numbers = {t.number: n for t in trials if (n := finite(t.parameters[key])) is not None}
    is_numeric = len(numbers) == len(trials)
    if is_numeric:
        chart.x_axis |= _number_axis(sorted(set(numbers.values())))
    places = numbers if is_numeric else _as_categories(chart, trials, key)
    _add_trials(chart, sweep, places)
    size = "half" if len(sweep.varied) in (2, 4) else "third"
    return chart.card(
        key, counted(len({setting(t.parameters, key) for t in trials}), "value"), size
    )


def _number_axis(values: Sequence[float]) -> dict[str, Any]:
    """Return a log axis if the values are spread more evenly on one."""
    axis: dict[str, Any] = {"type": "linear", "tickformat": ",~g"}
    if spans_decades(values, 8):
        middle, low, high = statistics.median(values), values[0], values[-1]
        if len(values) == 2 or abs(middle - (low * high) ** 0.5) < abs(middle - (low + high) / 2):
            axis["type"] = "log"
            if 4 < max(values) / min(values) < 100:  # There Plotly's own labels would overlap.
                axis["dtick"] = "D2"
    if len(values) <= _MOST_TICKS and all(float(f"{value:.4g}") == value for value in values):
        axis |= {"tickvals": values, "ticktext": [f"{value:g}" for value in values]}
    return axis


def _as_categories(chart: Chart, trials: Sequence[Trial], key: str) -> dict[int, float]:
    """Label the axis with the values, and return each trial's place along it."""

    def order(trial: Trial) -> tuple[list[float], str]:
        value = trial.parameters[key]
        items = value if isinstance(value, list) else [value]
        return [finite(item) or 0 for item in items], setting(trial.parameters, key)

    labels = list(dict.fromkeys(setting(t.parameters, key) for t in sorted(trials, key=order)))
    # Places are numbers, or Plotly would read a value such as "2024-01" as a date.
    chart.x_axis |= {
        "tickvals": list(range(len(labels))),
        "ticktext": [literal(shortened(label, 20)) for label in labels],
        "range": [-0.5, len(labels) - 0.5],
    }
    # Trials with the same value are spread out a little, so that they do not hide each other.
    return {
        t.number: labels.index(setting(t.parameters, key))
        + 0.3 * ((t.number * _GOLDEN_RATIO + 0.5) % 1 - 0.5)
        for t in trials
    }


def _add_trials(chart: Chart, sweep: Sweep, places: Mapping[int, float]) -> None:
    def add(name: str, trials: Sequence[Trial], marker: dict[str, Any], **style: Any) -> None:
        if trials := [trial for trial in trials if trial.number in places]:
            scored = trials[0].score is not None
            chart.add(
                [places[trial.number] for trial in trials],
                [1 if trial.score is None else trial.score for trial in trials],
                f"%{{text}}<br>{literal(sweep.objective)} %{{y}}" if scored else "%{text}",
                text=[_description(sweep, trial) for trial in trials],
                name=name,
                mode="markers",
                marker=marker,
                **style,
            )

    size = 8 if len(sweep.trials) < 100 else 6
    finished = [trial for trial in sweep.scored if trial.state == "finished"]
    unfinished = [trial for trial in sweep.scored if trial.state != "finished"]
    add("not finished", unfinished, {"size": size, "color": MUTED, "symbol": "circle-open"})
    add("finished", finished, {"size": size, "color": color_of(0), "opacity": 0.7})
    add("best", sweep.scored[:1], best_marker("#f5b81c"))
    # Where trials blow up says much about a parameter. With no value, they get a strip below.
    lost = [t for t in sweep.trials if t.score is None and t.state in ("diverged", "failed")]
    if any(trial.number in places for trial in lost):
        add("diverged or failed", lost, {"size": 7, "color": BAD, "symbol": "x"}, yaxis="y2")
        chart.layout["yaxis2"] = {"domain": [0, 0.08], "visible": False, "fixedrange": True}
        chart.y_axis["domain"] = [0.1, 1]
        chart.x_axis["anchor"] = "y2"


def _description(sweep: Sweep, trial: Trial) -> str:
    keys = [key for key in sweep.varied if key in trial.parameters][:_MOST_IN_HOVER]
    lines = (shortened(f"{key}: {brief_setting(trial.parameters, key)}", 60) for key in keys)
    return "<br>".join(
        [f"<b>trial {trial.number}</b>, {literal(trial.state)}", *map(literal, lines)]
    )
