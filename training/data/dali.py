"""Decoding and resizing with NVIDIA DALI.

DALI is handed the samples of each batch, and never chooses them: its own readers count epochs by
how often they are drained. So order, labels, shards, last batches and resume are as without it.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types

from ...callbacks.core.errors import BadInputError
from .stores import Store


class DaliReader:
    """Decodes and resizes the images at some positions of a store, and gives them as a batch."""

    def __init__(self, store: Store, batch_size: int, threads: int, device: str) -> None:
        self._store = store
        self._settings = {"batch_size": batch_size, "num_threads": threads}
        self._on_gpu = device == "gpu"
        self._lock = threading.Lock()
        try:
            self._pipeline = self._build()
        except (RuntimeError, ValueError) as error:
            problem = next(filter(None, reversed(str(error).strip().splitlines())), "")
            raise BadInputError(f"DALI cannot start on the {device}: {problem}") from None

    def __call__(self, positions: NDArray[Any]) -> NDArray[Any]:
        store = self._store
        raws = [store.raw(position) for position in positions.tolist()]
        files = ((raw, at) for raw, at in zip(raws, positions, strict=True) if type(raw) is bytes)
        if not all(store.format.suits_any_decoder(raw, store.name(at)) for raw, at in files):
            return store.read_batch(positions)
        samples = [np.frombuffer(r, np.uint8) if isinstance(r, bytes) else r for r in raws]
        with self._lock:
            try:
                self._pipeline.feed_input("samples", [np.ascontiguousarray(s) for s in samples])
                (batch,) = self._pipeline.run()
                return np.array((batch.as_cpu() if self._on_gpu else batch).as_array())
            except (RuntimeError, TypeError, ValueError):
                self._pipeline = self._build()  # It cannot be used after an error.
        # DALI does not say which sample was wrong, and lacks some formats, such as GIF.
        return self._store.read_batch(positions)

    def _build(self) -> Any:
        # tf.data already runs this ahead of training, so each batch is run as it is asked for.
        pipeline = Pipeline(
            **self._settings, device_id=0 if self._on_gpu else None, prefetch_queue_depth=1
        )
        image_format, first = self._store.format, self._store.first
        with pipeline:
            batch = fn.external_source(name="samples", layout=self._layout())
            if isinstance(self._store.raw(0), bytes):
                colours = types.GRAY if first.shape[-1] == 1 else types.RGB
                place = "mixed" if self._on_gpu else "cpu"
                batch = fn.decoders.image(batch, device=place, output_type=colours)
            elif self._on_gpu:
                batch = batch.gpu()
            if image_format.size is not None and first.ndim == 3:
                mode = "not_smaller" if image_format.crops else "stretch"
                batch = fn.resize(batch, size=image_format.size, mode=mode)
                batch = fn.crop(batch, crop=image_format.size)
            pipeline.set_outputs(batch)
        pipeline.build()
        return pipeline

    def _layout(self) -> str:
        raw = self._store.raw(0)
        return "HWC" if not isinstance(raw, bytes) and raw.ndim == 3 else ""
