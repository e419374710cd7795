"""The processes that train one model together, and what they can agree on with a sum."""

from __future__ import annotations

import io
import json
import math
import time
from typing import Any, Callable, Dict, Mapping, NoReturn, Sequence, Tuple, TypeVar

import numpy as np

from .errors import BadInputError, DivergedError, WorkerLostError

Result = TypeVar("Result")

# A key, and what the numbers say about it.
Slot = Tuple[str, str]
Sums = Dict[Slot, Sequence[float]]

DEFAULT_TIMEOUT_SECONDS = 1800.0  # As PyTorch's own.
_SHORTEST_VECTOR = 64


class Cluster:
    """The workers of a job. This base is one process; subclasses give rank, size and `_sum`.

    Every worker must make the same calls in the same order, or all of them wait for the timeout.

    Attributes:
        waited_seconds: How long this worker has waited for the others, as far as that is known.
        quickest_sum_seconds: The least time that a sum has taken.
        times_its_steps: Whether `waited_seconds` includes the waits inside steps.
        reduces_logs: Whether Keras's own metrics already count all the workers.
        reading_metrics_reduces: Whether reading a metric's variable is an all-reduce.
        counts_all_samples: Whether each worker sees the size of the global batch.
        has_own_state: Whether each worker reads data of its own, and so takes part in a save.
        has_own_variables: Whether variables that are not trained may differ between workers.
        timeout_seconds: How long to wait for another worker.
        agreed_error: The exception that all the workers are raising, if there is one.
    """

    reduces_logs = reading_metrics_reduces = counts_all_samples = False
    has_own_state = has_own_variables = False
    timeout_seconds = DEFAULT_TIMEOUT_SECONDS

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.waited_seconds = 0.0
        self.quickest_sum_seconds = math.inf
        self.times_its_steps = False
        self.agreed_error: BaseException | None = None

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float] | np.ndarray[Any, Any]) -> Any:
        """Return the sum of the workers' vectors, which must have the same length."""
        vector, started = np.asarray(values, np.float64), time.perf_counter()
        total = vector if self.size == 1 else self._sum(vector)
        seconds = time.perf_counter() - started
        self.waited_seconds += seconds
        self.quickest_sum_seconds = min(self.quickest_sum_seconds, seconds)
        return total

    def all_take_part(self) -> bool:
        """Return False if some worker is known not to have fitrig's callbacks."""
        return True

    def lost(self, fate: str) -> WorkerLostError:
        return WorkerLostError(
            f"Worker {self.rank} cannot go on: another worker {fate}. "
            "The run can be resumed from its last checkpoint."
        )

    def wait_for(self, call: Callable[[], Result], progress: Callable[[], Any] = int) -> Result:
        """Call a function that runs a collective. Raise `WorkerLostError` if a worker is missing.

        Args:
            call: The call. It may be made on another thread.
            progress: Gives another value whenever a long call has got further.
        """
        return call()

    def in_own_place(self, value: float) -> list[float]:
        """Return zeros with `value` at this worker's rank, so that a sum gathers all values."""
        return [value if rank == self.rank else 0.0 for rank in range(self.size)]

    def gather(self, content: bytes) -> list[bytes]:
        """Return each worker's bytes, on all of them."""
        sizes = [int(size) for size in self.sum(self.in_own_place(len(content)))]
        before, whole = sum(sizes[: self.rank]), -(-sum(sizes) // 4) * 4
        # Four bytes go in a number, to which the other workers add only zeros in those places.
        words = np.frombuffer((bytes(before) + content).ljust(whole, b"\0"), np.uint32)
        joined = io.BytesIO(self.sum(words).astype(np.uint32).tobytes())
        return [joined.read(size) for size in sizes]

    def broadcast(self, value: Any = None, source: int = 0) -> Any:
        """Return one worker's value, which JSON must be able to hold, on all of them."""
        if self.size == 1:
            return value
        return json.loads(
            self.gather(json.dumps(value).encode() if self.rank == source else b"")[source]
        )

    def from_chief(self, work: Callable[[], Result]) -> Result:
        """Have the chief alone do something. All get its result, or all raise its exception."""
        if self.size == 1:
            return work()
        if not self.is_chief:
            result, failure = self.broadcast()
            return self.raise_together(_error_from(*failure)) if failure else result  # type: ignore[no-any-return]
        try:
            result = work()
        except WorkerLostError:
            raise
        except BaseException as error:
            self.broadcast([None, _described(error)])
            self.raise_together(error)
        self.broadcast([result, None])
        return result

    def on_all(self, work: Callable[[], object]) -> None:
        """Have each worker do something. If any of them fails, all raise."""
        if self.size == 1:
            work()
            return
        failure = None
        try:
            work()
        except BaseException as error:
            if error is self.agreed_error or isinstance(error, WorkerLostError):
                raise
            failure = error
        failed = np.flatnonzero(self.sum(self.in_own_place(failure is not None)))
        if len(failed):
            first = self.broadcast(failure and _described(failure, self.rank), int(failed[0]))
            self.raise_together(failure or _error_from(*first))

    def raise_together(self, error: BaseException) -> NoReturn:
        """Raise an exception that every worker is known to be raising too."""
        if self.size > 1:
            self.agreed_error = error
        raise error

    def _sum(self, vector: Any) -> Any:
        raise NotImplementedError


ALONE = Cluster()


def padded(vector: Any) -> Any:
    """Return a vector with zeros added up to a power of two, since each length is compiled anew."""
    longer = np.zeros(max(_SHORTEST_VECTOR, 1 << (len(vector) - 1).bit_length()))
    longer[: len(vector)] = vector
    return longer


def _described(error: BaseException, rank: int = 0) -> list[Any]:
    if isinstance(error, DivergedError):
        return ["diverged", *error.args]
    if isinstance(error, SystemExit):
        return ["exit", error.code if isinstance(error.code, int) else 1]
    if isinstance(error, KeyboardInterrupt):
        return ["interrupt"]
    if isinstance(error, BadInputError):
        return ["input", str(error)]
    who = f"Worker {rank}" if rank else "The chief worker"
    return ["failure", f"{who} has failed: {type(error).__name__}: {error}"]


def _error_from(kind: str, *arguments: Any) -> BaseException:
    kinds: dict[str, Callable[..., BaseException]] = {
        "diverged": DivergedError,
        "exit": SystemExit,
        "interrupt": KeyboardInterrupt,
        "input": BadInputError,
        "failure": WorkerLostError,
    }
    return kinds[kind](*arguments)


class Packer:
    """Sums named groups of numbers over the workers, in one vector.

    Keeps the workers' common order of slots. One that a worker lacks counts as zeros.

    The vector also tells which workers have a slot that the order lacks. Only then are names
    exchanged, and the vector sent again. So its length is always the same on all workers.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._order: dict[Slot, None] = {}

    def sum(self, own: Mapping[Slot, Sequence[float]], length: Callable[[str], int]) -> Sums:
        """Return each slot's sum. `length` gives a slot's size from its name's second part."""
        cluster = self.cluster
        while True:
            new = [slot for slot in own if slot not in self._order]
            vector = cluster.in_own_place(bool(new))
            for slot in self._order:
                vector += own.get(slot) or [0.0] * length(slot[1])
            total = cluster.sum(vector).tolist()
            if not any(total[: cluster.size]):
                break
            for key, kind in cluster.broadcast(new, source=total.index(1)):
                self._order[key, kind] = None
        sums, at = {}, cluster.size
        for slot in self._order:
            sums[slot] = total[at : at + length(slot[1])]
            at += len(sums[slot])
        return sums
