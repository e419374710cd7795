"""The features of a frozen backbone, computed once for training and once for validation."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...callbacks.callback import Controller
from ...callbacks.storage.files import replacing
from ..config.schema import Config
from ..data.batches import evaluation_batches
from ..data.feed import Augment
from ..data.splits import Samples, Splits, in_batches
from ..data.transforms import normalized
from ..evaluation.held_out import HeldOut
from ..models.architectures.backbone import BackboneConfig
from ..models.features import FrozenBackbone

_MOST_BYTES = 2**31

Track = Callable[[Sequence[Any]], Iterable[Any]]


class FeatureCache:
    def __init__(self, backbone: FrozenBackbone, data: Splits, batch_size: int) -> None:
        self._backbone, self._data, self._batch_size = backbone, data, batch_size
        self._held_out: dict[HeldOut, tuple[str, HeldOut]] = {}
        backbone.let_model_take_features()

    @classmethod
    def of(cls, model: keras.Model, config: Config, data: Splits) -> FeatureCache | None:
        """Return None where the features would not stay the same, or would take over 2 GiB."""
        wanted = isinstance(config.model, BackboneConfig) and config.model.cache_features
        is_plain = not config.model.pipeline_splits and not config.compression.quantization
        if not wanted or not is_plain or data.feed.augment != Augment():
            return None
        backbone = FrozenBackbone.of(model)
        if backbone is None or 4 * backbone.width * len(data.train) > _MOST_BYTES:
            return None
        return cls(backbone, data, config.batch_size)

    def training_samples(self, folder: Path, writes: bool, track: Track) -> Samples:
        """Return the training set as features. A resume finds them in the folder."""
        samples = self._data.train
        path = folder / f"features_{self._backbone.checksum()}_{samples.fingerprint[:8]}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):
            return Samples(np.load(path), samples.y)
        groups = in_batches(samples, np.arange(len(samples)), self._batch_size)
        batches = evaluation_batches(samples, self._batch_size, feed=self._data.feed)
        features = self._features(x for _, (x, _) in zip(track(groups), batches, strict=True))
        features = features[np.argsort(np.concatenate(groups))]
        if writes:
            with replacing(path) as partial:
                np.save(partial, features)
        return Samples(features, samples.y)

    def held_out(self, data: HeldOut, check_for_signal: Callable[[], None]) -> HeldOut:
        """Return a set as the features that the backbone's present weights give."""
        checksum = self._backbone.checksum()
        if self._held_out.get(data, ("",))[0] != checksum:
            labels = []

            def inputs() -> Iterable[Any]:
                for _, (x, y) in zip(range(data.steps), data.open(), strict=False):
                    check_for_signal()
                    labels.append(y)
                    yield x

            pairs = self._features(inputs()), np.concatenate(labels)
            batches = tf.data.Dataset.from_tensor_slices(pairs).batch(self._batch_size)
            self._held_out[data] = checksum, HeldOut(batches)
        return self._held_out[data][1]

    def _features(self, batches: Iterable[Any]) -> Any:
        scaling = self._data.feed.normalize
        if scaling.place == "host":
            return self._backbone.features(batches, lambda x: x)
        return self._backbone.features(
            batches, lambda x: normalized(x, scaling, x.dtype == tf.uint8)
        )


class HeadStartCallback(Controller):
    """Adds the time that computing the features took to the run's training time."""

    def __init__(self) -> None:
        super().__init__()
        self._made = time.perf_counter()

    def before_begin(self, loop: Any) -> None:
        self._progress, self._seconds = loop.progress, time.perf_counter() - self._made

    def before_training(self) -> None:
        if not self._progress.step:
            self._progress.seconds += self._seconds
