"""The processes of `jax.distributed` over which a Keras distribution lays its mesh."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from ..compat.version import keras
from ..core.cluster import Cluster, padded


class JaxCluster(Cluster):
    """Sums over one CPU device of each process, so that a sum never queues behind training."""

    reduces_logs = counts_all_samples = has_own_state = True

    def __init__(self) -> None:
        super().__init__(jax.process_index(), jax.process_count())

    @functools.cached_property
    def _mesh(self) -> Any:
        try:
            devices = jax.devices("cpu")
        except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
            devices = []
        if len({each.process_index for each in devices}) < self.size:
            devices = jax.devices()
        one_each = {each.process_index: each for each in reversed(devices)}
        return jax.sharding.Mesh([one_each[rank] for rank in range(self.size)], ("workers",))

    @functools.cached_property
    def _add(self) -> Any:
        return jax.jit(lambda rows: rows.sum(0), out_shardings=self._sharding())

    def _sharding(self, *axes: str) -> Any:
        return jax.sharding.NamedSharding(self._mesh, jax.sharding.PartitionSpec(*axes))

    def _sum(self, vector: Any) -> Any:
        row = padded(vector)[None]
        try:
            with jax.enable_x64(True):
                # On a TPU pod, a process has one index among the TPUs and another among the CPUs.
                own = jax.device_put(row, self._mesh.local_devices[0])
                shape, sharding = (self.size, row.size), self._sharding("workers")
                total = self._add(jax.make_array_from_single_device_arrays(shape, sharding, [own]))
                return np.asarray(total.addressable_data(0))[: len(vector)]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise self.lost("has died, or cannot be reached") from error


def jax_cluster() -> Cluster | None:
    """Return the cluster, or None if each process trains by itself."""
    distribution = keras.distribution.distribution()
    if distribution is None or not jax.distributed.is_initialized():
        return None
    processes = {each.process_index for each in distribution.device_mesh.backend_mesh.devices.flat}
    return _the_cluster() if len(processes) == jax.process_count() > 1 else None


@functools.lru_cache(maxsize=None)
def _the_cluster() -> Cluster:
    return JaxCluster()
