"""The hyperparameters that `CallbackFactory.from_hyperparams` reads, and their checks."""

from __future__ import annotations

import contextlib
import math
import os
import re
from dataclasses import dataclass, field, fields
from typing import Any, Callable, Mapping, Sequence

from .cluster import DEFAULT_TIMEOUT_SECONDS
from .errors import BadInputError, did_you_mean
from .messages import logger
from .periods import Period
from .plain_data import fields_of
from .secrets import without_secrets
from .targets import check_mode

DEFAULT_PER_STEP = ("loss", "lr")
# Through this, `fitrig sweep` gives each trial of a user's script a run of its own.
RUN_DIR_VARIABLE = "FITRIG_RUN_DIR"


def as_dict(hyperparams: Any) -> dict[str, Any]:
    """Return the hyperparameters as a dict. None gives an empty one."""
    if hyperparams is None:
        return {}
    found = fields_of(hyperparams)
    if found is not None:
        return {str(key): value for key, value in found.items()}
    if hasattr(hyperparams, "__dict__"):
        return dict(vars(hyperparams))
    raise BadInputError(
        "hyperparams must be a Namespace, a mapping or a dataclass, "
        f"not {type(hyperparams).__name__}."
    )


def is_wandb_trial() -> bool:
    """Return whether `wandb agent` has started this run."""
    return "WANDB_SWEEP_ID" in os.environ


def set_by_sweep() -> dict[str, Any]:
    """Return the hyperparameters that `fitrig sweep` sets for a trial, in place of a script's."""
    run_dir = os.environ.get(RUN_DIR_VARIABLE)
    return {"run_dir": run_dir, "resume": True} if run_dir else {}


def _switch(value: Any, key: str) -> bool:
    """Read a switch, which argparse or a hyperparameter sweep may have left as text."""
    if not isinstance(value, str):
        return bool(value)
    if value.lower() in ("true", "yes", "on", "1"):
        return True
    if value.lower() in ("false", "no", "off", "0", ""):
        return False
    raise BadInputError(f"{key} must be true or false, not {value!r}.")


def _path(value: Any, key: str) -> Any:
    if not (isinstance(value, (str, os.PathLike)) and str(value)):
        raise BadInputError(f"{key} must be a path, not {value!r}.")
    return value


def _mapping(value: Any, key: str) -> Any:
    if not isinstance(value, Mapping):  # The value is not shown: it may be a secret.
        raise BadInputError(f"{key} must be a mapping, not {type(value).__name__}.")
    return value


def _name(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise BadInputError(f"{key} must be a name such as 'val_loss', not {value!r}.")
    return value


def _names(value: Any, key: str) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        example = list(DEFAULT_PER_STEP) if key == "per_step" else ["data", "batch_size"]
        raise BadInputError(f"{key} must be a list of names such as {example}, not {value!r}.")
    return tuple(dict.fromkeys(name.strip() for name in names if name.strip()))


def _positive(value: Any, key: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf and not isinstance(value, bool):
            return float(value)
    raise BadInputError(f"{key} must be a number above 0, not {value!r}.")


def _count(value: Any, key: str) -> int:
    number = _positive(value, key)
    if number % 1:
        raise BadInputError(f"{key} must be a whole number, not {value!r}.")
    return int(number)


def _window(value: Any, key: str) -> tuple[int, int]:
    parts = value.strip("[]() ").split(",") if isinstance(value, str) else value
    with contextlib.suppress(TypeError, ValueError):
        first, last = (_count(part, key) for part in parts)
        if first <= last:
            return first, last
    raise BadInputError(f"{key} must be [first, last], two steps counted from 1, not {value!r}.")


def _urls(value: Any, key: str) -> tuple[str, ...]:
    urls = [value] if isinstance(value, str) else value
    if not isinstance(urls, Sequence) or not all(isinstance(url, str) for url in urls):
        raise BadInputError(f"{key} must be a URL, or a list of URLs.")  # It may be a secret.
    return tuple(filter(None, urls))


def _one_of(*choices: str) -> Callable[[Any, str], str]:
    def read(value: Any, key: str) -> str:
        if value not in choices:
            listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
            raise BadInputError(f"{key} must be {listed}, not {value!r}.")
        return str(value)

    return read


def split_fork_point(value: Any, key: str = "fork_from") -> tuple[str, int | str]:
    """Return the run of `RUN@STEP`, and the step, "best" or "last"."""
    run, _, point = str(value).rpartition("@")
    digits = re.sub("[,_]", "", point)
    if not (isinstance(value, str) and run and (digits.isdecimal() or point in ("best", "last"))):
        shown = without_secrets(str(value))
        raise BadInputError(f"{key} must be RUN@STEP, RUN@best or RUN@last, not {shown!r}.")
    return run, int(digits) if digits.isdecimal() else point


def _mode(value: Any, key: str) -> str | None:
    return None if value == "auto" else check_mode(value)


_READERS: dict[str, Callable[[Any, str], Any]] = {
    "action": _one_of("warn", "skip", "stop", "ignore"),
    "count": _count,
    "fork": lambda value, key: split_fork_point(value, key) and value,
    "format": _one_of("h5", "orbax", "trainable"),
    "mapping": _mapping,
    "mode": _mode,
    "name": _name,
    "names": _names,
    "path": _path,
    "period": Period.parse,
    "positive": _positive,
    "switch": _switch,
    "urls": _urls,
    "window": _window,
}


def _key(kind: str, default: Any = None, help: str | None = None) -> Any:
    """Define a key. One that has `help` is also a key of a config's `callbacks` section."""
    return field(metadata={"kind": kind, "default": default, "help": help})


def _read(settings: Any, hyperparams: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for key in fields(settings):
        value = hyperparams.get(key.name)
        value = key.metadata["default"] if value is None else value
        read = _READERS[key.metadata["kind"]]
        values[key.name] = None if value is None else read(value, key.name)
    return values


@dataclass(frozen=True)
class Switches:
    """The hyperparameters that `get_callbacks` reads. They decide which callbacks a list has."""

    auto_loss_scaling: bool = _key("switch", False)
    distributed_training: bool = _key("switch", False)
    accelerator_side_reduction: bool = _key("switch", False)
    compile_only: bool = _key("switch", False, "Exit after the first execution.")
    wandb: bool = _key(
        "switch", False, "Send the rows to Weights & Biases. True under a W&B sweep."
    )

    @classmethod
    def read(cls, hyperparams: Mapping[str, Any]) -> Switches:
        return cls(**_read(cls, hyperparams))

    @property
    def all_reduce(self) -> bool:
        return self.distributed_training and not self.accelerator_side_reduction


@dataclass(frozen=True)
class RunSettings(Switches):
    """The hyperparameters that `from_hyperparams` reads: checked, and with defaults filled in."""

    run_dir: str | os.PathLike[str] | None = _key("path")
    storage_options: Mapping[str, Any] | None = _key("mapping")
    fork_from: str | None = _key("fork")
    log_every: Period = _key(
        "period",
        "1ep",
        "The period of rows: steps, or a length such as `0.5ep` or `30s`. 0 is never.",
    )
    checkpoint_every: Period | None = _key(
        "period",
        help="The period of checkpoints. An execution ends at each, and the last step is always "
        "saved. By default it is `1ep`, and a long epoch also keeps a rolling checkpoint.",
    )
    validate_every: Period = _key(
        "period",
        0,
        "The period at which training pauses to save a checkpoint and validate it. Any other "
        "checkpoint is then validated at once too.",
    )
    checkpoint_format: str = _key(
        "format", "h5", "With `trainable`, the frozen weights are stored once for the run."
    )
    deterministic_kernels: bool = _key(
        "switch",
        False,
        "Use only kernels that repeat themselves, as an exact resume on a GPU needs.",
    )
    worker_timeout_seconds: float = _key("positive", DEFAULT_TIMEOUT_SECONDS)
    keep_last: int | None = _key(
        "count",
        help="How many of the newest checkpoints to keep. With neither this nor `keep_best`, all "
        "are.",
    )
    keep_best: int | None = _key("count", help="How many of the best checkpoints to keep.")
    monitor: str | None = _key(
        "name",
        help="What `keep_best` goes by: `val_loss` or `val_accuracy`. By default, "
        "`validation.metric`.",
    )
    monitor_mode: str | None = _key("mode", help="By default, from the monitor's metric.")
    resume: bool = _key("switch", False, "The same as `--resume`.")
    allow_changes: tuple[str, ...] = _key(
        "names",
        [],
        "The differences with which `--resume` may go on: `data`, or keys of the config.",
    )
    per_step: tuple[str, ...] = _key("names", list(DEFAULT_PER_STEP), "What `steps.jsonl` records.")
    on_spike: str = _key(
        "action",
        "warn",
        "What to do when a step's loss spikes: `warn`; `skip` its batch; `stop` with the state "
        "before it saved; or `ignore` it.",
    )
    spike_factor: float = _key(
        "positive", 8.0, "By how many spreads a spike exceeds the median. Lower finds more."
    )
    spike_window: int = _key("count", 100, "Of how many steps that median and spread are taken.")
    spike_max_skips: int = _key("count", 10, "How many batches in a row `skip` may leave out.")
    layer_stats_every: Period = _key(
        "period", 0, "The period of each layer's gradient, weight and update norms."
    )
    profile_steps: tuple[int, int] | None = _key(
        "window", help="`[first, last]`: the steps to trace into `profiles/`."
    )
    stall_timeout_seconds: float | None = _key(
        "positive", help="After so long with no step, the run is marked as failed and exits."
    )
    notify_url: tuple[str, ...] | None = _key(
        "urls", help="Where Apprise sends word of a stall, and of the run's end."
    )
    flops_per_sample: float | None = _key(
        "positive", help="Forward and backward, to log `flops_per_second`."
    )
    peak_flops: float | None = _key("positive", help="Of all devices, to log `mfu`.")
    tokens_per_sample: float | None = _key(
        "positive", help="To log `tokens` and `tokens_per_second`."
    )
    mlflow: bool = _key("switch", False, "Send the config and the rows to MLflow.")
    tensorboard: bool = _key("switch", False, "Write the rows as scalars, under `tensorboard/`.")

    @classmethod
    def read(cls, hyperparams: Mapping[str, Any]) -> RunSettings:
        values = _read(cls, hyperparams)
        if values["resume"] and values["run_dir"] is None:
            raise BadInputError("resume needs a run_dir, to know which run is meant.")
        if values["peak_flops"] and not values["flops_per_sample"]:
            raise BadInputError("peak_flops needs flops_per_sample, to work out the MFU.")
        values["resume"] |= values["fork_from"] is not None  # A fork begins as a resume.
        return cls(**{**values, "wandb": values["wandb"] or is_wandb_trial()})


# The hyperparameters that fitrig reads. They never decide whether a call may continue a run.
OWN_KEYS = {*(key.name for key in fields(RunSettings)), "wandb_params", "mlflow_params"}


def warn_of_near_misses(hyperparams: Mapping[str, Any]) -> None:
    """Warn of each key that looks like a misspelling of one that is read."""
    for key in hyperparams.keys() - OWN_KEYS:
        hint = did_you_mean(
            key.lower().replace("-", "_"), OWN_KEYS - hyperparams.keys(), cutoff=0.8
        )
        if hint:
            logger.warning("fitrig: %r is only recorded, as part of the config.%s", key, hint)
