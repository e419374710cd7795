"""The objects of a JSON Lines file, or of one JSON array."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....callbacks.core.errors import BadInputError
from .samples import Record, positions

ENDINGS = (".json", ".jsonl", ".ndjson")

_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")


class _Object(list[tuple[str, Any]]):
    """A JSON object.

    An object's pairs. A dict would hide a key that is there twice.
    """

    def __repr__(self) -> str:
        return "an object"


def json_rows(text: str, wanted: Sequence[str], path: Path) -> Iterator[Record]:
    for where, value in _values(text, path):
        if not isinstance(value, _Object):
            example = json.dumps(dict.fromkeys(wanted, "..."))
            raise BadInputError(f"{where}: each sample must be an object, such as {example}.")
        yield where, [value[i][1] for i in positions([key for key, _ in value], wanted, where)]


def _values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Decode one value at a time, which gives an array's items their lines too."""
    decoder = json.JSONDecoder(object_pairs_hook=_Object)
    text = text.rstrip()
    end = 0
    if text.lstrip().startswith("["):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise BadInputError(f"{path}, line {last}: the array must end here, with ']'.")
        text, end = text[:-1], text.index("[") + 1
    line, counted = 1, 0
    while found := _NEXT_VALUE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise BadInputError(
                f"{where}: this is not JSON ({error}). Write one object on each line."
            ) from None
        yield where, value
