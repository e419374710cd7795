"""Keras callbacks that measure a run, checkpoint it and report it. Start at `CallbackFactory`."""

from typing import TYPE_CHECKING

from .core.exports import lazy_exports

if TYPE_CHECKING:
    from .adjust.all_reduce import AllReduceMetricsCallback as AllReduceMetricsCallback
    from .adjust.correction import CorrectionMetricCallback as CorrectionMetricCallback
    from .adjust.remover import DataRemoverCallback as DataRemoverCallback
    from .checkpoint.callback import CheckpointCallback as CheckpointCallback
    from .core.errors import DivergedError as DivergedError
    from .factory import CallbackFactory as CallbackFactory
    from .measure.compilation_time import CompilationTimeCallback as CompilationTimeCallback
    from .measure.cpu_memory import CPUMemoryCallback as CPUMemoryCallback
    from .measure.epoch import EpochCalculationCallback as EpochCalculationCallback
    from .measure.learning_rate import LRLoggerCallback as LRLoggerCallback
    from .measure.loss_scale import (
        LossScalingFactorLoggerCallback as LossScalingFactorLoggerCallback,
    )
    from .measure.throughput import ThroughputEstimatorCallback as ThroughputEstimatorCallback
    from .outfeed.debug import DebugCallback as DebugCallback
    from .outfeed.mean import OutFeedQueueCallback as OutFeedQueueCallback
    from .outfeed.queue import OutfeedQueue as OutfeedQueue
    from .sinks.console import LoggingCallback as LoggingCallback
    from .sinks.wandb_sink import CustomWandbCallback as CustomWandbCallback
    from .validation.checkpoint_epoch import EpochFromCkptNameCallback as EpochFromCkptNameCallback
    from .validation.epochs_to_target import EpochsToTargetCallback as EpochsToTargetCallback
    from .validation.optimization_metric import (
        OptimizationMetricCallback as OptimizationMetricCallback,
    )

_MODULES = {
    "CallbackFactory": ".factory",
    "DivergedError": ".core.errors",
    "OutfeedQueue": ".outfeed.queue",
    "ThroughputEstimatorCallback": ".measure.throughput",
    "CompilationTimeCallback": ".measure.compilation_time",
    "EpochCalculationCallback": ".measure.epoch",
    "CPUMemoryCallback": ".measure.cpu_memory",
    "LRLoggerCallback": ".measure.learning_rate",
    "LossScalingFactorLoggerCallback": ".measure.loss_scale",
    "OutFeedQueueCallback": ".outfeed.mean",
    "DebugCallback": ".outfeed.debug",
    "DataRemoverCallback": ".adjust.remover",
    "AllReduceMetricsCallback": ".adjust.all_reduce",
    "CorrectionMetricCallback": ".adjust.correction",
    "CheckpointCallback": ".checkpoint.callback",
    "LoggingCallback": ".sinks.console",
    "CustomWandbCallback": ".sinks.wandb_sink",
    "EpochFromCkptNameCallback": ".validation.checkpoint_epoch",
    "OptimizationMetricCallback": ".validation.optimization_metric",
    "EpochsToTargetCallback": ".validation.epochs_to_target",
}

__all__ = sorted(_MODULES)
__getattr__, __dir__ = lazy_exports(__name__, _MODULES)
