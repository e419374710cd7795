"""Having TensorFlow trace a resumed step for the batch shapes that an unbroken run has seen.

After two shapes, TensorFlow traces a step for all the shapes like them, and that step may round
otherwise. So the last bits of a step on large images depend on whether small ones came before.
"""

from __future__ import annotations

import sys
from typing import Any, Sequence

from .fit_loop import STEP_WRAPPER, notes_on_train_function
from .patches import Patches

_NOTE = "_fitrig_traced_shapes"


def traced_shapes(model: Any) -> list[Any]:
    """Return the list that has the shapes of a batch's tensors, for each trace of the step."""
    shapes: list[Any] = notes_on_train_function(model).setdefault(_NOTE, [])
    return shapes


class TracedShapes:
    """Notes each trace of a train function's step, and repeats those of an earlier process."""

    def __init__(self, model: Any) -> None:
        self._shapes = traced_shapes(model)
        self._step: Any = None
        inputs = getattr(model, "inputs", None) or ()
        is_fixed = bool(inputs) and all(None not in each.shape[1:] for each in inputs)
        self._matters = not is_fixed and model.distribute_strategy.num_replicas_in_sync == 1

    def prepare(self, model: Any, patches: Patches) -> None:
        """Catch the `tf.function` of one step, while Keras makes a train function."""
        wrap = getattr(model, STEP_WRAPPER, None)

        def catch(step: Any) -> Any:
            self._step = step
            return wrap and wrap(step)

        if wrap is not None:
            patches.set(model, STEP_WRAPPER, catch)

    def note(self, batch: Any) -> None:
        tf = sys.modules["tensorflow"]
        leaves = tf.nest.flatten(batch)
        if self._matters and all(isinstance(e, tf.Tensor) and e.shape.rank for e in leaves):
            shapes = [each.shape.as_list() for each in leaves]
            self._shapes += [shapes] * (shapes not in self._shapes)

    def repeat(self, iterator: Any) -> None:
        """Before the first step, trace it for each shape that a checkpoint has named."""
        tf, structure = sys.modules["tensorflow"], getattr(iterator, "element_spec", ())
        specs: Sequence[Any] = tf.nest.flatten(structure)
        for shapes in list(self._shapes) if hasattr(self._step, "get_concrete_function") else ():
            if len(shapes) == len(specs) and all(isinstance(e, tf.TensorSpec) for e in specs):
                traced = [tf.TensorSpec(shape, spec.dtype) for shape, spec in zip(shapes, specs)]
                self._step.get_concrete_function(tf.nest.pack_sequence_as(structure, traced))
