"""The settings of a model's optimizers, and keeping a script's new ones through a restore."""

from __future__ import annotations

import collections
import numbers
import re
from typing import Any, Collection, Iterator, Mapping, Sequence

from ..core.by_value import is_a_setting
from .layers import is_variable, unique
from .optimizers import all_optimizers, moving_averages, parts_of, to_float, torch_optimizers
from .patches import Patches
from .version import IS_KERAS_2


def labelled_optimizers(model: Any) -> dict[str, Any]:
    """Return each optimizer, those inside others and PyTorch's own too, under a lasting label."""
    parts = unique([*keras_optimizers(model), *torch_optimizers(model)])
    return {f"optimizer_{n + 1}" if n else "optimizer": each for n, each in enumerate(parts)}


def keras_optimizers(model: Any) -> list[Any]:
    return unique(part for each in all_optimizers(model) for part in parts_of(each))


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's settings by name. A rate in a variable is given as its number."""
    if hasattr(optimizer, "param_groups"):
        groups = enumerate(optimizer.param_groups)
        return {f"{n}/{k}": v for n, group in groups for k, v in group.items() if k != "params"}
    plain = (numbers.Real, str, type(None))
    settings = {
        k: v for k, v in vars(optimizer).items() if is_a_setting(k) and isinstance(v, plain)
    }
    if hasattr(optimizer, "_learning_rate"):
        settings["learning_rate"] = optimizer._learning_rate
    settings.update(getattr(optimizer, "_hyper", {}))
    numbers_ = {key: to_float(value) for key, value in settings.items() if is_variable(value)}
    settings.update(numbers_)
    # A variable holds 0.001 as 0.0010000000474974513.
    return {k: float(f"{v:.7g}") if isinstance(v, float) else v for k, v in settings.items()}


class NewSettings:
    """Settings that the script has changed since a checkpoint, and that a restore must not undo.

    Make this object before the restore.

    Args:
        model: The model, whose optimizers are as the script made them.
        changed: The settings that differ, each as `<label>.<name>`.
        saved_names: What `variable_names` gave when the checkpoint was saved.
    """

    def __init__(
        self, model: Any, changed: Collection[str] = (), saved_names: Sequence[list[str]] = ()
    ) -> None:
        self._model = model
        self._saved_names = saved_names if changed else ()
        names = {".".join(each.split(".")[:2]) for each in changed}
        self._kept = [
            (optimizer, name, value)
            for label, optimizer in (labelled_optimizers(model) if changed else {}).items()
            for name, value in settings_of(optimizer).items()
            if f"{label}.{name}" in names
        ]

    @property
    def can_match_by_name(self) -> bool:
        return bool(self._saved_names)

    def match_by_name(self, patches: Patches) -> None:
        """Have each optimizer load the variables that it still has.

        A schedule in the place of a constant rate, or momentum, changes which variables there are.
        Keras would load none of them.
        """
        pairs = zip(keras_optimizers(self._model), self._saved_names, variable_names(self._model))
        for optimizer, saved, present in pairs:
            if saved != present:
                patches.set(optimizer, "load_own_variables", _loader(optimizer, saved, present))

    def saved_places(self, count: int) -> list[tuple[Any, int]]:
        """Return each variable that a checkpoint has too, with its place among the `count` there.

        This is `match_by_name` for a format that Keras does not load. It is empty if the names do
        not account for all of the checkpoint's variables.
        """
        saved = [(at, name) for at, names in enumerate(self._saved_names) for name in names]
        places = {key: place for place, key in enumerate(saved)} if len(saved) == count else {}
        return [
            (variable, places[at, name])
            for at, optimizer in enumerate(keras_optimizers(self._model) if places else ())
            for name, variable in zip(_names_in(optimizer), optimizer.variables)
            if (at, name) in places
        ]

    def apply(self) -> None:
        """After a restore, give the optimizers the script's settings again."""
        for optimizer, name, value in self._kept:
            if hasattr(optimizer, "param_groups"):
                group, key = name.split("/", 1)
                optimizer.param_groups[int(group)][key] = value
            elif name == "use_ema":  # A new moving average begins at the present weights.
                for weight, average in self._averages():
                    average.assign(weight)
            elif isinstance(value, numbers.Real):
                setattr(optimizer, name, value)

    def _averages(self) -> Iterator[tuple[Any, Any]]:
        averages = moving_averages(self._model)
        return ((v, averages[id(v)]) for v in self._model.trainable_variables if id(v) in averages)


def variable_names(model: Any) -> list[list[str]]:
    """Return a name for each variable of each optimizer, without Keras's automatic numbers."""
    return [] if IS_KERAS_2 else [list(_names_in(each)) for each in keras_optimizers(model)]


def _names_in(optimizer: Any) -> Iterator[str]:
    seen: collections.Counter[str] = collections.Counter()
    for variable in optimizer.variables:
        name = re.sub(r"_\d+", "", variable.name)
        seen[name] += 1
        yield f"{name} {seen[name]}"


def _loader(optimizer: Any, saved: Sequence[str], present: Sequence[str]) -> Any:
    places = {name: str(place) for place, name in enumerate(saved)}

    def load_own_variables(store: Mapping[str, Any]) -> None:
        for name, variable in zip(present, optimizer.variables):
            if name in places:
                variable.assign(store[places[name]])

    return load_own_variables
