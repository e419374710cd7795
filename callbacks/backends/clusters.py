"""Which cluster a model is trained in: tf.distribute's workers, poprun's instances, or none."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ..core.cluster import ALONE, Cluster


def cluster_of(model: Any) -> Cluster:
    strategy = getattr(model, "distribute_strategy", None)
    return popdist_cluster() or cluster_of_strategy(strategy)


def cluster_of_strategy(strategy: Any) -> Cluster:
    if getattr(getattr(strategy, "extended", None), "_num_workers", 1) <= 1:
        return ALONE
    from .tensorflow import StrategyCluster

    # Kept on the strategy, since each of its functions costs a trace and a meeting of the workers.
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
