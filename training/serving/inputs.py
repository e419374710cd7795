"""What a user gives to be classified, as samples that a model takes."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...callbacks.core.errors import BadInputError
from ..data.arrays import as_inputs, class_numbers
from ..data.class_folders import Listing
from ..data.images import ENDINGS, ImageFormat
from ..data.signature import Signature
from ..data.sources.image_folder import ImageFiles, read_image_folder
from ..data.splits import Samples, SampleSet, Splits
from ..data.stores import StreamedSamples, streamed
from ..data.text.reading import TEXT_FILES, Columns, from_lists, read_labelled, read_texts
from ..fields.encodings import Decoder


def as_samples(inputs: Any, signature: Signature) -> SampleSet:
    """Take a list of texts, a list of image files, or an array of samples."""
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not len(inputs):
        raise BadInputError("There is nothing to classify.")
    if signature.tokenizer is not None:
        texts = list(inputs)
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise BadInputError(f"The model takes texts, and input {index} is {text!r:.60}.")
        return signature.tokenizer.encode(texts)
    if all(isinstance(each, str | os.PathLike) for each in inputs):
        files = ImageFiles(Path(), [os.fspath(x) for x in inputs], _image_format(signature))
        return StreamedSamples.all_of(files, np.zeros(len(inputs)))
    array = _as_array(inputs, signature)
    return _fitted(Samples(array, np.zeros(len(array), np.int32)), signature)


def with_labels(inputs: Any, labels: Sequence[Any], signature: Signature) -> SampleSet:
    samples = as_samples(inputs, signature)
    if len(labels) != len(samples):
        raise BadInputError(f"There are {len(samples)} inputs and {len(labels)} labels.")
    names = from_lists(["-"] * len(labels), labels).labels
    return dataclasses.replace(samples, y=class_numbers(names, signature.class_names, "given"))


def read_with_labels(
    path: str, signature: Signature, columns: Columns, encoding: str | None
) -> SampleSet:
    """Return all of a file or a folder; of one with several sets, the last that is held out."""
    if signature.tokenizer is not None:
        sets = read_labelled(path, columns, encoding)
        chosen = sets.get("test") or sets.get("validation") or sets["train"]
        return with_labels(chosen.texts, chosen.labels, signature)
    source = read_image_folder(Path(path).expanduser(), _image_format(signature))
    return _renumbered(
        source.test or source.validation or source.train, source.class_names, signature
    )


def split_named(data: Splits, name: str, signature: Signature) -> SampleSet:
    sets = {"train": data.train, "validation": data.validation, "test": data.test}
    samples = sets.get(name)
    if samples is None:
        present = ", ".join(key for key in sets if sets[key] is not None)
        raise BadInputError(f"The data has no split {name!r}. It has {present}.")
    if data.input_shape != signature.shape:
        raise BadInputError(
            f"The model takes samples of shape {signature.shape}, not {data.input_shape}."
        )
    return _renumbered(samples, data.class_names, signature)


def _renumbered(samples: SampleSet, class_names: Sequence[str], signature: Signature) -> SampleSet:
    """Return samples with their classes numbered as the model numbers them."""
    names = (class_names[number] for number in samples.y)
    return dataclasses.replace(samples, y=class_numbers(names, signature.class_names, "given"))


def read_argument(
    argument: str, signature: Signature, text_column: str, encoding: str | None
) -> tuple[Any, list[Any]]:
    """Return the inputs that an argument of `fitrig predict` stands for, and a name for each."""
    path = Path(os.path.expanduser(argument))
    if signature.tokenizer is not None:
        texts = _texts(argument, path, text_column, Decoder(encoding, "pass --encoding"))
        return texts, texts
    if path.suffix.lower() == ".npy":
        try:
            array = np.load(path, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise BadInputError(f"Cannot read {path}: {error}") from None
        array = _as_array(array, signature)
        return array, [f"{argument}[{index}]" for index in range(len(array))]
    files = (
        [str(path / name) for name in Listing(ENDINGS).below(path)]
        if path.is_dir()
        else [str(path)]
    )
    if not files:
        raise BadInputError(f"{path} holds no images. They end in {', '.join(ENDINGS)}.")
    return files, files


def _texts(argument: str, path: Path, text_column: str, decoder: Decoder) -> list[str]:
    if argument == "-":
        lines = decoder.decode(sys.stdin.buffer.read(), "The standard input").splitlines()
        return [line for line in lines if line.strip()]
    if os.path.isdir(path):
        files = (path / name for name in TEXT_FILES.below(path))
        return [decoder.decode(file.read_bytes(), file) for file in files]
    # A file's name that is mistyped must not be classified as a text.
    looks_like_a_file = re.search(r"\.(csv|tsv|tab|txt|\w*json\w*)$|^\S*/\S*$", argument, re.I)
    is_a_file = os.path.exists(path) or looks_like_a_file
    return read_texts(str(path), text_column, decoder) if is_a_file else [argument]


def _as_array(inputs: Any, signature: Signature) -> Any:
    try:
        array = np.asarray(inputs)
    except ValueError:
        raise BadInputError("The inputs differ in shape. Give them one shape at a time.") from None
    shapes = signature.shape, signature.shape[:-1] if signature.shape[-1] == 1 else None
    is_one = array.shape in shapes and array.ndim > 0 and signature.shape != (1,)
    array = as_inputs(array[None] if is_one else array, "The input")
    if array.dtype != signature.dtype:
        kinds = {"uint8": "bytes from 0 to 255 (uint8)", "float32": "floats"}
        raise BadInputError(
            f"The model was trained on {kinds[signature.dtype]}, and the input holds "
            f"{kinds[array.dtype.name]}. Give it as the training data was stored."
        )
    return array


def _fitted(samples: Samples, signature: Signature) -> SampleSet:
    shape = samples.x.shape[1:]
    if shape == signature.shape:
        return samples
    if len(shape) == len(signature.shape) == 3 and shape[-1] == signature.shape[-1]:
        return streamed(samples, _sized(signature))
    raise BadInputError(f"The model takes samples of shape {signature.shape}, not {shape}.")


def _image_format(signature: Signature) -> ImageFormat:
    if signature.dtype != "uint8" or signature.shape[-1] not in (1, 3):
        raise BadInputError(
            f"The model was trained on {signature.dtype} arrays of shape {signature.shape}, not "
            "on image files. Give it such an array, or a .npy file."
        )
    return _sized(signature)


def _sized(signature: Signature) -> ImageFormat:
    height, width, channels = (size or 0 for size in signature.shape)
    return ImageFormat((height, width), channels, signature.crops, signature.pixels)
