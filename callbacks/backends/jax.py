"""JAX."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any, Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from ..compat.jax_tracing import core, step_trace
from ..compat.version import keras
from ..core.process import handed_out
from .base import Buffer, Device, Tensor, too_late_to_set

_TRACING = "/jax/core/compile/jaxpr_trace_duration"
_LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_DETERMINISTIC_FLAGS = ("--xla_gpu_deterministic_ops=true", "--xla_gpu_autotune_level=0")


class _Ref(Buffer):
    """Takes values out of a `grad` or a `cond`. In a compiled step, it is compiled away."""

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        step = step_trace()
        self.lasts = step is None
        with jax.core.eval_context() if self.lasts else core.set_current_trace(step):
            self._ref = jax.new_ref(jnp.zeros(shape, dtype))

    def get(self) -> Tensor:
        return self._ref[...]

    def set(self, value: Tensor) -> None:
        self._ref[...] = jnp.asarray(value, self._ref.dtype)

    def add(self, value: Tensor) -> None:
        self._ref[...] += value

    def set_row(self, index: Tensor, value: Tensor) -> None:
        self._ref[index] = value

    def to_host(self) -> Any:
        return np.asarray(self._ref[...])


class JaxDevice(Device):
    integer = "int32"
    reads_while_busy = True

    def __init__(self) -> None:
        self._thread = threading.local()
        if hasattr(jax.monitoring, "register_scalar_listener"):
            jax.monitoring.register_scalar_listener(self._on_event)

    def buffer(self, shape: Sequence[int], dtype: str) -> Buffer:
        return _Ref(shape, dtype)

    def detach(self, value: Any, dtype: str | None = None) -> Tensor:
        tensor = jax.lax.stop_gradient(keras.ops.convert_to_tensor(value))
        return tensor if dtype is None else tensor.astype(dtype)

    def stack(self, scalars: Sequence[Any]) -> Tensor:
        return jnp.stack([self.detach(scalar, "float32") for scalar in scalars])

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        # XLA would fuse a second reader of the gradients into the update, and round otherwise.
        apart = jax.lax.optimization_barrier(list(gradients))
        return jnp.sqrt(sum(jnp.sum(jnp.square(g.astype("float32"))) for g in apart))

    def stack_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        if not tensors[0].ndim:
            return jnp.stack(tensors)
        # `stack` would compile an operation for each tensor.
        return jnp.concatenate(tensors).reshape(len(tensors), *tensors[0].shape)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def joined_on_host(self, tensors: Sequence[Tensor]) -> Any:
        if jax.default_backend() != "cpu":
            jax.copy_to_host_async(tensors)
        return np.concatenate(tensors, axis=None)

    def wait_for(self, tensor: Tensor) -> bool:
        jax.block_until_ready(tensor)
        return True

    def view(self, value: Any) -> Any:
        if self.is_spread(value):
            return multihost_utils.process_allgather(value, tiled=True)
        return np.asarray(value)

    def is_spread(self, value: Any) -> bool:
        is_array = isinstance(value, jax.Array)
        return is_array and not (value.is_fully_addressable or value.is_fully_replicated)

    def can_copy_later(self, value: Any) -> bool:
        is_array = isinstance(value, jax.Array)
        return is_array and jax.default_backend() != "cpu" and not self.is_spread(value)

    def start_copies(self, values: Sequence[Any], on_device: bool) -> Iterator[Any]:
        # The next step is given the values' memory, and the device orders it after these copies.
        values = [each.addressable_data(0) if each.is_fully_replicated else each for each in values]
        places = [each.sharding for each in values]
        if not on_device:
            places = [place.with_memory_kind("pinned_host") for place in places]
        return map(np.asarray, handed_out(jax.device_put(list(values), places, may_alias=False)))

    def copies(self, values: Sequence[Any], to_host: bool) -> list[Any]:
        # An array that is given a place is committed to it, and the step would be compiled again.
        # So one that had no place goes to the host as NumPy's, and gets none when it comes back.
        def place(value: Any) -> Any:
            if not getattr(value, "committed", False):
                return None
            if to_host or value.sharding.memory_kind == "pinned_host":
                return value.sharding.with_memory_kind("pinned_host" if to_host else "device")
            return value.sharding

        free = [at for at, value in enumerate(values) if to_host and place(value) is None]
        copies = dict(zip(free, map(np.array, jax.device_get([values[at] for at in free]))))
        others = {at: value for at, value in enumerate(values) if at not in copies}
        # On a CPU, JAX may take over a NumPy array's memory, which a step would then overwrite.
        sent = [
            np.array(each) if isinstance(each, np.ndarray) else each for each in others.values()
        ]
        copies.update(zip(others, jax.device_put(sent, list(map(place, sent)), may_alias=False)))
        return [copies[at] for at in range(len(values))]

    def spare_memory_bytes(self) -> int:
        stats = [each.memory_stats() or {} for each in jax.local_devices()]
        return int(min(s.get("bytes_limit", 0) - s.get("peak_bytes_in_use", 0) for s in stats))

    def on_compile(self, listener: Callable[[bool], None] | None) -> None:
        self._thread.listener = listener

    def _on_event(self, event: str, value: float, **details: Any) -> None:
        # The input may compile operations of its own as it is read.
        if event in (_TRACING, _LOWERING) and "step" in str(details.get("fun_name")):
            listener = getattr(self._thread, "listener", None)
            if listener is not None:
                listener(event == _LOWERING)

    def why_unobservable(self, model: Any) -> str | None:
        if not hasattr(jax, "new_ref") or not hasattr(jax, "make_user_context"):
            return f"that needs JAX 0.8 or later, and this is {jax.__version__}"
        if getattr(keras.config, "is_nnx_enabled", bool)():
            return "Flax NNX is enabled"
        return None

    def own_signals(self) -> tuple[int, ...]:
        # For `reached_preemption_sync_point`, which Orbax and users' own code may be asking.
        is_on = getattr(jax.config, "jax_enable_preemption_service", True)  # An older JAX lacks it.
        return (signal.SIGTERM,) if is_on and jax.distributed.is_initialized() else ()

    def scope(self) -> Any:
        return core.get_opaque_trace_state()

    def split_result(self, result: Any) -> tuple[Any, Any]:
        logs, state = result
        return logs, state

    def join_result(self, logs: Any, rest: Any) -> Any:
        return logs, rest

    def is_deterministic(self) -> bool:
        has_flags = set(_DETERMINISTIC_FLAGS) <= set(os.environ.get("XLA_FLAGS", "").split())
        return has_flags or jax.default_backend() != "gpu"  # A CPU or a TPU needs none.

    def make_deterministic(self) -> None:
        if not self.is_deterministic():  # XLA has read its flags by now.
            raise too_late_to_set(f"XLA_FLAGS='{' '.join(_DETERMINISTIC_FLAGS)}'")

    def accelerators(self) -> list[str]:
        return [each.device_kind for each in jax.local_devices() if each.platform != "cpu"]

    def peak_memory_bytes(self) -> int | None:
        stats = (each.memory_stats() for each in jax.local_devices() if each.platform != "cpu")
        peaks = (stat.get("peak_bytes_in_use") for stat in stats if stat)
        return max((int(peak) for peak in peaks if peak is not None), default=None)
