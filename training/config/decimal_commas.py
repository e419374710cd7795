"""Finding decimal commas, which YAML would read as a list, as another key or as text."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Any

from ruamel.yaml.nodes import MappingNode, ScalarNode

_FRACTION = r"\d+(e[-+]?\d+)?(ep|s|min|h)?"
# `256,64` is a list, but none of `0,5`, `1,05` and `1,5ep` is meant as one.
_NEVER_A_LIST = re.compile(rf"-?0,{_FRACTION}|-?\d+,(0\d+|\d+(e[-+]?\d+|ep|s|min|h))", re.I)
_ANY_NUMBER = re.compile(rf"-?\d+,{_FRACTION}", re.I)


def decimal_comma(node: Any) -> tuple[int, str] | None:
    """Return the line and the text of one in a scalar, or between a collection's own items."""
    if isinstance(node, ScalarNode):
        is_found = not node.style and _NEVER_A_LIST.fullmatch(node.value)
        return (node.start_mark.line + 1, node.value) if is_found else None
    is_mapping = isinstance(node, MappingNode)
    pairs = [(a[1], b[0]) if is_mapping else (a, b) for a, b in pairwise(node.value)]
    joined = [(left, _joined(left, right)) for left, right in pairs]
    # In `[0,1,2]` no comma has a space after it, so none stands out.
    stands_out = is_mapping or any(text is None for _, text in joined)
    for left, text in joined:
        pattern = _ANY_NUMBER if is_mapping else _NEVER_A_LIST
        if text and pattern.fullmatch(text) and (stands_out or re.search(r",0\d", text)):
            return left.start_mark.line + 1, text
    return None


def _joined(left: Any, right: Any) -> str | None:
    """Return two plain scalars as they were written, if only a comma parts them."""
    is_plain = all(isinstance(each, ScalarNode) and not each.style for each in (left, right))
    touches = right.start_mark.index == left.end_mark.index + 1
    is_on_one_line = left.end_mark.line == right.start_mark.line
    return f"{left.value},{right.value}" if is_plain and touches and is_on_one_line else None
