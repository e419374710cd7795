"""The only place that knows the order of the callbacks."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

from .adjust.all_reduce import AllReduceMetricsCallback
from .adjust.correction import CorrectionMetricCallback
from .adjust.remover import DataRemoverCallback
from .backends import device
from .buckets.run import run_directory
from .callback import Callback, Sink
from .checkpoint.callback import CheckpointCallback
from .core.directions import infer_mode
from .core.errors import BadInputError
from .core.periods import Period, Trigger
from .core.plain_data import plain_data
from .core.schedule import Schedule
from .core.settings import RunSettings, Switches, as_dict, set_by_sweep, warn_of_near_misses
from .core.targets import Criterion, Target, check_mode
from .dashboards import wandb_runs
from .dashboards.callback import DashboardsCallback
from .dashboards.dashboards import NAMES, Dashboards
from .dashboards.wandb_sink import CustomWandbCallback
from .measure.compilation_time import CompilationTimeCallback
from .measure.cpu_memory import CPUMemoryCallback
from .measure.device_memory import DeviceMemoryCallback
from .measure.epoch import EpochCalculationCallback
from .measure.eta import EtaCallback
from .measure.flops import FlopsCallback
from .measure.layer_stats import LayerStatsCallback
from .measure.learning_rate import LRLoggerCallback
from .measure.loss_scale import LossScalingFactorLoggerCallback
from .measure.throughput import ThroughputEstimatorCallback
from .measure.time_shares import TimeSharesCallback
from .measure.tokens import TokensCallback
from .outfeed.debug import DebugCallback
from .outfeed.mean import OutFeedQueueCallback
from .outfeed.queue import Queue
from .outfeed.step_values import StepValuesCallback
from .recording.taps import LOSS_SCALE
from .run.fork import Fork
from .run.identity import Identity
from .run.notifier import Notifier
from .run.profiler import Profiler
from .run.record import RunRecord
from .run.requests import Requests
from .run.resume import Resumer
from .run.run import Run
from .run.saver import RunSaver
from .run.signals import StopSignals
from .run.validation_sets import ValidationSets
from .run.validator import Validator
from .run.watchdog import Watchdog
from .run.workers import Workers
from .scores.monitor import Monitor
from .scores.retention import Retention
from .scores.scorer import Scorer
from .scores.sweeps import Request
from .sinks.console import RunLoggingCallback
from .sinks.json_lines import JsonLinesCallback
from .sinks.logging_lines import LoggingCallback
from .sinks.steps_file import StepsFileCallback
from .spikes.guard import Guard
from .storage.run_directory import RunDirectory
from .validation.checkpoint_epoch import EpochFromCkptNameCallback
from .validation.epochs_to_target import EpochsToTargetCallback
from .validation.optimization_metric import OptimizationMetricCallback
from .validation.recording import RecordResultsCallback, RecordUsersLoopCallback
from .validation.target import TargetCallback

_EPOCH_TYPES = (EpochCalculationCallback, EpochFromCkptNameCallback)


class CallbackFactory:
    """Turns hyperparameters into an ordered list of callbacks."""

    @staticmethod
    def from_hyperparams(
        hyperparams: Any = None,
        *,
        extra: Iterable[Any] = (),
        validation_sets: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Return callbacks that record a whole run in a run directory.

            model.fit(data, epochs=10, callbacks=CallbackFactory.from_hyperparams({"wandb": True}))

        Args:
            hyperparams: A Namespace, mapping or dataclass. docs/callbacks.md lists the keys that
                are read. All of them are recorded as the run's config.
            extra: Your own callbacks. They run after fitrig's measurements and before its sinks,
                so they can read the one and add to the other. A `Sink` joins the sinks.
            validation_sets: More data to validate on, by name, in any form of `validation_data`
                but a generator. The results are logged as `<name>/<metric>`.

        Raises:
            ValueError: If a value cannot be used. If `run_dir` holds a run that is not resumed,
                `fit` raises it before it writes anything: the list may only be for validation.
        """
        values = {**as_dict(hyperparams), **set_by_sweep()}
        if isinstance(values.get("validation_sets"), Mapping) and validation_sets is None:
            raise BadInputError(
                "validation_sets is no hyperparameter. Pass it beside them: "
                "from_hyperparams(hyperparams, validation_sets={name: data})."
            )
        warn_of_near_misses(values)
        settings = RunSettings.read(values)
        directory = run_directory(settings.run_dir, settings.storage_options)
        # A folder that can be neither trained in nor validated is refused at once.
        directory.will_resume(resume=True)
        record = RunRecord(directory, plain_data(values), settings.resume)
        run = new_run(settings, record, ValidationSets(validation_sets))
        return [run, *observers(settings, directory, values, extra=_checked(extra))]

    @staticmethod
    def get_callbacks(
        log_period: float | None,
        images_per_execution: float | None,
        model: Any,
        micro_batches_per_epoch: float | None,
        outfeed_queues: Iterable[tuple[str, Queue]] | None = None,
        debug_outfeed_queues: Iterable[tuple[str, Queue]] | None = (),
        checkpoint_period: float | None = 0,
        checkpoint_phase: float | None = 0,
        checkpoint_dir: str | os.PathLike[str] | None = "checkpoints",
        hyperparams: Any = None,
        correct_metric: tuple[str, float] | None = None,
        fields_to_remove: Iterable[str] | None = (),
    ) -> list[Callback]:
        """Return the callbacks for `fit` or `evaluate`. Pass 0 or None for what is not used.

        Args:
            log_period: Steps between rows.
            images_per_execution: Samples in a whole execution, on all replicas.
            model: The model.
            micro_batches_per_epoch: Steps in an epoch.
            outfeed_queues: (name, queue) pairs whose means are logged.
            debug_outfeed_queues: (name, queue) pairs whose raw values are logged.
            checkpoint_period: Steps between checkpoints.
            checkpoint_phase: The step of the first checkpoint, if it is not the period.
            checkpoint_dir: The folder for checkpoints.
            hyperparams: A Namespace, mapping or dataclass. Its switches `auto_loss_scaling`,
                `compile_only`, `distributed_training`, `accelerator_side_reduction` and `wandb`
                are read, with `wandb_params`. All of it becomes the W&B run's config.
            correct_metric: A metric's name, and a factor to multiply it by.
            fields_to_remove: Keys to drop from the logs.
        """
        switches = Switches.read(as_dict(hyperparams))
        callbacks = _measuring(switches, images_per_execution, micro_batches_per_epoch)
        callbacks += [OutFeedQueueCallback(queue, name) for name, queue in outfeed_queues or ()]
        if fields_to_remove:
            callbacks.append(DataRemoverCallback(fields_to_remove))
        callbacks += [DebugCallback(queue, name) for name, queue in debug_outfeed_queues or ()]
        if switches.all_reduce:
            callbacks.append(AllReduceMetricsCallback())
        if Period.parse(checkpoint_period, "checkpoint_period"):
            callbacks.append(
                CheckpointCallback(checkpoint_period, checkpoint_phase, checkpoint_dir)
            )
        if correct_metric:
            callbacks.append(CorrectionMetricCallback(*correct_metric))
        if Period.parse(log_period, "log_period"):
            callbacks.append(LoggingCallback(log_period))
            if switches.wandb:
                callbacks.append(CustomWandbCallback(log_period, hyperparams, model))
        return callbacks

    @staticmethod
    def set_validation_only_callbacks(
        callbacks: list[Any],
        ckpt_list: Iterable[str | os.PathLike[str]] | None,
        sweep: bool,
        target_field: str,
        target_value: float,
        *,
        mode: str | None = None,
        tolerance: float = 0.02,
        name: str | None = None,
        select: bool | None = None,
    ) -> list[Any]:
        """Rewrite the list in place for validating checkpoints, and return it.

            CallbackFactory.set_validation_only_callbacks(callbacks, paths, True, "accuracy", 0.9)
            for path in paths:
                model.load_weights(path)
                model.evaluate(data, callbacks=callbacks)

        A list from `from_hyperparams` also records each result in its run's validation.jsonl. On
        the data set that picks the run's best checkpoint, it does so by `target_field`.

        Args:
            callbacks: A list from this factory.
            ckpt_list: The checkpoints, in the order in which they will be evaluated.
            sweep: Whether to add `optimization_metric` and `epoch_to_target`, by which a
                hyperparameter sweep ranks its runs.
            target_field: The metric that those judge.
            target_value: The value that it should reach.
            mode: "max" if higher is better, else "min". By default it is "max", unless the list is
                from `from_hyperparams` and the metric tells otherwise.
            tolerance: How fast `optimization_metric` falls off short of the target.
            name: The data set's name in the run. By default, the run finds out which set it is.
            select: Whether this data is to pick the run's best checkpoint.

        Raises:
            ValueError: If the list has no epoch callback. The list is then left as it was.
        """
        if not any(isinstance(callback, _EPOCH_TYPES) for callback in callbacks):
            raise BadInputError(
                "The list has no EpochCalculationCallback or EpochFromCkptNameCallback to replace. "
                "Pass a list from CallbackFactory.get_callbacks or from_hyperparams."
            )
        metric, request = re.sub("^val_", "", str(target_field)), Request(name, select)
        run = run_in(callbacks)
        guess = check_mode(mode or (run and infer_mode(metric)) or "max")
        target = Target(target_value, guess, tolerance) if sweep else None
        recorder = None
        if run is not None:
            if "{id}" in run.record.directory.name:
                raise BadInputError(
                    "run_dir has {id}, which only a call to `fit` can fill in. Train with this "
                    "list first, or give the run's own folder as run_dir."
                )
            by, asks_the_model = Criterion(metric, guess, target), not (mode or sweep)
            directory, config = run.record.directory.for_a_validator(), run.record.config
            recorder = RecordUsersLoopCallback(directory, config or {}, by, request, asks_the_model)
        callbacks[:] = for_validation(callbacks, ckpt_list, target_field, target, recorder)
        return callbacks

    @staticmethod
    def log_optimization_metric(callbacks: Iterable[Any]) -> float | None:
        """Send the list's `optimization_metric` to the active W&B run, if any, and return it."""
        for callback in callbacks:
            if isinstance(callback, OptimizationMetricCallback):
                metric = callback.optimization_metric
                if metric is not None:
                    wandb_runs.set_summary({"optimization_metric": metric}, history=True)
                return metric
        return None


def for_validation(
    callbacks: Sequence[Any],
    ckpt_list: Iterable[str | os.PathLike[str]] | None,
    target_field: str,
    target: Target | None,
    recorder: RecordResultsCallback | None,
) -> list[Any]:
    """Return a list rewritten for validating checkpoints."""
    from_checkpoint = EpochFromCkptNameCallback(ckpt_list)
    rewritten = [
        from_checkpoint if isinstance(callback, _EPOCH_TYPES) else callback
        for callback in callbacks
        if not isinstance(callback, (TargetCallback, RecordResultsCallback))
    ]
    if not any(callback is from_checkpoint for callback in rewritten):
        rewritten.insert(0, from_checkpoint)
    if target is not None:
        sinks = (i for i, callback in enumerate(rewritten) if isinstance(callback, Sink))
        place, value, mode = next(sinks, len(rewritten)), target.value, target.mode
        rewritten[place:place] = [
            OptimizationMetricCallback(target_field, value, mode=mode, tolerance=target.tolerance),
            EpochsToTargetCallback(target_field, value, mode=mode),
        ]
    return rewritten if recorder is None else [*rewritten, recorder]


def run_in(callbacks: Iterable[Any]) -> Run | None:
    """Return the `Run` of a list from `from_hyperparams`, or None for any other list."""
    return next((each for each in callbacks if isinstance(each, Run)), None)


def with_a_run(callbacks: Sequence[Any], hyperparams: Mapping[str, Any]) -> list[Any]:
    """Return a user's callbacks together with those of `from_hyperparams`.

    Callbacks that are written for fitrig go where they see its measurements. The others go first.
    """
    extra = [each for each in callbacks if isinstance(each, Callback)]
    first = [each for each in callbacks if not isinstance(each, Callback)]
    return [*first, *CallbackFactory.from_hyperparams(hyperparams, extra=extra)]


def new_run(
    settings: RunSettings,
    record: RunRecord,
    sets: ValidationSets | None = None,
    validator: Validator | None = None,
    verified: Path | None = None,
) -> Run:
    """Return a `Run`, which stands before the `observers` in a list.

    Args:
        settings: The run's settings.
        record: Opens and closes its directory.
        sets: More data for `fit` to validate on.
        validator: Scores each checkpoint. With one, `validate_every` only saves a checkpoint.
        verified: A checkpoint that a resume need not verify again.
    """
    if settings.deterministic_kernels:
        device.make_deterministic()
    directory, period = record.directory, settings.checkpoint_every
    saves = [Trigger(Period(1, "epochs") if period is None else period)]
    if validator is None:
        schedule = Schedule(saves, settings.validate_every, rolls=period is None)
    else:
        schedule = Schedule([*saves, Trigger(settings.validate_every)], rolls=period is None)
    allowed = None if record.config is None else settings.allow_changes
    sets = ValidationSets() if sets is None else sets
    retention = Retention(settings.keep_last, settings.keep_best)
    scorer = Scorer(directory, Monitor(settings, list(sets.data)), retention, validator is not None)
    guard, requests = Guard(settings, directory), Requests(directory)
    notifier = Notifier(settings.notify_url or (), settings.wandb, directory)
    fork = Fork(settings.fork_from, settings.storage_options) if settings.fork_from else None
    saver = RunSaver(
        schedule,
        directory,
        settings.checkpoint_format,
        on_written=[record.note_checkpoint, requests.note_checkpoint],
        scorer=scorer,
        on_divergence=guard.note_bad_weights,
    )
    return Run(
        identity=Identity(directory, record.config or {}, settings.resume, sets),
        record=record,
        workers=Workers(settings.worker_timeout_seconds),
        signals=StopSignals(directory),
        watchdog=Watchdog(directory, settings.stall_timeout_seconds, notifier),
        notifier=notifier,
        profiler=Profiler(settings.profile_steps, directory, requests),
        requests=requests,
        guard=guard,
        schedule=schedule,
        saver=saver,
        scorer=scorer,
        sets=sets,
        resumer=Resumer(directory, allowed, verified, fork) if settings.resume else None,
        validator=validator,
    )


def observers(
    settings: RunSettings,
    directory: RunDirectory,
    config: Mapping[str, Any],
    *,
    steps_per_epoch: int | None = None,
    console: bool = True,
    extra: Sequence[Any] = (),
) -> list[Any]:
    """Return a run's measurements, then the callbacks in `extra`, and then the run's sinks."""
    if LOSS_SCALE in settings.per_step:
        settings = dataclasses.replace(settings, auto_loss_scaling=True)
    callbacks = _measuring(settings, None, steps_per_epoch)
    callbacks += [TimeSharesCallback(), EtaCallback()]
    if device.accelerators():
        callbacks.append(DeviceMemoryCallback())
    if settings.flops_per_sample:
        callbacks.append(FlopsCallback(settings.flops_per_sample, settings.peak_flops))
    if not settings.accelerator_side_reduction:
        callbacks.append(AllReduceMetricsCallback())
    callbacks.append(StepValuesCallback(settings.per_step))
    if settings.layer_stats_every:
        callbacks.append(LayerStatsCallback(settings.layer_stats_every, directory))
    if settings.tokens_per_sample:
        callbacks.append(TokensCallback(settings.tokens_per_sample))
    callbacks += [each for each in extra if not isinstance(each, Sink)]
    writers = _writing(settings, directory, config, console)
    writers += [each for each in extra if isinstance(each, Sink)]
    for writer in writers:
        writer.chief_only = True
    return callbacks + writers


def _checked(extra: Any) -> list[Any]:
    callbacks = list(extra) if isinstance(extra, Iterable) else [extra]
    for each in callbacks:
        if isinstance(each, type) or not hasattr(each, "set_model"):
            raise BadInputError(f"extra must be a list of callbacks, and has {each!r:.80}.")
    return callbacks


def _writing(
    settings: RunSettings, directory: RunDirectory, config: Mapping[str, Any], console: bool
) -> list[Callback]:
    period = settings.log_every
    callbacks: list[Callback] = []
    if settings.per_step:
        callbacks.append(StepsFileCallback(settings.per_step, directory))
    names = [name for name in NAMES if getattr(settings, name)]
    callbacks.append(JsonLinesCallback(period, directory, names))
    if console:
        callbacks.append(RunLoggingCallback(period))
    if names:
        callbacks.append(DashboardsCallback(Dashboards(directory, names, config)))
    return callbacks


def _measuring(
    switches: Switches, images_per_execution: float | None, steps_per_epoch: float | None
) -> list[Callback]:
    callbacks = [
        ThroughputEstimatorCallback(images_per_execution),
        CompilationTimeCallback(switches.compile_only),
        EpochCalculationCallback(steps_per_epoch),
        CPUMemoryCallback(),
        LRLoggerCallback(),
    ]
    if switches.auto_loss_scaling:
        callbacks.append(LossScalingFactorLoggerCallback(True))
    return callbacks
