"""The runs and sweeps under a folder or a URL, and the config that each run has recorded."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...callbacks.buckets import manifests
from ...callbacks.buckets.bucket import Bucket
from ...callbacks.buckets.run import run_directory
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.secrets import without_secrets
from ...callbacks.storage import json_files
from ...callbacks.storage.files import read_if_present
from ...callbacks.storage.run_directory import RunDirectory, is_url

SWEEP_FILE = "sweep.json"
_DEEPEST = 6


class Found(NamedTuple):
    """A run or a sweep, with its size if listing has shown that."""

    directory: RunDirectory
    is_sweep: bool = False
    bytes: int | None = None


def find_runs(folder: str, storage_options: Mapping[str, Any] | None = None) -> list[Found]:
    """Return what is at or under a place, by name. Hidden folders are not searched."""
    if is_url(folder):
        return _in_a_bucket(folder.rstrip("/"), storage_options or {})
    if not os.path.isdir(os.path.expanduser(folder)):
        raise BadInputError(f"{folder} is not a folder.")
    return list(_on_the_disk(os.path.normpath(os.path.expanduser(folder)), _DEEPEST))


def recorded_config(directory: RunDirectory) -> dict[str, Any] | None:
    """Return a run's config, without secrets. It is None if it cannot be read."""
    if config := json_files.parse_row(read_if_present(directory.config_copy) or b""):
        return config
    return config_in(directory.config)


def config_in(path: Path) -> dict[str, Any] | None:
    from ..fields.yaml_files import read_yaml

    try:
        config, _ = read_yaml(path)
    except BadInputError:
        return None  # The parser's message may quote a secret.
    return dict(without_secrets(json_files.plain(config)))


def _on_the_disk(folder: str, depth: int) -> Iterator[Found]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:  # Another user's.
        return
    names = {entry.name for entry in entries}
    if SWEEP_FILE in names:
        yield Found(RunDirectory(folder), is_sweep=True)
    elif {"summary.json", "config.yml"} <= names or {"summary.json", ".fitrig"} <= names:
        yield Found(RunDirectory(folder))
        entries = [entry for entry in entries if entry.name not in ("checkpoints", "set_aside")]
    for entry in entries if depth else ():
        if entry.is_dir() and not entry.name.startswith("."):
            # A link may lead to a run, but also in a circle.
            below = 0 if entry.is_symlink() else depth - 1
            yield from _on_the_disk(os.path.normpath(entry.path), below)


def _in_a_bucket(url: str, options: Mapping[str, Any]) -> list[Found]:
    bucket = Bucket(url, options)
    try:
        sizes = bucket.list("")
    except OSError as error:
        raise BadInputError(f"Cannot read {bucket.name}: {error}") from None
    marks = ((key, manifests.KEY.search(key)) for key in sizes)
    prefixes = {key[: m.start()] for key, m in marks if m and key[: m.start()][-1:] in ("", "/")}
    total: Counter[str] = Counter()
    for key, size in sizes.items():
        folders = [key[: at + 1] for at, letter in enumerate(key) if letter == "/"]
        total[next((each for each in reversed(folders) if each in prefixes), "")] += size

    def opened(prefix: str) -> Found:
        return Found(run_directory(f"{url}/{prefix}".rstrip("/"), options), bytes=total[prefix])

    return [each for each in bucket.each(opened, sorted(prefixes)) if each.directory.holds_run]
