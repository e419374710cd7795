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

from ...callbacks.core.errors import BadInputError
from .feed import Feed
from .readers import Reader
from .splits import SampleSet, in_batches, shuffled
from .tokens import Tokens
from .transforms import augmented, draw_mix, normalized

_PREFETCHED_BATCHES = 8
# Texts are sorted by length within this many batches: little padding, and still a random order.
_BATCHES_SORTED_TOGETHER = 50


class Shard(NamedTuple):
    """One worker's share: every `total`-th sample of each batch, from the one at `number`."""

    number: int = 0
    total: int = 1


WHOLE = Shard()


@dataclass(frozen=True)
class BatchOrder:
    """Each epoch is every sample once, in an order of its own.

    What is left for its last batch is trained on as it is (`partial`), is left out (`drop`), or is
    filled up from the epoch's start (`fill`). With `lengths`, a batch has samples of like length.
    With `copies`, a batch too short to give each shard a sample goes whole to all of them.
    """

    count: int
    batch_size: int
    seed: int
    shuffle: bool = True
    last_batch: str = "partial"
    lengths: NDArray[Any] | None = None
    copies: bool = False

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.count, self.batch_size)
        return whole + bool(rest and self.last_batch != "drop")

    def indices_of(self, steps_done: int) -> NDArray[Any]:
        epoch, done = divmod(steps_done, self.steps_per_epoch)
        return self._order(epoch)[done * self.batch_size :][: self.batch_size]

    def real_samples(self, steps_done: tf.Tensor) -> tf.Tensor:
        """Return how many of a batch's samples, from its first on, are not filling."""
        before = steps_done % self.steps_per_epoch * self.batch_size
        return tf.minimum(self.count - before, self.batch_size)

    def places(self, steps_done: tf.Tensor, shard: Shard) -> tuple[tf.Tensor, tf.Tensor]:
        """Return where in a batch a shard's samples are, and whether each of them counts."""
        real = self.real_samples(steps_done)
        size = np.int64(self.batch_size) if self.last_batch == "fill" else real
        is_copied = size < (shard.total if self.copies else 0)
        first = tf.minimum(tf.where(is_copied, np.int64(0), shard.number), size)
        places = tf.range(first, size, tf.where(is_copied, np.int64(1), shard.total))
        return places, (places < real) & (~is_copied | (shard.number == 0))

    def dataset(
        self,
        fetch: Callable[[tf.Tensor, tf.Tensor], Any],
        steps_done: int,
        shard: Shard = WHOLE,
        parallel_calls: int | None = None,
    ) -> tf.data.Dataset:
        """Return the endless batches after `steps_done`, each as `fetch(steps before, indices)`."""
        first_epoch, first_batch = divmod(steps_done, self.steps_per_epoch)
        size = self.batch_size

        def epoch_batches(epoch: tf.Tensor) -> tf.data.Dataset:
            order = tf.numpy_function(self._order, [epoch], tf.int64, stateful=False)
            order.set_shape([None])
            start = tf.where(epoch == first_epoch, np.int64(first_batch * size), 0)
            starts = tf.data.Dataset.range(start, self.steps_per_epoch * size, size)
            if shard.total == 1:
                return starts.map(lambda at: order[at : at + size])
            return starts.map(lambda at: tf.gather(order, at + self.places(at // size, shard)[0]))

        epochs = tf.data.Dataset.range(first_epoch, np.iinfo(np.int64).max)
        numbered = epochs.flat_map(epoch_batches).enumerate(steps_done)
        return untuned(numbered.map(fetch, parallel_calls).prefetch(_PREFETCHED_BATCHES))

    def _order(self, epoch: int) -> NDArray[Any]:
        order = shuffled(self.count, self.seed, int(epoch)) if self.shuffle else range(self.count)
        if self.lengths is not None:
            order = self._grouped(np.asarray(order), self.lengths, int(epoch))
        filled = self.last_batch == "fill"
        length = self.steps_per_epoch * self.batch_size if filled else self.count
        return np.resize(np.asarray(order, np.int64), length)

    def _grouped(self, order: NDArray[Any], lengths: NDArray[Any], epoch: int) -> NDArray[Any]:
        whole, rest = np.split(order, [self.count - self.count % self.batch_size])
        pools = np.arange(len(whole)) // (_BATCHES_SORTED_TOGETHER * self.batch_size)
        batches = whole[np.lexsort((lengths[whole], pools))].reshape(-1, self.batch_size)
        return np.concatenate([batches[shuffled(len(batches), self.seed, epoch, 1)].ravel(), rest])


@dataclass(frozen=True)
class TrainingBatches:
    """The harness's training samples, shuffled and augmented.

    Attributes:
        with_extras: Whether a batch has a third part for fitrig's own step: `real`, which is 0 for
            a sample that is filling or a copy, and the draws for any mixing.
    """

    samples: SampleSet
    batch_size: int
    seed: int
    feed: Feed = field(default_factory=Feed)
    with_extras: bool = False

    def __post_init__(self) -> None:
        if not self.steps_per_epoch:
            raise BadInputError(
                f"With data.last_batch drop, {len(self.samples)} samples make no batch of "
                f"{self.batch_size}."
            )

    @property
    def steps_per_epoch(self) -> int:
        return self._order.steps_per_epoch

    def indices_of(self, steps_done: int, replicas: int = 1) -> NDArray[Any]:
        """Return the samples of the batch that follows some steps, one replica after the other."""
        indices = self._order.indices_of(steps_done)
        return np.concatenate([indices[replica::replicas] for replica in range(replicas)])

    def samples_in(self, steps: int) -> int:
        """Return how many samples the first steps train on. Filling does not count."""
        epochs, rest = divmod(steps, self.steps_per_epoch)
        each = min(len(self.samples), self.steps_per_epoch * self.batch_size)
        return epochs * each + rest * self.batch_size

    def dataset(self, steps_done: int = 0, shard: Shard = WHOLE) -> tf.data.Dataset:
        """Return the endless batches that follow the first `steps_done`."""
        read, augment = Reader(self.samples, self.feed, self.batch_size), self.feed.augment

        def fetch(step: tf.Tensor, indices: tf.Tensor) -> tuple[Any, ...]:
            x, y = read(indices)
            seed = tf.stack([np.int64(self.seed), step])
            places, counts = self._order.places(step, shard)
            if augment.flip or augment.crop:
                # Drawn for the whole batch, so that a sample is changed alike on any shard.
                draws = tf.random.stateless_uniform((self.batch_size, 3), seed)
                x = augmented(x, tf.gather(draws, places), augment)
            x = _as_it_travels(x, self.feed)
            if not self.with_extras:
                return x, y
            extras = {"real": tf.cast(counts, tf.float32)}
            return x, y, {**extras, **({"mix": draw_mix(seed, augment)} if augment.mixes else {})}

        batches = self._order.dataset(fetch, steps_done, shard, read.parallel_calls)
        if self.feed.last_batch == "partial":
            return batches
        size = len(range(shard.number, self.batch_size, shard.total))
        return batches.map(lambda x, *rest: (tf.ensure_shape(x, [size, *x.shape[1:]]), *rest))

    def for_strategy(self, strategy: tf.distribute.Strategy, steps_done: int) -> Any:
        """Return `dataset`, of which each replica reads its share and nothing else.

        The next batch is copied to the device while this one trains. A strategy sees to that.
        """
        replicas = strategy.num_replicas_in_sync
        if replicas == 1:
            gpus = tf.config.list_logical_devices("GPU")
            batches = self.dataset(steps_done)
            return on_device(batches, gpus[0].name) if gpus else batches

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
        lengths = self.samples.buckets if isinstance(self.samples, Tokens) else None
        count, last = len(self.samples), self.feed.last_batch
        return BatchOrder(count, self.batch_size, self.seed, True, last, lengths, self.with_extras)


def evaluation_batches(
    samples: SampleSet, batch_size: int, shard: Shard = WHOLE, feed: Feed | None = None
) -> tf.data.Dataset:
    """Return every sample exactly once. The last batch is short, never filled or dropped."""
    feed = feed or Feed()
    read = Reader(samples, feed, batch_size)
    groups = in_batches(samples, np.arange(shard.number, len(samples), shard.total), batch_size)
    indices, ends = tf.constant(np.concatenate(groups)), np.cumsum([0, *map(len, groups)])
    spans = tf.data.Dataset.from_tensor_slices((ends[:-1], ends[1:]))
    batches = spans.map(lambda start, end: read(indices[start:end]), read.parallel_calls)
    batches = batches.map(lambda x, y: (_as_it_travels(x, feed), y))
    return untuned(batches.prefetch(_PREFETCHED_BATCHES))


def untuned(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Turn off tf.data's autotuner, for a pipeline that leaves it nothing to choose.

    On a busy machine its thread can miss the call to stop. Whoever drops the iterator then waits
    for about as long as the iterator has lived, and up to a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return batches.with_options(options)


def on_device(batches: tf.data.Dataset, device: str) -> tf.data.Dataset:
    return batches.apply(tf.data.experimental.prefetch_to_device(device, buffer_size=2))


def _as_it_travels(x: tf.Tensor, feed: Feed) -> tf.Tensor:
    is_done_here = feed.normalize.place == "host" and x.dtype != tf.int32  # Not token ids.
    return normalized(x, feed.normalize, x.dtype == tf.uint8) if is_done_here else x
