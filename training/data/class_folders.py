"""Finding files in a folder for each class."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ...callbacks.harness_api import BadInputError

_SETS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val"),
    "test": ("test", "testing"),
}


def set_roots(path: Path) -> dict[str, Path]:
    """Return the folder that holds the classes of `train`, and of any other set."""
    if not path.is_dir():
        raise BadInputError(f"data.path {path} is not a folder.")
    folders = {folder.name.lower(): folder for folder in _subfolders(path)}
    roots = {key: folders[n] for key, names in _SETS.items() for n in names if n in folders}
    # A class may be called "train" too, but then its folder holds the files themselves.
    return roots if "train" in roots and any(_subfolders(roots["train"])) else {"train": path}


def files_by_class(root: Path, endings: tuple[str, ...]) -> dict[str, list[str]]:
    """Return each class's files, sorted and relative to the root. An empty folder is no class."""
    classes = {
        folder.name: [f"{folder.name}/{name}" for name in files_below(folder, endings)]
        for folder in _subfolders(root)
    }
    return {name: files for name, files in classes.items() if files}


def files_below(folder: Path, endings: tuple[str, ...]) -> list[str]:
    """Return the files at any depth that are not hidden, sorted and relative to the folder."""
    return sorted(_walk(folder, endings))


def _subfolders(path: Path) -> list[Path]:
    return sorted(each for each in path.iterdir() if each.is_dir() and not _is_hidden(each.name))


def _walk(folder: Path, endings: tuple[str, ...]) -> Iterator[str]:
    for inside, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        prefix = "".join(f"{part}/" for part in Path(inside).relative_to(folder).parts)
        for name in files:
            if name.lower().endswith(endings) and not _is_hidden(name):
                yield prefix + name


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
