"""Graphcore's IPUs: the cluster of the instances that poprun has started."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ..core.cluster import Cluster


class PopdistCluster(Cluster):
    """Sums over the instances with the SDK's all-reduce, on the host."""

    reading_metrics_reduces = True

    def _sum(self, vector: Any) -> Any:
        from tensorflow.python.ipu import distributed

        # The SDK cannot reduce float64, and float32 cannot count past 2**24. So each instance puts
        # its numbers' bits, 16 to a float, in a row of its own. Adding the others' zeros is exact.
        pieces = np.ascontiguousarray(vector).view(np.uint16)
        rows = np.zeros((self.size, pieces.size), np.float32)
        rows[self.rank] = pieces
        with tf.device("/device:CPU:0"):
            gathered = distributed.allreduce(tf.constant(rows), tf.distribute.ReduceOp.SUM)
        return np.asarray(gathered).astype(np.uint16).view(np.float64).sum(axis=0)
