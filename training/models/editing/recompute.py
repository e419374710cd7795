"""`model.recompute`: which calls each entry names."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from ....callbacks.core.errors import BadInputError
from .manipulator import name_matches, near_names

# A call's name, after those of the nested models around it.
Path = Sequence[str]


def find_recomputed(paths: Sequence[Path], entries: Sequence[str]) -> list[range]:
    """Return the span of calls that each entry of `model.recompute` names, in order.

    An entry is a pattern for a name or its first words, and each name that it finds is a stretch:
    `block*` finds `block1` in `block1_conv` and `block1_relu`. `first..last` is one stretch.
    """
    found: list[tuple[range, str]] = []
    for entry in entries:
        first, dots, last = entry.partition("..")
        if not dots:
            found += [(span, name) for name, span in _groups(paths, entry).items()]
            continue
        start = min(span.start for span in _groups(paths, first).values())
        stop = max(span.stop for span in _groups(paths, last).values())
        if stop <= start:
            raise BadInputError(f"model.recompute has {entry!r}, but {last!r} runs first.")
        found.append((range(start, stop), entry))
    found.sort(key=lambda each: each[0].start)
    for (earlier, one), (later, other) in itertools.pairwise(found):
        if later.start < earlier.stop:
            raise BadInputError(
                f"In model.recompute, the stretches {one!r} and {other!r} overlap: "
                f"{paths[later.start][-1]!r} would be in both."
            )
    return [span for span, _ in found]


def _groups(paths: Sequence[Path], pattern: str) -> dict[str, range]:
    groups: dict[str, range] = {}
    for position, path in enumerate(paths):
        name = _shortest_match(path, pattern)
        if name is not None:
            groups[name] = range(groups[name].start if name in groups else position, position + 1)
    if not groups:
        hint = near_names(pattern, (path[-1] for path in paths))
        raise BadInputError(f"In model.recompute, {pattern!r} matches no layer. {hint}")
    return groups


def _shortest_match(path: Path, pattern: str) -> str | None:
    for depth, name in enumerate(path):
        for end in re.finditer(r"_|$", name):
            if name_matches(name[: end.start()], pattern):
                return "/".join((*path[:depth], name[: end.start()]))
    return None
