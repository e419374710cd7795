"""One step's statistics by layer, as layers.jsonl holds them."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

Row = Mapping[str, Any]
NORMS = ("grad_norm", "weight_norm", "update_norm")


class LayerStats(NamedTuple):
    """The L2 norms of each layer's trained variables. Each field but `names` is an array.

    Attributes:
        names: The layers, from the input's end of the model on.
        grad_norm: Of the step's gradient, unscaled and before clipping.
        weight_norm: Of the weights after the step.
        update_norm: Of what the step has added to the weights.
    """

    names: Sequence[str]
    grad_norm: Any
    weight_norm: Any
    update_norm: Any

    def rows(self, step: int) -> Iterator[dict[str, Any]]:
        for name, *norms in zip(*self):
            values = (float(f"{norm:.7g}") for norm in norms)
            yield {"step": step, "layer": name, **dict(zip(NORMS, values))}

    def grouped(self, most: int) -> LayerStats:
        """Return the norms of at most so many groups of neighbours: whole blocks, if they fit."""
        names = list(self.names)
        for depth in range(max((name.count("/") for name in names), default=0), 0, -1):
            if len(_starts(names)) > most:
                names = ["/".join(name.split("/")[:depth]) for name in names]
        starts = _starts(names)
        starts = starts[:: -(-len(starts) // most) or 1]
        spans = [(names[a], names[b - 1]) for a, b in zip(starts, [*starts[1:], len(names)])]
        norms = (np.sqrt(np.add.reduceat(np.square(each), starts)) for each in self[1:])
        return LayerStats([_span(first, last) for first, last in spans], *norms)


def stats_in(rows: Iterable[Row]) -> Iterator[tuple[int, LayerStats]]:
    """Yield each step of some rows of layers.jsonl. A step with a damaged row is passed over."""
    for step, of_step in itertools.groupby(rows, lambda row: row.get("step")):
        try:
            names, *norms = zip(*([row[key] for key in ("layer", *NORMS)] for row in of_step))
            yield int(step), LayerStats(list(map(str, names)), *np.array(norms, np.float64))
        except (KeyError, TypeError, ValueError):
            continue


def split_off_last_step(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Return the rows before the last step's, and that step's, which may have more to come."""
    last = [row for row in rows if row.get("step") == rows[-1].get("step")]
    return rows[: len(rows) - len(last)], last


def _starts(names: Sequence[str]) -> list[int]:
    return [at for at, name in enumerate(names) if at == 0 or name != names[at - 1]]


def _span(first: str, last: str) -> str:
    return first if first == last else f"{first} to {last}"
