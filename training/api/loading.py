"""Opening a run or an export, to use its model."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...callbacks.buckets.run import run_directory
from ...callbacks.core.errors import BadInputError
from ...callbacks.storage.ownership import EXPORT_MANIFEST
from ..config.schema import Config
from ..data.signature import Signature
from ..data.splits import Splits
from ..evaluation.folders import Options, checkpoint_named
from ..process.imports import start_tensorflow
from ..run.resuming import config_of_run
from ..serving.formats import Runner, format_named
from ..serving.predictor import Predictor

if TYPE_CHECKING:
    import keras

FORMAT_VERSION = 1


class Loaded(NamedTuple):
    runner: Runner
    signature: Signature


def load_predictor(
    path: str | os.PathLike[str], *, checkpoint: str | None = None, storage_options: Options = None
) -> Predictor:
    """Return the classifier in a run directory or in an export's folder.

        load_predictor("runs/mine/export/onnx").predict(["A fine film."])

    An ONNX or OpenVINO export is run without TensorFlow.

    Args:
        path: A run of `fitrig train`, or a folder that `export` wrote.
        checkpoint: For a run: `best`, which is the default, `last`, or a file's name.
        storage_options: For a run at a URL, what fsspec needs to open it.

    Raises:
        ValueError: If the folder is neither.
    """
    return Predictor(*load(path, checkpoint, storage_options))


def load(
    path: str | os.PathLike[str], checkpoint: str | None = None, storage_options: Options = None
) -> Loaded:
    folder = Path(path).expanduser()
    if is_export(folder):
        if checkpoint is not None:
            raise BadInputError(f"{path} is an export, which has no checkpoints to choose from.")
        return load_export(folder)
    directory = run_directory(path, storage_options)
    if not directory.holds_run:
        raise BadInputError(
            f"{directory.name} is neither a run nor an export: "
            f"it has no summary.json or {EXPORT_MANIFEST}."
        )
    config = config_of_run(directory)
    signature = Signature.read(directory.assets)
    network = network_of(
        config, signature, directory.fetch(checkpoint_named(directory, checkpoint or "best"))
    )
    return served(network, config, signature)


def is_export(folder: Path) -> bool:
    return (folder / EXPORT_MANIFEST).is_file()


def load_export(folder: Path) -> Loaded:
    try:
        manifest = json.loads((folder / EXPORT_MANIFEST).read_text("utf-8"))
        version, name = manifest["format_version"], manifest["format"]
    except (KeyError, TypeError, ValueError) as error:
        raise BadInputError(f"Cannot read {folder / EXPORT_MANIFEST}: {error}.") from None
    if version > FORMAT_VERSION:
        raise BadInputError(f"{folder} has export format {version}. Upgrade fitrig.")
    if manifest.get("of_a_script"):
        raise BadInputError(
            f"{folder} is a script's model, of whose inputs and classes nothing is known. Load its "
            "model.keras with keras.saving.load_model."
        )
    if name in ("keras", "saved_model"):
        start_tensorflow()
    return Loaded(format_named(name).load(folder), Signature.read(folder))


def network_of(config: Config, signature: Signature, checkpoint: Path) -> keras.Model:
    """Return a checkpoint's model in float32, whatever precision it was trained in."""
    start_tensorflow()
    from ..run.networks import trained_network

    return trained_network(_in_float32(config), signature, checkpoint)


def untrained(config: Config, data: Splits) -> Loaded:
    """Return the model that training would begin with."""
    start_tensorflow()
    from ..run.networks import first_network

    return served(first_network(_in_float32(config), data), config, data.signature)


def served(network: keras.Model, config: Config, signature: Signature) -> Loaded:
    from ..serving.formats.tracing import runner_of
    from ..serving.wrapping import with_preprocessing

    model = with_preprocessing(network, signature, config.data.normalize)
    return Loaded(runner_of(model), signature)


def _in_float32(config: Config) -> Config:
    return config.model_copy(update={"precision": "float32"})
