"""Which cluster a model is trained in: that of its back end's engine, poprun's, or none."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ..compat.version import BACKEND, KERAS_VERSION
from ..core.cluster import ALONE, Cluster


def cluster_of(model: Any) -> Cluster:
    if BACKEND == "jax":
        from .jax_cluster import jax_cluster

        cluster = jax_cluster()
    elif BACKEND == "torch":
        from .torch_cluster import torch_cluster

        cluster = torch_cluster(model)
    else:
        cluster = None
    strategy = getattr(model, "distribute_strategy", None)
    return cluster or popdist_cluster() or cluster_of_strategy(strategy)


def why_alone() -> str | None:
    """Return why a model that has no cluster trains alone, if its process is one of several."""
    if BACKEND != "torch":
        return None
    from .torch_cluster import is_one_of_several

    if not is_one_of_several():
        return None
    return (
        f"Keras {KERAS_VERSION} does not wrap a model in DDP, so each process trains one of its "
        "own, and needs a run_dir of its own. To train one together, use Keras 3.16 or later."
    )


def cluster_of_strategy(strategy: Any) -> Cluster:
    if getattr(getattr(strategy, "extended", None), "_num_workers", 1) <= 1:
        return ALONE
    from .tensorflow import StrategyCluster

    # Kept on the strategy, since each of its functions costs a trace and a collective.
    if "_fitrig_cluster" not in vars(strategy):
        strategy._fitrig_cluster = StrategyCluster(strategy)
    cluster: Cluster = strategy._fitrig_cluster
    return cluster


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
    from .ipu import PopdistCluster

    return PopdistCluster(int(popdist.getInstanceIndex()), size)
