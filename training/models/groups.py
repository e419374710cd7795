"""A model's layers in groups, and how many parameters each has."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import keras
from rich import box
from rich.table import Table

from ..reporting.terminal import open_console

HEAD = "head"


class Parameters(NamedTuple):
    trainable: int
    total: int


def list_layers(model: keras.Model, *, each_layer: bool = False) -> dict[str, Parameters]:
    """Print the trainable and the total parameters of each group of layers, and return them.

    A group is the layers whose names begin with the same word, such as `transformer` or `stage1`.
    `embeddings` has those with that word anywhere, and `head` the last one and any `head_*`.

    Args:
        model: A model that is built.
        each_layer: Whether to print the layers of each group too.

    Returns:
        `(trainable, total)` for each group, and for the whole model under `total`.
    """
    trainable = set(map(id, model.trainable_weights))

    def count(layers: Iterable[keras.Layer]) -> Parameters:
        sizes = {id(w): math.prod(w.shape) for layer in layers for w in layer.weights}
        return Parameters(sum(sizes[key] for key in sizes.keys() & trainable), sum(sizes.values()))

    groups = groups_of(model)
    counts = {name: count(layers) for name, layers in {**groups, "total": [model]}.items()}
    table = Table("group", box=box.SIMPLE_HEAD)
    for heading in Parameters._fields:
        table.add_column(heading, justify="right")
    for name, numbers in counts.items():
        table.add_row(name, *(f"{number:,}" for number in numbers))
        for layer in groups.get(name, ()) if each_layer else ():
            table.add_row(f"  {layer.name}", *(f"{n:,}" for n in count([layer])), style="dim")
    open_console().print(table, soft_wrap=False)
    return counts


def groups_of(model: keras.Model) -> dict[str, list[keras.Layer]]:
    """Return the layers that have weights, in order, with those of nested models in line."""
    layers = list({id(layer): layer for layer in _with_weights(model)}.values())
    groups: dict[str, list[keras.Layer]] = {}
    for layer in layers:
        word = re.split(r"[_.-]", layer.name)[0]
        name = HEAD if layer is layers[-1] else "embeddings" if "embedding" in layer.name else word
        groups.setdefault(name, []).append(layer)
    return groups


def _with_weights(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _with_weights(layer)
        elif layer.weights:
            yield layer
