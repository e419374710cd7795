"""The training harness behind the `fitrig` command, and its parts for your own scripts."""

from typing import TYPE_CHECKING

from ..callbacks.core.exports import lazy_exports

if TYPE_CHECKING:
    from .distributed.strategies import make_strategy as make_strategy
    from .evaluation.folders import find_checkpoint as find_checkpoint
    from .models.balance import suggest_splits as suggest_splits
    from .models.factory import create_model as create_model
    from .models.manipulator import ModelManipulator as ModelManipulator
    from .resumable_fit import fit as fit
    from .validating import ValidationResults as ValidationResults
    from .validating import validate as validate

_MODULES = {
    "ModelManipulator": ".models.manipulator",
    "ValidationResults": ".validating",
    "create_model": ".models.factory",
    "find_checkpoint": ".evaluation.folders",
    "fit": ".resumable_fit",
    "make_strategy": ".distributed.strategies",
    "suggest_splits": ".models.balance",
    "validate": ".validating",
}

__all__ = sorted(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
