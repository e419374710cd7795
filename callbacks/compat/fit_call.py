"""One call to `fit` or `evaluate`, and what fitrig can do inside that call.

Keras does not give callbacks the call's arguments, its data or its loop. They are read from the
call's frame on Python's stack, here and nowhere else. Only the names of the call's parameters are
relied on, since those are public. The loop's iterator is found by its type.
"""

from __future__ import annotations

import inspect
import sys
import threading
from types import FrameType
from typing import Any, Iterator

from .fit_loop import UnsupportedLoop, is_first_validation
from .version import BACKEND, IS_KERAS_2, KERAS_VERSION, keras

# The Poplar SDK runs loops of its own in their place.
_CALLS = ("fit", "evaluate", "_fit_delegate", "_evaluate_delegate")
_BATCHING = ("batch_size", "shuffle", "steps_per_epoch", "validation_split")

# The private names through which the loop is followed, held back and started inside an epoch.
_OF_THE_ITERATOR = (
    *("_enumerate_iterator", "_get_iterator", "_current_iterator", "_steps_seen", "_num_batches"),
    *("data_adapter", "steps_per_epoch", "steps_per_execution"),
    *(("_distributed_dataset", "_distribute_strategy") if BACKEND == "tensorflow" else ()),
)
_OF_THE_MODEL = ("_get_metrics_result_or_logs", "_should_eval", "_eval_epoch_iterator")
# `fit` passes this keyword to `evaluate`, and so has it among its constants.
_CACHED = "_use_cached_eval_dataset"


class FitCall:
    """The nearest call to `fit` or `evaluate` around the code that makes this object.

    Where hooks are called by hand there is no such call, and each attribute has its default.

    Attributes:
        is_found: Whether there is such a call.
        thread: The id of the thread that runs the call.
        has_validation_data: Whether `fit` has any; None if that is not known.
        batching: The arguments of `fit` that decide on its batches.
        x: The training input, as it was given.
        iterator: What the loop takes its executions from: Keras 3's epoch iterator, or Keras 2.6's
            data handler. None if it was not found.
        why_cannot_steer: Why the loop can neither be held back, nor validate or begin inside an
            epoch. None if it can do all three.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        callers = _stack_of(sys._getframe())
        self._frame = next((f for f in callers if f.f_code.co_name in _CALLS), None)
        self.is_found = self._frame is not None
        given = self._arguments = {} if self._frame is None else dict(self._frame.f_locals)
        self.model: Any = given.get("self")
        self.x: Any = given.get("x")
        self.steps_per_epoch: int | None = given.get("steps_per_epoch")
        self.initial_epoch: int = given.get("initial_epoch", 0)
        self.validation_freq: Any = given.get("validation_freq", 1)
        self.has_validation_data: bool | None = None
        if "validation_data" in given:
            self.has_validation_data = given["validation_data"] is not None
        self.batching = {name: given[name] for name in _BATCHING if name in given}
        self.iterator: Any = next(filter(_is_the_loops_iterator, given.values()), None)
        self.why_cannot_steer = self._what_the_loop_lacks()

    @property
    def has_returned(self) -> bool:
        stack = _stack_of(sys._current_frames().get(self.thread))
        return self._frame is not None and not any(frame is self._frame for frame in stack)

    @property
    def dataset(self) -> Any:
        """The tf.data.Dataset that TensorFlow's loop is reading, or None."""
        return getattr(self.iterator, "_dataset" if IS_KERAS_2 else "_distributed_dataset", None)

    @property
    def training_data(self) -> tuple[Any, Any, Any]:
        """The inputs, targets and sample weights of training, after any `validation_split`."""
        return self.x, self._arguments.get("y"), self._arguments.get("sample_weight")

    @property
    def validation_data(self) -> Any:
        return self._arguments.get("validation_data")

    @property
    def validation_steps(self) -> int | None:
        return self._arguments.get("validation_steps")

    @property
    def validation_batch_size(self) -> int | None:
        return self._arguments.get("validation_batch_size") or self._arguments.get("batch_size")

    @property
    def evaluated_data(self) -> tuple[Any, Any, Any, int | None]:
        """The inputs, targets, sample weights and `steps` of a call to `evaluate`."""
        return (*self.training_data, self._arguments.get("steps"))

    @property
    def class_weight(self) -> Any:
        return self._arguments.get("class_weight")

    @property
    def validates_on_a_generator(self) -> bool:
        return inspect.isgenerator(self._validation_arguments()["x"])

    def steerable_iterator(self) -> Any:
        """Return the epoch iterator, or raise `UnsupportedLoop` with `why_cannot_steer`."""
        if self.why_cannot_steer is not None:
            raise UnsupportedLoop(self.why_cannot_steer)
        return self.iterator

    def validate(self, model: Any) -> dict[str, Any]:
        """Validate in just the way that `fit` does at an epoch's end, and return the results."""
        model._should_eval(0, 1)  # For those who are waiting in `before_each_validation`.
        if is_first_validation(model):
            kind = type(self.iterator)
            watched = getattr(sys.modules[kind.__module__], kind.__name__)  # See `InputErrors`.
            model._eval_epoch_iterator = self.new_validation_iterator(model, watched)
        results: dict[str, Any] = model.evaluate(
            **self._validation_arguments(),
            steps=self._arguments["validation_steps"],
            callbacks=self._callback_list(),
            return_dict=True,
            **{_CACHED: True},
        )
        return results

    def new_validation_iterator(self, model: Any, kind: Any = None) -> Any:
        """Return an epoch iterator of the validation data, as `fit` makes one."""
        on_tensorflow = BACKEND == "tensorflow"
        return (kind or type(self.iterator))(
            **self._validation_arguments(),
            **({"distribute_strategy": model.distribute_strategy} if on_tensorflow else {}),
            steps_per_execution=model.steps_per_execution,
            steps_per_epoch=self._arguments["validation_steps"],
            shuffle=False,
        )

    def release(self) -> None:
        """Let go of the frame, and of the data that the call was given."""
        self._frame = self.model = self.x = self.iterator = None
        self._arguments = {}

    def _callback_list(self) -> Any:
        values = self._arguments.values()
        return next(each for each in values if isinstance(each, keras.callbacks.CallbackList))

    def _validation_arguments(self) -> dict[str, Any]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(self.validation_data)
        return {"x": x, "y": y, "sample_weight": weights, "batch_size": self.validation_batch_size}

    def _what_the_loop_lacks(self) -> str | None:
        if IS_KERAS_2:
            return f"Keras {KERAS_VERSION} cannot begin inside an epoch"
        if self.iterator is None:
            return "the loop that calls its hooks has no epoch iterator"
        for owner, names in ((self.iterator, _OF_THE_ITERATOR), (self.model, _OF_THE_MODEL)):
            for name in names:
                if not hasattr(owner, name):
                    return f"this Keras's {type(owner).__name__} has no `{name}`"
        if self._frame is not None and _CACHED not in str(self._frame.f_code.co_consts):
            return f"this Keras's `fit` does not pass `{_CACHED}`"
        return None


def calling_list() -> Any:
    """Return the `CallbackList` that is giving its callbacks their model, or None if none is."""
    for frame in _stack_of(sys._getframe(1)):
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "set_model" else None
        if isinstance(owner, keras.callbacks.CallbackList):
            return owner
    return None


def _is_the_loops_iterator(value: Any) -> bool:
    return any(kind.__name__ in ("EpochIterator", "DataHandler") for kind in type(value).__mro__)


def _stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back
