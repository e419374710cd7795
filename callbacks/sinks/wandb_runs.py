"""Opening, sharing and finishing W&B runs. A failure here is reported and never raised."""

from __future__ import annotations

import atexit
import shlex
import sys
from pathlib import Path
from typing import Any, Mapping

from ..core.errors import BadInputError, did_you_mean
from ..core.installation import needs_extra
from ..core.messages import logger
from ..core.process import at_fork
from ..core.secrets import without_secrets
from ..core.signals import STOP_SIGNALS
from ..storage.files import write_text

# fitrig's name for each setting, and that of `wandb.init`.
_INIT_ARGUMENTS = {
    "project": "project",
    "entity": "entity",
    "run_name": "name",
    "tags": "tags",
    "group": "group",
    "mode": "mode",
}


class SharedRun:
    """A W&B run, and what the callbacks that log to it must agree on.

    Attributes:
        is_ours: Whether fitrig opened it, and so may finish it.
        trainer: The identity of the sink that has logged training rows to the run.
        keys_with_axis: The keys whose x axis has been set.
    """

    def __init__(self, run: Any, is_ours: bool) -> None:
        self.run = run
        self.is_ours = is_ours
        self.trainer: object | None = None
        self.keys_with_axis: set[str] = set()


_shared: SharedRun | None = None


def init_arguments(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `wandb_params` as arguments of `wandb.init`."""
    arguments = {}
    for key, value in params.items():
        if key not in _INIT_ARGUMENTS:
            raise BadInputError(
                f"Unknown key {key!r} in wandb_params, which holds {', '.join(_INIT_ARGUMENTS)}."
                + did_you_mean(key, _INIT_ARGUMENTS, cutoff=0.5)
            )
        if value is not None:
            one_tag = key == "tags" and isinstance(value, str)
            arguments[_INIT_ARGUMENTS[key]] = [value] if one_tag else value
    return arguments


def active_run() -> Any:
    """Return the active run or None, without importing wandb."""
    return getattr(sys.modules.get("wandb"), "run", None)


def acquire(
    arguments: Mapping[str, Any], trainer: object | None, id_file: Path | None
) -> SharedRun | None:
    """Return the active run, or start one. Return None if W&B cannot be used.

    Args:
        arguments: For `wandb.init`.
        trainer: Who is about to train; None for an evaluation. A run that fitrig opened for
            another trainer is finished first, since its steps are those of another run.
        id_file: Where a run directory keeps the id of its W&B run, which is then continued.
    """
    global _shared
    atexit.unregister(_finish)  # The script has caught a stop, and goes on.
    run_id = None if id_file is None else _read_id(id_file)
    if _shared is not None and _shared.is_ours and _shared.run is active_run():
        taken = trainer is not None and _shared.trainer not in (None, trainer)
        if _shared.run.id != run_id if run_id else taken:
            finish_own_run()
    run = active_run()
    if run is None:
        run = _start({**arguments, "id": run_id, "resume": "allow"} if run_id else arguments)
        if run is None:
            return None
        _shared = SharedRun(run, is_ours=True)
    elif _shared is None or _shared.run is not run:
        _shared = SharedRun(run, is_ours=False)
    if trainer is not None:
        _shared.trainer = trainer
    if id_file is not None and id_file.parent.is_dir() and not run_id:
        write_text(id_file, str(run.id))
    return _shared


def finish_own_run(error: BaseException | None = None) -> None:
    """Finish the active run if fitrig opened it. W&B does this by itself when the process exits."""
    mark_if_preempted(error)
    if _shared is not None and _shared.is_ours:
        _finish(_shared.run, 0 if error is None else 1)


def mark_if_preempted(error: BaseException | None) -> None:
    """Tell W&B that a signal has stopped the run. A sweep requeues only a run that is so marked."""
    run, code = active_run(), error.code if isinstance(error, SystemExit) else None
    if run is None or not isinstance(code, int) or code - 128 not in STOP_SIGNALS:
        return
    try:
        run.mark_preempting()
    except Exception as failure:
        logger.warning("fitrig: could not mark the W&B run as preempted: %s", failure)
    # The client learns the exit code only from `sys.exit`, and would call this run finished.
    atexit.register(_finish, run, code)


def _finish(run: Any, exit_code: int) -> None:
    try:
        if run is active_run():
            run.finish(exit_code=exit_code)
    except Exception as failure:
        logger.warning("fitrig: could not finish the W&B run: %s", failure)


def set_summary(values: Mapping[str, Any], history: bool = False) -> None:
    """Put values in the summary, and if asked the history, of the active run, if there is one."""
    run = active_run()
    if run is not None:
        try:
            if history:
                run.log(dict(values))
            run.summary.update(dict(values))
        except Exception as error:
            logger.warning("fitrig: could not send %s to W&B: %s", ", ".join(values), error)


def _read_id(path: Path) -> str | None:
    if not path.exists():
        return None
    text = path.read_text("utf-8", "replace").strip()
    if text and text.isprintable() and "\ufffd" not in text:
        return text
    logger.warning("fitrig: %s is damaged, so a new W&B run is started.", path)
    return None


def _start(arguments: Mapping[str, Any]) -> Any:
    command_line = sys.argv
    sys.argv = without_secrets(command_line)  # W&B records it with the run.
    try:
        import wandb

        try:
            return wandb.init(**arguments)
        except Exception as error:  # No key and no terminal to ask for one, or no server.
            run = wandb.init(**{**arguments, "mode": "offline"})
            logger.warning(
                "fitrig: W&B could not go online (%s), so this run is offline. "
                "To upload it, run `wandb login` and then: wandb sync %s",
                str(error).rstrip("."),
                shlex.quote(str(run.settings.sync_dir)),
            )
            return run
    except Exception as error:
        cause = needs_extra("It", "wandb", error) if isinstance(error, ImportError) else error
        logger.warning("fitrig: W&B could not start, so nothing is sent to it: %s", cause)
        return None
    finally:
        sys.argv = command_line


def _leave_to_the_parent() -> None:
    atexit.unregister(_finish)
    if _shared is not None:
        _shared.is_ours = False


at_fork(_leave_to_the_parent)
