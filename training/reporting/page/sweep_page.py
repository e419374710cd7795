"""The page of a hyperparameter sweep, with its charts."""

from __future__ import annotations

import contextlib
import itertools
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ....callbacks.core.errors import BadInputError
from ....callbacks.storage.run_directory import RunDirectory
from ...runs.formats import ABSENT, DOT, brief_setting, counted, figure, metric, setting, shortened
from ...runs.sweeps import Sweep, Trial
from ...runs.values import finite
from .charts import BAD, GOOD, MUTED, Chart, color_of, literal, spans_decades
from .curves import loss_card
from .markup import (
    Document,
    Html,
    badge,
    card,
    document,
    header,
    notice,
    pairs,
    part,
    table,
    tag,
    tile,
    tiles,
)
from .run_page import legend
from .runs import Run, RunReader
from .validation import best_marker, validation_cards

_BEST_FEW = 5
_MOST_PARAMETER_CHARTS = 24

_MOST_IN_HOVER = 12
_MOST_TICKS = 7
_GOLDEN_RATIO = 0.618034


def sweep_page(sweep: Sweep, page_folder: Path) -> Document:
    """Return the page, whose links to the trials' own reports start from `page_folder`."""
    goal = "maximize" if sweep.maximize else "minimize"
    runs = _best_runs(sweep)
    curves = (loss_card(runs, "half"), *validation_cards(runs, 1, "half")) if runs else ()
    return document(
        sweep.name,
        header(sweep.name, f"{sweep.method} search to {goal} {sweep.objective}"),
        None if sweep.scored else notice(f"No trial has a value of {sweep.objective}."),
        _tiles(sweep),
        part("Search", progress_card(sweep), _best_card(sweep)),
        part(
            f"{sweep.objective} against each parameter",
            *(parameter_card(sweep, key) for key in sweep.varied[:_MOST_PARAMETER_CHARTS]),
        ),
        part("Trials", _leaderboard(sweep, page_folder)),
        part("Curves of the best trials", legend(runs), *curves) if any(curves) else None,
    )


def _tiles(sweep: Sweep) -> Html:
    best = [
        tile(f"Best {sweep.objective}", metric(sweep.objective, t.score), f"trial {t.number}")
        for t in sweep.scored[:1]
    ]
    states = Counter(trial.state for trial in sweep.trials)
    return tiles(
        *best,
        tile("Trials", figure(len(sweep.trials))),
        *(
            tile(state.capitalize(), figure(count), f"{count / len(sweep.trials):.0%} of trials")
            for state, count in states.most_common()
        ),
    )


def _best_card(sweep: Sweep) -> Html | None:
    if not sweep.scored:
        return None
    best = sweep.scored[0]
    rows = [(key, setting(best.parameters, key)) for key in best.parameters]
    return card("Best parameters", pairs(rows), note=f"trial {best.number}")


def _leaderboard(sweep: Sweep, page_folder: Path) -> Html | None:
    if not sweep.trials:
        return None
    ranks = {trial.number: str(rank) for rank, trial in enumerate(sweep.scored, 1)}
    has_errors = any(trial.error for trial in sweep.trials)
    rows = [
        (
            ranks.get(trial.number, ABSENT),
            _link(trial, page_folder),
            metric(sweep.objective, trial.value),
            badge(trial.state),
            *(shortened(brief_setting(trial.parameters, key), 80) for key in sweep.varied),
            *([trial.error or ""] if has_errors else []),
        )
        for trial in sweep.trials
    ]
    shown = table(
        ("rank", "trial", sweep.objective, "state", *sweep.varied, *["error"] * has_errors),
        rows,
        numeric=(0, 1, 2),
        best=sweep.trials.index(sweep.scored[0]) if sweep.scored else None,
    )
    notes = ["best first"]
    if any(trial.state == "stopped" for trial in sweep.trials):
        notes.append("stopped trials were ended early")
    return card("Leaderboard", shown, note=DOT.join(notes), size="whole")


def _link(trial: Trial, page_folder: Path) -> str:
    if trial.folder is not None and os.path.isfile(report := RunDirectory(trial.folder).report):
        with contextlib.suppress(ValueError):  # On Windows, another drive has no relative path.
            relative = Path(os.path.relpath(report.resolve(), page_folder.resolve())).as_posix()
            return tag("a", str(trial.number), href=quote(os.fsencode(relative)))
    return str(trial.number)


def _best_runs(sweep: Sweep) -> list[Run]:
    runs: list[Run] = []
    for trial in sweep.scored:
        if trial.folder is not None and len(runs) < _BEST_FEW:
            with contextlib.suppress(BadInputError):  # Another machine may have run it.
                runs.append(RunReader(RunDirectory(trial.folder)).read(f"trial {trial.number}"))
    return runs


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
