"""Finding layers by name."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Iterable


def name_matches(name: str, pattern: str | re.Pattern[str]) -> bool:
    """Return whether a shell pattern, or a compiled expression, matches the whole name."""
    if isinstance(pattern, str):
        return fnmatch.fnmatchcase(name, pattern)
    return pattern.fullmatch(name) is not None


def near_names(pattern: str | re.Pattern[str], names: Iterable[str]) -> str:
    """Return a sentence that lists the names nearest to a pattern that matched none."""
    text = (pattern if isinstance(pattern, str) else pattern.pattern).strip("*")
    known = list(dict.fromkeys(names))
    near = [name for name in known if text in name][:5]
    near = near or difflib.get_close_matches(text, known, n=5, cutoff=0.4)
    if near:
        return f"Near names: {', '.join(map(repr, near))}."
    return f"Layers: {', '.join(map(repr, known[:10]))}{', ...' if len(known) > 10 else '.'}"
