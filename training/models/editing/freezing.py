"""Listing a model's layers in groups, and freezing and unfreezing them by name."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import keras
from rich import box
from rich.table import Table

from ....callbacks.compat.layers import all_layers, children_of
from ....callbacks.core.errors import BadInputError
from ...process.terminal import open_console
from .manipulator import name_matches, near_names

_BACKBONE = "backbone"

HEAD = "head"


def freeze(model: keras.Model, *names: str | re.Pattern[str]) -> None:
    """Keep the weights of some layers, and the statistics of their batch norms, as they are.

        freeze(model, "backbone")
        unfreeze(model, "transformer_layer_[45]")

    Compile the model afterwards.

    Args:
        model: A model that is built.
        *names: Layers at any depth, groups that `list_layers` shows, or `backbone` for all but the
            head. Each is a name, a shell pattern or a compiled regular expression.

    Raises:
        ValueError: If a name matches nothing. The model is then unchanged.
    """
    _set_trainable(model, _matching(model, names, "freeze"), False)


def unfreeze(model: keras.Model, *names: str | re.Pattern[str]) -> None:
    """Let some layers learn again, also inside a frozen one. It takes what `freeze` takes."""
    _set_trainable(model, _matching(model, names, "unfreeze"), True)


def _matching(
    model: keras.Model, patterns: tuple[str | re.Pattern[str], ...], verb: str
) -> set[int]:
    if not patterns or not all(isinstance(each, str | re.Pattern) for each in patterns):
        raise BadInputError(f'Name the layers one by one, as in {verb}(model, "stem", "stage1").')
    groups = groups_of(model)
    backbone = [layer for name, layers in groups.items() if name != HEAD for layer in layers]
    named = [*groups.items(), (_BACKBONE, backbone)]
    named += [(layer.name, [layer]) for layer in all_layers(model)[1:] if layer.weights]
    found: set[int] = set()
    for pattern in patterns:
        # A pattern such as `b*` is not meant for the whole backbone.
        fitting = (each for each in named if each[1] is not backbone or pattern == _BACKBONE)
        matches = [x for name, layers in fitting if name_matches(name, pattern) for x in layers]
        if not matches:
            raise BadInputError(
                f"Cannot {verb} {pattern!r}: it matches no layer of {model.name} that has weights. "
                + near_names(pattern, (name for name, _ in named))
            )
        found.update(id(inner) for layer in matches for inner in all_layers(layer))
    return found


def _set_trainable(model: keras.Model, chosen: set[int], value: bool) -> None:
    """Set `trainable` on some layers, and leave the others as they are.

    Keras passes a layer's flag down to all in it, and hides what is inside a frozen one.
    """
    layers = {id(x): value if id(x) in chosen else x.trainable for x in all_layers(model)}
    weights = {id(weight): weight.trainable for weight in model.weights}

    def settle(layer: keras.Layer) -> None:
        holders = (inner for inner in all_layers(layer) if inner.weights)
        layer.trainable = layers[id(layer)] or any(layers[id(inner)] for inner in holders)
        for child in children_of(layer):
            settle(child)

    settle(model)
    changed = {id(w) for x in all_layers(model) if id(x) in chosen for w in x.weights}
    for weight in model.weights:
        if id(weight) not in changed:
            weight.trainable = weights[id(weight)]
    model.train_function = None  # One that was traced before would go on training them.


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
