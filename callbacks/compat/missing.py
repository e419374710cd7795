"""Going on without a private name that this Keras lacks, and warning once of what is lost."""

from __future__ import annotations

from typing import Any

from ..core.messages import Notices
from .version import KERAS_VERSION

_notices = Notices()


def private(owner: Any, name: str, lost: str) -> Any:
    """Return a private attribute of one of Keras's objects or modules, or else None.

    Args:
        lost: What the user loses without the attribute, as a clause.
    """
    if not hasattr(owner, name):
        _notices.warn(lost, f"{lost}, because Keras {KERAS_VERSION} has no `{name}`.")
    return getattr(owner, name, None)
