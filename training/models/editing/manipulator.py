"""Editing the layers of a model that is already built."""

from __future__ import annotations

import difflib
import fnmatch
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from ....callbacks.core.errors import BadInputError
from ...compat.graph import Graph, is_graph, require_graph

Pattern = str | re.Pattern[str]
LayerType = type | tuple[type, ...]
Maker = Callable[[keras.Layer], Any]
# For each edited layer, by its id, the layers that run in its place.
Chains = dict[int, list[keras.Layer]]


class ModelManipulator:
    """Finds layers in a Functional or Sequential model, and replaces them or adds to them.

        manipulator = ModelManipulator(model)
        manipulator.replace(lambda old: layers.Activation("gelu"), layer_type=layers.ReLU)
        manipulator.insert_after(lambda old: layers.Dropout(0.1), name="*_add", first=True)
        edited = manipulator.model

    Each method takes the same match. `name` is a shell pattern or a compiled regular expression
    for the whole name, `layer_type` is as in `isinstance`, and `first` keeps only the match that
    runs first. Nested models are searched too. A match of nothing raises `ValueError`.

    Attributes:
        model: The model after the edits so far, to be compiled. The one given keeps its graph,
            and shares with this one the layers that were not replaced, and so their weights.
    """

    def __init__(self, model: keras.Model) -> None:
        require_graph(model, "ModelManipulator")
        self.model = model

    def find(
        self, *, name: Pattern = "*", layer_type: LayerType = keras.Layer, first: bool = False
    ) -> list[keras.Layer]:
        """Return the layers that match, each once, in the order in which they first run."""
        operations = {id(call.operation): call.operation for call in Graph(self.model).calls}
        layers = [each for each in operations.values() if isinstance(each, keras.Layer)]
        typed: list[keras.Layer] = [layer for layer in layers if isinstance(layer, layer_type)]
        types = layer_type if isinstance(layer_type, tuple) else (layer_type,)
        kind = " or ".join(each.__name__ for each in types)
        if not typed:
            present = ", ".join(sorted({type(layer).__name__ for layer in layers}))
            raise BadInputError(f"{self.model.name} has no {kind}. Its layers are: {present}.")
        found = [layer for layer in typed if name_matches(layer.name, name)]
        if not found:
            raise BadInputError(
                f"{name!r} matches no {'layer' if kind == 'Layer' else kind} of "
                f"{self.model.name}. {near_names(name, (layer.name for layer in typed))}"
            )
        return found[:1] if first else found

    def replace(
        self,
        make: Maker,
        *,
        name: Pattern = "*",
        layer_type: LayerType = keras.Layer,
        first: bool = False,
        keep_weights: bool = True,
    ) -> ModelManipulator:
        """Put `make(layer)` in place of each match: a layer, a list of them, or `[]` to remove it.

        The last new layer takes the old one's name and, with `keep_weights`, those of its weights
        that have the same name and shape. A shared layer's replacement is shared in turn.
        """
        found = self.find(name=name, layer_type=layer_type, first=first)
        chains = {id(old): _made(make, old) for old in found}
        heirs = [(old, new) for old in found for new in chains[id(old)][-1:] if new is not old]
        if len({id(new) for _, new in heirs}) < len(heirs):
            raise BadInputError("One layer cannot take several names. Make one for each match.")
        for old, new in heirs:
            new.name = old.name
        self.model = _Rebuilder(chains).rebuilt(self.model)
        for old, new in heirs if keep_weights else ():
            _copy_alike(old, new)
        return self

    def insert_after(
        self,
        make: Maker,
        *,
        name: Pattern = "*",
        layer_type: LayerType = keras.Layer,
        first: bool = False,
    ) -> ModelManipulator:
        """Put `make(layer)`, a layer or a list of them, between each match and its readers."""
        found = self.find(name=name, layer_type=layer_type, first=first)
        chains = {id(old): [old, *_made(make, old)] for old in found}
        self.model = _Rebuilder(chains).rebuilt(self.model)
        return self


class _Rebuilder:
    """Calls the layers anew. A nested model is rebuilt once, however often it is called."""

    def __init__(self, chains: Chains) -> None:
        self._chains = chains
        self._models: dict[int, keras.Model] = {}

    def rebuilt(self, model: keras.Model) -> keras.Model:
        if id(model) not in self._models:
            try:
                self._models[id(model)] = self._rebuild(model)
            except (TypeError, ValueError) as error:
                if isinstance(error, BadInputError):
                    raise
                raise BadInputError(f"The edit does not fit {model.name}: {error}") from error
        return self._models[id(model)]

    def _rebuild(self, model: keras.Model) -> keras.Model:
        if not isinstance(model, keras.Sequential):
            return keras.models.clone_model(
                model, model.input, clone_function=lambda layer: layer, call_function=self._call
            )
        (old,) = model.inputs
        start = keras.Input(batch_shape=old.shape, dtype=old.dtype)
        layers = [new for layer in model.layers for new in self._chain(layer)]
        return keras.Sequential([start, *layers], name=model.name)

    def _chain(self, layer: Any) -> list[keras.Layer]:
        chain = self._chains.get(id(layer), [layer])
        return [self.rebuilt(x) if x is layer and self._holds_edit(x) else x for x in chain]

    def _holds_edit(self, layer: Any) -> bool:
        if not isinstance(layer, keras.Layer) or not is_graph(layer):
            return False
        return any(id(each) in self._chains or self._holds_edit(each) for each in layer.layers)

    def _call(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        chain = self._chain(layer)
        if not chain:
            if len(args) != 1 or not isinstance(args[0], keras.KerasTensor):
                raise BadInputError(f"{layer.name!r} has several inputs, so cannot be removed.")
            return args[0]
        if chain[0] is not layer:
            takes = inspect.signature(chain[0].call).parameters
            kwargs = {key: value for key, value in kwargs.items() if key != "mask" or key in takes}
        outputs = chain[0](*args, **kwargs)
        for following in chain[1:]:
            outputs = following(outputs)
        return outputs


def _made(make: Maker, old: keras.Layer) -> list[keras.Layer]:
    if isinstance(make, keras.Layer):
        raise BadInputError("Give a function that makes the layer, such as `lambda old: ReLU()`.")
    made = make(old)
    layers = list(made) if isinstance(made, Sequence) else [made]
    if not all(isinstance(layer, keras.Layer) for layer in layers):
        raise BadInputError(f"For {old.name!r} the edit made {made!r}, not a layer or a list.")
    return layers


def _copy_alike(old: keras.Layer, new: keras.Layer) -> None:
    # A layer that holds others repeats names, so each weight is taken once, in order.
    left = list(old.weights)
    for weight in new.weights:
        for index, source in enumerate(left):
            if (source.name, source.shape) == (weight.name, weight.shape):
                weight.assign(left.pop(index))
                break


def name_matches(name: str, pattern: str | re.Pattern[str]) -> bool:
    """Return whether a shell pattern, or a compiled expression, matches the whole name."""
    if isinstance(pattern, str):
        return fnmatch.fnmatchcase(name, pattern)
    return pattern.fullmatch(name) is not None


def near_names(pattern: str | re.Pattern[str], names: Iterable[str]) -> str:
    """Return a sentence that lists the names nearest to a pattern that matched none."""
    text = (pattern if isinstance(pattern, str) else pattern.pattern).strip("*")
    known = list(dict.fromkeys(names))
    near = [name for name in known if text in name][:5]
    near = near or difflib.get_close_matches(text, known, n=5, cutoff=0.4)
    if near:
        return f"Near names: {', '.join(map(repr, near))}."
    return f"Layers: {', '.join(map(repr, known[:10]))}{', ...' if len(known) > 10 else '.'}"
