"""The `callbacks` section: the library's `RunSettings`, as keys of a config."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from ...callbacks.core.settings import RunSettings
from ..fields.sections import Count, Names, PeriodText, Positive, Section


class WandbParams(Section):
    project: str | None = None
    """By default, from W&B's own settings."""
    entity: str | None = None
    """The user or the team."""
    run_name: str | None = None
    """By default, the run directory's name."""
    tags: Names | None = None
    """The run's tags."""
    group: str | None = None
    """The run's group."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """By default, from W&B's own settings."""


class MlflowParams(Section):
    tracking_uri: str | None = None
    """By default, from MLflow's own settings."""
    experiment: str | None = None
    """Its name. It is made if need be."""
    run_name: str | None = None
    """By default, the run directory's name."""
    tags: dict[str, Any] | None = None
    """The run's tags, by name."""


# The type in a config of each kind of key that the library has.
_TYPES: dict[str, Any] = {
    "action": Literal["warn", "skip", "stop", "ignore"],
    "count": Count,
    "format": Literal["h5", "trainable"],
    "mode": Literal["max", "min"],
    "name": str,
    "names": Names,
    "period": PeriodText,
    "positive": Positive,
    "switch": bool,
    "urls": str | list[str],
    "window": Annotated[list[Count], Field(min_length=2, max_length=2)],
}


def _type_of(about: Mapping[str, Any]) -> Any:
    return _TYPES[about["kind"]] | None if about["default"] is None else _TYPES[about["kind"]]


_KEYS: dict[str, Any] = {
    key.name: (_type_of(about), Field(about["default"], description=about["help"]))
    for key in dataclasses.fields(RunSettings)
    if (about := key.metadata)["help"]
}

CallbacksConfig: Any = create_model(
    "CallbacksConfig",
    __base__=Section,
    **_KEYS,
    wandb_params=(WandbParams, Field(default_factory=WandbParams)),
    mlflow_params=(MlflowParams, Field(default_factory=MlflowParams)),
)
