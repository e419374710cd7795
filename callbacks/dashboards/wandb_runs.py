"""Opening, sharing and finishing W&B runs. A failure here is reported and never raised."""

from __future__ import annotations

import atexit
import re
import shlex
import sys
from typing import Any, Callable, Mapping

from ..core.errors import BadInputError, did_you_mean
from ..core.installation import needs_extra
from ..core.messages import logger
from ..core.process import at_fork
from ..core.secrets import without_secrets
from ..core.signals import STOP_SIGNALS
from . import wandb_watchdog as watchdog
from .patience import Patience, answers

# fitrig's name for each setting, and that of `wandb.init`.
_INIT_ARGUMENTS = {
    "project": "project",
    "entity": "entity",
    "run_name": "name",
    "tags": "tags",
    "group": "group",
    "mode": "mode",
}
_HELLO = b'{"query": "query Viewer { viewer { id } }"}'


# These get no chart of their own, unless the user adds one. They are in every row all the same.
_HOUSEKEEPING = {
    *("step", "epoch", "%CPU memory", "Compilation Time", "eta_seconds", "process_memory_mb"),
    *("callback_time_share", "input_wait_share", "slowest_worker", "tokens", "steps/lr"),
    *("incident/key", "incident/action", "incident/expected", "incident/layer"),
}


class SharedRun:
    """A W&B run, and what all who log to it in this process must agree on.

    Attributes:
        is_ours: Whether fitrig opened it, and so may finish it.
        trainer: Who has logged training rows to the run.
        cursors: How far the run has got, by the id of each run directory that is sent to it.
        advice: The command that sends what the run lacks, if there is one.
        is_stopped: Whether a signal has ended the last call that logged to the run.
    """

    def __init__(self, run: Any, is_ours: bool) -> None:
        self.run = run
        self.is_ours = is_ours
        self.trainer: object | None = None
        self.cursors: dict[str, dict[str, Any]] = {}
        self.advice: str | None = None
        self.is_stopped = False
        self._defined: set[str] = set()
        self._configured: dict[str, Any] = {}

    def define(self, axes: Mapping[str, str]) -> None:
        """Give each new key its x axis.

        W&B drops a row whose `step=` is below the last one's. With an axis for each key instead,
        rows may come in any order.
        """
        for key, axis in {"step": None, "epoch": None, **axes}.items():
            if key not in self._defined and "*" not in key:  # That would be a pattern.
                self._defined.add(key)
                is_hidden = key in _HOUSEKEEPING or re.sub("^val_", "", key) in _HOUSEKEEPING
                self.run.define_metric(key, axis, step_sync=False, hidden=is_hidden or None)

    def add_to_config(self, config: Mapping[str, Any]) -> None:
        """What the user or a sweep has set stays as it is."""
        present, own = self.run.config, self._configured
        known = set(present.keys()) - own.keys()
        if self.is_ours and not self.run.sweep_id:  # Its values are those of an earlier process.
            known = set()
        new = {k: v for k, v in config.items() if k not in known and (k not in own or own[k] != v)}
        if new:
            present.update(new, allow_val_change=True)
        own.update(new)

    def log(self, step: int | None, epoch: float | None, values: Mapping[str, Any]) -> None:
        place = {"step": step, "epoch": epoch}
        self.run.log({**{key: at for key, at in place.items() if at is not None}, **values})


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
    arguments: Mapping[str, Any],
    trainer: object | None,
    run_id: str | None = None,
    advice: str | None = None,
    is_stopping: Callable[[], bool] = bool,
) -> SharedRun | None:
    """Return the active run, or start one. Return None if W&B cannot be used.

    Args:
        arguments: For `wandb.init`.
        trainer: Who is about to train; None for an evaluation. A run that fitrig opened for
            another trainer is finished first, since its steps are those of another run.
        run_id: The id of the W&B run that is to be started or continued.
        advice: The command that sends the rows later, if the server cannot be reached.
        is_stopping: Says whether a signal has come, after which no server is waited for.
    """
    global _shared
    atexit.unregister(_finish)  # The script has caught a stop, and goes on.
    if _shared is not None and _shared.is_ours and _shared.run is active_run():
        taken = trainer is not None and _shared.trainer not in (None, trainer)
        if _shared.run.id != run_id if run_id else taken:
            finish_own_run()
    run = active_run()
    if run is None:
        resumed = {"id": run_id, "resume": "allow"} if run_id else {}
        run = _start({**arguments, **resumed}, advice, is_stopping)
        if run is None:
            return None
        _shared = SharedRun(run, is_ours=True)
        atexit.unregister(_watch_the_exit)
        atexit.register(_watch_the_exit)  # After W&B's own hook, so that it is called before it.
    elif _shared is None or _shared.run is not run:
        _shared = SharedRun(run, is_ours=False)
    _shared.trainer = _shared.trainer if trainer is None else trainer
    _shared.advice, _shared.is_stopped = advice or _shared.advice, False
    return _shared


def finish_own_run(error: BaseException | None = None, exit_code: int | None = None) -> bool:
    """Finish the active run if fitrig opened it. W&B does this by itself when the process exits.

    Returns:
        False if the server has been given up, and so may lack rows.
    """
    note_stop(error)
    if _shared is None or not _shared.is_ours:
        return True
    return _finish(_shared.run, int(error is not None) if exit_code is None else exit_code)


def note_stop(error: BaseException | None) -> None:
    """Tell W&B of an exit. A sweep requeues only a run that a signal has marked as preempted."""
    run, code = active_run(), error.code if isinstance(error, SystemExit) else None
    if _shared is not None:
        _shared.is_stopped = isinstance(error, (KeyboardInterrupt, SystemExit))
    if run is None or not isinstance(code, int) or not code:
        return
    try:
        if code - 128 in STOP_SIGNALS:
            run.mark_preempting()
    except Exception as failure:
        logger.warning("fitrig: could not mark the W&B run as preempted: %s", failure)
    # The client learns the exit code only from `sys.exit`, and would call this run finished.
    watchdog.start()
    atexit.register(_finish, run, code)


def _finish(run: Any, exit_code: int) -> bool:
    if run is not active_run():
        return True
    wait = _wait_for(run)
    try:
        run.finish(exit_code=exit_code)
    except Exception as failure:
        if not wait.is_given_up:
            logger.warning("fitrig: could not finish the W&B run: %s", failure)
    finally:
        wait.end()
    return not wait.is_given_up


def _watch_the_exit() -> None:
    if _shared is not None and _shared.is_ours and _shared.run is active_run():
        _wait_for(_shared.run)


def _wait_for(run: Any) -> watchdog.Wait:
    """Begin a wait for the client's last upload."""
    shared = _shared if _shared is not None and _shared.run is run else SharedRun(run, False)
    command = shared.advice or f"wandb sync {shlex.quote(str(run.settings.sync_dir))}"
    url, is_local = f"{run.settings.base_url}/graphql", run.offline or run.disabled
    patience = Patience(lambda: answers(url, _HELLO), lambda: shared.is_stopped)
    return watchdog.Wait(
        bool if is_local else patience.has_run_out,
        f"W&B does not answer, and may lack some of the run's rows. To send them, run: {command}",
    )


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


def alert(title: str, text: str, level: str) -> None:
    """Give the active run, if there is one, an alert. W&B's own process sends it."""
    run = active_run()
    if run is not None:
        try:
            run.alert(title, text, level)
        except Exception as error:
            logger.warning("fitrig: could not send an alert to W&B: %s", error)


def _start(
    arguments: Mapping[str, Any], advice: str | None, is_stopping: Callable[[], bool]
) -> Any:
    command_line = sys.argv
    sys.argv = without_secrets(command_line)  # W&B records it with the run.
    watchdog.start()
    message = "W&B does not answer." + f" To send the run's rows, run: {advice}" * bool(advice)
    wait = watchdog.Wait(Patience(lambda: True, is_stopping).has_run_out, message)
    try:
        import wandb

        try:
            return wandb.init(**arguments)
        except Exception as error:  # No key and no terminal to ask for one, or no server.
            if wait.is_given_up:
                return None
            run = wandb.init(**{**arguments, "mode": "offline"})
            logger.warning(
                "fitrig: W&B could not go online (%s), so this run is offline. "
                "To upload it, run `wandb login` and then: %s",
                str(error).rstrip("."),
                advice or f"wandb sync {shlex.quote(str(run.settings.sync_dir))}",
            )
            return run
    except Exception as error:
        cause = needs_extra("It", "wandb", error) if isinstance(error, ImportError) else error
        logger.warning("fitrig: W&B could not start, so nothing is sent to it: %s", cause)
        return None
    finally:
        sys.argv = command_line
        wait.end()


def _leave_to_the_parent() -> None:
    atexit.unregister(_finish)
    if _shared is not None:
        _shared.is_ours = False


at_fork(_leave_to_the_parent)
