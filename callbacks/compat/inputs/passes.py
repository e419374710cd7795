"""The record of one pass over the data: how far it was read, and with which random numbers."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from typing import Any, Callable, Dict, Iterator

from ..packing import pack
from ..random_state import Generators, States, states_of
from .landmarks import Landmarks
from .source import Source, fingerprint

# A pass as a checkpoint holds it. `Pass.record` gives its keys.
Record = Dict[str, Any]

# Opening a pass counts as the read before its first batch.
OPENING = -1
END = object()
_MOST_DRAWS = 32


class DrawWatch:
    """Finds out from which generators a series of calls draws.

    A source shares the global generators with dropout, callbacks and other data. To repeat a call
    it needs their state at that call, unless they still stood as its previous call had left them.
    """

    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        self._before: dict[str, tuple[Any, Any]] = {}
        self._left: dict[str, Any] = {}

    def before_call(self) -> States:
        """Return the state of every generator."""
        for name, generator in self._generators.items():
            mark = generator.peek()
            # NumPy hands out every second normal number from a cache, which `peek` does not see.
            if name in self._left or self._before.get(name, [None])[0] != mark:
                self._before[name] = mark, generator.get()
        return {name: state for name, (_, state) in self._before.items()}

    def after_call(self) -> tuple[States, States]:
        """Return states from before the call.

        They are those of the generators that this or an earlier call drew from, and then those
        that this call drew from after somebody else had.
        """
        disturbed = {}
        for name, generator in self._generators.items():
            mark, (earlier, state) = generator.peek(), self._before[name]
            if mark != earlier:
                if self._left.get(name) != earlier:
                    disturbed[name] = state
                self._left[name] = mark
        return {name: self._before[name][1] for name in self._left}, disturbed


class _Read:
    """One read: the index of its batch, the number of events before it, and what it gave."""

    __slots__ = ("at", "end", "index", "item", "random", "state")

    def __init__(self, index: int, at: int, state: Any = None, item: Any = None) -> None:
        self.index, self.at, self.state, self.item = index, at, state, item
        self.end = index + 1
        self.random: States = {}


class Pass:
    """Reads one pass, and keeps what is needed to come back to its last trained batch.

    Keras reads ahead of training, on TensorFlow from another thread. So the reads that have not
    been trained yet are kept too, and a resume repeats them.

    Args:
        source: The input.
        generators: The random generators from which the input may draw.
        events: The reader's list of events, whose length tells when something happens.
        trained: Gives how many of this pass's batches have been trained, or else skipped.
        may_give_back: Gives by how many that number may yet go down.

    Attributes:
        at: The pass's place among the events; None until the pass is opened.
        index: How many batches have been read.
        draws: The states to set before a read is repeated, by its index.
        landmarks: The pass's; None for an input whose landmarks the run does not keep.
    """

    def __init__(
        self,
        source: Source,
        generators: Generators,
        events: list[Any],
        trained: Callable[[], int],
        may_give_back: Callable[[], int],
    ) -> None:
        self.at: int | None = None
        self.index = 0
        self.draws: dict[int, States] = {}
        self.landmarks = None if source.read_landmark is None else Landmarks(source)
        self._iterator: Any = None
        self._source = source
        self._generators = generators
        self._events = events
        self.trained = trained
        self._may_give_back = may_give_back
        self._watch = DrawWatch(generators)
        self._lock = threading.Lock()
        self._states_in_call: States | None = None
        self._reads: deque[_Read] = deque()
        self._opening: Any = None
        self._first: Record | None = None
        self._reading: tuple[int, float] | None = None  # By which thread, and since when.
        self._hold: threading.Event | None = None

    @contextlib.contextmanager
    def held_if_waiting(self, seconds: float) -> Iterator[int | None]:
        """If a read has been under way for this long, keep it from returning inside the block.

        Yields:
            The id of the thread that is reading, or None if there is no such read.
        """
        hold = self._hold = threading.Event()  # Before the look, so that no read slips past.
        try:
            thread, since = self._reading or (None, 0.0)
            yield thread if time.monotonic() - since > seconds else None
        finally:
            self._hold = None
            hold.set()

    def open(self) -> Any:
        self.at = len(self._events)
        self._events.append(0)
        before = self._watch.before_call()
        batches = self._source.open()
        drawn, _ = self._watch.after_call()
        self.draws[OPENING] = before if self._source.draws_in_background else drawn
        self._opening = self._source.opening
        self._iterator = None if self._source.is_read_in_python else batches
        return batches

    def take_over(self, at: int, record: Record, index: int, batches: Any) -> None:
        """Go on with a pass that another process began, and that is now open at this index."""
        self.at, self.index, self.draws = at, index, dict(record["draws"])
        self._opening, self._first = record["opening"], record["first"]
        self._iterator = None if self._source.is_read_in_python else batches
        if self.landmarks is not None:
            self.landmarks.take_the_next()

    def batches(self, iterator: Iterator[Any], gate: threading.RLock) -> Iterator[Any]:
        """Yield the items, and hold `gate` while each is read."""
        while True:
            with gate:
                item = self.read(iterator)
            if item is END:
                return
            yield item

    def read(self, iterator: Iterator[Any]) -> Any:
        """Return the next item, or END."""
        source, reads = self._source, self._reads
        if self.landmarks is not None:
            self.landmarks.passing(iterator, self.index)
        read = _Read(self.index, len(self._events), self._state_of(iterator))
        is_watched = source.draws_at_each_read or not (self.index or source.draws_in_background)
        if is_watched:
            with self._lock:
                self._states_in_call = self._watch.before_call()
        self._reading = threading.get_ident(), time.monotonic()
        try:
            item = next(iterator, END)
        finally:
            self._reading = None
        if hold := self._hold:
            hold.wait()
        with self._lock:
            if is_watched:
                self._note_draws(read)
            if item is not END:
                self._let_go()
                read.item, read.end = item, read.index + source.size_of(item)
                self.index = read.end
            reads.append(read)
        if item is not END:
            self._note_if_first(read)
        return item

    def after_execution(self) -> None:
        if self._first is None:
            self._catch_up()
        if self.landmarks is not None and self._iterator is not None:
            self.landmarks.passing(self._iterator, self.trained())

    @property
    def reads_made(self) -> int:
        """How many batches were asked for, with any request that found the end of the data."""
        self._catch_up()
        return self._reads[-1].end if self._reads else 0

    def record(self) -> tuple[Record, States]:
        """Return the pass, and the generators' states after the reads that it holds."""
        self._catch_up()
        with self._lock:
            reads, draws = list(self._reads), dict(self.draws)
            states = self._states_in_call or states_of(self._generators)
        trained = min(self.trained(), self.index)
        done = [read for read in reads if read.index < trained]
        last = None
        # After a skip, a read that gave several batches may be trained only in part.
        is_inside = bool(done) and done[-1].end > trained
        if done:
            read = done[-1]
            if read.random:
                draws[read.index] = read.random
            checksum = None if is_inside else self._fingerprint(read)
            last = {"index": read.index, "at": read.at, "fingerprint": checksum}
            with contextlib.suppress(TypeError):  # A resume then reads up to the batch instead.
                last["state"] = pack(read.state)
        record = {
            "trained": trained,
            "opening": self._opening,
            "first": self._first,
            "last": last,
            "ahead": [read.at for read in reads[len(done) :]],
            "draws": self._source_needs(draws, last),
            **({"is_inside_a_read": True} if is_inside else {}),
        }
        return record, states

    def _state_of(self, iterator: Iterator[Any]) -> Any:
        try:
            return self._source.state_of(iterator)
        except Exception:  # Keras would not have asked. A resume then reads up to the batch.
            return None

    def _catch_up(self) -> None:
        """Record the last trained batch of an input that is read inside the graph.

        Where the graph reads the batches, all that is known of them is the last trained one.
        """
        if self._source.is_read_in_python or self.index == self.trained():
            return
        self.index = self.trained()
        read = _Read(self.index - 1, len(self._events), item=self._source.last_trained_batch())
        self._reads = deque([read])
        self._note_if_first(read)

    def _note_if_first(self, read: _Read) -> None:
        if self._first is None:
            self._first = {"at": read.at, "end": read.end, "fingerprint": self._fingerprint(read)}

    def _source_needs(self, draws: dict[int, States], last: Record | None) -> dict[int, States]:
        """A source that can seek reads nothing between its first batch and its last."""
        if last is None or not self._source.always_seeks:
            return draws
        return {index: each for index, each in draws.items() if not 0 < index < last["index"]}

    def _note_draws(self, read: _Read) -> None:
        self._states_in_call = None
        read.random, disturbed = self._watch.after_call()
        states = disturbed if read.index else read.random
        if states:
            self.draws[read.index] = states
            if len(self.draws) > _MOST_DRAWS:
                del self.draws[min(index for index in self.draws if index > 0)]

    def _let_go(self) -> None:
        """Drop the reads before the last trained read, and the batches that end no execution."""
        reads, trained = self._reads, self.trained()
        while len(reads) > 1 and reads[1].index < trained - self._may_give_back():
            reads.popleft()
        if reads and (reads[-1].end - trained) % self._source.epoch_iterator.steps_per_execution:
            reads[-1].item = None

    def _fingerprint(self, read: _Read) -> str | None:
        return None if read.item is None else fingerprint(self._source.last_batch_of(read.item))
