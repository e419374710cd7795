"""Importing TensorFlow quietly, the extras without telemetry, and the user's own functions."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from ...callbacks.core.errors import BadInputError, did_you_mean
from ...callbacks.core.installation import needs_extra

# A variable that the user has set stays as it is, even when it is empty.
_NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def start_tensorflow(threads: int | None = None) -> None:
    """Import Keras on TensorFlow. Set TF_CPP_MIN_LOG_LEVEL=0 to see what TensorFlow says.

    Args:
        threads: Among how many threads to divide an operation. Another number adds up sums in
            another order, so a resumed run must keep it.
    """
    if importlib.util.find_spec("tensorflow") is None:
        raise needs_extra("This command or function runs on TensorFlow, and so", "harness")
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
    """Pause the garbage collector during an import.

    What the import makes all stays, and searching it for garbage takes seconds.
    """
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


def import_extra(module: str, extra: str, who: str) -> Any:
    """Return a module, or say which extra `who` needs."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(module)
    except (ImportError, AttributeError) as error:  # keras-hub on another Keras fails either way.
        raise needs_extra(who, extra, f"{module} cannot be imported: {error}") from None


def import_function(name: str, key: str) -> Callable[..., Any]:
    """Return the function in `module:function`, looking in the working directory too."""
    module_name, _, function_name = name.rpartition(":")
    module_name = module_name.removesuffix(".py").replace("/", ".").lstrip(".")
    if not module_name:
        raise BadInputError(f"{key} must look like module:function, not {name!r}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise BadInputError(
            f"{key} is {name!r}, but there is no module {error.name!r}, installed or in "
            f"{os.getcwd()}."
        ) from None
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        raise BadInputError(
            f"{key} is {name!r}, but {module_name} has no function {function_name!r}."
            + did_you_mean(function_name, dir(module))
        )
    return function
