"""Exporting a run's model for serving, into a folder that appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...callbacks.buckets.run import run_directory
from ...callbacks.core.errors import BadInputError
from ...callbacks.storage import json_files
from ...callbacks.storage.files import sync, write_text
from ...callbacks.storage.locks import taking_turns
from ...callbacks.storage.ownership import EXPORT_MANIFEST
from ...callbacks.storage.run_directory import RunDirectory, is_url
from ..data.signature import Signature
from ..evaluation.folders import checkpoint_named
from ..process.imports import start_tensorflow
from ..run.resuming import config_of_run, data_of_run, storage_options_in
from ..serving.comparison import check, measure
from ..serving.formats import format_named, library, require_writers
from ..serving.post_training import quantized
from .loaded_run import LoadedRun
from .loading import FORMAT_VERSION, load_export, network_of, served

_WITH_INT8 = ("openvino", "onnx")


@dataclass(frozen=True)
class Export(os.PathLike[str]):
    """Where an export is, and how it compares. It can be used as a path.

    Attributes:
        original: The Keras model's validation `accuracy` and `loss`, the `bytes` of its weights,
            and its `latency_ms` for one sample. Of a script's run, only the `bytes` are known.
        exported: The same for the export, in its own runtime.
    """

    path: Path
    checkpoint: Path
    original: dict[str, float]
    exported: dict[str, float]

    def __fspath__(self) -> str:
        return str(self.path)


def export(
    run_dir: str | os.PathLike[str],
    format: str | None = None,
    *,
    checkpoint: str = "best",
    int8: bool = False,
    max_drop: float | None = None,
    **keys: Any,
) -> Export:
    """Write a run's model under its `export/`, once it has been loaded back and checked.

        export("runs/mine", "openvino", int8=True, max_drop=0.005)

    Args:
        run_dir: A run of `fitrig train`; or of your own script, for the format `keras` alone.
        format: `keras`, `saved_model`, `onnx` or `openvino`. By default `keras`, or `openvino` for
            `int8`.
        checkpoint: `best`, `last`, or a file's name.
        int8: Whether to quantize with NNCF. A model that was trained for int8 needs no more of it.
        max_drop: How much validation accuracy int8 may cost: 0.01 is one point.
        **keys: Keys of the run's config to override, such as `data={"path": ...}` if it has moved.
            For a run at a URL, `storage_options` is one. The export is uploaded to that run too.

    Raises:
        ValueError: If an argument cannot be used, or the extra is missing.
        OSError: If the export fails or does not pass its check. An earlier one is then kept.
    """
    format = format or ("openvino" if int8 else "keras")
    directory = run_directory(run_dir, storage_options_in(keys.items()))
    if directory.model_definition.exists() and not directory.class_names.exists():
        return _export_of_a_script(directory, format, checkpoint, int8 or max_drop is not None)
    config = config_of_run(directory, keys.items()).with_its_secrets("data", "model")
    path = directory.fetch(checkpoint_named(directory, checkpoint))
    is_rounded = config.compression.quantization is not None
    _check_request(format, int8, max_drop, is_rounded)
    signature, data = Signature.read(directory.assets), data_of_run(config, directory)
    network = network_of(config, signature, path)
    from ..compression.quantization import for_serving
    from ..serving.wrapping import with_preprocessing

    module, keeps_ranges = format_named(format), is_rounded and format in _WITH_INT8
    model = with_preprocessing(for_serving(network, keeps_ranges), signature, config.data.normalize)
    target = directory.export / (f"{format}_int8" if int8 or keeps_ranges else format)
    directory.check_may_replace(target)
    with replacing_folder(target, directory.private) as folder:
        if int8 and not is_rounded:
            module.save(quantized(module.convert(model), module, data, max_drop), folder)
        else:
            module.write(model, folder)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        signature.save(folder)
        manifest = {"format_version": FORMAT_VERSION, "format": format, "checkpoint": path.name}
        write_text(folder / EXPORT_MANIFEST, json_files.dumps(manifest))
        runner = served(network, config, signature).runner
        original = measure(runner, data.validation, 4 * network.count_params())
        exported = measure(load_export(folder).runner, data.validation, size)
        check(original, exported, not int8 and not is_rounded, max_drop)
        results = {"original": original.figures, "exported": exported.figures}
        write_text(
            folder / EXPORT_MANIFEST, json_files.dumps({**manifest, **results}, indent=2) + "\n"
        )
    return _published(directory, target, path, results)


def _export_of_a_script(directory: RunDirectory, format: str, name: str, int8: bool) -> Export:
    """The run has no data, so the check is that the file gives every weight back."""
    if format != "keras" or int8:
        raise BadInputError(
            f"{directory.name} is a script's run, which is exported only as keras. For another "
            f"format, call fitrig.training.load_run({directory.name!r}).load_model().export(...)."
        )
    name = "last" if name == "best" and not directory.read_summary().get("best") else name
    path, target = checkpoint_named(directory, name), directory.export / format
    directory.check_may_replace(target)
    model = LoadedRun(directory).load_model(str(path), compile=False)
    import keras

    with replacing_folder(target, directory.private) as folder:
        model.save(file := folder / "model.keras")
        weights, loaded = model.get_weights(), keras.saving.load_model(file).get_weights()
        if [each.tobytes() for each in weights] != [each.tobytes() for each in loaded]:
            raise OSError(f"{file.name} does not give the model's weights back.")
        sizes = {"original": sum(each.nbytes for each in weights), "exported": file.stat().st_size}
        results: dict[str, Any] = {which: {"bytes": size} for which, size in sizes.items()}
        manifest = {"format_version": FORMAT_VERSION, "format": format, "checkpoint": path.name}
        manifest = {**manifest, "of_a_script": True, **results}
        write_text(folder / EXPORT_MANIFEST, json_files.dumps(manifest, indent=2) + "\n")
    return _published(directory, target, path, results)


def _published(directory: RunDirectory, target: Path, path: Path, results: Any) -> Export:
    directory.publish()
    if is_url(directory.location):
        return Export(directory.for_the_user(target), directory.for_the_user(path), **results)
    return Export(Path(directory.name, *target.parts[-2:]), path, **results)


def _check_request(format: str, int8: bool, max_drop: float | None, is_rounded: bool) -> None:
    start_tensorflow()
    format_named(format)
    if int8 and format not in _WITH_INT8:
        raise BadInputError(f"int8 is for the formats {' and '.join(_WITH_INT8)}, not {format}.")
    if max_drop is not None and not (int8 or is_rounded):
        raise BadInputError("max_drop bounds what int8 may cost, so it needs int8.")
    if max_drop is not None and not 0 <= max_drop < 0.5:
        raise BadInputError(
            f"max_drop must be from 0 to below 0.5, not {max_drop:g}. One point is 0.01."
        )
    require_writers(format)
    if int8 and not is_rounded:
        library("nncf")


@contextlib.contextmanager
def replacing_folder(target: Path, private: Path) -> Iterator[Path]:
    """Yield an empty folder within `private`, which takes the target's place if all goes well.

    The target's files that the new folder lacks are carried over, since a user may have added them.
    """
    scratch = private / "export"
    new, old = scratch / "new", scratch / "old"

    def clean_up() -> None:
        for folder in old.glob("*"):
            if not (target.parent / folder.name).exists():
                folder.rename(target.parent / folder.name)
        shutil.rmtree(scratch, ignore_errors=True)

    with taking_turns(private / "export_lock"):
        clean_up()  # What a killed export has left.
        try:
            new.mkdir(parents=True)
            yield new
            if target.exists():
                shutil.copytree(
                    target, new, symlinks=True, copy_function=_copy_if_absent, dirs_exist_ok=True
                )
            for file in filter(Path.is_file, new.rglob("*")):
                sync(file)
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                old.mkdir()
                target.rename(old / target.name)
            new.rename(target)
        finally:
            clean_up()


def _copy_if_absent(source: str, target: str) -> None:
    if not os.path.lexists(target):
        shutil.copy2(source, target)
