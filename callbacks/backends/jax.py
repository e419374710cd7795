"""JAX. Buffers are `Ref`s, which a step can write although the model does not track them."""

from __future__ import annotations

from typing import Any, Sequence

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from ..compat.version import keras
from .base import Buffer, Device, Tensor


class _Ref(Buffer):
    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        with jax.core.eval_context():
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

    def buffer(self, shape: Sequence[int], dtype: str) -> Buffer:
        if not hasattr(jax, "new_ref"):
            raise RuntimeError(f"A buffer on the device needs JAX 0.8, not {jax.__version__}.")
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

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def why_unobservable(self, model: Any) -> str | None:
        if not hasattr(jax, "new_ref"):
            return f"that needs JAX 0.8 or later, and this is {jax.__version__}"
        if getattr(keras.config, "is_nnx_enabled", bool)():
            return "Flax NNX is enabled"
        return None

    def scope(self) -> Any:
        if hasattr(jax.extend.core, "get_opaque_trace_state"):
            return jax.extend.core.get_opaque_trace_state()
        return jax.core.get_opaque_trace_state()

    def split_result(self, result: Any) -> tuple[Any, Any]:
        logs, state = result
        return logs, state

    def join_result(self, logs: Any, rest: Any) -> Any:
        return logs, rest

    def accelerators(self) -> list[str]:
        return [each.device_kind for each in jax.local_devices() if each.platform != "cpu"]

    def peak_memory_bytes(self) -> int | None:
        stats = (each.memory_stats() for each in jax.local_devices() if each.platform != "cpu")
        peaks = (stat.get("peak_bytes_in_use") for stat in stats if stat)
        return max((int(peak) for peak in peaks if peak is not None), default=None)
