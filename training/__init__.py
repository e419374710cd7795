"""The training harness behind the `fitrig` command, and its parts for your own scripts."""

from typing import TYPE_CHECKING

from ..callbacks.core.exports import lazy_exports

if TYPE_CHECKING:
    from .api.experiment import Experiment as Experiment
    from .api.export import Export as Export
    from .api.export import export as export
    from .api.fit import fit as fit
    from .api.loaded_run import LoadedRun as LoadedRun
    from .api.loaded_run import load_run as load_run
    from .api.loading import load_predictor as load_predictor
    from .api.replay import replay as replay
    from .api.validate import ValidationResults as ValidationResults
    from .api.validate import validate as validate
    from .compression.callback import CompressionCallback as CompressionCallback
    from .compression.preparing import prepare_compression as prepare_compression
    from .distributed.strategies import make_strategy as make_strategy
    from .evaluation.folders import find_checkpoint as find_checkpoint
    from .explaining.result import Replay as Replay
    from .models.editing.freezing import freeze as freeze
    from .models.editing.freezing import list_layers as list_layers
    from .models.editing.freezing import unfreeze as unfreeze
    from .models.editing.manipulator import ModelManipulator as ModelManipulator
    from .models.editing.pipeline import suggest_splits as suggest_splits
    from .models.factory import create_model as create_model
    from .serving.predictor import Predictor as Predictor

__getattr__, __dir__, __all__ = lazy_exports(__name__)
