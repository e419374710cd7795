"""Keras callbacks that measure a run, checkpoint it and report it. Start at `CallbackFactory`."""

from typing import TYPE_CHECKING

from .core.exports import lazy_exports

if TYPE_CHECKING:
    from .adjust.all_reduce import AllReduceMetricsCallback as AllReduceMetricsCallback
    from .adjust.correction import CorrectionMetricCallback as CorrectionMetricCallback
    from .adjust.remover import DataRemoverCallback as DataRemoverCallback
    from .callback import Callback as Callback
    from .callback import Sink as Sink
    from .checkpoint.callback import CheckpointCallback as CheckpointCallback
    from .core.errors import DivergedError as DivergedError
    from .core.rows import Row as Row
    from .dashboards.wandb_sink import CustomWandbCallback as CustomWandbCallback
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
    from .sinks.logging_lines import LoggingCallback as LoggingCallback
    from .validation.checkpoint_epoch import EpochFromCkptNameCallback as EpochFromCkptNameCallback
    from .validation.epochs_to_target import EpochsToTargetCallback as EpochsToTargetCallback
    from .validation.optimization_metric import (
        OptimizationMetricCallback as OptimizationMetricCallback,
    )

__getattr__, __dir__, __all__ = lazy_exports(__name__)
