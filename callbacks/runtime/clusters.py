"""Which cluster a model is trained in."""

from __future__ import annotations

from typing import Any

from ..core.cluster import ALONE, Cluster
from .ipu import popdist_cluster


def cluster_of(model: Any) -> Cluster:
    strategy = getattr(model, "distribute_strategy", None)
    return popdist_cluster() or cluster_of_strategy(strategy)


def cluster_of_strategy(strategy: Any) -> Cluster:
    if getattr(getattr(strategy, "extended", None), "_num_workers", 1) <= 1:
        return ALONE
    from .cluster_tensorflow import StrategyCluster

    # Kept on the strategy, since each of its functions costs a trace and a meeting of the workers.
    if "_fitrig_cluster" not in vars(strategy):
        strategy._fitrig_cluster = StrategyCluster(strategy)
    cluster: Cluster = strategy._fitrig_cluster
    return cluster
