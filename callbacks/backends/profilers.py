"""Each back end's own profiler."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Iterator

from ..compat.version import BACKEND


@contextlib.contextmanager
def tracing_into(folder: Path) -> Iterator[None]:
    """Trace what the host and the devices do in a block, and write the trace into a folder."""
    if BACKEND == "jax":
        import jax

        with jax.profiler.trace(folder, create_perfetto_trace=True):
            yield
    elif BACKEND == "torch":
        import torch

        with torch.profiler.profile() as profile:
            yield
        profile.export_chrome_trace(str(folder / "steps.pt.trace.json.gz"))
    else:
        import tensorflow as tf

        with tf.profiler.experimental.Profile(str(folder)):
            yield
