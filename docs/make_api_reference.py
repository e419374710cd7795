"""Writes api.md from the docstrings of all that the two packages export: `make docs`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from fitrig import callbacks, training
from fitrig.callbacks.callback import Controller, Sink

PAGE = Path(__file__).with_name("api.md")
_HEAD = """# API reference

<!-- `make docs` writes this page from the docstrings. -->

All that is here keeps working in later versions. [Callbacks](callbacks.md#the-short-way) lists
the keys of `from_hyperparams`, and [The config](config.md) those of the command line.
"""

# Keras's hooks, and those through which fitrig's callbacks, sinks and loop talk to one another.
_HOOKS = {*dir(Controller), *dir(Sink), "next_step"}
# What extending.md promises.
EXTENSION = {
    "Callback": "begin before_training after_execution after_validation after_epoch "
    "after_evaluation flush on_checkpoint end progress step_values provides requires can_wait",
    "Sink": "__init__ write get_state set_state evaluation_prefix",
    "Row": "step epoch values training as_dict",
}
NOT_MADE_BY_USERS = ("LoadedRun", "CallbackFactory", "DivergedError", "Predictor")
_FIRST = ("CallbackFactory", "Callback", "Sink", "Row", "fit", "validate", "replay")


def public_members(export: Any) -> list[str]:
    """Return the names in a class that users may rely on."""
    if dataclasses.is_dataclass(export):
        return [field.name for field in dataclasses.fields(export)]
    if export.__name__ in EXTENSION:
        return EXTENSION[export.__name__].split()
    names = dir(export) if inspect.isclass(export) else ()
    return [name for name in names if name[0] != "_" and name not in {*_HOOKS, *dir(Exception)}]


def arguments(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", str(inspect.Signature(bare)))


def page() -> str:
    parts = [_HEAD.rstrip()]
    for package in (callbacks, training):
        first = [name for name in _FIRST if name in package.__all__]
        names = first + sorted(sorted(set(package.__all__) - set(first)), key=str.lower)
        parts += [f"## {package.__name__}", ", ".join(f"[`{e}`](#{e.lower()})" for e in names)]
        for name in names:
            parts += _entries(name, getattr(package, name))
    return "\n\n".join(parts) + "\n"


def _entries(name: str, export: Any) -> Iterator[str]:
    is_a_record = dataclasses.is_dataclass(export) or name in ("Row", "Callback")
    yield f"### {name}"
    yield from _described(name, export, not is_a_record and name not in NOT_MADE_BY_USERS)
    for member in public_members(export):
        value = getattr(export, member, None)
        is_property = isinstance(value, property | functools.cached_property)
        if member != "__init__" and (inspect.isroutine(value) or is_property):
            yield f"#### {name}.{member}"
            yield from _described(member, value, not is_property)


def _described(name: str, value: Any, with_signature: bool) -> Iterator[str]:
    if with_signature:
        call = textwrap.fill(name + arguments(value), 96, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    text = inspect.getdoc(value)
    if not text:
        raise ValueError(f"{name} is public, and so needs a docstring.")
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in griffe.Docstring(text).parse("google", **options):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in ("parameters", "attributes"):
            rows = (f"| `{each.name}` | {_line(each)} |" for each in section.value)
            heading = "Argument" if kind == "parameters" else "Attribute"
            yield "\n".join([f"| {heading} | |", "|---|---|", *rows])
        else:
            for each in section.value:
                what = f" `{each.annotation}`" if each.annotation else ""
                yield f"**{kind.capitalize()}{what}:** {_line(each)}"


def _line(item: Any) -> str:
    return " ".join(item.description.split())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
