"""Hyperparameters as users hold them: a Namespace, a mapping or a dataclass."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Mapping

from .errors import BadInputError

_SECRET_KEY = re.compile(r"(^|[_.-])(api_?key|token|password|passwd|secret|credentials?)$", re.I)
# In a text model these name a piece of the vocabulary.
_VOCABULARY_KEY = re.compile(r"(^|[_.-])(pad|unk|bos|eos|cls|sep|mask|per)_token$", re.I)


def as_dict(hyperparams: Any) -> dict[str, Any]:
    """Return the hyperparameters by name. None is none."""
    if hyperparams is None:
        return {}
    if dataclasses.is_dataclass(hyperparams) and not isinstance(hyperparams, type):
        return {f.name: getattr(hyperparams, f.name) for f in dataclasses.fields(hyperparams)}
    if hasattr(hyperparams, "keys"):  # `wandb.config` is a mapping in all but type.
        return {str(key): value for key, value in dict(hyperparams).items()}
    if hasattr(hyperparams, "__dict__"):
        return dict(vars(hyperparams))
    raise BadInputError(
        "hyperparams must be a Namespace, a mapping or a dataclass, "
        f"not {type(hyperparams).__name__}."
    )


def switch(hyperparams: Mapping[str, Any], key: str, default: bool = False) -> bool:
    """Return a switch, which argparse or a sweep may have left as text."""
    value = hyperparams.get(key)
    if value is None:
        return default
    if not isinstance(value, str):
        return bool(value)
    if value.lower() in ("true", "yes", "on", "1"):
        return True
    if value.lower() in ("false", "no", "off", "0", ""):
        return False
    raise BadInputError(f"{key} must be true or false, not {value!r}.")


def without_secrets(value: Any) -> Any:
    """Return plain data with the values of keys such as `api_key` and `password` hidden."""
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "(hidden)"
        if _SECRET_KEY.search(key) and not _VOCABULARY_KEY.search(key)
        else without_secrets(item)
        for key, item in value.items()
    }
