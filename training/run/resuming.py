"""Runs that exist: their config and data, which one `--resume` means, and whether it may go on."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...callbacks.buckets.run import run_directory
from ...callbacks.checkpoint.choice import choose_checkpoint
from ...callbacks.checkpoint.format import step_in_name
from ...callbacks.core.by_value import digest_of
from ...callbacks.core.continuation import (
    Description,
    Difference,
    Standing,
    check_continuation,
    check_fork,
    differences_between,
)
from ...callbacks.core.differences import config_changes, flattened
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ...callbacks.core.secrets import without_secrets
from ...callbacks.core.settings import is_wandb_trial, set_by_sweep, split_fork_point
from ...callbacks.run.fork import Fork, is_at_its_fork
from ...callbacks.storage.run_directory import RunDirectory, is_url
from ..config.loading import DEFAULT_RECIPE, load_config
from ..config.schema import Config
from ..data.splits import Splits
from ..models.architectures.config import HOW_IT_RUNS

# These change what is logged or judged, or how fast, but not the weights. The data is compared by
# its content, so it may have moved.
_FREE_TO_CHANGE = (
    "epochs",
    "callbacks.",
    "validation.",
    "steps_per_execution",
    "worker_timeout_seconds",
    "initial_checkpoint",
    "data.dataset",
    "data.path",
    "data.validation_path",
    "data.test_path",
    "data.threads",
    "data.encoding",
    *(f"model.{key}" for key in HOW_IT_RUNS),
)
# A checkpoint fits only these, or holds the random state that they have led to.
_FIXED_IN_A_FORK = ("model.", "optimizer.name", "precision", "seed", "compression.")
_RESUME = "callbacks.resume", "true"


def find_run(
    source: str | None, flags: Sequence[tuple[str, Any]], resume: bool
) -> tuple[Config, RunDirectory]:
    """Return the config, and the directory of the run that it starts or resumes."""
    if trial := set_by_sweep():  # A sweep's script has called this.
        flags, resume = [*flags, ("run_dir", trial["run_dir"])], True
    flags = [*flags, _RESUME] if resume else flags
    options, named = storage_options_in(flags), None
    if source is None and resume:
        given = (os.fspath(text) for key, text in flags if key in ("run_dir", "run-dir"))
        named = next((run_directory(each, options) for each in given), None)
        named = named if named is not None and named.config.exists() else None
    elif source is not None:
        named = run_directory(source, options)
        if is_url(source):
            named.read_summary()
    if named is not None and named.holds_any_run:
        source = str(named.config)
    elif named is not None:
        source = source or named.name
    for text in (text for key, text in flags if key in ("fork_from", "fork-from") and not source):
        parent = run_directory(split_fork_point(text)[0], options)
        config_of_run(parent, in_a_script=f'set "fork_from" to {without_secrets(text)!r}.')
        source = str(parent.config)
    config = load_config(source or DEFAULT_RECIPE, flags).with_its_secrets(trains=True)
    if config.fork_from is not None and not config.callbacks.resume:  # A fork begins as a resume.
        directory = _named_by(config)
        return load_config(source or DEFAULT_RECIPE, [*flags, _RESUME]), directory
    if named and is_url(named.location) and config.callbacks.resume and config.run_dir is None:
        return config, named
    if is_wandb_trial() and not any(key in ("run_dir", "run-dir") for key, _ in flags):
        return config, _trial_directory()
    if config.run_dir is not None or not config.callbacks.resume:
        return config, _named_by(config)
    if source is not None and Path(source).name == "config.yml":
        around = RunDirectory(Path(source).parent)
        if around.holds_any_run:
            return config, around
    return config, _newest_run_like(config) or RunDirectory()


def start_the_fork(config: Config, directory: RunDirectory) -> None:
    """If the config has `fork_from` and the folder is not that fork yet, make it so."""
    fork = config.fork_from and Fork(config.fork_from, config.storage_options)
    point = fork.find(directory) if fork else None
    if not fork or point is None:
        return
    before, now = _strict_keys(config_of_run(point.parent)), _strict_keys(config)
    fixed = [key for key in {**before, **now} if key.startswith(_FIXED_IN_A_FORK)]
    old, new = ({"model": {key: each.get(key) for key in fixed}} for each in (before, now))
    standing = Standing(epochs_begun=point.metadata["position"]["epoch"] + 1)
    allowed = config.callbacks.allow_changes
    check_fork(point.name, old, {**new, "call": {"epochs": config.epochs}}, standing, allowed)
    data_of_run(config.in_run(point.parent), point.parent)
    fork.start(directory, point, config.resolved())


def storage_options_in(flags: Iterable[tuple[str, Any]]) -> dict[str, Any] | None:
    """Return the `storage_options` that flags give. They are needed to read a run's config."""
    own = [flag for flag in flags if flag[0].replace("-", "_").startswith("storage_options")]
    return load_config(DEFAULT_RECIPE, own).storage_options if own else None


def checkpoint_to_resume(config: Config, data: Splits, directory: RunDirectory) -> Path | None:
    """Return where the run goes on. Raise if this config or this data would not have led there."""

    chosen = choose_checkpoint(directory).checkpoint
    if chosen is None or is_at_its_fork(directory.surviving_summary(), step_in_name(chosen) or 0):
        return chosen
    before: Description = {}
    now = {"hyperparams": _strict_keys(config), "data": {"data.fingerprint": data.fingerprint}}
    summary, also = directory.surviving_summary(), []
    if directory.config.exists():
        recorded = load_config(directory.config)
        before["hyperparams"] = _strict_keys(recorded)
        if config.epochs < recorded.epochs:  # A schedule may depend on the number.
            also.append(Difference("epochs", "epochs", recorded.epochs, config.epochs))
    else:
        logger.warning("fitrig: config.yml is missing, so changes to it cannot be checked.")
    if summary is None or summary.get("run_id") is None:
        logger.warning("fitrig: with summary.json lost, changes to the data cannot be checked.")
    else:
        before["data"] = {"data.fingerprint": summary.get("data_fingerprint")}
    allowed = config.callbacks.allow_changes
    check_continuation(directory.name, before, now, Standing(is_strict=True), allowed, also)
    return chosen


def _named_by(config: Config) -> RunDirectory:
    experiment = digest_of([_strict_keys(config), config.resolved()["data"]], digits=10)
    run_dir = config.run_dir and config.run_dir.replace("{id}", experiment)
    return run_directory(run_dir, config.storage_options)


def _trial_directory() -> RunDirectory:
    """Return the run directory of a trial that `wandb agent` has started.

    All trials share one config, and so its run_dir. One that is requeued keeps its run's id.
    """
    ids = [os.environ.get(name, "") for name in ("WANDB_SWEEP_ID", "WANDB_RUN_ID")]
    name = re.sub(r"[^\w-]", "_", "_".join(ids))
    return RunDirectory(Path("runs") / name if all(ids) else None)


def _strict_keys(config: Config) -> dict[str, Any]:
    """Return the values that decide on the weights, other than the number of epochs."""
    values = flattened(without_secrets(config.resolved()))
    return {key: value for key, value in values if not key.startswith(_FREE_TO_CHANGE)}


def _could_continue(config: Config, directory: RunDirectory) -> bool:
    recorded = load_config(directory.config)
    before, now = ({"hyperparams": _strict_keys(each)} for each in (recorded, config))
    return config.epochs >= recorded.epochs and not any(differences_between(before, now))


def _newest_run_like(config: Config) -> RunDirectory | None:
    for path in sorted(Path("runs").glob("*/config.yml"), key=lambda p: -p.stat().st_mtime_ns):
        directory = RunDirectory(path.parent)
        with contextlib.suppress(BadInputError):
            summary = directory.surviving_summary()
            is_trained = (
                directory.holds_any_run if summary is None else "data_fingerprint" in summary
            )
            if (
                is_trained
                and _could_continue(config, directory)
                and _has_same_data(config, directory)
            ):
                return directory
    return None


def _has_same_data(config: Config, directory: RunDirectory) -> bool:
    recorded = load_config(directory.config).resolved()
    return not config_changes(recorded["data"], config.resolved()["data"])


def config_of_run(
    directory: RunDirectory, flags: Iterable[tuple[str, Any]] = (), in_a_script: str = ""
) -> Config:
    """Return a run's config. For a script's own run, raise and say what to do `in_a_script`."""
    # A run of the harness has its class names by the time that it knows its hardware.
    has_begun = "hardware" in directory.read_summary() or directory.validation.exists()
    if has_begun and not directory.class_names.exists():
        in_a_script = in_a_script or (
            "validate the run with\n"
            f"    fitrig.training.validate(model, {directory.name!r}, x, y)\n"
            "or load its best checkpoint with\n"
            f"    model.load_weights(fitrig.training.find_checkpoint({directory.name!r}))"
        )
        raise BadInputError(
            f"{directory.name} was not made by `fitrig train`, so its model is unknown. "
            f"In your own script, build and compile the model, and then {in_a_script}"
        )
    return load_config(directory.config, flags).in_run(directory)


def data_of_run(config: Config, directory: RunDirectory) -> Splits:
    """Return the config's data, whose classes must be those that the run's logits stand for."""
    data = config.load_data()
    if directory.class_names.exists():
        trained = json.loads(directory.class_names.read_text("utf-8"))
        if trained != data.class_names:
            raise BadInputError(
                f"{directory.name} was trained on the classes {trained!s:.200}, and this data has "
                f"{data.class_names!s:.200}."
            )
    return data
