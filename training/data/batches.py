"""Batches as a function of the seed, the first step and the shard.

No state carries from one batch to the next, so a run can begin at any step for the same cost, and
each worker can take its share of a batch without reading the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from .augmentation import augmented
from .config import Augment
from .splits import Samples, shuffled

_PREFETCHED_BATCHES = 8


class Shard(NamedTuple):
    """One worker's share: every `total`-th sample of each batch, from the one at `number`."""

    number: int = 0
    total: int = 1


WHOLE = Shard()


@dataclass(frozen=True)
class BatchOrder:
    """Each epoch is every sample once, in an order of its own. Its last batch may be short."""

    count: int
    batch_size: int
    seed: int
    shuffle: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.count // self.batch_size)

    def dataset(
        self, fetch: Callable[[tf.Tensor, tf.Tensor], Any], steps_done: int, shard: Shard = WHOLE
    ) -> tf.data.Dataset:
        """Return the endless batches after `steps_done`, each as `fetch(steps before, indices)`."""
        first_epoch, first_batch = divmod(steps_done, self.steps_per_epoch)
        size = self.batch_size

        def epoch_batches(epoch: tf.Tensor) -> tf.data.Dataset:
            order = tf.numpy_function(self._order, [epoch], tf.int64, stateful=False)
            order.set_shape([None])
            start = tf.where(epoch == first_epoch, np.int64(first_batch * size), 0)
            starts = tf.data.Dataset.range(start, self.count, size)
            return starts.map(lambda at: order[at + shard.number : at + size : shard.total])

        epochs = tf.data.Dataset.range(first_epoch, np.iinfo(np.int64).max)
        numbered = epochs.flat_map(epoch_batches).enumerate(steps_done)
        return numbered.map(fetch).prefetch(_PREFETCHED_BATCHES)

    def _order(self, epoch: int) -> NDArray[Any]:
        order = shuffled(self.count, self.seed, int(epoch)) if self.shuffle else range(self.count)
        return np.asarray(order, np.int64)


@dataclass(frozen=True)
class TrainingBatches:
    """The harness's training samples, shuffled and augmented."""

    samples: Samples
    batch_size: int
    seed: int
    augment: Augment = field(default_factory=Augment)

    @property
    def steps_per_epoch(self) -> int:
        return self._order.steps_per_epoch

    def dataset(self, steps_done: int = 0, shard: Shard = WHOLE) -> tf.data.Dataset:
        """Return the endless batches that follow the first `steps_done`."""
        gather = _gatherer(self.samples)

        def fetch(step: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            x, y = gather(indices)
            if self.augment != Augment():
                # Drawn for the whole batch, so that a sample is changed alike on any shard.
                seed = tf.stack([np.int64(self.seed), step])
                draws = tf.random.stateless_uniform((self.batch_size, 3), seed)
                x = augmented(x, draws[shard.number :: shard.total][: tf.size(y)], self.augment)
            return x, y

        return self._order.dataset(fetch, steps_done, shard)

    def for_strategy(self, strategy: tf.distribute.Strategy, steps_done: int) -> Any:
        """Return `dataset`, of which each replica reads its share and nothing else."""
        replicas = strategy.num_replicas_in_sync
        if replicas == 1:
            return self.dataset(steps_done)

        def of_one_worker(worker: tf.distribute.InputContext) -> tf.data.Dataset:
            own = replicas // worker.num_input_pipelines
            shards = [Shard(worker.input_pipeline_id * own + i, replicas) for i in range(own)]
            # The worker's replicas take their batches in turns.
            turns = tf.data.Dataset.range(own).repeat()
            shares = [self.dataset(steps_done, shard) for shard in shards]
            endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
            return tf.data.Dataset.choose_from_datasets(shares, turns).apply(endless)

        return strategy.distribute_datasets_from_function(of_one_worker)

    @property
    def _order(self) -> BatchOrder:
        return BatchOrder(len(self.samples), self.batch_size, self.seed)


def evaluation_batches(samples: Samples, batch_size: int, shard: Shard = WHOLE) -> tf.data.Dataset:
    """Return every sample exactly once. The last batch is short, not padded."""
    indices = tf.data.Dataset.range(shard.number, len(samples), shard.total).batch(batch_size)
    return indices.map(_gatherer(samples)).prefetch(_PREFETCHED_BATCHES)


def _gatherer(samples: Samples) -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
    with tf.device("CPU"):
        x, y = tf.constant(samples.x), tf.constant(samples.y)

    def gather(indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = tf.gather(x, indices)
        if inputs.dtype == tf.uint8:
            inputs = tf.cast(inputs, tf.float32) / 255
        return inputs, tf.gather(y, indices)

    return gather
