"""The hyperparameters that `CallbackFactory.from_hyperparams` reads, and their checks."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
from dataclasses import dataclass, fields
from typing import Any, Mapping, Sequence

from .errors import BadInputError, did_you_mean
from .messages import logger
from .periods import Period
from .targets import check_mode, infer_mode

_HIDDEN = "(hidden)"
_SECRET_KEY = re.compile(
    r"(^|_)((api|access|secret|private|wandb)_?key|token|pass(word|wd|phrase)|secret|credentials?"
    r"|authorization)$"
)
# In a text model these name a piece of the vocabulary.
_VOCABULARY_KEY = re.compile(r"(^|_)(pad|unk|bos|eos|cls|sep|mask|per)_token$")
_PASSWORD_IN_URL = re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)")

DEFAULT_PER_STEP = ("loss", "lr")


def as_dict(hyperparams: Any) -> dict[str, Any]:
    """Return the hyperparameters by name. None is none."""
    if hyperparams is None:
        return {}
    if dataclasses.is_dataclass(hyperparams) and not isinstance(hyperparams, type):
        return {f.name: getattr(hyperparams, f.name) for f in dataclasses.fields(hyperparams)}
    if hasattr(hyperparams, "keys"):  # `wandb.config` is a mapping in all but type.
        return {str(key): value for key, value in dict(hyperparams).items()}
    if hasattr(hyperparams, "__dict__"):
        return dict(vars(hyperparams))
    raise BadInputError(
        "hyperparams must be a Namespace, a mapping or a dataclass, "
        f"not {type(hyperparams).__name__}."
    )


def switch(hyperparams: Mapping[str, Any], key: str, default: bool = False) -> bool:
    """Return a switch, which argparse or a sweep may have left as text."""
    value = hyperparams.get(key)
    if value is None:
        return default
    if not isinstance(value, str):
        return bool(value)
    if value.lower() in ("true", "yes", "on", "1"):
        return True
    if value.lower() in ("false", "no", "off", "0", ""):
        return False
    raise BadInputError(f"{key} must be true or false, not {value!r}.")


def without_secrets(value: Any) -> Any:
    """Return plain data with URLs' passwords, and values of keys such as `api_key`, hidden."""
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, str):
        return _PASSWORD_IN_URL.sub(rf"\1{_HIDDEN}", value)
    if not isinstance(value, dict):
        return value
    return {key: _HIDDEN if _is_secret(key) else without_secrets(v) for key, v in value.items()}


def arguments_without_secrets(arguments: Sequence[str]) -> list[str]:
    """Return a command line with the values of flags such as `--api_key` hidden."""
    shown = []
    for before, argument in zip(["", *arguments], arguments):
        key, equals, text = argument.partition("=")
        inner_keys = re.findall(r"([\w.-]+)['\"]?\s*:", argument)  # As in --a="{token: b}".
        if before.startswith("-") and "=" not in before and _is_secret(before):
            shown.append(_HIDDEN)
        elif (text and _is_secret(key)) or any(map(_is_secret, inner_keys)):
            shown.append(f"{key}={_HIDDEN}" if equals and "{" not in key else _HIDDEN)
        else:
            shown.append(without_secrets(argument))
    return shown


def _is_secret(key: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]", "_", str(key)).lower()
    return bool(_SECRET_KEY.search(words)) and not _VOCABULARY_KEY.search(words)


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
