"""Writing report.html for a run, for several side by side, or for a sweep."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ....callbacks.harness_api import BadInputError, RunDirectory, replacing
from .run_page import comparison_page, run_page
from .runs import read_runs
from .sweep_page import sweep_page
from .sweeps import is_sweep, read_sweep


def write_report(
    sources: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] | None = None
) -> Path:
    """Write one HTML file that needs no network, and return its path.

    Args:
        sources: Run directories, live or dead, or one sweep folder.
        output: The file to write. By default it is `report.html`: inside the one run or sweep, or
            in the working directory for several runs.

    Raises:
        BadInputError: If a source is neither a run nor a sweep, or `output` cannot be written.
    """
    folders = _distinct_folders(sources)
    if output is None:
        output = folders[0] / "report.html" if len(folders) == 1 else "report.html"
    path = _checked_output(Path(output).expanduser())
    if len(folders) == 1 and is_sweep(folders[0]):
        page = sweep_page(read_sweep(folders[0]), path.parent)
    else:
        runs = read_runs([RunDirectory(folder) for folder in folders])
        page = run_page(runs[0]) if len(runs) == 1 else comparison_page(runs)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            # A folder's name need not be valid Unicode.
            partial.write_bytes(page.encode("utf-8", "backslashreplace"))
    except OSError as error:
        raise BadInputError(f"Cannot write the report to {path}: {error.strerror}.") from error
    return path


def _distinct_folders(sources: Sequence[str | os.PathLike[str]]) -> list[Path]:
    if not sources:
        raise BadInputError("A report needs a run directory or a sweep folder.")
    folders: dict[str, Path] = {}
    for source in sources:
        folder = Path(source).expanduser()
        if not os.path.isdir(folder):
            problem = "is a file" if os.path.exists(folder) else "does not exist"
            raise BadInputError(f"{folder} {problem}. Give a run directory or a sweep folder.")
        folders.setdefault(os.path.realpath(folder), folder)
    sweep = next(filter(is_sweep, folders.values()), None)
    if sweep is not None and len(folders) > 1:
        raise BadInputError(f"{sweep} is a sweep, which has a report of its own. Give it alone.")
    return list(folders.values())


def _checked_output(path: Path) -> Path:
    if os.path.isdir(path):
        raise BadInputError(f"{path} is a folder. Name a file, such as {path / 'report.html'}.")
    # No other file of a run ends so, which also protects the runs that are not among the sources.
    if path.suffix.lower() not in (".html", ".htm"):
        raise BadInputError(
            f"Will not write the report to {path}: its name must end in .html, so that it cannot "
            "take the place of a run's own files."
        )
    return path
