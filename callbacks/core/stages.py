"""Cutting a model's layers into pipeline stages."""

from __future__ import annotations

import bisect
import difflib
from typing import Sequence

from .errors import BadInputError


def stages_of(layers: Sequence[str], splits: Sequence[str]) -> list[int]:
    """Return each layer's stage, counted from 0.

        stages_of(["stem", "block1", "block2", "head"], ["block2"])  # [0, 0, 1, 1]

    Args:
        layers: The layers' names, in the order in which they run. A shared layer may come again;
            a stage that it begins does so at its first call.
        splits: The names at which stages 1, 2, ... begin.

    Raises:
        ValueError: If a split names no layer, is out of order, or would leave a stage empty.
    """
    if isinstance(splits, str):
        raise BadInputError(f"The splits must be a list of layer names, not the text {splits!r}.")
    names = list(layers)
    starts = [_start(split, names) for split in splits]
    for earlier, later in zip(starts, starts[1:]):
        if later == earlier:
            raise BadInputError(f"The split {names[later]!r} is given twice.")
        if later < earlier:
            ordered = _listed([names[start] for start in sorted(set(starts))])
            raise BadInputError(
                f"The splits are out of order: {names[later]!r} runs before {names[earlier]!r}. "
                f"In the model's order they are {ordered}."
            )
    return [bisect.bisect_right(starts, position) for position in range(len(names))]


def _start(split: str, names: list[str]) -> int:
    if split not in names:
        known = list(dict.fromkeys(names))
        # The name of a block, which its layers' names begin with, is a likely mistake.
        near = [name for name in known if name.startswith(str(split))][:3]
        near = near or difflib.get_close_matches(str(split), known, n=3)
        more = ", ..." if len(known) > 10 else "."
        hint = f"Near names: {_listed(near)}." if near else f"Layers: {_listed(known[:10])}{more}"
        raise BadInputError(f"The split {split!r} names no layer of the model. {hint}")
    if split == names[0]:
        raise BadInputError(
            f"The split {split!r} is the first layer, which would leave stage 0 empty. "
            "Name only the layers at which later stages begin."
        )
    return names.index(split)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
