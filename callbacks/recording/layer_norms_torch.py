"""The `LayerRecorder` of PyTorch, which runs each step from Python."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

import torch

from ..backends import device
from ..backends.copies import Copier
from ..backends.saved_state import SavedState
from ..compat.optimizers import all_optimizers, torch_optimizers
from ..compat.patches import Patches
from ..compat.random_state import global_states, restore_global
from ..compat.version import keras
from .layer_norms import LayerRecorder, Squares, ordered, squares_of
from .tapes import cloned
from .updates import Update, Weights, tap_updates


class TorchLayerRecorder(LayerRecorder):
    """Taps the optimizers only during a step that is due.

    A tap would change where `torch.compile` splits its graphs, and so the rounding. So a compiled
    step is measured in a rehearsal without the compiler, which is then taken back.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._plain_step = model, model.train_step

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if not self.due:
            return function(*arguments)
        is_compiled = self._model.jit_compile and not self._model.run_eagerly
        for at, batch in enumerate(arguments[0]):
            if at in self.due and is_compiled:
                self._rehearse(at, batch)
            with self._tapped(at) if at in self.due and not is_compiled else contextlib.ExitStack():
                logs = function([batch])
        return logs

    def _rehearse(self, at: int, batch: Any) -> None:
        saved, drawn = SavedState(self._model, Copier()), global_states()
        with self._tapped(at), keras.SymbolicScope():  # In which an `OutfeedQueue` takes no entry.
            self._plain_step(*cloned([batch]))
        self._model.zero_grad()
        saved.restore()
        restore_global(drawn)

    def _tapped(self, at: int) -> contextlib.ExitStack:
        until, listen = contextlib.ExitStack(), functools.partial(self._measure, at)
        patches, held = until.enter_context(Patches()), torch_optimizers(self._model)
        own = [each for each in held if isinstance(each, torch.optim.Optimizer)]
        for optimizer in (*all_optimizers(self._model), *own):
            tap_updates(optimizer, listen, patches, until)
        return until

    def _measure(self, at: int, update: Update) -> Callable[[Weights], None]:
        before = device.copies(update.weights(), to_host=False)
        # Clipping may change the gradients in place.
        gradients = [each if each is None else each.detach().clone() for each in update.gradients]

        def finish(weights: Weights) -> None:
            with torch.no_grad():
                vector = squares_of(update._replace(gradients=gradients), before, weights())
            self._measured.append(
                Squares(at, ordered(update.variables), lambda: device.view(vector))
            )

        return finish
