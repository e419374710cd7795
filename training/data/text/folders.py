"""Text files, one text each, in a folder for each class."""

from __future__ import annotations

from pathlib import Path

from ....callbacks.core.errors import BadInputError
from ..class_folders import files_by_class, set_roots
from .files import read_file
from .samples import Labelled, collect

_UNLABELLED = "unsup"  # As in aclImdb.


def read_folder(path: Path) -> dict[str, Labelled]:
    sets = {}
    for name, root in set_roots(path).items():
        classes = files_by_class(root, (".txt",))
        classes.pop(_UNLABELLED, None)
        if classes:  # A contest's test texts have no labels, and so no folders.
            rows = (
                (str(root / file), [read_file(root / file, "text"), label])
                for label, files in classes.items()
                for file in files
            )
            sets[name] = collect(rows, root)
        elif name == "train":
            raise BadInputError(
                f"{root} needs a folder of .txt files for each class, and has none. "
                "For a CSV, TSV or JSON Lines file, name the file itself."
            )
    return sets
