"""What `fitrig diff`, `request`, `prune` and `watch` do with their arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from ...callbacks.buckets.run import run_directory
from ...callbacks.core.errors import BadInputError
from ...callbacks.storage import json_files
from ...callbacks.storage.run_directory import RunDirectory
from ..process.columns import print_columns, printable
from ..reporting.live.server import WatchServer
from ..reporting.page.sources import Sources
from ..runs import pruning
from ..runs.asking import ask
from ..runs.comparing import compare
from ..runs.formats import bytes_in_words, counted, setting, shortened
from .arguments import runs_and_storage_options

_HEADINGS = {
    "description": "Description",
    "hyperparams": "Hyperparameters",
    "code": "Code",
    "packages": "Packages",
    "hardware": "Hardware",
}
_MOST_LINES, _LONGEST_VALUE = 15, 60


def diff(arguments: Sequence[str] | None, as_json: bool) -> None:
    runs, options = runs_and_storage_options(arguments, "diff")
    if len(runs) != 2:
        raise BadInputError("Name two runs, as in `fitrig diff runs/a runs/b`.")
    found = compare(*(run_directory(run, options) for run in runs))
    if as_json:
        print(json_files.dumps(found, indent=2))
        return
    rows = [["", *found["runs"]]]
    for name, heading in _HEADINGS.items():
        pairs = list(found[name].items())
        rows += [[heading], *map(_row, pairs[:_MOST_LINES])] if pairs else []
        rows += [[f"  and {len(pairs) - _MOST_LINES:,} more"]] * (len(pairs) > _MOST_LINES)
    print_columns(rows) if rows[1:] else print("Nothing that the runs have recorded differs.")
    step, until = found["first_different_step"], found["compared_until_step"]
    if step is not None:
        values = ", ".join(f"{k} is {a:.9g} and {b:.9g}" for k, (a, b) in found["values"].items())
        when = "at" if found["every_step_compared"] else "by"
        print(printable(f"The values first differ {when} step {step:,}: {values}."))
        print(printable(f"The likeliest cause: {found['likeliest_cause']}."))
    elif until is not None:
        print(f"The values are the same up to step {until:,}, the last that both runs have.")
    else:
        print("The runs have logged no step that could be compared.")


def _row(item: tuple[str, list[Any]]) -> list[str]:
    key, pair = item
    if key == "uncommitted changes":
        pair = [
            counted(len(text.splitlines()), "line") + " in source/changes.diff" for text in pair
        ]
    texts = ("" if value is None else setting({key: value}, key) for value in pair)
    return [f"  {key}", *(shortened(text, _LONGEST_VALUE) for text in texts)]


def request(arguments: Sequence[str] | None, timeout: float) -> None:
    words, options = runs_and_storage_options(arguments, "request")
    if len(words) != 2:
        raise BadInputError("Name a run and an action, as in `fitrig request runs/mine save`.")
    print(printable(ask(run_directory(words[0], options), words[1], timeout)))


def prune(
    arguments: Sequence[str] | None, keep_last: int | None, keep_best: int | None, deletes: bool
) -> None:
    runs, options = runs_and_storage_options(arguments, "prune")
    if not runs:
        raise BadInputError("Name a run, as in `fitrig prune runs/mine --keep-last 1`.")
    refusals = []
    for run in runs:
        try:
            _prune_one(run_directory(run, options), keep_last, keep_best, deletes)
        except BadInputError as error:
            refusals.append(str(error))
    if refusals:
        raise BadInputError("\n".join(refusals))


def _prune_one(
    directory: RunDirectory, keep_last: int | None, keep_best: int | None, deletes: bool
) -> None:
    pruning.refuse_if_in_use(directory)
    retention = pruning.retention_for(directory, keep_last, keep_best)
    with pruning.keeping_others_out(directory) if deletes else contextlib.nullcontext():
        sizes = {e: directory.bytes_of(e) for e in pruning.doomed_checkpoints(directory, retention)}
        for path in sizes if deletes else ():
            pruning.delete(directory, path)
    what = f"{counted(len(sizes), 'checkpoint')} of {bytes_in_words(sum(sizes.values()))}"
    verdict = f"deleted {what}." if deletes else f"would delete {what}. To do so, add --yes."
    print(printable(f"{directory.name}: {verdict if sizes else 'nothing to delete.'}"))
    print_columns([[f"  {path.name}", bytes_in_words(size)] for path, size in sizes.items()])


def watch(arguments: Sequence[str] | None, port: int) -> None:
    runs, options = runs_and_storage_options(arguments, "watch")
    with WatchServer(Sources(runs or ["runs"], options), port) as server:
        print(f"Watching at {server.url}. Press Ctrl-C to stop.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()
