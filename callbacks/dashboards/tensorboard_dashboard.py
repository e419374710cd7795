"""A run's rows as TensorBoard's scalars."""

from __future__ import annotations

import contextlib
import importlib
import json
import socket
import struct
import time
import uuid
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from .messages import Cursor, Dashboard, Message
from .record import DashboardRecord

# A record is its length and a checksum, then its bytes and another checksum.
_HEAD, _TAIL_BYTES = struct.Struct("<QI"), 4
_EVENT_FILES = "events.out.tfevents.*"


class TensorBoardDashboard(Dashboard):
    """Writes the numbers of each row as scalars at the row's step, under the same keys.

    Each event holds its cursor, in a field that TensorBoard does not show. Where no file here has
    one, all rows are written anew, and TensorBoard is told to forget any earlier files.
    """

    name, title = "tensorboard", "TensorBoard"

    def __init__(self, record: DashboardRecord, run_id: str, config: Mapping[str, Any]) -> None:
        self._directory, self._run_id = record.directory, run_id
        self._file: Path | None = None
        self._cursor: Cursor = {}
        self._known_files: dict[Path, int] | None = None

    def open(self, is_trainer: bool) -> bool:
        """Two threads that import large packages at once may see half of one, so import it now."""
        return bool(importlib.import_module("tensorboard.summary.writer.record_writer"))

    def cursor(self) -> Cursor:
        files = self._sizes()
        if files != self._known_files:  # TensorBoard reads on only in the newest file.
            self._file, self._known_files = None, files
            cursors = (cursor for path in reversed(list(files)) for cursor in _last_cursor(path))
            self._cursor = next(cursors, {})
        return self._cursor

    def send(self, messages: Sequence[Message]) -> None:
        # TensorBoard's own writer works on every back end, unlike `tf.summary`.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._directory.check_ownership()
        events = [event for message in messages for event in self._events(message)]
        if self._cursor.get("id") != self._run_id:
            events[:0] = [_start_at(0)]
        if self._file is None:
            self._file = self._new_file()
            events[:0] = [Event(wall_time=time.time(), file_version="brain.Event:2")]
        with self._file.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())
        self._cursor, self._known_files = json.loads(messages[-1].cursor), self._sizes()

    def _events(self, message: Message) -> Iterator[Any]:
        from tensorboard.compat.proto.event_pb2 import Event

        if message.replaces_from is not None:
            yield _start_at(message.replaces_from)
        step = round(message.epoch or 0) if message.step is None else message.step
        event = Event(wall_time=message.seconds or time.time(), step=step)
        for key, value in {"epoch": message.epoch, **message.values}.items():
            if isinstance(value, (int, float)):
                event.summary.value.add(tag=key, simple_value=value)
        if event.summary.value:
            event.summary.value[0].node_name = message.cursor
            yield event

    def _new_file(self) -> Path:
        """Return a name that sorts after all the others, also within one second."""
        folder, seconds = self._directory.tensorboard, int(time.time())
        folder.mkdir(exist_ok=True)
        stamps = (path.name.split(".")[3] for path in self._sizes())
        seconds = max([seconds, *(int(each) + 1 for each in stamps if each.isdecimal())])
        name = f"events.out.tfevents.{seconds}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        return folder / name

    def _sizes(self) -> dict[Path, int]:
        return {e: e.stat().st_size for e in sorted(self._directory.tensorboard.glob(_EVENT_FILES))}


def _start_at(step: int) -> Any:
    """Return the event at which TensorBoard forgets what it has read from this step on."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    return Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START))


def _last_cursor(path: Path) -> Iterator[Cursor]:
    """Yield the cursor of a file's last whole event, if it has one."""
    from tensorboard.compat.proto.event_pb2 import Event

    content, at, last = path.read_bytes(), 0, slice(0)
    while at + _HEAD.size <= len(content):
        start = at + _HEAD.size
        at = start + _HEAD.unpack_from(content, at)[0] + _TAIL_BYTES
        if at <= len(content) and b'"id":' in content[start:at]:
            last = slice(start, at - _TAIL_BYTES)
    with contextlib.suppress(Exception):  # Another program's file may hold anything.
        yield json.loads(Event.FromString(content[last]).summary.value[0].node_name)
