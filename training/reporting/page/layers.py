"""Heat maps of a run's layers against its steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...runs.layers import Records
from .charts import literal, plot
from .markup import Html, card
from .runs import Run

_GRADIENT, _UPDATE, _WEIGHTS = "Gradient norm", "Update over weight norm", "Weight norm"
# The powers of ten at the ends of each scale. They are fixed, so that runs can be compared.
_RANGES = {_GRADIENT: (-8, 4), _UPDATE: (-8, 0), _WEIGHTS: (-2, 3)}


def layer_cards(runs: Sequence[Run]) -> list[Html]:
    """Return three maps of one run, or two of each of several."""
    measured = [run for run in runs if run.layers]
    if len(runs) == 1:
        return [_card(run.layers, title, "", "third") for run in measured for title in _RANGES]
    return [_card(r.layers, t, r.name, "half") for t in (_GRADIENT, _UPDATE) for r in measured]


def _card(records: Records, title: str, run: str, size: str) -> Html:
    # Another process may number the same layers otherwise, so records go together by position.
    names = records[-1][1].names
    alike = [(step, stats) for step, stats in records if len(stats.names) == len(names)]
    gradient, weights, update = np.array([stats[1:] for _, stats in alike]).transpose(1, 2, 0)
    with np.errstate(all="ignore"):
        values = {_GRADIENT: gradient, _UPDATE: update / weights, _WEIGHTS: weights}[title]
        powers = np.clip(np.log10(values), *_RANGES[title])
    low, high = _RANGES[title]
    ticks = list(range(low, high + 1, 2 if high - low > 6 else 1))
    trace: dict[str, Any] = {
        "type": "heatmap",
        "x": [step for step, _ in alike],
        "y": list(map(literal, names)),
        "z": [[None if np.isnan(e) else round(float(e), 2) for e in row] for row in powers],
        "text": [[f"{value:.3g}" for value in row] for row in values],
        "hovertemplate": "%{y}<br>step %{x:,.0f}<br>%{text}<extra></extra>",
        "colorscale": "Viridis",
        "zmin": low,
        "zmax": high,
        "colorbar": {
            "tickvals": ticks,
            "ticktext": [f"10<sup>{tick}</sup>" for tick in ticks],
            "thickness": 10,
            "outlinewidth": 0,
        },
    }
    y_axis = {"type": "category", "autorange": "reversed", "nticks": 16, "showgrid": False}
    layout = {"xaxis": {"title": {"text": "step"}}, "yaxis": y_axis}
    return card(title, plot([trace], layout), note=run, size=size)
