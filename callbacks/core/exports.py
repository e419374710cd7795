"""Lazy exports, so that importing a package does not import Keras.

lazy-loader's `attach_stub` does the same, but the library depends on NumPy, h5py and psutil alone.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import sys
from typing import Any, Callable


def lazy_exports(name: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return a module's `__getattr__`, `__dir__` and `__all__`.

    It exports what it imports under `if TYPE_CHECKING`, and imports each name on first use.
    """
    module = sys.modules[name]
    block = next(s for s in ast.parse(inspect.getsource(module)).body if isinstance(s, ast.If))
    lines = {
        alias.name: line
        for line in block.body
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    }

    def find(export: str) -> Any:
        if export not in lines:
            raise AttributeError(f"module {name!r} has no attribute {export!r}")
        line = lines[export]
        home = importlib.__import__(line.module or "", vars(module), None, [export], line.level)
        return getattr(home, export)

    return find, lambda: sorted({*vars(module), *lines}), sorted(lines)
