"""How Keras saves and loads weights: the layout of its file, and the file itself."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import tempfile
import threading
from pathlib import Path
from typing import IO, Any, Iterator, NamedTuple

import h5py

from ..core.messages import Notices
from ..core.process import at_fork
from .layers import all_layers
from .optimizers import all_optimizers, parts_of
from .patches import Patches
from .version import IS_KERAS_2, KERAS_VERSION, WEIGHTS_SUFFIX, keras

_one_thread = threading.RLock()
_notices = Notices()


class StockLayout(NamedTuple):
    """The groups of a weights file with their attributes, and its datasets with their sources."""

    groups: dict[str, dict[str, Any]]
    datasets: dict[str, Any]


def stock_layout(model: Any) -> StockLayout | None:
    """Return what Keras 3's `save_weights` would write, and where, without writing or copying it.

    A source is a variable, or a value that its layer has just computed. If Keras's private saving
    code is not as expected, this warns and returns None.
    """
    try:
        return _record_layout(model)
    except (AttributeError, ImportError, TypeError) as error:
        _notices.warn(
            "layout",
            f"Keras {KERAS_VERSION} saves weights in a way that fitrig does not know ({error}). "
            "Checkpoints go through save_weights and load_weights, and so are slower and larger.",
        )
        return None


def _record_layout(model: Any) -> StockLayout:
    from keras.src.saving import saving_lib

    layout = StockLayout({}, {})

    class Recorder(saving_lib.H5IOStore):  # type: ignore[misc]
        def __init__(self) -> None:
            self.folder = ""

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: dict[str, Any] | None = None) -> Recorder:
            self.folder = f"{path}/vars".lstrip("/")
            if metadata:
                layout.groups[self.folder] = metadata
            return self

        def __setitem__(self, key: str, value: Any) -> None:
            layout.datasets[f"{self.folder}/{key}"] = value

    with Patches() as patches:
        for optimizer in _stock_optimizers(model):
            # Unlike a layer, an optimizer would hand over copies.
            patches.set(optimizer, "save_own_variables", _by_reference(optimizer))
        saving_lib._save_state(model, Recorder(), None, "", set())
    return layout


def saved_layers(model: Any) -> dict[str, Any]:
    """Return each layer that saves anything, by the group of the file in which it does.

    Where `stock_layout` cannot tell, the groups get names that no file has.
    """
    found = {}

    def saves_anything(layer: Any) -> bool:
        own: dict[str, Any] = {}
        type(layer).save_own_variables(layer, own)
        return bool(own)

    def note(layer: Any, store: Any) -> None:
        found[store.folder] = layer

    layers = [layer for layer in all_layers(model) if saves_anything(layer)]
    with Patches() as patches:
        for layer in layers:
            patches.set(layer, "save_own_variables", functools.partial(note, layer))
        is_known = stock_layout(model) is not None
    return found if is_known else {f"unknown/{i}": layer for i, layer in enumerate(layers)}


def _stock_optimizers(model: Any) -> list[Any]:
    base = keras.optimizers.Optimizer
    found = {id(e): e for held in all_optimizers(model) for e in parts_of(held)}.values()
    return [each for each in found if type(each).save_own_variables is base.save_own_variables]


def _by_reference(optimizer: Any) -> Any:
    def save_own_variables(store: Any) -> None:
        for position, variable in enumerate(optimizer.variables):
            store[str(position)] = variable

    return save_own_variables


def load_weights_from(model: Any, path: Path, raw: IO[bytes]) -> None:
    """Call `model.load_weights`, which reads `raw` where it would read the file at `path`."""
    with _standing_in(raw, path), _as_built(model):
        model.load_weights(str(path))


def saved_weights(model: Any) -> memoryview:
    """Return the bytes that `model.save_weights` would write."""
    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{WEIGHTS_SUFFIX}")
        with _standing_in(content, path), _as_built(model):
            model.save_weights(str(path))
        # A model's own `save_weights` may have written the file without h5py.
        return content.getbuffer() or memoryview(path.read_bytes())


def _as_built(model: Any) -> Patches:
    """Keras never marks a model as built whose step calls only its parts, as a GAN's does."""
    patches = Patches()
    if not model.built and (IS_KERAS_2 or model.weights):
        patches.set(model, "built", True)
    return patches


@contextlib.contextmanager
def _standing_in(raw: IO[bytes], path: Path) -> Iterator[None]:
    """Give Keras, which takes only a name, an open file when it asks h5py for that name."""

    with _one_thread, contextlib.ExitStack() as closers:

        class File(h5py.File):  # type: ignore[misc]
            def __init__(self, name: Any, *arguments: Any, **options: Any) -> None:
                is_ours = isinstance(name, (str, os.PathLike)) and Path(name) == path
                super().__init__(raw if is_ours else name, *arguments, **options)
                if is_ours:
                    closers.callback(self.close)  # After an error, Keras leaves it open.

        closers.callback(setattr, h5py, "File", h5py.File)
        h5py.File = File
        yield


def _unlock_in_child() -> None:
    global _one_thread
    _one_thread = threading.RLock()


at_fork(_unlock_in_child)
