"""The keys that `CallbackFactory.from_hyperparams` reads."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import dataclass, fields
from typing import Any, Mapping

from .errors import BadInputError, did_you_mean
from .hyperparams import switch
from .messages import logger
from .periods import Period
from .targets import check_mode, infer_mode

DEFAULT_PER_STEP = ("loss", "lr")


@dataclass(frozen=True)
class Switches:
    """The hyperparameters that decide which callbacks a list has. One that is absent is false."""

    auto_loss_scaling: bool
    compile_only: bool
    distributed_training: bool
    accelerator_side_reduction: bool
    wandb: bool

    @classmethod
    def read(cls, hyperparams: Mapping[str, Any]) -> Switches:
        return cls(**{field.name: switch(hyperparams, field.name) for field in fields(cls)})

    @property
    def all_reduce(self) -> bool:
        return self.distributed_training and not self.accelerator_side_reduction


@dataclass(frozen=True)
class RunSettings:
    """Checked values, with defaults filled in. docs/callbacks.md says what each key means."""

    run_dir: str | os.PathLike[str] | None
    log_every: Period
    checkpoint_every: Period
    keep_last: int | None
    keep_best: int | None
    monitor: str | None
    monitor_mode: str
    resume: bool
    per_step: tuple[str, ...]
    flops_per_sample: float | None
    peak_flops: float | None
    tensorboard: bool
    wandb: bool

    @classmethod
    def read(cls, hyperparams: Mapping[str, Any]) -> RunSettings:
        run_dir = hyperparams.get("run_dir")
        if run_dir is not None and not (isinstance(run_dir, (str, os.PathLike)) and str(run_dir)):
            raise BadInputError(f"run_dir must be a path, not {run_dir!r}.")
        if run_dir is None and switch(hyperparams, "resume"):
            raise BadInputError("resume needs a run_dir, to know which run is meant.")
        if hyperparams.get("peak_flops") is not None and not hyperparams.get("flops_per_sample"):
            raise BadInputError("peak_flops needs flops_per_sample, to work out the MFU.")
        return cls(
            run_dir=run_dir,
            log_every=_period(hyperparams, "log_every"),
            checkpoint_every=_period(hyperparams, "checkpoint_every"),
            keep_last=_count(hyperparams, "keep_last"),
            keep_best=_count(hyperparams, "keep_best"),
            monitor=hyperparams.get("monitor"),
            monitor_mode=_monitor_mode(hyperparams),
            resume=switch(hyperparams, "resume"),
            per_step=_names(hyperparams, "per_step", DEFAULT_PER_STEP),
            flops_per_sample=_positive(hyperparams, "flops_per_sample"),
            peak_flops=_positive(hyperparams, "peak_flops"),
            tensorboard=switch(hyperparams, "tensorboard"),
            wandb=switch(hyperparams, "wandb") or is_wandb_trial(),
        )


def is_wandb_trial() -> bool:
    """Return whether `wandb agent` has started this run."""
    return "WANDB_SWEEP_ID" in os.environ


def warn_of_near_misses(hyperparams: Mapping[str, Any]) -> None:
    """Warn of each key that looks like a misspelling of one that is read."""
    known = {field.name for field in (*fields(RunSettings), *fields(Switches))} | {"wandb_params"}
    for key in hyperparams.keys() - known:
        hint = did_you_mean(key.lower().replace("-", "_"), known - hyperparams.keys(), cutoff=0.8)
        if hint:
            logger.warning("fitrig: %r is only recorded, as part of the config.%s", key, hint)


def _period(hyperparams: Mapping[str, Any], key: str) -> Period:
    value = hyperparams.get(key)
    return Period.parse("1ep" if value is None else value, key)


def _names(hyperparams: Mapping[str, Any], key: str, default: tuple[str, ...]) -> tuple[str, ...]:
    value = hyperparams.get(key)
    names = default if value is None else value.split(",") if isinstance(value, str) else value
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise BadInputError(
            f"{key} must be a list of names such as {list(default)}, not {value!r}."
        )
    return tuple(dict.fromkeys(name.strip() for name in names if name.strip()))


def _positive(hyperparams: Mapping[str, Any], key: str) -> float | None:
    value = hyperparams.get(key)
    if value is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf and not isinstance(value, bool):
            return float(value)
    raise BadInputError(f"{key} must be a number above 0, not {value!r}.")


def _count(hyperparams: Mapping[str, Any], key: str) -> int | None:
    value = _positive(hyperparams, key)
    if value is not None and value % 1:
        raise BadInputError(f"{key} must be a whole number, not {hyperparams[key]!r}.")
    return None if value is None else int(value)


def _monitor_mode(hyperparams: Mapping[str, Any]) -> str:
    monitor, mode = hyperparams.get("monitor") or "val_loss", hyperparams.get("monitor_mode")
    if not isinstance(monitor, str):
        raise BadInputError(f"monitor must be a name such as 'val_loss', not {monitor!r}.")
    mode = infer_mode(monitor) if mode in (None, "auto") else mode
    if mode is None:
        raise BadInputError(
            f"The name of the monitor {monitor!r} does not tell whether more is better. "
            "Check its spelling, or set monitor_mode to 'max' or 'min'."
        )
    return check_mode(mode)
