"""Records how Keras reads one input, so that another process can bring it to the same place."""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
import zlib
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from ...core.process import handed_out
from ..patches import Patches
from ..random_state import States, host_generators, restore, states_of
from ..version import BACKEND
from .catalog import source_of
from .passes import END, DrawWatch, Pass, Record
from .replay import HOOKS, OTHER_PASS, InputReplay
from .saved_states import events_of

_SECONDS_TO_PAUSE = 10.0


class Resumed(NamedTuple):
    """The outcome of a replay.

    Attributes:
        iterator: What Keras's loop was reading, if it is to go on with that.
        is_same: Whether the input gave the batches that it had given before.
    """

    iterator: Any
    is_same: bool


class Reader:
    """Stands between one of Keras's epoch iterators and the input beneath it.

    What happens to the input is kept as a list of events: "begin" and "end" for the adapter's
    epoch hooks, any `OTHER_PASS` and, for each pass, how many reads it had.

    Args:
        epoch_iterator: Keras's epoch iterator.
        clock: Gives how many of its batches have been used, counted from any start.
        is_reset: Whether Keras drops its iterator before each use, as it does for validation.

    Attributes:
        may_give_back: Gives how many of the used batches may yet be given back. If it is set, the
            methods for skipping and giving back can be used.
        on_open: Is called whenever a pass is opened.
    """

    def __init__(
        self, epoch_iterator: Any, clock: Callable[[], int], is_reset: bool = False
    ) -> None:
        self.source = source_of(epoch_iterator)
        self.may_give_back: Callable[[], int] | None = None
        self.on_open: Callable[[], None] = lambda: None
        self._batches: Iterator[Any] = iter(())
        self._iterator = epoch_iterator
        self._clock = clock
        self._is_reset = is_reset
        self._is_held = False
        self._gate = threading.RLock()
        self._clock_at_start = clock()
        self._own_generators = self.source.generators()
        self._generators = {**host_generators(), **self._own_generators}
        self.identity = self.source.identity()
        self._events: list[Any] = []
        self._hook_watch = DrawWatch(self._generators)
        self._hook_draws: dict[int, States] = {}
        self._records: dict[int, Record] = {}
        self._pass: Pass | None = None
        self._resumed_batches: Iterator[Any] | None = None
        self._length_at_epoch_begin: int | None = None
        self._keras_iterable = epoch_iterator._get_iterator
        self._hooks = {event: getattr(self.source.adapter, name) for event, name in HOOKS.items()}
        self._hooks[OTHER_PASS] = self.source.open_other_pass
        self._patches = Patches()
        self.source.tap(self._patches, self._open_pass)
        self._patches.set(epoch_iterator, "_get_iterator", self._begin_pass)
        for event, name in HOOKS.items():
            self._patches.set(self.source.adapter, name, lambda event=event: self._hook(event))

    def close(self) -> None:
        self._patches.undo()
        self.source.close()
        self._pass = self._resumed_batches = None
        self._batches = iter(())
        # Left to the garbage collector, a DataLoader's workers take seconds to end.
        self._iterator._current_iterator = None

    def after_execution(self) -> None:
        if self._pass is not None:
            self._pass.after_execution()

    def ends_pass(self, steps_later: int) -> bool:
        """Return whether Keras will close its pass once it has had this many more steps."""
        length = self._iterator._num_batches
        return bool(length and self._iterator._steps_seen + steps_later >= length)

    def read_out_of_turn(self, read: Callable[[Iterator[Any]], list[Any]]) -> list[Any]:
        """Read one more batch of the pass, if it has any, and have Keras count it."""
        batches = [] if self.ends_pass(0) else read(self._batches)
        self._iterator._steps_seen += len(batches)
        return batches

    def note_end_of_data(self) -> None:
        """On PyTorch, end the epoch if this execution has used up the data.

        A length that Keras has learnt is rounded up to whole executions. After a skip, the data
        may run out before that count does, and the loop would fail.
        """
        iterator = self._iterator
        if iterator._current_iterator is None and iterator._num_batches:
            iterator._steps_seen = max(iterator._steps_seen, iterator._num_batches)

    def give_back(self, count: int) -> None:
        """Have a checkpoint count the last batches as not yet used. Training cannot go on."""
        if self._pass is not None:  # Keras has counted a short last execution as whole.
            self._iterator._steps_seen = self._pass.trained() - count
            self._iterator._current_iterator = self._batches  # It may have seen the data end.
            if self._pass.landmarks is not None:  # The count no longer tells where the iterator is.
                self._pass.landmarks.stop()

    def count_skipped(self, skipped: int) -> None:
        """An epoch has ended. If Keras has just learnt its length from the steps, add the rest."""
        iterator = self._iterator
        is_learnt = self._length_at_epoch_begin is None and not iterator.steps_per_epoch
        if is_learnt and iterator._num_batches:
            iterator._num_batches += skipped

    def note_other_pass(self) -> None:
        self._events.append(OTHER_PASS)

    def undo_other_passes(self, count: int) -> None:
        """Take back the latest few other passes, if the input allows it."""
        events = self._events
        if count and events[-count:] == [OTHER_PASS] * count and self.source.go_back_to_opening():
            del events[-count:]
            since_opening = itertools.takewhile(lambda e: isinstance(e, str), reversed(events))
            for _ in range(list(since_opening).count(OTHER_PASS)):
                self.source.open_other_pass()

    def place_of(self, back: int) -> dict[str, Any]:
        """Return what the input tells of the batch that was used so many steps ago, from 1."""
        return {} if self._pass is None else self.source.place_of(self._pass.trained() - back)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep TensorFlow's thread from reading ahead, and so from drawing random numbers."""
        is_paused = self._gate.acquire(timeout=_SECONDS_TO_PAUSE)  # A read may wait for ever.
        try:
            yield
        finally:
            if is_paused:
                self._gate.release()

    @contextlib.contextmanager
    def held_if_waiting(self, seconds: float, thread: int) -> Iterator[bool]:
        """Yield whether the loop has been waiting this long for a read, which the block then holds.

        Args:
            thread: The id of the thread that runs the loop.
        """
        current = self._pass
        if current is None or not self.source.is_read_in_python:
            yield False
            return
        with current.held_if_waiting(seconds) as reader:
            # TensorFlow reads on another thread, and its loop waits only with no batch in hand.
            is_awaited = reader == thread or current.index == current.trained()
            self._is_held = reader is not None and is_awaited
            try:
                yield self._is_held
            finally:
                self._is_held = False

    def get_state(self, steps_are_over: bool) -> dict[str, Any]:
        """Return the record. `steps_are_over` says whether Keras has left the epoch's steps."""
        keras_state, current = self._iterator, self._pass
        has_iterator = keras_state._current_iterator is not None and not self._is_reset
        goes_on = not steps_are_over or (has_iterator and bool(keras_state.steps_per_epoch))
        records, states, live = dict(self._records), states_of(self._own_generators), None
        if current is not None and current.at is not None:
            records[current.at], after_reads = current.record()
            self._events[current.at] = current.reads_made
            if goes_on:
                live, last = current.at, records[current.at]["last"]
                if (
                    last
                    and current.landmarks
                    and (mark := current.landmarks.name_one_up_to(last["index"]))
                ):
                    last["landmark"] = mark
            if self._is_held:  # The read that hangs may have drawn from any of them.
                states = after_reads
            elif goes_on and BACKEND == "tensorflow" and self.source.draws_at_each_read:
                # Its thread reads on, so the states must be those that go with the record.
                drawn = {name for each in records[current.at]["draws"].values() for name in each}
                states = {name: after_reads[name] for name in (*drawn, *states)}
        # Keras counts an execution before it reads the batches.
        steps_seen = current.trained() if current and self._is_held else keras_state._steps_seen
        return {
            "kind": self.source.state_key,
            "identity": self.identity,
            "events": _compressed(self._events),
            "hook_draws": dict(self._hook_draws),
            "passes": records,
            "live": live,
            "random": states,
            "source": self.source.get_state(self._clock() - self._clock_at_start),
            "keras": {
                "steps_are_over": steps_are_over,
                "has_iterator": has_iterator,
                "steps_seen": steps_seen,
                "steps_per_execution": keras_state.steps_per_execution,
                "length": keras_state._num_batches,
                "length_at_epoch_begin": self._length_at_epoch_begin,
            },
        }

    def take_landmark(self) -> bytes | None:
        """Return the state of the landmark that `get_state` has just named, if any."""
        return self._pass.landmarks.take_named() if self._pass and self._pass.landmarks else None

    def state_inside_a_new_pass(self, trained: int) -> dict[str, Any]:
        """Return a state for a checkpoint that has none: its steps came from the first pass."""
        last = {"index": trained - 1, "at": 2, "fingerprint": None}
        first = {"at": 2, "end": 1, "fingerprint": None}
        record = {"trained": trained, "first": first, "last": last, "ahead": [], "draws": {}}
        counters = {"has_iterator": True, "steps_seen": trained, "steps_per_execution": None}
        state = self.get_state(steps_are_over=False)
        return {
            **state,
            "events": ["begin", trained],
            "passes": {1: {**record, "opening": None}},
            "live": 1,
            "source": None,
            "keras": {**state["keras"], **counters},
        }

    def resume(self, saved: Mapping[str, Any], report: Callable[[int, int], None]) -> Resumed:
        """Bring the input to where `saved` was taken, and leave the global generators as they are.

        Args:
            saved: What `get_state` returned, in any process.
            report: Called, again and again, with the batches read so far and in all.
        """
        outside = states_of(host_generators())
        saved = {**saved, "events": events_of(saved)}
        self._clock_at_start = self._clock()
        self._hook_draws = dict(saved["hook_draws"])
        self._records = {at: each for at, each in saved["passes"].items() if at != saved["live"]}
        self._length_at_epoch_begin = saved["keras"]["length_at_epoch_begin"]
        self.source.set_state(saved["source"])
        if saved["live"] is not None and saved["passes"][saved["live"]].get("is_inside_a_read"):
            self.source.read_singly()
        replay = InputReplay(
            self.source, self._generators, self._hooks, self._events, saved, report
        )
        live = replay.run(self._new_pass)
        self.source.after_replay()
        if live is None:
            self._pass = self._new_pass()
        else:
            self._pass, ahead, batches = live
            if self.source.is_read_in_python:
                waiting = (item for item in handed_out(ahead) if item is not END)
                batches = itertools.chain(waiting, self._pass.batches(batches, self._gate))
            self._resumed_batches = batches
        is_wanted = live is not None or (
            saved["keras"]["has_iterator"] and self._iterator.steps_per_epoch
        )
        # On PyTorch, even an iterator that reads nothing draws a seed.
        iterator = iter(self._open_for_keras()) if is_wanted else None
        states = {**outside, **saved["random"]}
        restore(
            self._generators, {k: v for k, v in states.items() if k not in replay.still_drawing}
        )
        return Resumed(iterator, replay.is_same)

    def _begin_pass(self) -> Any:
        """Close the record of the last pass, and return Keras's own iterable.

        Keras asks for a new iterator. The tap beneath opens the pass, perhaps only later.
        """
        ended, self._pass, self._resumed_batches = self._pass, self._new_pass(), None
        if ended is not None and ended.at is not None:
            self._events[ended.at] = ended.reads_made
            self._keep(ended.at, ended.record()[0])
        return self._open_for_keras()

    def _open_for_keras(self) -> Any:
        if self.may_give_back is None:
            return self._keras_iterable()
        self._batches = iter(self._keras_iterable())
        return self._batches

    def _keep(self, at: int, record: Record) -> None:
        if self._records and not record["trained"]:
            return  # Keras opens a pass after each epoch, and mostly drops it unread.
        self._records[at] = record
        # The first pass stays too: workers that persist take their seeds from it.
        for old in list(self._records)[1 : -self.source.passes_kept]:
            del self._records[old]

    def _new_pass(self, trained: int = 0) -> Pass:
        start = self._clock() - trained
        clocks = (lambda: self._clock() - start), self.may_give_back or int
        return Pass(self.source, self._generators, self._events, *clocks)

    def _open_pass(self) -> Any:
        resumed, self._resumed_batches = self._resumed_batches, None
        if resumed is not None:
            return resumed
        self.on_open()
        if self._pass is None or self._pass.at is not None:  # Not Keras's loop, but a callback.
            return self.source.open()
        batches = self._pass.open()
        return self._pass.batches(batches, self._gate) if self.source.is_read_in_python else batches

    def _hook(self, event: str) -> None:
        if event == "begin":
            self._length_at_epoch_begin = self._iterator._num_batches
        if self.source.has_hooks:
            with self.paused():  # What a read draws meanwhile would count as the hook's.
                self._hook_watch.before_call()
                self._hooks[event]()
                if disturbed := self._hook_watch.after_call()[1]:
                    self._hook_draws[len(self._events)] = disturbed
                self._events.append(event)
        else:
            self._hooks[event]()
            self._events.append(event)
        self.source.after_hook(len(self._events))


def _compressed(events: list[Any]) -> bytes:
    """Return the events as compressed JSON.

    Each epoch adds much the same events, so thousands of epochs take a few hundred bytes.
    """
    return zlib.compress(json.dumps(list(events)).encode())
