"""Keeping a forked child, such as a data loader's worker, out of its parent's run."""

from __future__ import annotations

import os
from typing import Callable


def at_fork(in_child: Callable[[], object], **in_parent: Callable[[], object]) -> None:
    """Call a function in each forked child. `in_parent` is passed to `os.register_at_fork`."""
    if hasattr(os, "register_at_fork"):  # Windows does not fork.
        os.register_at_fork(after_in_child=in_child, **in_parent)
