"""Reading YAML 1.2, and so JSON, with the line of every key."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from ...callbacks.core.errors import BadInputError
from .encodings import Decoder

KeyPath = tuple[str, ...]

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000  # With aliases written out.

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_FRACTION = r"\d+(e[-+]?\d+)?(ep|s|min|h)?"
# `256,64` is a list, but none of `0,5`, `1,05` and `1,5ep` is meant as one.
_NEVER_A_LIST = re.compile(rf"-?0,{_FRACTION}|-?\d+,(0\d+|\d+(e[-+]?\d+|ep|s|min|h))", re.I)
_ANY_NUMBER = re.compile(rf"-?\d+,{_FRACTION}", re.I)


class Unquoted(str):
    """Text from a flag, or a bare `yes` or `no`. Whether it is text depends on its key."""


class _Constructor(SafeConstructor):
    def construct_text(self, node: Any) -> str:
        is_bare_switch = not node.style and str(node.value).lower() in SWITCHES
        return Unquoted(node.value) if is_bare_switch else str(self.construct_scalar(node))


_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_text)

# No key takes a date, so `2024-01-31` stays text.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_text)


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    """Return a file's mapping, and the line of each key in it."""
    text = _read_text(path)
    yaml = _parser()
    lines: dict[KeyPath, int] = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of an anchor's name that is used twice.
            node = yaml.compose(text)
        if not isinstance(node, MappingNode):
            raise BadInputError(f"{path} must hold keys and values, such as `epochs: 10`.")
        _walk(node, (), lines, path, [MAX_VALUES])
        return yaml.constructor.construct_document(node), lines
    except MarkedYAMLError as error:
        raise BadInputError(_explain(error, path, text)) from None
    except RecursionError:
        raise BadInputError(f"{path} is nested more than {MAX_DEPTH} deep.") from None
    except (YAMLError, ValueError) as error:
        if isinstance(error, BadInputError):
            raise
        raise BadInputError(f"{path} is not YAML: {str(error).splitlines()[0]}") from None


def parse_value(text: str) -> Any:
    """Return what a flag's text means in YAML, or the text itself if it is not a plain value."""
    if text == "None":  # As `wandb agent` writes it.
        return None
    if text.lower() in SWITCHES:
        return SWITCHES[text.lower()]
    if text.startswith(("{", "[")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literal = ast.literal_eval(text)  # The agent writes sections and lists as Python does.
            if isinstance(literal, dict | list):
                return literal
    try:
        value = _parser().load(str(text))
    except (YAMLError, ValueError, RecursionError):
        return str(text)
    if isinstance(value, dict | list) and not text.lstrip().startswith(("{", "[")):
        return str(text)
    return str(text) if isinstance(value, str) or (value is None and text != "null") else value


def _parser() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    return yaml


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise BadInputError(f"{path} is larger than a config may be ({MAX_BYTES // 1024} KiB).")
    return Decoder().decode(raw, path)


def _walk(
    node: Any, at: KeyPath, lines: dict[KeyPath, int], path: Path, budget: list[int], depth: int = 0
) -> None:
    budget[0] -= 1
    if depth > MAX_DEPTH or budget[0] < 0:
        raise BadInputError(
            f"{path}, line {node.start_mark.line + 1}: a config may hold {MAX_VALUES:,} values, "
            f"aliases included, nested {MAX_DEPTH} deep."
        )
    if comma := decimal_comma(node):
        line, text = comma
        raise BadInputError(
            f"{path}, line {line}: {text} has a decimal comma. Write {text.replace(',', '.')}, or "
            f"[{text.replace(',', ', ')}] if it is a list."
        )
    if isinstance(node, SequenceNode):
        for item in node.value:
            _walk(item, at, lines, path, budget, depth + 1)
    elif isinstance(node, MappingNode):
        # What a merge brings comes first, since the mapping's own keys cover it.
        for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            here = at if key.value == "<<" else (*at, str(key.value))
            lines[here] = key.start_mark.line + 1
            _walk(value, here, lines, path, budget, depth + 1)


def _explain(error: MarkedYAMLError, path: Path, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    line = 0 if mark is None else mark.line
    problem = error.problem
    if isinstance(error, DuplicateKeyError):
        problem = str(problem).partition(" with value")[0].replace("found ", "")
    elif "\t" in "".join(text.splitlines()[line : line + 1]):
        problem = "YAML does not allow a tab here. Use spaces"
    elif pasted := re.search(r"^[^#\n]*?:\xa0", text, re.M):  # YAML notices it lines later.
        line = text.count("\n", 0, pasted.start())
        problem = "YAML does not allow a no-break space here. Use a plain one"
    return f"{path}, line {line + 1}: {problem}."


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
