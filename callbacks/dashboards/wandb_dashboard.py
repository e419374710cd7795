"""A run's rows in Weights & Biases."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import urllib.request
from typing import Any, Mapping, Sequence

from ..core.messages import Notices, logger
from ..core.secrets import without_secrets
from ..core.settings import as_dict
from ..storage.files import read_if_present, write_text
from . import wandb_runs
from .follower import sync_command
from .messages import Cursor, Dashboard, Message, before_cursors
from .record import DashboardRecord
from .summaries import config_with_description, results_in
from .wandb_media import as_wandb

# W&B draws no chart of a key that begins so.
CURSOR_KEY = "_fitrig"
_LAST_ROW = """query RunResumeStatus($project: String, $entity: String, $name: String!) {
    model(name: $project, entityName: $entity) {
        bucket(name: $name, missingOk: true) { historyTail }
    }
}"""


class WandbDashboard(Dashboard):
    """Logs each row with its cursor, which the server gives back with its last row and summary."""

    name, title, draws_steps = "wandb", "W&B", True
    _shared: wandb_runs.SharedRun

    def __init__(self, record: DashboardRecord, run_id: str, config: Mapping[str, Any]) -> None:
        self._record, self._directory, self._run_id = record, record.directory, run_id
        self._config = without_secrets(
            {k: v for k, v in config.items() if v or k != "mlflow_params"}
        )
        self._offline_cursor = self._directory.private / "wandb_offline_cursor"
        self._described: Mapping[str, Any] | None = None
        self._has_failed, self._notices = False, Notices()

    def open(self, is_trainer: bool) -> bool:
        if self._has_failed:
            return False
        directory, known = self._directory, self._known_id()
        arguments = {
            **({} if known or "WANDB_NAME" in os.environ else {"name": directory.short_name}),
            **self._record.read().get(self.name, {}),
            **wandb_runs.init_arguments(as_dict(self._config.get("wandb_params"))),
            "config": self._config,
        }
        run_id = known or (None if "WANDB_RUN_ID" in os.environ else self._run_id[:12])
        trainer, advice = self._run_id if is_trainer else None, sync_command(directory, self.name)
        shared = wandb_runs.acquire(arguments, trainer, run_id, advice, directory.is_stopping)
        self._has_failed = shared is None
        if shared is None:
            return False
        self._shared, run, self._described = shared, shared.run, None
        self.is_shared = not (run.offline or run.disabled)
        if self.is_shared:
            self._record.update(wandb={"entity": run.entity, "project": run.project})
        if not known and not run.disabled:
            with contextlib.suppress(OSError):
                write_text(directory.wandb_id, str(run.id))
        return True

    def cursor(self) -> Cursor:
        cursors = self._shared.cursors
        if self._run_id not in cursors:
            cursors[self._run_id] = self._ask()
        return cursors[self._run_id]

    def describe(self, summary: Mapping[str, Any], axes: Mapping[str, str]) -> None:
        shared, before = self._shared, self._described
        shared.define(axes)  # Also those of earlier rows: each process replaces all definitions.
        if before is None or before.get("description") != summary.get("description"):
            shared.add_to_config(config_with_description(self._config, summary))
        results = results_in(summary)
        if results and (before is None or results_in(before) != results):
            shared.run.summary.update(results)
        self._described = summary

    def send(self, messages: Sequence[Message]) -> None:
        sent = None
        try:
            for message in messages:
                self._log(message)
                sent = message
        finally:
            if sent is not None:
                self._shared.cursors[self._run_id] = json.loads(sent.cursor)

    def _log(self, message: Message) -> None:
        """A value that W&B refuses is left out, or it would hold up all later rows."""
        place, cursor = (message.step, message.epoch), {CURSOR_KEY: message.cursor}
        try:
            values = {k: as_wandb(v, self._directory) for k, v in message.values.items()}
            self._shared.log(*place, {**values, **cursor})
        except Exception as error:
            plain = {k: v for k, v in message.values.items() if not isinstance(v, (dict, list))}
            self._shared.log(*place, {**plain, **cursor})
            keys = ", ".join(sorted(message.values.keys() - plain.keys()))
            self._notices.warn("refused", f"W&B has not taken {keys}, which the run keeps: {error}")

    def pause(self) -> None:
        cursor = self._shared.cursors.get(self._run_id)
        if self._shared.run.offline and cursor:
            with contextlib.suppress(OSError):
                write_text(self._offline_cursor, json.dumps([self._shared.run.id, cursor]))

    def _known_id(self) -> str | None:
        text = (read_if_present(self._directory.wandb_id) or b"").decode(errors="replace").strip()
        if text and not (text.isprintable() and "\ufffd" not in text):
            logger.warning("fitrig: %s is damaged, and is written anew.", self._directory.wandb_id)
            return None
        return text or None

    def _ask(self) -> Cursor:
        """Return the cursor of the server's last row; offline, that of the last call that ended."""
        run = self._shared.run
        if run.offline or run.disabled:
            with contextlib.suppress(TypeError, ValueError):
                run_id, cursor = json.loads(read_if_present(self._offline_cursor) or b"")
                return dict(cursor) if run_id == run.id else {}
            return {}
        # The last row may be the script's own. Some clients send the summary only now and then,
        # and version 0.18.0 does not say whether it has resumed a run.
        text = _last_row_of(run).get(CURSOR_KEY) or run.summary.get(CURSOR_KEY)
        if text:
            return dict(json.loads(text))
        step, is_of_fitrig = run.summary.get("step"), run.summary.get("%CPU memory") is not None
        return before_cursors(step) if is_of_fitrig and isinstance(step, int) else {}


def _last_row_of(run: Any) -> dict[str, Any]:
    """Ask the server as the client does on a resume. The client keeps the answer to itself."""
    import wandb

    variables = {"project": run.project, "entity": run.entity, "name": run.id}
    body = json.dumps({"query": _LAST_ROW, "variables": variables}).encode()
    with contextlib.suppress(Exception):  # Such as where the client logs in without a key.
        key = run.settings.api_key or wandb.api.api_key
        login = base64.b64encode(f"api:{key}".encode()).decode()
        request = urllib.request.Request(f"{run.settings.base_url}/graphql", body)
        request.add_header("Content-Type", "application/json")
        request.add_unredirected_header("Authorization", f"Basic {login}")
        with urllib.request.urlopen(request, timeout=10) as answer:
            rows = json.loads(json.load(answer)["data"]["model"]["bucket"]["historyTail"])
        return dict(json.loads(rows[-1]))
    return {}
