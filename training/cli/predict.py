"""`fitrig predict`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from ...callbacks.core import strict_json
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.files import replacing
from ..serving.inputs import read_argument
from ..serving.loading import load
from ..serving.predictor import Predictor

_INPUTS_AT_A_TIME = 1024


def predict(
    source: str, arguments: Sequence[str], output: str | None, checkpoint: str | None, column: str
) -> None:
    target = None if output is None else Path(output).expanduser()
    if target and any(str(target.absolute()) == str(Path(each).absolute()) for each in arguments):
        raise BadInputError(f"{output} is an input, and would be overwritten.")
    runner, signature = load(source, checkpoint)
    given = [read_argument(argument, signature, column) for argument in arguments]
    predictor = Predictor(runner, signature)
    with _opened(target) as file:
        for inputs, names in given:
            for start in range(0, len(names), _INPUTS_AT_A_TIME):
                part = slice(start, start + _INPUTS_AT_A_TIME)
                for name, row in zip(names[part], predictor.predict(inputs[part]), strict=True):
                    print(strict_json.dumps({"input": name, **row}), file=file)


@contextlib.contextmanager
def _opened(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        yield file
