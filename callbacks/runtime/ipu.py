"""What differs on Graphcore's IPUs."""

from __future__ import annotations

from ..core.cluster import Cluster


def popdist_cluster() -> Cluster | None:
    """Return the cluster of poprun's instances, or None outside one."""
    return None
