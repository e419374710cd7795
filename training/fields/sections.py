"""The base classes and field types of config sections."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from ...callbacks.core.errors import did_you_mean
from ...callbacks.core.periods import Period
from .yaml_files import Unquoted, parse_value

# Absolute, so that a run's config means the same in any working directory.
FullPath = Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().absolute()))]


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def _whole(value: Any) -> Any:
    """Let `"1e3"` through, as `1e3` is."""
    is_exponential = isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d\d?", value)
    return float(value) if is_exponential else _not_a_switch(value)


def _period(value: Any) -> int | str:
    period = Period.parse(value, "it")
    return int(period.amount) if period.unit == "steps" and not period.amount % 1 else str(period)


def typed(value: Any, untyped: type[str] = Unquoted) -> Any:
    """Return free-form settings, with each text of this kind as what it means in YAML."""
    if isinstance(value, dict):
        return {key: typed(item, untyped) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item, untyped) for item in value]
    return parse_value(value) if isinstance(value, untyped) else value


def listed(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


Whole = Annotated[int, BeforeValidator(_whole)]

Count = Annotated[Whole, Field(gt=0)]

Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_switch)]

Positive = Annotated[Number, Field(gt=0)]

Share = Annotated[Number, Field(ge=0, lt=1)]

Counts = Annotated[list[Count], BeforeValidator(listed)]

Seed = Annotated[Whole, Field(ge=0, lt=2**32)]

Names = Annotated[list[str], BeforeValidator(listed)]

PeriodText = Annotated[int | str, BeforeValidator(_period)]

Params = Annotated[dict[str, Any], BeforeValidator(lambda value: typed(value))]


class Section(BaseModel):
    """A part of the config. An unknown key is an error that names the nearest known one.

    Give each key a docstring, and run `make docs`.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                hint = did_you_mean(key, cls.model_fields)
                known = f" The keys here are {', '.join(cls.model_fields)}."
                raise key_error(key, hint or known, kind="unknown_key")
        return value


class Choice(Section):
    """A section whose `name` picks a subclass, which may have keys of its own."""

    name: str


def choose(value: Any, default: str, variants: Mapping[str, type[Choice]], kind: str) -> Choice:
    """Return a section as the variant that it names."""
    if isinstance(value, Choice):
        return value
    if not isinstance(value, dict):
        raise ValueError(f"must be a section such as {{name: {default}}}, not {value!r}")
    name = str(value.get("name", default) or "")
    if name not in variants:
        known, hint = ", ".join(variants), did_you_mean(name, variants)
        raise key_error("name", f"is {name!r}, which is none of the {kind}: {known}.{hint}")
    return variants[name].model_validate({**value, "name": name})


def key_error(key: str, message: str, kind: str = "bad_value") -> ValidationError:
    """Return an error that points at one key of the section that is being checked."""
    error = PydanticCustomError(kind, "{message}", {"message": message})
    detail = InitErrorDetails(type=error, loc=(key,), input=None)
    return ValidationError.from_exception_data("config", [detail])
