"""`ignored_scopes`: the layers that an algorithm leaves alone."""

from __future__ import annotations

import re
from collections.abc import Sequence

import keras

from ...callbacks.compat.layers import all_layers
from ...callbacks.core.errors import BadInputError
from ..models.editing.manipulator import name_matches, near_names

_REGEX = "{re}"


def ignored_layers(model: keras.Model, scopes: Sequence[str]) -> set[int]:
    """Return the ids of the layers that the scopes name, and of all inside those."""
    layers, ignored = all_layers(model)[1:], set()
    for scope in scopes:
        try:
            is_regex = scope.startswith(_REGEX)
            pattern = re.compile(scope.removeprefix(_REGEX)) if is_regex else scope
        except re.error as error:
            raise BadInputError(f"In ignored_scopes, {scope!r} is no regex: {error}.") from None
        found = [layer for layer in layers if name_matches(layer.name, pattern)]
        if not found:
            hint = near_names(pattern, (layer.name for layer in layers))
            raise BadInputError(f"In ignored_scopes, {scope!r} matches no layer. {hint}")
        ignored |= {id(inner) for layer in found for inner in all_layers(layer)}
    return ignored
