"""What differs on Graphcore's IPUs, where the Poplar SDK puts a loop of its own in `fit`.

The SDK is recognised by its objects, so nothing of it is imported until it is in use.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from ..core.cluster import Cluster
from ..core.errors import BadInputError
from .call_frames import CallFrame
from .stack import keras


def popdist_cluster() -> Cluster | None:
    """Return the cluster of poprun's instances, or None outside one."""
    # A program cannot take part in poprun's job without having imported popdist.
    popdist = sys.modules.get("popdist")
    return None if popdist is None else _cluster_of(popdist)


@functools.lru_cache(maxsize=None)
def _cluster_of(popdist: Any) -> Cluster | None:
    size = int(popdist.getNumInstances())  # 1 without poprun.
    if size <= 1:
        return None
    from .ipu_cluster import PopdistCluster

    return PopdistCluster(int(popdist.getInstanceIndex()), size)


def runs_on_ipu(model: Any) -> bool:
    """Return whether the model was made under an IPU strategy, which extends its class."""
    return isinstance(model, keras.Model) and hasattr(model, "_get_replication_factor")


def refuse_asynchronous_callbacks(model: Any) -> None:
    """Raise before training starts. The SDK would call the batch hooks on a thread of its own."""
    if getattr(model, "_asynchronous_callbacks", False) is True:
        raise BadInputError(
            "fitrig does not work with the IPU's asynchronous callbacks: their hooks run while the "
            "device is still training, so a checkpoint or a learning rate would not be that of its "
            "step. Call model.set_asynchronous_callbacks(False). To see every step, enqueue its "
            "values to an IPUOutfeedQueue and give that to OutFeedQueueCallback."
        )


def samples_per_step(model: Any, call: CallFrame) -> float | None:
    """Return a step's samples over this process's replicas. The IPU has no short batches."""
    if not runs_on_ipu(model):
        return None
    batch_size = getattr(call.variables.get("data_handler"), "batch_size", None)
    return float(batch_size * model._get_replication_factor()) if batch_size else None
