"""Writing a folder so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...callbacks.core.files import sync
from ...callbacks.core.locks import taking_turns


@contextlib.contextmanager
def replacing_folder(target: Path, private: Path) -> Iterator[Path]:
    """Yield an empty folder within `private`, which takes the target's place if all goes well."""
    scratch = private / "export"
    with taking_turns(private / "export_lock"):
        shutil.rmtree(scratch, ignore_errors=True)  # What a killed export has left.
        try:
            (scratch / "new").mkdir(parents=True)
            yield scratch / "new"
            for file in filter(Path.is_file, (scratch / "new").rglob("*")):
                sync(file)
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                target.rename(scratch / "old")
            (scratch / "new").rename(target)
        finally:
            if (scratch / "old").exists() and not target.exists():
                (scratch / "old").rename(target)
            shutil.rmtree(scratch, ignore_errors=True)
