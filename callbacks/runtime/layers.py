"""Finding a model's layers."""

from __future__ import annotations

from typing import Any

from ..core.errors import BadInputError, did_you_mean


def all_layers(model: Any) -> list[Any]:
    """Return the model and each layer in it, at any depth, once."""
    return list(model._flatten_layers())


def children_of(layer: Any) -> list[Any]:
    """Return the layers that a layer holds itself."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def find_layer(model: Any, name: str) -> Any:
    """Return the one layer of this name, at any depth."""
    layers = list(model._flatten_layers(include_self=False))
    found = [layer for layer in layers if layer.name == name]
    if not found:
        hint = did_you_mean(name, (layer.name for layer in layers))
        raise BadInputError(f"The model has no layer named {name!r}.{hint}")
    if len(found) > 1:
        raise BadInputError(f"The model has {len(found)} layers named {name!r}. Rename one.")
    return found[0]
