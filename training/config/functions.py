"""The user's own functions, which a config names as `module:function`."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from ...callbacks.core.errors import BadInputError, did_you_mean


def import_function(name: str, key: str) -> Callable[..., Any]:
    """Return the function in `module:function`, looking in the working directory too."""
    module_name, _, function_name = name.rpartition(":")
    module_name = module_name.removesuffix(".py").replace("/", ".").lstrip(".")
    if not module_name:
        raise BadInputError(f"{key} must look like module:function, not {name!r}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise BadInputError(
            f"{key} is {name!r}, but there is no module {error.name!r}, installed or in "
            f"{os.getcwd()}."
        ) from None
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        raise BadInputError(
            f"{key} is {name!r}, but {module_name} has no function {function_name!r}."
            + did_you_mean(function_name, dir(module))
        )
    return function
