"""A run's incidents: their marks on the loss chart, and their table."""

from __future__ import annotations

from collections.abc import Sequence

from ...runs.formats import ABSENT, counted, figure
from .charts import BAD, WARNING, Chart, color_of, literal
from .markup import Html, card, table
from .runs import Incident, Run

_MOST_SHOWN = 200
_HEADINGS = ("run", "step", "key", "value", "expected", "outcome", "saved batch", "grew most in")
_OUTCOMES = {"warn": "trained on", "skip": "batch skipped", "stop": "run stopped"}


def mark_incidents(chart: Chart, index: int, run: Run, alone: bool) -> None:
    """Ring each spike of the loss that was trained on. Any other incident gets a line."""
    shown = run.incidents[-_MOST_SHOWN:]
    ringed = [e for e in shown if e.action == "warn" and e.loss is not None]
    if ringed:
        color, name = (
            (WARNING, "") if alone else (color_of(index), f"<b>{literal(run.name)}</b><br>")
        )
        chart.add(
            (each.step for each in ringed),
            (each.loss or 0.0 for each in ringed),
            f"{name}step %{{x:,.0f}}<br>loss %{{y}} (a spike)",
            mode="markers",
            marker={"symbol": "circle-open", "size": 9, "color": color, "line": {"width": 1.5}},
            meta=index,
            **({"name": "spike"} if alone else {}),
        )
    for action, color in (("skip", WARNING), ("stop", BAD)):
        steps = (each.step for each in shown if each.action == action and each.batch)
        chart.rules(steps, _OUTCOMES[action], color if alone else color_of(index))


def incidents_card(runs: Sequence[Run]) -> Html | None:
    start, count = int(len(runs) == 1), sum(len(run.incidents) for run in runs)
    listed = [(run.name, each) for run in runs for each in run.incidents[-_MOST_SHOWN:]]
    columns = slice(start, None if any(each.layer for _, each in listed) else -1)
    rows = [(name, *_cells(each), each.layer or ABSENT)[columns] for name, each in listed]
    headings = _HEADINGS[columns]
    note = counted(count, "incident") + f", the last {len(rows):,} shown" * (len(rows) < count)
    shown = table(headings, rows, numeric=[at - start for at in (1, 3, 4)])
    return card("Incidents", shown, note=note, size="whole") if rows else None


def _cells(incident: Incident) -> tuple[str, ...]:
    numbers = figure(incident.value), figure(incident.expected)
    outcome = _OUTCOMES.get(incident.action, incident.action)
    return figure(incident.step), incident.key, *numbers, outcome, incident.batch or ABSENT
