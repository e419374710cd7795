"""The optimizers of a model that has several, and the names under which they are logged."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from . import optimizers
from .layers import held_by
from .optimizers import is_torch_optimizer
from .version import keras


class NamedOptimizers(NamedTuple):
    """A model's optimizers that update weights. Those that wrap or combine others are left out.

    Attributes:
        compiled: The optimizer that the model was compiled with; None for a `MultiOptimizer`.
        compiled_name: That optimizer's name.
        others: The parts of a `MultiOptimizer`, and those that the model holds, by name.
    """

    compiled: Any
    compiled_name: str
    others: dict[str, Any]


def named_optimizers(model: Any) -> NamedOptimizers:
    """Name each optimizer as the user did, or else after its attribute or its class."""
    outer = getattr(model, "optimizer", None)
    held = list(held_by(model)) if isinstance(model, keras.Model) else []
    found: dict[int, tuple[Any, str | None]] = {}
    for attribute, value in [(None, outer), *held]:
        if isinstance(value, keras.optimizers.Optimizer):
            updaters = optimizers.updaters_of(value)
        else:
            updaters = [value] if is_torch_optimizer(value) else []
        for each in updaters:
            is_the_only_one = each is optimizers.innermost(value) or each is value
            name = attribute if is_the_only_one and attribute != "optimizer" else None
            found[id(each)] = each, found.get(id(each), (each, None))[1] or name
    named: dict[str, Any] = {}
    for optimizer, attribute in found.values():
        name = base = _given_name(optimizer) or attribute or type(optimizer).__name__.lower()
        number = 0
        while name in named:
            number += 1
            name = f"{base}_{number}"
        named[name] = optimizer
    compiled = optimizers.single(outer)
    compiled_name = next((name for name, each in named.items() if each is compiled), "")
    named.pop(compiled_name, None)
    return NamedOptimizers(compiled, compiled_name, named)


def _given_name(optimizer: Any) -> str | None:
    """Return the name that the user gave an optimizer, if any.

    Keras makes a name up from the class, with a number that differs from process to process.
    """
    name = str(getattr(optimizer, "name", None) or getattr(optimizer, "_name", ""))
    made_up = {kind.__name__.lower().replace("_", "") for kind in type(optimizer).__mro__}
    return None if re.sub(r"_\d+$|_", "", name.lower()) in {"", *made_up} else name
