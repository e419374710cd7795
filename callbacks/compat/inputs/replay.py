"""Repeats what a reader recorded of an input, with as little reading as the input allows."""

from __future__ import annotations

import time
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from ..packing import unpack
from ..random_state import Generators, restore
from .landmarks import hash_of
from .passes import END, OPENING, Pass, Record
from .source import Memory, Opened, Source, fingerprint

HOOKS = {"begin": "on_epoch_begin", "end": "on_epoch_end"}
# The event of a pass over validation data with which the input shares a shuffle.
OTHER_PASS = "other"

# Passes that are over rarely matter, and a resume must not spend hours on the chance that they do.
_SECONDS_FOR_OLD_PASSES = 120.0
_SECONDS_TO_ESTIMATE = 3.0


class LivePass(NamedTuple):
    """The pass that training goes on with, its batches read ahead, and its later batches."""

    record: Pass
    ahead: list[Any]
    batches: Iterator[Any]


class InputReplay:
    """Repeats an input's saved epoch hooks and passes, in their order.

    Args:
        source: The input.
        generators: The random generators from which the input may draw.
        hooks: What repeats each event that is no pass, such as the adapter's own epoch hooks.
        events: An empty list, which gets the events as they are repeated.
        saved: A reader's state.
        report: Called with the batches read so far, and an estimate of their total.

    Attributes:
        is_same: Whether each batch that has a fingerprint was the same again.
        still_drawing: The generators from which the source's own threads are drawing by now.
    """

    def __init__(
        self,
        source: Source,
        generators: Generators,
        hooks: Mapping[str, Callable[[], None]],
        events: list[Any],
        saved: Mapping[str, Any],
        report: Callable[[int, int], None],
    ) -> None:
        self.is_same = True
        self.still_drawing: set[str] = set()
        self._source = source
        self._generators = generators
        self._hooks = hooks
        self._events = events
        self._saved = saved
        self._report = report
        self._passes = {at: n for at, n in enumerate(saved["events"]) if isinstance(n, int)}
        has_old = any(at != saved["live"] for at in self._passes)
        self._memory = source.memory() if has_old else Memory.NOTHING
        self._in_old_passes = sum(n for at, n in self._passes.items() if at != saved["live"])
        self._dropped = 0
        self._started = time.monotonic()

    def run(self, new_pass: Callable[[int], Pass]) -> LivePass | None:
        """Repeat everything. `new_pass` makes a pass of which some batches have been trained."""
        records, live = self._saved["passes"], None
        latest = max((at for at, record in records.items() if record["trained"]), default=None)
        # A pass that opens as it did then stands for all the passes before it.
        openings = (at for at, each in records.items() if self._source.repeats(each["opening"]))
        last_known = max(openings, default=-1) if self._memory is Memory.PASSES else -1
        for at, reads in self._passes.items():
            self._hooks_before(at)
            self._events.append(reads)
            record, is_live = records.get(at), at == self._saved["live"]
            can_be_checked = at == latest and (
                self._source.is_read_in_python or record["last"]["fingerprint"] is not None
            )
            opened = self._seek(record) if is_live or can_be_checked else None
            if is_live:
                live = self._to_last_batch(new_pass(record["trained"]), at, record, opened)
            elif opened is not None:
                self._to_last_batch(new_pass(record["trained"]), at, record, opened)
            elif at >= last_known or can_be_checked:
                self._skim(reads, record, can_be_checked)
        self._hooks_before(len(self._saved["events"]))
        return live

    def _hooks_before(self, at: int) -> None:
        events, saved = self._events, self._saved["events"]
        while len(events) < at and isinstance(saved[len(events)], str):
            restore(self._generators, self._saved["hook_draws"].get(len(events), {}))
            self._hooks[saved[len(events)]]()
            events.append(saved[len(events)])
            self._source.after_hook(len(events))

    def _seek(self, record: Record) -> Opened | None:
        if record["last"] is None:
            return None
        self._source.prepare_to_seek()
        self._set_draws(record, OPENING)
        if (opened := self._from_the_landmark(record)) is not None:
            return opened
        state = unpack(record["last"].get("state"))
        return self._source.open_at(self._last_index(record), state, record["opening"])

    def _from_the_landmark(self, record: Record) -> Opened | None:
        mark, source = record["last"].get("landmark"), self._source
        state = mark and source.read_landmark and source.read_landmark()
        if not state or hash_of(state) != mark["hash"] or mark["index"] > self._last_index(record):
            return None
        batches = source.open_from(state, record["opening"])
        return None if batches is None else Opened(batches, start=mark["index"])

    def _to_last_batch(
        self, resumed: Pass, at: int, record: Record, opened: Opened | None
    ) -> LivePass:
        """Read the last trained batch again, to check it, and then those that were read ahead."""
        last, index = record["last"], self._last_index(record)
        if opened is None:
            self._set_draws(record, OPENING)
            batches = self._source.open(record["opening"])
        else:
            batches = opened.batches
        marks = {name: generator.peek() for name, generator in self._generators.items()}
        if index:
            self._hooks_before(record["first"]["at"])
            if opened is None or opened.start is not None:
                self._drop(batches, index, record, start=(opened and opened.start) or 0)
            else:
                self._set_draws(record, 0)
                opened.draw_order()
        resumed.take_over(at, record, index, batches)
        items = []
        for read_at in [*([] if last is None else [last["at"]]), *record["ahead"]]:
            self._hooks_before(read_at)
            self._set_draws(record, resumed.index)
            items.append(resumed.read(batches))
        if last is not None:
            self._check(items.pop(0), last["fingerprint"])
        if self._source.draws_in_background:
            generators = self._generators.items()
            self.still_drawing = {name for name, each in generators if each.peek() != marks[name]}
        return LivePass(resumed, items, batches)

    def _skim(self, reads: int, record: Record | None, check: bool) -> None:
        """Replay what the source remembers of a finished pass. `check` tests its first batch."""
        if self._memory is Memory.NOTHING and not check:
            self._source.skip_pass(reads)
            return
        self._set_draws(record, OPENING)
        batches = self._source.open(record and record["opening"])
        first = record and record["first"]
        if first:
            self._hooks_before(first["at"])
        least = first["end"] if first and check else min(reads, 1)
        item = self._drop(batches, least, record)
        if first and check:
            self._check(item, first["fingerprint"])
        if self._memory in (Memory.BATCHES, Memory.POSITION):
            self._drop(batches, reads, record, start=least, may_give_up=True)

    def _drop(
        self,
        batches: Iterator[Any],
        stop: int,
        record: Record | None,
        start: int = 0,
        may_give_up: bool = False,
    ) -> Any:
        """Read up to the batch with the index `stop`. Return the last item, or END."""
        index, item = start, None
        while index < stop and item is not END and not (may_give_up and self._takes_too_long()):
            self._set_draws(record, index)
            item = next(batches, END)
            size = 1 if item is END else self._source.size_of(item)
            index, self._dropped = index + size, self._dropped + size
            self._report(self._dropped, self._to_drop())
        return item

    def _takes_too_long(self) -> bool:
        seconds = time.monotonic() - self._started
        if self._memory is Memory.BATCHES and seconds > _SECONDS_TO_ESTIMATE:
            expected = seconds / max(self._dropped, 1) * self._in_old_passes
            if expected > _SECONDS_FOR_OLD_PASSES:
                self._memory = Memory.PASSES
        return self._memory is Memory.PASSES

    def _to_drop(self) -> int:
        reads_old = self._memory in (Memory.BATCHES, Memory.POSITION)
        total: int = self._passes.get(self._saved["live"], 0) + reads_old * self._in_old_passes
        return max(total, self._dropped)

    def _last_index(self, record: Record) -> int:
        """Return where the last trained read begins. Keras may have read in other groups then."""
        last = record["last"]
        return (
            0 if last is None else int(max(last["index"], record["trained"] - self._source.group))
        )

    def _set_draws(self, record: Record | None, index: int) -> None:
        if record is not None and index in record["draws"]:
            restore(self._generators, record["draws"][index])

    def _check(self, item: Any, expected: str | None) -> None:
        if item is END or expected not in (None, fingerprint(self._source.last_batch_of(item))):
            self.is_same = False
