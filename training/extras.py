"""Importing the libraries that come with an extra, with their telemetry off."""

from __future__ import annotations

import importlib
import os
from typing import Any

from ..callbacks.core.errors import BadInputError

# A variable that the user has set stays as it is, even when it is empty.
_NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def import_extra(module: str, extra: str, who: str) -> Any:
    """Return a module, or say which extra `who` needs."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(module)
    except (ImportError, AttributeError) as error:  # keras-hub on another Keras fails either way.
        raise BadInputError(
            f"{who} needs {module}, which cannot be imported: {error}. "
            f"Install the extra: pip install '.[{extra}]'"
        ) from None
