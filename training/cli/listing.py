"""What `fitrig ls` prints."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ...callbacks.storage import json_files
from ..process.columns import print_columns
from ..runs.finding import find_runs
from ..runs.formats import (
    age,
    bytes_in_words,
    counted,
    listed_setting,
    metric,
    progress,
)
from ..runs.listing import Entry, list_entries, sorted_by
from .arguments import runs_and_storage_options

_MOST_HYPERPARAMS = 6


def list_runs(arguments: Sequence[str] | None, sort: str, reverse: bool, as_json: bool) -> None:
    folders, options = runs_and_storage_options(arguments, "ls")
    folders = folders or ["runs" if os.path.isdir("runs") else "."]
    found = {e.directory.identity: e for folder in folders for e in find_runs(folder, options)}
    for each in found.values():
        each.directory.refresh(all_logs=True)
    entries = sorted_by(list_entries(found.values()), sort, reverse)
    if as_json:
        print(json_files.dumps(entries, indent=2))
    elif entries:
        _print_table(entries, sort)
    else:
        print(f"There is no run under {', '.join(folders)}.")


def _print_table(entries: Sequence[Entry], sort: str) -> None:
    keys = list(dict.fromkeys(key for entry in entries for key in entry["hyperparams"]))
    keys.sort(key=lambda key: key != sort)
    metrics = {entry["metric"] for entry in entries if entry["best"] is not None}
    best = f"best {next(iter(metrics))}" if len(metrics) == 1 else "best"
    columns: dict[str, Any] = {
        "run": lambda entry: entry["run"],
        "status": lambda entry: entry["status"],
        "progress": progress,
        best: lambda entry: _best(entry, with_name=len(metrics) > 1),
        "age": lambda entry: age(entry["age_seconds"]),
        "size": lambda entry: bytes_in_words(entry["bytes"]),
    }
    if any(entry["parent"] for entry in entries):
        columns["parent"] = lambda entry: entry["parent"] or ""
    shown = keys[:_MOST_HYPERPARAMS]
    rows = [
        [
            *(cell(entry) for cell in columns.values()),
            *(listed_setting(entry, key) for key in shown),
        ]
        for entry in entries
    ]
    print_columns([[*columns, *shown], *rows])
    if rest := keys[_MOST_HYPERPARAMS:]:
        print(f"--json has {counted(len(rest), 'more hyperparameter')} in which the runs differ.")


def _best(entry: Entry, with_name: bool) -> str:
    if entry["best"] is None:
        return ""
    return f"{entry['metric']} " * with_name + metric(entry["metric"], entry["best"])
