"""Describing functions and objects by what they hold, in the same way in every process."""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import inspect
import json
import numbers
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from .plain_data import name_of, plain_data

# Code in these folders is known by its name alone, so that an upgrade is not taken for an edit.
_INSTALLED = (
    *(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(__file__).parents[2] / package) for package in ("callbacks", "training")),
)
_LIBRARIES = ("keras", "tensorflow", "jax", "torch", "numpy")
_METHODS = ("call", "__call__", "forward", "train_step", "compute_loss")
_DEEPEST = 4


def digest_of(value: Any, digits: int = 8) -> str:
    """Return a short hash of plain data."""
    text = json.dumps(value, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def by_value(value: Any, depth: int = 0) -> Any:
    """Return a loss, a schedule or a setting as plain data, with a hash of any code of the user's.

    An object gives its class and its public attributes. Variables and tensors, whose values change
    as training goes, give only their class.
    """
    if value is None or isinstance(value, (str, numbers.Real, np.generic, np.ndarray)):
        return plain_data(value)
    if depth > _DEEPEST or isinstance(value, (type, types.ModuleType)):
        return name_of(value)
    if isinstance(value, Mapping):
        return {str(key): by_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        items = [by_value(item, depth + 1) for item in value]
        return items if isinstance(value, (list, tuple)) else sorted(items, key=repr)
    if isinstance(value, functools.partial):
        return by_value({"function": value.func, "arguments": value.args, **value.keywords}, depth)
    if inspect.isroutine(value) or hasattr(type(value), "python_function"):
        return _function_by_value(value, depth)
    described = {"class": type(value).__name__, **code_of_methods(value)}
    if callable(value) and not hasattr(value, "weights"):  # A loss or a schedule, but no layer.
        own = getattr(value, "__dict__", {}).items()
        described.update(by_value({k: v for k, v in own if is_a_setting(k)}, depth))
    return described


def code_of_methods(holder: Any) -> dict[str, Any]:
    """Return, by name, a hash of each method of the user's that decides what an object computes."""
    methods = {name: getattr(type(holder), name, None) for name in _METHODS}
    return {name: by_value(each, 1) for name, each in methods.items() if is_users_function(each)}


def is_users_function(value: Any) -> bool:
    """Return whether a value is a Python function that no installed package has defined."""
    function = _unwrapped(value)
    if function is None or str(function.__globals__.get("__name__")).split(".")[0] in _LIBRARIES:
        return False
    return _is_users_file(function.__code__.co_filename)


def is_users_class(kind: type) -> bool:
    """Return whether neither Python nor an installed package has defined a class."""
    module = str(kind.__module__)
    path = getattr(sys.modules.get(module), "__file__", None)
    is_library = module.split(".")[0] in _LIBRARIES
    return module == "__main__" or (path is not None and not is_library and _is_users_file(path))


def _is_users_file(path: str) -> bool:
    return not path.startswith(_INSTALLED) and "-packages" not in path


def is_a_setting(attribute: str) -> bool:
    """Return whether an attribute is public, and is not one that Keras sets for its own use."""
    is_public = not attribute.startswith("_") or attribute.endswith("fn_kwargs")
    return is_public and attribute not in ("name", "built")


def _unwrapped(value: Any) -> Any:
    """Return the Python function behind a method or a decorator, or None."""
    if hasattr(type(value), "python_function"):  # A `tf.function`.
        value = value.python_function
    value = value.__func__ if inspect.ismethod(value) else value
    value = inspect.unwrap(value) if inspect.isfunction(value) else value
    return value if inspect.isfunction(value) else None


def _function_by_value(value: Any, depth: int) -> Any:
    if not is_users_function(value):
        return name_of(value)
    function = _unwrapped(value)
    used = {name: by_value(each, depth + 1) for name, each in _constants_of(function)}
    code = digest_of(_instructions(function.__code__))
    return {"function": function.__name__, "code": code, **used}


def _constants_of(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the numbers and the functions that a function reads from outside, and never sets."""
    code = function.__code__
    instructions = list(dis.get_instructions(code))
    written = {each.argval for each in instructions if each.opname.startswith("STORE_")}
    read = (each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    values = {name: function.__globals__.get(name) for name in read}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable may have no value yet.
            values[name] = cell.cell_contents
    values = {name: value for name, value in values.items() if name not in written}
    names = reversed(code.co_varnames[: code.co_argcount])
    values.update(zip(names, reversed(function.__defaults__ or ())))
    for name, value in values.items():
        if isinstance(value, numbers.Real) or (value is not function and is_users_function(value)):
            yield name, value


def _instructions(code: types.CodeType) -> list[Any]:
    """Return what a function does, without its line numbers, comments and docstring."""
    listed: list[Any] = []
    for each in dis.get_instructions(code):
        argument = each.argval
        if isinstance(argument, types.CodeType):
            argument = _instructions(argument)
        elif isinstance(argument, frozenset):  # Its order differs from process to process.
            argument = sorted(map(repr, argument))
        if each.opname not in ("NOP", "EXTENDED_ARG"):
            listed.append([each.opname, argument if isinstance(argument, list) else repr(argument)])
    return listed
