"""Loading one checkpoint's weights, without its optimizer: to start from, or to serve."""

from __future__ import annotations

import json
from pathlib import Path

import keras

from ...callbacks.checkpoint.format import verify
from ...callbacks.compat.layers import all_layers
from ...callbacks.compat.saving import saved_layers
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ...callbacks.storage.run_directory import RunDirectory
from ..models.editing.freezing import HEAD, groups_of
from .folders import checkpoint_named
from .weights import Store, Weights, WeightsLoader


def load_whole(model: keras.Model, path: Path) -> None:
    loader = WeightsLoader(model)
    _put(loader, _read(loader, path))


def find_initial(source: str) -> Path:
    """Return the file that `initial_checkpoint` means: itself, or a run's best checkpoint."""
    if RunDirectory(source).holds_run:
        return checkpoint_named(RunDirectory(source), "best")
    if not Path(source).is_file():
        raise BadInputError(f"initial_checkpoint is {source}, which is neither a file nor a run.")
    return Path(source)


def load_initial(model: keras.Model, path: Path, class_names: list[str]) -> None:
    """Load another run's weights. If it had other classes, the last layer stays new."""
    loader = WeightsLoader(model)
    weights, last = _read(loader, path), all_layers(groups_of(model)[HEAD][-1])[-1]
    for name, layer in saved_layers(model).items() if weights.stores else ():
        own: Store = {}
        if layer is last and weights.stores is not None:
            layer.save_own_variables(own)
            widths = [store["0"].shape[-1] for store in (own, weights.stores[name])]
            if widths[0] != widths[1] or _classes_of(path) not in (None, class_names):
                logger.warning("fitrig: %s has other classes, so %r starts anew.", path, last.name)
                weights.stores[name] = {key: value.numpy() for key, value in own.items()}
    _put(loader, weights)


def _read(loader: WeightsLoader, path: Path) -> Weights:
    if path.suffix == ".h5":
        verify(path)
    return loader.read(path)


def _put(loader: WeightsLoader, weights: Weights) -> None:
    try:
        loader.put(weights)
    except (OSError, ValueError) as error:
        problem = " ".join(str(error).split())[:300]
        raise BadInputError(f"{weights.path} does not fit the model: {problem}") from None


def _classes_of(checkpoint: Path) -> list[str] | None:
    files = (RunDirectory(folder).class_names for folder in checkpoint.parents[1:3])
    return next((json.loads(file.read_text("utf-8")) for file in files if file.exists()), None)
