"""A copy of a model's train or test function that also records each step."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, ContextManager, Sequence

from ..backends import device
from ..compat.patches import Patches
from ..compat.traced_shapes import TracedShapes
from ..compat.version import BACKEND, IS_KERAS_2, keras, whole_executions
from .input_wait import INPUT_WAIT, InputTimer
from .recorder import Extras, StepRecorder
from .tapes import SUPER_BATCHES, TAPE, Tape

# Asks a probe on TensorFlow to keep the batch of the latest step.
LAST_BATCH = "last_batch"
# Asks a probe on TensorFlow to begin no part of a step before its batch has come.
STEP_GATE = "step_gate"


class Unobservable(Exception):
    """The model's steps cannot be recorded. The message says why."""


class Probe:
    """The function that the model's own `make_train_function` builds around a recorded step.

    The model keeps its own function. The twin is stored on that function, so that it is traced
    once for all calls to `fit` or `evaluate`, and goes when the model is compiled again.

    Attributes:
        compiled: Whether the last call compiled anything.
        is_compiling: Whether a call is under way that has begun to trace or to compile.
        tracing_seconds: How long the last call spent before its last trace ended.
        on_compile: Called before a compilation that the back end announces.
        while_tracing: Each returns a context for the moments in which the step is being traced.
        last_batch: What keeps the latest step's batch, if that was asked for.
        tape: What keeps every batch, if that was asked for.
    """

    @classmethod
    def of(cls, model: Any, training: bool, capacity: int, extras: Extras) -> Probe:
        """Return the probe for the model's present function.

        Raises:
            Unobservable: If it cannot have one.
        """
        if not isinstance(model, keras.Model):
            raise Unobservable("it is not a Keras model")
        reason = device.why_unobservable(model)
        if reason is not None:
            raise Unobservable(reason)
        original = getattr(model, function_name(training))
        if not hasattr(original, "__dict__"):
            raise Unobservable("it is not being run by `fit` or `evaluate`")
        probes: dict[Any, Probe] = original.__dict__.setdefault("_fitrig_probes", {})
        if (capacity, extras) not in probes:
            probes[capacity, extras] = cls(model, training, capacity, extras)
        return probes[capacity, extras]

    def __init__(self, model: Any, training: bool, capacity: int, extras: Extras) -> None:
        self.recorder = StepRecorder(model, training, capacity, extras)
        self.input_timer = InputTimer()
        self._times_input = BACKEND == "jax" and INPUT_WAIT in extras
        self.last_batch: Any = None
        if LAST_BATCH in extras:
            from .last_batch import LastBatch

            self.last_batch = LastBatch()
        self._gate: Any = None
        if STEP_GATE in extras:
            from .step_gate import StepGate

            self._gate = StepGate()
        self.tape: Tape | None = None
        if TAPE in extras:
            self.tape = _new_tape(model, SUPER_BATCHES in extras)
        self.compiled = self.is_compiling = False
        self.on_compile: Callable[[], None] | None = None
        self.while_tracing: Sequence[Callable[[], ContextManager[None]]] = ()
        self.tracing_seconds = 0.0
        self._model = model
        self._step_name = "train_step" if training else "test_step"
        self._step = self._timed(self.recorder.wrap(getattr(model, self._step_name)))
        self._traced_at = 0.0
        self._called = False
        self._patches = Patches()
        # Where Python runs every step, running is not tracing.
        self._traces = not model.run_eagerly and (
            BACKEND == "tensorflow" or (BACKEND == "jax" and bool(model.jit_compile))
        )
        notes_shapes = self._traces and training and BACKEND == "tensorflow" and not IS_KERAS_2
        self._shapes = TracedShapes(model) if notes_shapes else None
        if self.recorder.from_outside:
            self._function = self._around(getattr(model, function_name(training)))
            return
        with whole_executions(model, capacity):
            self._function = self._build(function_name(training), capacity)

    @property
    def may_have_changed_state(self) -> bool:
        """While a call waits for a batch, whether any of its steps may have begun."""
        if BACKEND == "tensorflow":
            return self._gate is None or not self._gate.is_used
        return self.recorder.has_rows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        started, self.compiled = time.perf_counter(), not self._called
        self.is_compiling = BACKEND == "torch" and self.compiled and bool(self._model.jit_compile)
        device.on_compile(self._note_compilation)
        try:
            # Keras 2.6 and some versions on PyTorch look the step up when they call it.
            if not self.recorder.from_outside:
                self._patches.set(self._model, self._step_name, self._step)
            if self._shapes is not None and not self._called:
                self._shapes.repeat(args[0])
            timed = self.input_timer.watch(args) if self._times_input else args
            if self.recorder.layers is None:
                result = self._function(*timed, **kwargs)
            else:
                result = self.recorder.layers.call(self._function, timed)
        finally:
            self._patches.undo()
            device.on_compile(None)
            self.is_compiling = False
        traced = self._traces and self._traced_at > started
        self.tracing_seconds = self._traced_at - started if traced else 0.0
        self.compiled |= traced
        self._called = True
        return self.recorder.take_from(result)

    def _note_compilation(self, is_certain: bool) -> None:
        self.compiled |= is_certain
        self.is_compiling = True
        if self.on_compile is not None:
            self.on_compile()

    def _timed(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def timed_step(*args: Any) -> Any:
            if not self._traces:
                return step(*args)
            self.is_compiling = True
            if self._shapes is not None:
                self._shapes.note(args[-1])
            with contextlib.ExitStack() as contexts:
                for context in self.while_tracing:
                    contexts.enter_context(context())
                result = step(*args)
            self._traced_at = time.perf_counter()
            return result

        return device.plain_python(timed_step)

    def _around(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that gives PyTorch's own function its batches one at a time."""
        step = self.recorder.wrap(lambda batch: original([batch]))
        return lambda batches: [step(batch) for batch in batches][-1]

    def _build(self, name: str, capacity: int) -> Callable[..., Any]:
        model, collector = self._model, None
        original = getattr(model, name)
        try:
            with Patches() as patches:
                patches.set(model, self._step_name, self._step)
                keepers = self._gate, self.last_batch, self.tape, self._shapes, self.recorder.layers
                for keeper in filter(None, keepers):
                    keeper.prepare(model, patches)
                if BACKEND == "jax":
                    from .jax_outputs import Collector

                    model.jax_state_sync()  # Keras reads the variables' layouts.
                    collector = Collector()
                    collector.prepare(patches)
                setattr(model, name, None)
                getattr(model, f"make_{name}")()
                twin: Callable[..., Any] = getattr(model, name)
        finally:
            setattr(model, name, original)
        if _maker(twin) != _maker(original):
            raise Unobservable(f"its `{name}` was set by hand")
        if collector is not None and not collector.is_used and self._traces and capacity > 1:
            raise Unobservable(f"its `make_{name}` fuses the steps in a way of its own")
        return twin


def _new_tape(model: Any, in_super_batches: bool) -> Tape:
    if BACKEND == "jax":
        from .tapes_jax import JaxTape

        return JaxTape(model, in_super_batches)
    if BACKEND == "tensorflow":
        from .tapes_tensorflow import TensorFlowTape

        return TensorFlowTape(model)
    return Tape()


def function_name(training: bool) -> str:
    return "train_function" if training else "test_function"


def _maker(function: Any) -> Any:
    """Return a key that is equal for two functions that the same code has made."""
    return type(function), getattr(function, "__code__", None)
