"""Writing report.html for a run, for several side by side, or for a sweep."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....callbacks.buckets.run import run_directory
from ....callbacks.core.errors import BadInputError
from ....callbacks.storage.files import replacing
from ....callbacks.storage.ownership import check_may_replace
from ....callbacks.storage.run_directory import RunDirectory, is_url
from .run_page import comparison_page, run_page
from .runs import read_runs
from .sweep_page import sweep_page
from .sweeps import is_sweep, read_sweep

Source = str | os.PathLike[str] | RunDirectory


def write_report(
    sources: Sequence[Source],
    output: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Write one HTML file that needs no network, and return its path.

    Args:
        sources: Run directories, live or dead, or one sweep folder.
        output: The file to write. By default it is `report.html`: inside the one run or sweep, or
            in the working directory for several runs. A run in a bucket gets it too, and the path
            is that of a local copy.
        storage_options: For runs at URLs, what fsspec needs to open them.

    Raises:
        BadInputError: If a source is neither a run nor a sweep, or `output` cannot be written.
            By default, that includes a report.html that fitrig did not write.
    """
    directories = _distinct(sources, storage_options)
    folders = [
        each.path if is_url(each.location) else Path(each.name).expanduser() for each in directories
    ]
    is_inside = output is None and len(folders) == 1
    if is_inside:
        directories[0].check_may_replace(directories[0].report)
        output = folders[0] / "report.html"
    elif output is None:
        check_may_replace(output := Path("report.html"))
    assert output is not None
    path = _checked_output(Path(output).expanduser())
    if len(folders) == 1 and is_sweep(folders[0]):
        page = sweep_page(read_sweep(folders[0]), path.parent)
    else:
        runs = read_runs(directories)
        page = run_page(runs[0]) if len(runs) == 1 else comparison_page(runs)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            # A folder's name need not be valid Unicode.
            partial.write_bytes(page.encode("utf-8", "backslashreplace"))
    except OSError as error:
        raise BadInputError(f"Cannot write the report to {path}: {error.strerror}.") from error
    if is_inside:
        directories[0].publish()
    return directories[0].for_the_user(path) if is_inside else path


def _distinct(sources: Sequence[Source], storage_options: Any) -> list[RunDirectory]:
    if not sources:
        raise BadInputError("A report needs a run directory or a sweep folder.")
    found: dict[str, RunDirectory] = {}
    for source in sources:
        run = source if isinstance(source, RunDirectory) else run_directory(source, storage_options)
        run.refresh(all_logs=True)
        if not os.path.isdir(run.path):
            problem = "is a file" if os.path.exists(run.path) else "does not exist"
            folder = Path(run.name).expanduser()
            raise BadInputError(f"{folder} {problem}. Give a run directory or a sweep folder.")
        found.setdefault(run.name if is_url(run.name) else os.path.realpath(run.path), run)
    sweep = next((each.name for each in found.values() if is_sweep(each.path)), None)
    if sweep is not None and len(found) > 1:
        raise BadInputError(f"{sweep} is a sweep, which has a report of its own. Give it alone.")
    return list(found.values())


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
