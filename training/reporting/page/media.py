"""The images, tables and histograms that a run's callbacks have logged."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....callbacks.storage import media
from ....callbacks.storage.run_directory import RunDirectory
from ...runs.formats import counted, figure
from .charts import Chart, color_of
from .markup import Html, card, table, tag
from .runs import Run

_MOST_KEYS, _MOST_STEPS, _MOST_IMAGES, _MOST_ROWS = 12, 4, 8, 50
_MOST_BYTES = 2**24  # Of all the images together.
_IMAGE_TYPES = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "gif": "gif", "bmp": "bmp"}


@dataclass(frozen=True)
class Logged:
    """What one row holds under a key: one object of `storage/media.py`, or several."""

    step: Any
    objects: Sequence[Mapping[str, Any]]


def media_cards(run: Run) -> Iterator[Html]:
    """Yield a card for each key: a few steps of its images or histograms, or its last table."""
    found: dict[str, list[Logged]] = {}
    for row in run.rows_with_media:
        for key, value in row.items():
            if objects := list(filter(media.is_media, value if type(value) is list else [value])):
                found.setdefault(key, []).append(Logged(row.get("step"), objects))
    cards, by_key = _Cards(run.directory), list(found.items())
    for key, rows in by_key[:_MOST_KEYS]:
        kind = rows[-1].objects[0][media.MEDIA]
        make = {"Image": cards.images, "Table": cards.table, "Histogram": cards.histograms}.get(
            kind
        )
        where = rows[-1].objects[0].get("path")
        yield make(key, rows) if make else card(key, note=f"{kind}, in {where}" if where else kind)
    if rest := [key for key, _ in by_key[_MOST_KEYS:]]:
        yield card(f"{counted(len(rest), 'more key')}, not drawn", note=", ".join(rest))


class _Cards:
    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._bytes_left = directory, _MOST_BYTES

    def images(self, key: str, rows: Sequence[Logged]) -> Html:
        shown = _spread(rows)
        figures = [
            tag("figure", self._image(each), tag("figcaption", _caption(row, each), class_="note"))
            for row in shown
            for each in row.objects[:_MOST_IMAGES]
        ]
        note = f"{len(shown)} of {counted(len(rows), 'step')}" if len(shown) < len(rows) else ""
        size = "whole" if len(figures) > _MOST_STEPS else "half"
        return card(key, tag("div", *figures, class_="images"), note=note, size=size)

    def table(self, key: str, rows: Sequence[Logged]) -> Html:
        columns, cells = media.table_in(
            media.read_file(self._directory, rows[-1].objects[0]) or b""
        )
        body = [[self._cell(cell) for cell in row] for row in cells[:_MOST_ROWS]]
        more = f", the first {_MOST_ROWS} of {len(cells):,} rows" * (len(cells) > _MOST_ROWS)
        note = f"at step {figure(rows[-1].step)}{more}"
        return card(key, table(list(map(str, columns)), body), note=note, size="half")

    def histograms(self, key: str, rows: Sequence[Logged]) -> Html:
        chart = Chart("count", key)
        for index, row in enumerate(_spread(rows)):
            with contextlib.suppress(KeyError, TypeError, ValueError):
                edges, counts = (list(map(float, row.objects[0][k])) for k in ("edges", "counts"))
                line = {"color": color_of(index), "shape": "hv", "width": 2}
                name = f"step {figure(row.step)}"
                chart.add(
                    edges, [*counts, 0], f"{name}<br>%{{y}}", mode="lines", line=line, name=name
                )
        return chart.card(key, size="half", may_log=False)

    def _cell(self, cell: Any) -> str:
        if media.is_media(cell):
            return self._image(cell) if cell[media.MEDIA] == "Image" else str(cell[media.MEDIA])
        return figure(cell) if type(cell) is float else "" if cell is None else str(cell)

    def _image(self, value: Mapping[str, Any]) -> str:
        kind = _IMAGE_TYPES.get(str(value.get("path")).rpartition(".")[2].lower())
        content = media.read_file(self._directory, value) if kind and self._bytes_left else None
        if content is None or len(content) > self._bytes_left:
            return str(value.get("path") or "no file")
        self._bytes_left -= len(content)
        source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
        return Html(
            tag("img", src=source, alt=str(value.get("caption") or "")).removesuffix("</img>")
        )


def _spread(rows: Sequence[Logged]) -> list[Logged]:
    """Return the first, the last, and a few between them."""
    places = {round(n * (len(rows) - 1) / (_MOST_STEPS - 1)) for n in range(_MOST_STEPS)}
    return [rows[place] for place in sorted(places)]


def _caption(row: Logged, value: Mapping[str, Any]) -> str:
    return ": ".join(filter(None, (f"step {figure(row.step)}", str(value.get("caption") or ""))))
