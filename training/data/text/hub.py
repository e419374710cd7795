"""Data sets of the Hugging Face `datasets` library, from the hub or from a folder."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....callbacks.core.errors import BadInputError
from ...process.imports import import_extra
from .samples import Columns, Labelled, as_text, collect, positions

_SAVED_TO_DISK = ("dataset_dict.json", "state.json")


def read_dataset(name: str, split: str, columns: Columns) -> Labelled:
    """Read a split, or a slice such as `train[:10%]`, of `name[:configuration]` or of a folder."""
    datasets, source = (
        import_extra("datasets", "transfer", "data.dataset"),
        f"{name}, split {split}",
    )
    with _explained(name), _progress_only_on_a_terminal(datasets):
        data = _load(datasets, name, split)
        found = data.column_names
        text, label = (found[i] for i in positions(found, columns, source))
        texts, labels = data[text][:], data[label][:]
    feature = data.features[label]
    names = list(feature.names) if isinstance(feature, datasets.ClassLabel) else None
    places = [f"{source}, row {i}" for i in range(len(texts))]
    for where, value in zip(places, labels, strict=True):
        if value is None or value == -1 or (names is not None and not 0 <= value < len(names)):
            raise BadInputError(
                f"{where}: there is no label ({value}). Test splits often hide theirs: "
                "use a split that has them."
            )
    if names is None or not texts:
        return collect(zip(places, zip(texts, labels, strict=True), strict=True), source)
    return Labelled(list(map(as_text, texts, places)), [names[i] for i in labels], names)


def _load(datasets: Any, name: str, split: str) -> Any:
    path, configuration = (name, "") if os.path.isdir(name) else name.partition(":")[::2]
    if os.path.isfile(path) or (path.startswith((".", "/", "~")) and not os.path.isdir(path)):
        raise BadInputError(f"{path} is neither a folder nor a name such as stanfordnlp/imdb.")
    if not any(Path(path, file).is_file() for file in _SAVED_TO_DISK):
        return datasets.load_dataset(path, configuration or None, split=split)
    saved = datasets.load_from_disk(path)
    splits = saved if isinstance(saved, dict) else {"train": saved}
    # load_from_disk takes no split, so slices are worked out as load_dataset does it.
    sizes = {key: len(each) for key, each in splits.items()}
    parts = datasets.ReadInstruction.from_spec(split).to_absolute(sizes)
    return datasets.concatenate_datasets(
        [splits[part.splitname].select(range(part.from_, part.to)) for part in parts]
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except BadInputError:
        raise
    except Exception as error:  # The library's errors have no common base.
        cause = f"{error}: {error.__cause__}" if error.__cause__ else str(error)
        cause = " ".join(cause.split()) or type(error).__name__
        raise BadInputError(f"Cannot load the data set {name}: {cause}") from error


@contextlib.contextmanager
def _progress_only_on_a_terminal(datasets: Any) -> Iterator[None]:
    hide = not sys.stderr.isatty() and not datasets.are_progress_bars_disabled()
    if hide:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            datasets.enable_progress_bars()
