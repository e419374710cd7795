"""A queue on the device with the contract of the IPU's, and reading any queue of that contract."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Protocol

import numpy as np

from ..backends import device
from ..compat import poplar
from ..compat.layers import find_layer
from ..compat.version import BACKEND, is_building, steps_per_execution
from ..core.errors import BadInputError
from ..core.messages import logger
from ..loop.view import LoopView
from ..recording.rings import Ring
from ..recording.taps import LayerTap


class OutfeedQueue:
    """Carries values out of a compiled step, with no trip to the host until `dequeue`.

        queue = OutfeedQueue()

        def loss(y, predicted):
            queue.enqueue({"largest": keras.ops.max(predicted)})
            return keras.losses.mean_squared_error(y, predicted)

        model.compile("adam", loss, steps_per_execution=50)
        model.fit(x, y, callbacks=[OutFeedQueueCallback(queue, "output"), LoggingCallback(50)])

    Args:
        capacity: The most entries that it holds. Past that, the oldest are dropped and counted,
            with a warning.

    Attributes:
        dropped: How many entries `dequeue` has found to be lost, in all.
    """

    def __init__(self, capacity: int = 1024) -> None:
        if not isinstance(capacity, int) or capacity < 1:
            raise BadInputError(f"capacity must be a whole number above 0, not {capacity!r}.")
        self.capacity = capacity
        self.dropped = 0
        self._ring = _new_ring(capacity)
        self._layout: Any = None
        self._warn_at = 1

    @staticmethod
    def of_layer(model: Any, name: str, samples: int = 32) -> OutfeedQueue:
        """Return a queue that gets a layer's outputs while a fitrig callback drains it.

        The model is not changed. An entry is the output for one batch, as float32.

        Args:
            model: A compiled model.
            name: The layer's name. It may be inside a nested model.
            samples: How many samples of each batch to keep. A batch that is shorter than the
                others of its execution is filled up with NaN.
        """
        # A shared layer gives several entries a step.
        return _LayerQueue(find_layer(model, name), samples, 2 * steps_per_execution(model))

    @property
    def enqueued(self) -> bool:
        """Whether an `enqueue` has been run or traced. Values need not be waiting."""
        return self._layout is not None

    @device.plain_python
    def enqueue(self, value: Any) -> None:
        """Add a scalar, a small tensor, or a nested dict or list of them, from inside a step.

        Every entry must have the same structure, shapes and kinds of number.
        """
        if is_building():
            return
        leaves = [device.detach(leaf) for leaf in device.flatten(value)]
        layout = device.unflatten(value, [_Leaf(leaf) for leaf in leaves])
        if self._layout is None:
            self._layout = layout
        elif layout != self._layout:
            raise BadInputError(
                f"This queue holds entries like {self._layout}, and was given {layout}. "
                "Enqueue values whose shape does not depend on the batch, or use a second queue."
            )
        kinds = device.flatten(self._layout)
        self._ring.push([device.detach(leaf, kind.stored) for leaf, kind in zip(leaves, kinds)])

    def dequeue(self) -> Any:
        """Remove and return all entries, oldest first, in the structure of one.

        Each leaf is a NumPy array `[entries, ...]`, or `[entries, replicas, ...]` with several
        replicas. Half-precision floats come as float32. A queue that has never been enqueued to
        gives `[]`.
        """
        if self._layout is None:
            return []
        replicas = self._ring.drain()
        self._count_dropped(replicas[0].dropped)
        leaves = []
        for position, kind in enumerate(device.flatten(self._layout)):
            arrays = [replica.leaves[position] for replica in replicas]
            leaf = arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1)
            leaves.append(leaf.astype(kind.dtype, copy=False))
        return device.unflatten(self._layout, leaves)

    def _discard(self) -> None:
        self._ring.drain()

    def _count_dropped(self, dropped: int) -> None:
        self.dropped += dropped
        if self.dropped >= self._warn_at:
            self._warn_at = 10 * self.dropped
            logger.warning(
                "fitrig: an OutfeedQueue of capacity %d has overflowed, and has dropped its oldest "
                "entries (%d so far). It needs a capacity of %d.",
                self.capacity,
                self.dropped,
                self.capacity + dropped,
            )


class _Leaf:
    """The shape and type of one tensor of an entry."""

    def __init__(self, tensor: Any) -> None:
        if getattr(tensor.shape, "rank", 0) is None or None in tuple(tensor.shape):
            raise BadInputError(
                f"An OutfeedQueue needs to know a value's whole shape, and got {tensor.shape}. "
                "Reduce it over the batch, or use OutfeedQueue.of_layer."
            )
        self.shape = tuple(tensor.shape)
        name = device.dtype_name(tensor)
        if "float" in name:
            self.dtype = self.stored = "float64" if name == "float64" else "float32"
        elif "int" in name or name == "bool":
            self.dtype, self.stored = name, device.integer
        else:
            raise BadInputError(f"An OutfeedQueue holds real numbers and booleans, not {name}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Leaf) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class _LayerQueue(OutfeedQueue):
    def __init__(self, layer: Any, samples: int, capacity: int) -> None:
        super().__init__(capacity)
        if not isinstance(samples, int) or samples < 1:
            raise BadInputError(f"samples must be a whole number above 0, not {samples!r}.")
        self._samples = samples
        self._tap = LayerTap(layer, self._listen)

    def dequeue(self) -> Any:
        if not self.enqueued:
            return []
        sizes, outputs = super().dequeue()
        present = np.arange(min(sizes.max(initial=0), self._samples)) < sizes[..., None]
        leaves = [
            np.take(leaf, range(present.shape[-1]), sizes.ndim) for leaf in device.flatten(outputs)
        ]
        for leaf in leaves:
            leaf[~present] = np.nan
        return device.unflatten(outputs, leaves)

    def _listen(self, outputs: Any) -> None:
        leaves = [device.detach(leaf, "float32") for leaf in device.flatten(outputs)]
        rows = [device.first_rows(leaf, self._samples) for leaf in leaves]
        size = device.detach(device.length(leaves[0]), "int32")
        self.enqueue((size, device.unflatten(outputs, rows)))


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


def taps_of(queue: Queue) -> list[LayerTap]:
    """Return what the steps must record to fill a queue."""
    return [queue._tap] if isinstance(queue, _LayerQueue) else []


def empty_before_call(queue: Queue, view: LoopView) -> None:
    """Drop what an earlier call, such as `predict` or a warm-up, has left in a queue."""
    if isinstance(queue, OutfeedQueue) and poplar.runs_on_ipu(view.model):
        raise BadInputError(
            "fitrig's OutfeedQueue does not work on the IPU. Use the SDK's IPUOutfeedQueue, "
            "which OutFeedQueueCallback and DebugCallback take in its place."
        )
    if view.is_by_hand:  # Such a loop may have run a step before its begin hook.
        return
    if isinstance(queue, OutfeedQueue):
        queue._discard()
    elif poplar.keeps_all(queue) and queue.enqueued:
        queue.dequeue()


def warn_if_untapped(queue: Queue, view: LoopView) -> None:
    """Warn, at a call's end, if a queue of a layer's outputs has had no entry."""
    for tap in () if queue.enqueued else taps_of(queue):
        reason = view.meter.why_unobserved or "the model's step did not call it"
        name = tap.layer.name
        view.notices.warn(name, f"the layer {name!r} could not be tapped: {reason}.")


def is_read_in_tests(queue: Queue, view: LoopView) -> bool:
    """Return whether to drain a queue after an execution of an evaluation or of validation."""
    # Once a LAST queue has run, the SDK takes its entry without checking that there is a new one,
    # and nothing tells whether validation writes to a queue that training does.
    return not (view.training and poplar.keeps_last(queue))


def drain(queue: Queue, name: str) -> dict[str, Any]:
    """Return the queue's values as arrays: under `name`, or `name/key` for those in a dict."""
    if not queue.enqueued:
        return {}
    values = poplar.dequeue_last(queue) if poplar.keeps_last(queue) else queue.dequeue()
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
    """Return whether this is a part of a nested value, and not one number in a list of steps."""
    return isinstance(item, Mapping) or bool(getattr(item, "shape", ()))


def _new_ring(capacity: int) -> Any:
    if BACKEND == "jax":
        from ..recording.jax_outputs import HostRing

        return HostRing(capacity)
    return Ring(capacity)
