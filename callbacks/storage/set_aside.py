"""Where a resume puts what it takes out of a run. It deletes nothing."""

from __future__ import annotations

import itertools
import shutil
from pathlib import Path

from .files import replacing, write_bytes


class SetAside:
    """One resume's folder under `set_aside/`, which is made when something is first put in it.

    Args:
        parent: The run's `set_aside/`.
        step: The step at which the run goes on.

    Attributes:
        folder: The folder, or None while nothing has been set aside.
    """

    def __init__(self, parent: Path, step: int) -> None:
        self.folder: Path | None = None
        self._parent = parent
        self._step = step

    def add(self, name: str, content: bytes) -> None:
        write_bytes(self._place_for(name), content)

    def take_file(self, path: Path) -> None:
        path.replace(self._place_for(path.name))

    def take_end(self, path: Path, start: int) -> None:
        """Cut a file at an offset, once what follows it is safe on the disk."""
        with path.open("r+b") as file:
            file.seek(start)
            with replacing(self._place_for(path.name)) as partial, partial.open("wb") as copy:
                shutil.copyfileobj(file, copy)
            file.truncate(start)

    def _place_for(self, name: str) -> Path:
        if self.folder is None:
            self._parent.mkdir(exist_ok=True)
            prefixes = (path.name.partition("_")[0] for path in self._parent.iterdir())
            number = 1 + max((int(each) for each in prefixes if each.isdecimal()), default=0)
            self.folder = self._parent / f"{number:03d}_resumed_at_step_{self._step}"
            self.folder.mkdir(exist_ok=True)  # Each worker may have a `CSVLogger`.
        return unused_place(self.folder, name)


def unused_place(folder: Path, name: str) -> Path:
    """Return `folder/name` or, if that is taken, `folder/2/name`, `folder/3/name` and so on."""
    folders = itertools.chain([folder], (folder / str(number) for number in itertools.count(2)))
    place = next(each / name for each in folders if not (each / name).exists())
    place.parent.mkdir(parents=True, exist_ok=True)
    return place
