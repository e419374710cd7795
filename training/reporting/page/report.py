"""Writing report.html for a run, for several side by side, or for a sweep."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....callbacks.core.errors import BadInputError
from ....callbacks.storage.files import replacing
from ....callbacks.storage.ownership import check_may_replace
from ....callbacks.storage.run_directory import is_url
from ...runs.sweeps import is_sweep, read_sweep
from .sources import Source, Sources
from .sweep_page import sweep_page


def write_report(
    sources: Sequence[Source],
    output: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Write one HTML file that needs no network, and return its path.

    Args:
        sources: Run directories, live or dead; folders of runs; or one sweep folder.
        output: The file to write. By default it is `report.html`: inside the one run or sweep, or
            in the working directory for several runs. A run in a bucket gets it too, and the path
            is that of a local copy.
        storage_options: For runs at URLs, what fsspec needs to open them.

    Raises:
        BadInputError: If a source is neither a run nor a sweep, or `output` cannot be written.
            By default, that includes a report.html that fitrig did not write.
    """
    shown = Sources(sources, storage_options)
    first, is_alone = shown.named[0], len(shown.named) == 1
    sweep = next((each.name for each in shown.named if is_sweep(each.path)), None)
    if sweep is not None and not is_alone:
        raise BadInputError(f"{sweep} is a sweep, which has a report of its own. Give it alone.")
    folder = first.path if is_url(first.location) else Path(first.name).expanduser()
    is_inside = output is None and is_alone and (first.holds_run or not is_url(first.location))
    if is_inside:
        first.check_may_replace(first.report)
        output = folder / "report.html"
    elif output is None:
        check_may_replace(output := Path("report.html"))
    assert output is not None
    path = _checked_output(Path(output).expanduser())
    page = shown.document() if sweep is None else sweep_page(read_sweep(folder), path.parent)
    content = page.as_bytes()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise BadInputError(f"Cannot write the report to {path}: {error.strerror}.") from error
    if is_inside:
        first.publish()
    return first.for_the_user(path) if is_inside else path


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
