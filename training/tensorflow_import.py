"""Starting TensorFlow without its start-up noise."""

from __future__ import annotations

import contextlib
import gc
import os
import platform
import sys
import tempfile
from collections.abc import Iterator


def start_tensorflow(threads: int | None = None) -> None:
    """Import Keras on TensorFlow. Set TF_CPP_MIN_LOG_LEVEL=0 to see what TensorFlow says.

    Args:
        threads: Among how many threads to divide an operation. Another number adds up sums in
            another order, so a resumed run must keep it.
    """
    _import_quietly()
    if threads is not None:
        import tensorflow as tf

        # It is too late in a process that has used TensorFlow already. A resume then says so.
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(threads)


def _import_quietly() -> None:
    if "keras" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow leaves oneDNN off on some processors on which convolutions gain from it.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
    with _stderr_held_back() if quiet else contextlib.nullcontext(), _collector_paused():
        import keras  # noqa: F401
        import tensorflow as tf

        tf.config.list_physical_devices()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """What the import makes all stays, and searching it for garbage takes seconds."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _stderr_held_back() -> Iterator[None]:
    """Keep what C++ prints before its log level is set, and show it only after an error."""
    sys.stderr.flush()
    real = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(real, held.read())
            raise
        finally:
            os.dup2(real, 2)
            os.close(real)
