"""The processes of `torch.distributed`, such as `torchrun` starts."""

from __future__ import annotations

import datetime
import functools
import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..compat.version import WRAPS_IN_DDP, keras
from ..core.cluster import Cluster

# Keras's wrapping in DDP has just brought the workers together.
_SECONDS_AFTER_WRAPPING = 20.0
_SECONDS_BETWEEN_LOOKS = 0.02


class TorchCluster(Cluster):
    """Sums in a Gloo group of its own, on the CPU, so that a sum never queues behind training."""

    reduces_logs = WRAPS_IN_DDP
    has_own_state = has_own_variables = True

    def __init__(self) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size())
        self._all_take_part: bool | None = None

    def all_take_part(self) -> bool:
        """Ask through the job's store, since a script may give its callbacks to one rank only."""
        if self._all_take_part is None:
            store = dist.distributed_c10d._get_default_store()  # PyTorch 2.6 has no public way.
            key = f"fitrig/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            most = _SECONDS_AFTER_WRAPPING if WRAPS_IN_DDP else self.timeout_seconds
            deadline = time.monotonic() + min(most, self.timeout_seconds)
            present = store.add(key, 1)
            while present < self.size and time.monotonic() < deadline:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                present = store.add(key, 0)
            # The first to answer does so for all.
            answer = store.compare_set(f"{key}/answer", "", str(present == self.size))
            self._all_take_part = answer == b"True"
        return self._all_take_part

    @functools.cached_property
    def _group(self) -> Any:
        # The watchdog, which says more, comes first.
        timeout = datetime.timedelta(seconds=2 * self.timeout_seconds)
        return dist.new_group(backend="gloo", timeout=timeout)

    def _sum(self, vector: Any) -> Any:
        total = torch.tensor(vector, dtype=torch.float64, device="cpu")
        try:
            dist.all_reduce(total, group=self._group)
        except RuntimeError as error:
            raise self.lost("has died, or cannot be reached") from error
        return total.numpy()


def torch_cluster(model: Any) -> Cluster | None:
    """Return the cluster, or None if each process trains by itself."""
    is_joint = is_one_of_several() and not _trains_apart(model)
    return _cluster_of(dist.group.WORLD) if is_joint else None


def is_one_of_several() -> bool:
    """Return whether this process has joined others through `torch.distributed`."""
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def _trains_apart(model: Any) -> bool:
    """Return whether the model is in no wrapper that combines the processes' gradients."""
    if WRAPS_IN_DDP or not isinstance(model, keras.Model):
        return False
    is_stock = type(model).train_step is keras.Model.train_step
    return is_stock and not any(isinstance(m, DistributedDataParallel) for m in model.modules())


@functools.lru_cache(maxsize=1)
def _cluster_of(world: Any) -> Cluster:
    return TorchCluster()
