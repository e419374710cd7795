"""JAX's traces: which one is a recorded step's, and how the present one relates to it."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any, Callable, Iterator

import jax
import jax.extend

from .patches import Patches
from .version import keras

# The traces of `grad`. They run a function's operations once each, in the trace around them.
_DIFFERENTIATING = ("LinearizeTrace", "JVPTrace", "JaxprTrace")
_RECOMPUTING = "checkpoint / remat"

_cache_key = jax.make_user_context() if hasattr(jax, "make_user_context") else None
# JAX 0.10 moved the functions that get and set the trace.
core: Any = jax.extend.core if hasattr(jax.extend.core, "set_current_trace") else jax.core
_thread = threading.local()


@contextlib.contextmanager
def tracing_step() -> Iterator[None]:
    """Make the present trace the step's.

    A jitted function that the step calls may come to hold values of this trace. JAX must not reuse
    it in another, so it is cached under a key of its own.
    """
    assert _cache_key is not None
    before, _thread.step = step_trace(), _current_trace()
    try:
        with _cache_key(object()):
            yield
    finally:
        _thread.step = before


def step_trace() -> Any:
    """Return the trace of the recorded step that is being compiled, or None."""
    return getattr(_thread, "step", None)


def is_tracing() -> bool:
    """Return whether operations are being compiled or differentiated, and not just run."""
    present = _current_trace()
    with jax.core.eval_context():
        return present is not _current_trace()


def runs_once_a_step() -> bool:
    """Return whether the code being traced is a recorded step's, outside any branch or loop."""
    trace, step = _current_trace(), step_trace()
    while step is not None and trace is not step and _is_straight(trace):
        trace = trace.parent_trace
    return step is not None and trace is step


def wrap_keras_jit(wrap: Callable[[Any], Any], patches: Patches) -> None:
    """Pass each function that Keras's trainer compiles through `wrap`."""
    jit = _trainer().jit
    patches.set(_trainer(), "jit", lambda *arguments, **named: wrap(jit(*arguments, **named)))


def add_to_keras_state(sharding: Any, patches: Patches) -> None:
    """Have the functions that Keras's trainer compiles expect one more array after the metrics."""
    jit = _trainer().jit

    def jit_with_more(function: Any, **named: Any) -> Any:
        if named.get("out_shardings") is not None:
            logs, (*others, metrics) = named["out_shardings"]
            named["out_shardings"] = logs, (*others, [*metrics, sharding])
        return jit(function, **named)

    patches.set(_trainer(), "jit", jit_with_more)


def _trainer() -> Any:
    return sys.modules[keras.Model.make_train_function.__module__]


def _current_trace() -> Any:
    with core.take_current_trace() as trace:
        return trace


def _is_straight(trace: Any) -> bool:
    info = getattr(getattr(trace, "frame", None), "debug_info", None)
    is_known = type(trace).__name__ in _DIFFERENTIATING
    is_recomputed = getattr(info, "traced_for", None) == _RECOMPUTING
    return (is_known or is_recomputed) and hasattr(trace, "parent_trace")
