"""Finding files in a folder for each class."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger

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


class Listing(NamedTuple):
    """Which files are samples. One warning says what else there is, apart from hidden files."""

    endings: tuple[str, ...]
    follows_links: bool = True

    def by_class(self, root: Path) -> dict[str, list[str]]:
        """Return each class's files, sorted and relative to the root. An empty folder is none."""
        found = {folder.name: sorted(self._walk(folder)) for folder in _subfolders(root)}
        classes = {
            name: [f"{name}/{file}" for file in files if self._takes(file)]
            for name, files in found.items()
        }
        lost = [name for name in found if found[name] and not classes[name]]
        if any(classes.values()):
            self._say_what_is_left_out(root, [e for files in found.values() for e in files], lost)
        return {name: files for name, files in classes.items() if files}

    def below(self, folder: Path) -> list[str]:
        """Return the files at any depth, sorted and relative to the folder."""
        found = sorted(self._walk(folder))
        self._say_what_is_left_out(folder, found, [])
        return list(filter(self._takes, found))

    def _takes(self, name: str) -> bool:
        return name.lower().endswith(self.endings)

    def _walk(self, folder: Path) -> Iterator[str]:
        def unreadable(error: OSError) -> None:
            logger.warning("fitrig: %s is left out: %s.", error.filename, error.strerror)

        # A link may lead back up, or to a folder that has been listed already.
        seen = set(folder.resolve().parents)
        for inside, folders, files in os.walk(folder, True, unreadable, self.follows_links):
            real = Path(inside).resolve()
            folders[:] = [] if real in seen else sorted(e for e in folders if not _is_hidden(e))
            prefix = "".join(f"{part}/" for part in Path(inside).relative_to(folder).parts)
            if real not in seen:
                yield from (prefix + name for name in files if not _is_hidden(name))
            seen.add(real)

    def _say_what_is_left_out(self, root: Path, found: list[str], classes: list[str]) -> None:
        others = (Path(name).suffix.lower() for name in found if not self._takes(name))
        counts = collections.Counter(others).most_common()
        if counts:
            kinds = ", ".join(f"{n:,} {ending or 'with no ending'}" for ending, n in counts[:5])
            lost = f" No class is made of {', '.join(classes)}." if classes else ""
            message = "fitrig: some files under %s are left out, for their endings: %s.%s"
            logger.warning(message, root, kinds + ", ..." * (len(counts) > 5), lost)


def _subfolders(path: Path) -> list[Path]:
    return sorted(each for each in path.iterdir() if each.is_dir() and not _is_hidden(each.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
