"""Writes the tables of config.md from the schema and its keys' docstrings: `make docs`."""

from __future__ import annotations

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from fitrig.training.compression.config import Entry, Quantization, Sparsity
from fitrig.training.config.schema import Config
from fitrig.training.data.config import DataConfig
from fitrig.training.data.sources.catalog import SOURCES
from fitrig.training.fields.sections import Choice, Section
from fitrig.training.models.architectures.applications import Application
from fitrig.training.models.architectures.catalog import MODELS
from fitrig.training.models.architectures.config import ModelConfig
from fitrig.training.models.architectures.from_function import FromFunction
from fitrig.training.models.architectures.hub import HubPreset

PAGE = Path(__file__).with_name("config.md")
_MARK = "<!-- `make docs` writes the rest of this page. -->\n"

_OTHER_MODELS = {
    "ResNet50, MobileNetV2, ...": Application,
    "owner/name": HubPreset,
    "module:function": FromFunction,
}
# For each section whose keys depend on a name: what all have in common, and the kinds by name.
_KINDS: dict[str, tuple[type[Section], dict[str, Any]]] = {
    "data": (DataConfig, SOURCES),
    "model": (ModelConfig, {**MODELS, **_OTHER_MODELS}),
    "compression": (Entry, {"quantization": Quantization, "magnitude_sparsity": Sparsity}),
}


class Key(NamedTuple):
    name: str
    default: str
    choices: list[str]
    meaning: str


def tables() -> Iterator[tuple[str, str, list[Key]]]:
    """Yield each section's keys, and then those of each kind: (section, kinds, keys)."""
    sections = {n: s for n, field in Config.model_fields.items() if (s := _section_in(field))}
    yield "", "", list(_keys(Config, but=sections))
    for section, schema in sections.items():
        common, kinds = _KINDS.get(section, (schema, {}))
        keys = list(_keys(common))
        if issubclass(common, Choice):
            name = Key("name", getattr(Config(), section).name, [], "One of those below.")
            keys = [name, *(key for key in keys if key.name != "name")]
        yield section, "", keys
        for kind in dict.fromkeys(kinds.values()):
            names = ", ".join(name for name, each in kinds.items() if each is kind)
            yield section, names, list(_keys(kind, but=common.model_fields))


def page() -> str:
    parts = [PAGE.read_text("utf-8").partition(_MARK)[0] + _MARK]
    for section, kinds, keys in tables():
        key = "algorithm" if section == "compression" else "name"
        parts.append(f"### `{key}: {kinds}`\n" if kinds else f"## {section or 'Top level'}\n")
        rows = ["| Key | Default | |\n|---|---|---|\n", *map(_row, keys)]
        parts.append("".join(rows) if keys else "No keys of its own.\n")
    return "\n".join(parts)


def _row(key: Key) -> str:
    others = [f"`{choice}`" for choice in key.choices if choice != key.default]
    lead = f"{'Or' if key.default else 'One of'} {', '.join(others)}. " if others else ""
    default = f"`{key.default}`" if key.default not in ("", "needed") else key.default
    return f"| `{key.name}` | {default} | {lead}{key.meaning} |\n"


def _keys(schema: type[Section], but: Any = (), prefix: str = "") -> Iterator[Key]:
    for name, field in schema.model_fields.items():
        if name in but:
            continue
        if inner := _section_in(field):
            yield from _keys(inner, prefix=f"{prefix}{name}.")
            continue
        needed = None if prefix else "needed"  # A section inside another may be left out whole.
        default = needed if field.is_required() else field.get_default(call_default_factory=True)
        shown = "" if default in (None, [], {}) else json.dumps(default).replace('"', "")
        choices = [str(each) for each in _choices(field.annotation)]
        yield Key(prefix + name, shown, choices, field.description or _docstring(schema, name))


def _section_in(field: FieldInfo) -> type[Section] | None:
    kinds = (field.annotation, *get_args(field.annotation))
    return next((k for k in kinds if get_origin(k) is None and _is_a_section(k)), None)


def _is_a_section(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, Section)


def _choices(kind: Any) -> list[Any]:
    parts = get_args(kind)[: 1 if get_origin(kind) is Annotated else None]
    return list(parts) if get_origin(kind) is Literal else [c for p in parts for c in _choices(p)]


def _docstring(schema: type[Section], name: str) -> str:
    for owner in filter(_is_a_section, schema.__mro__):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        for key, below in pairwise(definition.body):
            is_the_key = isinstance(key, ast.AnnAssign) and key.target.id == name
            if is_the_key and isinstance(below, ast.Expr):
                return " ".join(below.value.value.split())
    return ""


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
