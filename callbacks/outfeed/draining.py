"""Reading any queue that has `enqueued` and `dequeue()`."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Protocol

import numpy as np

from ..core.errors import BadInputError
from ..runtime import ipu, ipu_queues
from ..runtime.session import Session
from .queue import OutfeedQueue


class Queue(Protocol):
    """What the outfeed callbacks need of a queue. The IPU's `IPUOutfeedQueue` has it."""

    @property
    def enqueued(self) -> bool:
        """Whether an enqueue has been traced. It does not mean that values are waiting."""

    def dequeue(self) -> Any:
        """Remove and return all values, with the steps along the first axis of each leaf."""


def check_queue(queue: Any, name: str) -> None:
    if not hasattr(queue, "enqueued") or not callable(getattr(queue, "dequeue", None)):
        raise BadInputError(
            f"The queue for {name!r} needs `enqueued` and `dequeue()`, and "
            f"{type(queue).__name__} lacks them. Lists of queues hold (name, queue) pairs."
        )


def connect(queue: Queue, session: Session) -> None:
    """Get a queue ready for a call to `fit` or `evaluate`."""
    if isinstance(queue, OutfeedQueue):
        if ipu.runs_on_ipu(session.model):
            raise BadInputError(
                "fitrig's OutfeedQueue does not work on the IPU. Use the SDK's IPUOutfeedQueue, "
                "which OutFeedQueueCallback and DebugCallback take in its place."
            )
        queue._connect(session)
    elif ipu_queues.keeps_all(queue) and queue.enqueued:
        queue.dequeue()  # What a call without this callback has left, such as a warm-up.


def is_read_in_tests(queue: Queue, session: Session) -> bool:
    """Return whether to drain it after an execution of an evaluation or of validation."""
    # Once a LAST queue has run, the SDK takes its entry without checking that there is a new one,
    # and nothing tells whether validation writes to a queue that training does.
    return not (session.training and ipu_queues.keeps_last(queue))


def drain(queue: Queue, name: str) -> dict[str, Any]:
    """Return the queue's values as arrays: under `name`, or `name/key` for those in a dict."""
    if not queue.enqueued:
        return {}
    values = ipu_queues.dequeue_last(queue) if ipu_queues.keeps_last(queue) else queue.dequeue()
    return dict(_leaves(name, values))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{name}/{key}", item)
    elif isinstance(value, (list, tuple)) and any(_is_part(item) for item in value):
        for position, item in enumerate(value):
            yield from _leaves(f"{name}/{position}", item)
    else:
        array = np.asarray(value)
        if array.size:
            yield name, array


def _is_part(item: Any) -> bool:
    """Tell a part of a nested value from one number in a plain list of steps."""
    return isinstance(item, Mapping) or bool(getattr(item, "shape", ()))
