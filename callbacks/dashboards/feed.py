"""All that a dashboard lacks of a run, from the dashboard's cursor on."""

from __future__ import annotations

import heapq
import json
from typing import Any, Iterator, Mapping

from ..storage.run_directory import RunDirectory
from . import streams
from .messages import Cursor, Message


class Feed:
    """Merges the streams of a run's logs, and gives each message its cursor.

    Args:
        directory: The run.
        run_id: The run's id on its dashboards. A cursor with another id is another run's.
        cursor: The dashboard's.
        draws_steps: Whether to include the curve of steps.jsonl and the incidents.

    Attributes:
        cursor: The dashboard's, once it has all the messages so far.
    """

    def __init__(
        self, directory: RunDirectory, run_id: str, cursor: Cursor, draws_steps: bool
    ) -> None:
        self.cursor = {**cursor, "id": run_id} if cursor.get("id", run_id) == run_id else {}
        self.cursor["id"] = run_id
        kinds: dict[str, Any] = {
            "steps": (streams.StepStream, directory.steps),
            "incidents": (streams.IncidentStream, directory.incidents),
            "metrics": (streams.TrainingStream, directory.metrics),
            "layers": (streams.LayerStream, directory.layers),
            "sweeps": (streams.SweepStream, directory.validation),
            "evaluations": (streams.EvaluationStream, directory.evaluations),
        }
        self._streams: dict[str, streams.Stream] = {
            name: kind(path, self.cursor.get(name))
            for name, (kind, path) in kinds.items()
            if draws_steps or name not in ("steps", "incidents")
        }

    @property
    def axes(self) -> dict[str, str]:
        """The axis of each key that the logs have had so far."""
        streams = reversed(list(self._streams.values()))
        return {key: axis for stream in streams for key, axis in stream.axes.items()}

    def is_at(self, cursor: Cursor) -> bool:
        """Return whether a dashboard with this cursor has had all the messages, and no others."""
        return {"id": self.cursor["id"], **cursor} == self.cursor

    def batches(self, summary: Mapping[str, Any], is_last: bool) -> Iterator[list[Message]]:
        """Yield the new messages in order of step, in batches. A batch may be empty."""
        changed = {each["step"] for each in summary.get("changes") or ()}
        resumes = [
            {**each, "differs": each.get("exact") is False or each["step"] in changed}
            for each in summary.get("resumes") or ()
        ]
        has_more = True
        while has_more:
            parts = [
                [(name, message) for message in stream.read(resumes, is_last)]
                for name, stream in self._streams.items()
            ]
            has_more = any(stream.has_more for stream in self._streams.values())
            merged = heapq.merge(*parts, key=lambda pair: pair[1].step or 0)
            yield [self._with_cursor(*pair) for pair in merged]

    def _with_cursor(self, name: str, message: Message) -> Message:
        self.cursor[name] = message.place
        return message._replace(cursor=json.dumps(self.cursor, separators=(",", ":")))
