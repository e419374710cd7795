"""The training harness behind the `fitrig` command, and its parts for your own scripts."""

from typing import TYPE_CHECKING

from ..callbacks.core.exports import lazy_exports

if TYPE_CHECKING:
    from .compression.callback import CompressionCallback as CompressionCallback
    from .compression.preparing import prepare_compression as prepare_compression
    from .distributed.strategies import make_strategy as make_strategy
    from .evaluation.folders import find_checkpoint as find_checkpoint
    from .experiment import Experiment as Experiment
    from .models.balance import suggest_splits as suggest_splits
    from .models.factory import create_model as create_model
    from .models.freezing import freeze as freeze
    from .models.freezing import unfreeze as unfreeze
    from .models.groups import list_layers as list_layers
    from .models.manipulator import ModelManipulator as ModelManipulator
    from .resumable_fit import fit as fit
    from .serving.exporting import Export as Export
    from .serving.exporting import export as export
    from .serving.loading import load_predictor as load_predictor
    from .serving.predictor import Predictor as Predictor
    from .validating import ValidationResults as ValidationResults
    from .validating import validate as validate

_MODULES = {
    "CompressionCallback": ".compression.callback",
    "Experiment": ".experiment",
    "Export": ".serving.exporting",
    "ModelManipulator": ".models.manipulator",
    "Predictor": ".serving.predictor",
    "ValidationResults": ".validating",
    "create_model": ".models.factory",
    "export": ".serving.exporting",
    "find_checkpoint": ".evaluation.folders",
    "fit": ".resumable_fit",
    "freeze": ".models.freezing",
    "list_layers": ".models.groups",
    "load_predictor": ".serving.loading",
    "make_strategy": ".distributed.strategies",
    "prepare_compression": ".compression.preparing",
    "suggest_splits": ".models.balance",
    "unfreeze": ".models.freezing",
    "validate": ".validating",
}

__all__ = sorted(_MODULES)
__getattr__, __dir__ = lazy_exports(__name__, _MODULES)
