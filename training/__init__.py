"""The training harness behind the `fitrig` command, and its exact resume for your own scripts."""

from typing import TYPE_CHECKING

from ..callbacks.core.exports import lazy_exports

if TYPE_CHECKING:
    from .resumable_fit import fit as fit

_MODULES = {
    "fit": ".resumable_fit",
}

__all__ = sorted(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
