"""All that `fitrig.training` may use of the library, beside its public names.

These names are not public, and may change. Each is imported on first use, so a command that only
reads a config or a run does not load Keras.
"""

from typing import TYPE_CHECKING

from .core.exports import lazy_exports

if TYPE_CHECKING:
    from .backends import device
    from .backends.base import Buffer
    from .backends.clusters import cluster_of, cluster_of_strategy
    from .backends.copies import Copier
    from .backends.logs import plain_logs
    from .backends.saved_state import SavedState, jax_variables
    from .backends.variables import view, views
    from .base import Callback, Sink
    from .buckets.run import run_directory
    from .checkpoint.choice import Metadata, choose_checkpoint, resume_points
    from .checkpoint.format import (
        epoch_in_name,
        list_checkpoints,
        read_metadata,
        step_in_name,
        verify,
    )
    from .checkpoint.ledger import Fingerprint, Ledger, ValidationRow
    from .checkpoint.monitor import MonitorCallback
    from .checkpoint.restoring import orbax_format
    from .checkpoint.results import (
        Checkpoint,
        Results,
        digest,
        fingerprint_of,
        scored,
        summarize,
        value_of,
    )
    from .checkpoint.run_checkpoints import RunCheckpointCallback
    from .checkpoint.snapshots import write_weights
    from .checkpoint.stopping import StopSignalsCallback
    from .compat import fit_loop
    from .compat.fit_call import FitCall
    from .compat.layers import all_layers, children_of, is_variable
    from .compat.metrics import all_metrics, output_losses
    from .compat.optimizers import all_optimizers, innermost, optimizers_of, scales_loss, wrapped
    from .compat.patches import Patches
    from .compat.random_state import host_generators, restore, states_of
    from .compat.saving import load_weights, saved_layers
    from .compat.version import BACKEND
    from .core.cluster import ALONE, Cluster
    from .core.differences import config_changes, describe, differences, flattened
    from .core.errors import BadInputError, WorkerLostError, did_you_mean
    from .core.executions import Execution, Logs
    from .core.installation import installed_version, needs_extra
    from .core.messages import Notices, console, logger, show
    from .core.output import tolerating_lost_output
    from .core.periods import Period
    from .core.process import available_cores
    from .core.progress import OWN_LOOP, OwnLoop, ceil_steps
    from .core.rows import Row
    from .core.secrets import HIDDEN, without_secrets
    from .core.settings import RUN_DIR_VARIABLE, RunSettings, as_dict, is_wandb_trial, set_by_sweep
    from .core.signals import StopHandler, error_for
    from .core.stages import stages_of
    from .core.targets import Criterion, Target, best_first, infer_mode
    from .factory import for_validation, run_callbacks
    from .recovery.incidents import read_incidents
    from .recovery.replaying import Reached, ReplayCallback
    from .recovery.rule import STEPS_BETWEEN_INCIDENTS, Baseline, Rule
    from .session.open_sessions import aborting_on_error
    from .session.session import progress_of
    from .sinks import wandb_runs
    from .sinks.run_summary import RunSummaryCallback
    from .sinks.tensorboard_sink import TensorBoardCallback
    from .sinks.wandb_sink import open_wandb_run
    from .storage import json_files
    from .storage.checksums import FOLDER_SUFFIX
    from .storage.files import replacing, sync, write_text
    from .storage.hdf5 import open_hdf5
    from .storage.locks import taking_turns
    from .storage.ownership import EXPORT_MANIFEST, check_may_replace, not_ours
    from .storage.run_directory import FORMAT_VERSION, RunDirectory, is_url
    from .storage.yaml_text import to_yaml
    from .validation.checkpoint_epoch import select_checkpoint
    from .validation.periodic import ValidateEveryCallback
    from .validation.recording import RecordResultsCallback
    from .validation.target import TargetCallback, add_earlier_results

__getattr__, __dir__, __all__ = lazy_exports(__name__)
