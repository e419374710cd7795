"""What a run remembers of its dashboards, in .fitrig/dashboards.json."""

from __future__ import annotations

import contextlib
import uuid
from typing import Any, Mapping

from ..core.script_process import is_running, this_process
from ..storage import json_files
from ..storage.files import read_if_present, write_text
from ..storage.locks import taking_turns
from ..storage.run_directory import RunDirectory


class DashboardRecord:
    """The file has the run's `id`, the `place` where it was last trained, and who is `sending`.

    Under a dashboard's name it has where that dashboard keeps the run, such as W&B's project.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory

    def read(self) -> dict[str, Any]:
        return json_files.parse_row(read_if_present(self.directory.dashboards) or b"") or {}

    def update(self, **fields: Any) -> None:
        """Change some fields. A run that cannot be written to is sent all the same."""
        directory = self.directory
        with contextlib.suppress(OSError):
            directory.check_ownership()
            directory.private.mkdir(parents=True, exist_ok=True)
            with taking_turns(directory.private / "dashboards_lock"):
                before = self.read()
                if {**before, **fields} != before:
                    write_text(directory.dashboards, json_files.dumps({**before, **fields}))

    def identify(self, is_trainer: bool) -> str:
        """Return the run's id on its dashboards. A copy that is trained on gets one of its own."""
        directory, known = self.directory, self.read()
        run_id = (directory.surviving_summary() or {}).get("run_id")
        is_a_copy = is_trainer and self._is_still_at(known.get("place"), run_id)
        if is_a_copy:
            directory.wandb_id.unlink(missing_ok=True)
        found = None if is_a_copy else known.get("id") or run_id
        fields = {"id": found or uuid.uuid4().hex}
        if is_trainer or "place" not in known:
            fields["place"] = directory.identity
        self.update(**fields)
        return str(fields["id"])

    def note_sending(self, are_shared: Mapping[str, bool]) -> None:
        """Tell other processes which dashboards this trainer sends to, and if it is online."""
        sending = {"to": dict(are_shared), "process": this_process(), "resumes": self._resumes()}
        self.update(sending=sending)

    def is_sent_by_another(self, name: str, for_sync: bool) -> bool:
        """Return whether a trainer in another process is sending to a dashboard.

        A script keeps its W&B run open after `fit`, and such a run takes one writer at a time.

        Args:
            name: The dashboard.
            for_sync: Whether only a trainer counts that is online, and inside a call to `fit`.
        """
        sending = self.read().get("sending") or {}
        if name not in sending.get("to", ()) or sending["resumes"] != self._resumes():
            return False
        if for_sync:
            return bool(sending["to"][name]) and self.directory.has_another_trainer
        is_another = sending["process"]["pid"] != this_process()["pid"]
        keeps_it_open = name == "wandb" and is_another and is_running(sending["process"])
        return self.directory.has_another_trainer or keeps_it_open

    def _resumes(self) -> int:
        return len((self.directory.surviving_summary() or {}).get("resumes") or ())

    def _is_still_at(self, place: str | None, run_id: str | None) -> bool:
        """Return whether the run has been copied from the place of its training, and not moved."""
        if place in (None, self.directory.identity):
            return False
        with contextlib.suppress(OSError, ValueError):
            original = self.directory.beside(str(place))
            is_the_same_run = original.read_summary().get("run_id") == run_id
            return is_the_same_run and not original.path.samefile(self.directory.path)
        return False
