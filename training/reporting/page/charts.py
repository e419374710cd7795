"""A Plotly chart as plain dicts, and how it gets into the page."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from ....callbacks.core.directions import infer_mode
from ...runs.formats import is_share
from .markup import Html, card, tag

INK, MUTED, GOOD, BAD, WARNING = "#1c2430", "#7a8594", "#12805c", "#d1343b", "#d98a0b"
_COLORS = (
    *("#2f6fde", "#e8772e", "#1fa187", "#a357d6", "#d64f8e"),
    *("#8a9a1b", "#17a2c9", "#96623d", "#53607a", "#d4a90f"),
)
_MARKUP = re.compile(r"[&<>%$]")
_MOST_RULES = 50


def color_of(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def literal(text: str) -> str:
    """Return text that Plotly shows as it is. It would act on tags, `%{fields}` and `$TeX$`."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)


def spans_decades(values: Iterable[float], factor: float) -> bool:
    """Return whether a log axis suits: all are above 0, and the ends are `factor` apart."""
    values = list(values)
    return bool(values) and min(values) > 0 and max(values) >= factor * min(values)


class Chart:
    """Traces and a layout. Users' text must pass through `literal` before it goes in either."""

    def __init__(self, key: str, x_title: str) -> None:
        self.traces: list[dict[str, Any]] = []
        self.x_axis: dict[str, Any] = {"title": {"text": literal(x_title)}}
        self.y_axis: dict[str, Any] = {}
        self.layout: dict[str, Any] = {"shapes": []}
        self.key = key

    def add(self, x: Iterable[float], y: Iterable[float], hover: str, **style: Any) -> None:
        """Add points. In `hover`, `%{x}`, `%{y}` and `%{text}` stand for a point's own."""
        self.traces.append(
            {
                "x": [_rounded(value, 12) for value in x],
                "y": [_rounded(value, 7) for value in y],
                "hovertemplate": f"{hover}<extra></extra>",
                "showlegend": "name" in style,
                **style,
            }
        )

    def level(self, y: float, name: str, color: str) -> None:
        """Add a horizontal line, which the axis stretches to include."""
        line = {"color": color, "width": 1.2, "dash": "dash"}
        shape = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": line}
        self.layout["shapes"].append({**shape, "name": literal(name), "showlegend": True})

    def rules(self, xs: Iterable[float], name: str, color: str) -> None:
        """Add vertical lines, which share an entry in the legend."""
        line = {"color": color, "width": 1.2, "dash": "dot"}
        for x in list(xs)[-_MOST_RULES:]:
            is_first = all(shape["name"] != literal(name) for shape in self.layout["shapes"])
            shape = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": x, "x1": x}
            self.layout["shapes"].append(
                {**shape, "line": line, "name": literal(name), "showlegend": is_first}
            )

    def card(self, title: str, note: str = "", size: str = "third", may_log: bool = True) -> Html:
        """Return the chart in its box, with a switch for a log axis. It is on if that suits."""
        values = [y for trace in self.traces for y in trace["y"] if y is not None]
        y_axis = dict(self.y_axis)
        if is_share(self.key) and all(0 <= value <= 1 for value in values):
            y_axis |= {"tickformat": ".2~%", "hoverformat": ".2%"}
            may_log = False
        may_log = may_log and infer_mode(self.key) != "max"  # Such as `acc`, or one in percent.
        switch = None
        if may_log and min(values, default=0) >= 0 and spans_decades(filter(None, values), 2):
            is_log = "type" not in y_axis and spans_decades(values, 50)
            y_axis["type"] = "log" if is_log else "linear"
            switch = tag("button", "log", class_="scale", aria_pressed=json.dumps(is_log))
        layout = {**self.layout, "xaxis": self.x_axis, "yaxis": y_axis}
        return card(title, switch, plot(self.traces, layout), note=note, size=size)


def plot(traces: list[dict[str, Any]], layout: dict[str, Any]) -> Html:
    """Return the element in which page.js draws, and the data that it draws."""
    text = json.dumps({"data": traces, "layout": layout}, allow_nan=False, separators=(",", ":"))
    # With no `<`, nothing can close the script element or open a comment in it.
    data = tag("script", Html(text.replace("<", "\\u003c")), type="application/json")
    return tag("div", data, tag("div", class_="plot"), class_="chart")


def _rounded(value: float, digits: int) -> float | None:
    """Return a number that is short in JSON. Plotly leaves a gap at None."""
    if not math.isfinite(value):
        return None
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded
