"""The tape of JAX, whose train function reads a Python iterator."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence

from ..backends import device
from ..backends.saved_state import jax_variables, sync
from ..compat import super_batches
from ..compat.fit_loop import set_jax_state
from ..compat.super_batches import SuperBatch
from .tapes import Tape


class JaxTape(Tape):
    """Stands between the iterator and the train function.

    From Keras 3.16, an item of the iterator is all of a fused execution's batches. Once one batch
    has been taken out of turn, the rest of that pass is grouped anew here.
    """

    def __init__(self, model: Any, in_super_batches: bool) -> None:
        super().__init__()
        self._model = model
        self._is_grouped = in_super_batches
        self._iterator: Iterator[Any] = iter(())
        self._rest: SuperBatch | None = None

    def recording(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if arguments[1] is not self._iterator:
            self._iterator, self._rest = arguments[1], None
        return arguments[0], self

    def __iter__(self) -> JaxTape:
        return self

    def __next__(self) -> Any:
        if self._rest is None:
            item = next(self._iterator)
        else:
            size, following = self._model.steps_per_execution, next(self._iterator, None)
            item, self._rest = super_batches.regrouped(self._rest, following, size)
        self._batches.append(item)
        return item

    def take(self, lengths: Sequence[int]) -> list[Sequence[Any]]:
        if not self._is_grouped:
            return super().take(lengths)
        items, self._batches = self._batches, []
        return list(map(SuperBatch, items))

    def clear(self) -> Sequence[Any]:
        last = super().clear()
        return SuperBatch(last[0]) if last and self._is_grouped else last

    def close(self) -> None:
        self._batches, self._iterator, self._rest = [], iter(()), None

    def read_one(self, batches: Iterator[Any]) -> list[Any]:
        if not self._is_grouped:
            return super().read_one(batches)
        for item in super().read_one(batches) if self._rest is None else ():
            self._rest = SuperBatch(item)
        if self._rest is None:
            return []
        first, self._rest = self._rest[0], self._rest.after(1)
        return [first]

    def run(self, function: Callable[..., Any], batches: Sequence[Any]) -> Any:
        sync(self._model)
        groups = jax_variables(self._model)
        items = [super_batches.item_of(batches)] if self._is_grouped else batches
        logs, state = function(tuple([each.value for each in g] for g in groups), iter(items))
        set_jax_state(self._model, groups, state)
        return logs

    def on_host(self, batch: Any) -> list[Any]:
        """Return the whole batch, of which every worker then has a copy."""
        leaves = device.flatten(batch)
        return [device.unflatten(batch, [e if e is None else device.view(e) for e in leaves])]
