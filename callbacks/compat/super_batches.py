"""From Keras 3.16, JAX's loop is given all the batches of a fused execution as one item.

That is one batch with a first axis for the steps or, if their shapes differ, a marked list.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

from .version import BACKEND, keras


def are_used(steps_per_execution: int) -> bool:
    return BACKEND == "jax" and steps_per_execution > 1 and _list_type() is not None


class SuperBatch(Sequence[Any]):
    """All the batches of one fused execution, as a sequence."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.is_stacked = not isinstance(item, _list_type())

    def __len__(self) -> int:
        return len(keras.tree.flatten(self.item)[0] if self.is_stacked else self.item)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and index >= len(self):  # JAX would give the last one.
            raise IndexError(index)
        return _each(lambda part: part[index], self.item) if self.is_stacked else self.item[index]

    def after(self, count: int) -> SuperBatch | None:
        """Return an item without its first batches, or None if no batch is left."""
        if count >= len(self):
            return None
        return SuperBatch(self[count:] if self.is_stacked else _list_type()(self[count:]))


def item_of(batches: Sequence[Any]) -> Any:
    """Return one execution's batches as Keras would have grouped them."""
    if isinstance(batches, SuperBatch):
        return batches.item
    if any(_shapes(batch) != _shapes(batches[0]) for batch in batches):
        return _list_type()(batches)
    return _each(lambda *parts: keras.ops.stack(parts), *batches)


def regrouped(rest: SuperBatch, following: Any, size: int) -> tuple[Any, SuperBatch | None]:
    """Fill an execution up with batches of the next item. Return it, and the batches left over."""
    if following is None:
        return rest.item, None
    more, wanted = SuperBatch(following), size - len(rest)
    if rest.is_stacked and more.is_stacked and _shapes(rest.item, 1) == _shapes(following, 1):
        joined = _each(lambda *parts: keras.ops.concatenate(parts), rest.item, more[:wanted])
        return joined, more.after(wanted)
    return item_of([*rest, *list(more)[:wanted]]), more.after(wanted)


def _shapes(batch: Any, first_axis: int = 0) -> list[Any]:
    return [part.shape[first_axis:] for part in keras.tree.flatten(batch) if part is not None]


def _each(function: Callable[..., Any], *batches: Any) -> Any:
    return keras.tree.map_structure(function, *batches, none_is_leaf=False)


def _list_type() -> Any:
    from keras.src.trainers.data_adapters import data_adapter_utils

    return getattr(data_adapter_utils, "PartialBatchList", None)
