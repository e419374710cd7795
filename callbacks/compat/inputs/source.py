"""What fitrig needs of an input of `fit`, to record how it is read and to repeat that."""

from __future__ import annotations

import collections
import enum
import zlib
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import numpy as np

from ..patches import Patches
from ..random_state import Generators
from ..version import BACKEND, keras

# Starts a pass over the data, and returns its batches.
OpenPass = Callable[[], Iterator[Any]]

_MOST_VALUES = 2**16
_MOST_NOTED_BATCHES = 2**16


class Memory(enum.Enum):
    """How much an input remembers of its finished passes, and so how much a resume must replay."""

    NOTHING = enum.auto()
    # How many there were, as a seeded tf.data shuffle does.
    PASSES = enum.auto()
    # Perhaps something of each batch. They are read again if that is quick.
    BATCHES = enum.auto()
    # Each pass goes on where the last one stopped, as a generator does.
    POSITION = enum.auto()


class Opened(NamedTuple):
    """A pass that begins at a later batch than the first.

    Attributes:
        batches: Its batches from there on.
        draw_order: Does what reading the first batch would have done to decide their order.
        start: The batch at which it begins, if that is earlier than the one that was asked for.
    """

    batches: Iterator[Any]
    draw_order: Callable[[], Any] = lambda: None
    start: int | None = None


class Source:
    """One kind of input, beneath Keras's adapter for it. A pass is one iteration over it.

    Attributes:
        needs: The private attributes of Keras's adapter that it uses.
        state_key: What a checkpoint calls this kind of source. It never changes.
        is_read_in_python: False where TensorFlow's graph reads the iterator itself.
        draws_at_each_read: Whether reading a batch, other than the first, may draw random numbers.
        draws_in_background: Whether threads of its own may draw from the global generators.
        has_hooks: Whether the adapter's epoch hooks run the user's code.
        always_seeks: Whether `open_at` never returns None.
        passes_kept: For how many finished passes a checkpoint keeps the details.
        group: How many batches Keras asks for at a time.
        can_show_batches: Whether the step can keep its batch, where the graph reads the input.
        last_trained_batch: Gives that batch, or None.
        opening: What `open` needs to repeat the pass that it last opened.
        notes_places: Whether `place_of` will be asked.
        read_landmark: Gives the state from `whole_state_of` that the run has kept, if any.
        is_shared: Whether a pass over the validation data changes this input's later passes.
    """

    needs: tuple[str, ...] = ()
    state_key: str
    is_read_in_python = True
    draws_at_each_read = True
    draws_in_background = False
    has_hooks = False
    always_seeks = False
    passes_kept = 1
    group = 1
    can_show_batches = notes_places = is_shared = False

    def __init__(self, epoch_iterator: Any) -> None:
        self.epoch_iterator = epoch_iterator
        self.adapter = epoch_iterator.data_adapter
        self.opening: Any = None
        self.last_trained_batch: Callable[[], Any] = lambda: None
        self.read_landmark: Callable[[], bytes | None] | None = None
        self._noted: collections.deque[Any] = collections.deque(maxlen=_MOST_NOTED_BATCHES)

    def tap(self, patches: Patches, open_pass: OpenPass) -> None:
        """Have Keras get its batches from `open_pass`."""
        raise NotImplementedError

    def open(self, opening: Any = None) -> Any:
        """Return a new pass's iterator, as Keras would or, given an `opening`, as it did then."""
        raise NotImplementedError

    def prepare_to_seek(self) -> None:
        """Do the setup for `open_at` that may draw random numbers, such as choosing an order."""

    def open_at(self, index: int, state: Any, opening: Any) -> Opened | None:
        """Start a pass at the batch with this index. Return None if that takes reading up to it."""
        return None

    def state_of(self, batches: Iterator[Any]) -> Any:
        """Return what `open_at` needs to come back to the batch that is read next."""
        return None

    def whole_state_of(self, batches: Iterator[Any]) -> bytes | None:
        """Return an iterator's state, which may be large and slow to get; None if it has none."""
        return None

    def open_from(self, state: bytes, opening: Any) -> Iterator[Any] | None:
        """Return an iterator with a state from `whole_state_of`, or None if that does not fit."""
        return None

    def repeats(self, opening: Any) -> bool:
        """Return whether an opening holds all that the input remembers of its earlier passes."""
        return False

    def memory(self) -> Memory:
        return Memory.NOTHING

    def skip_pass(self, reads: int) -> None:
        """Account for an earlier pass that is not opened again."""

    def share_with(self, validation_data: Any) -> None:
        """Find out `is_shared`."""

    def open_other_pass(self) -> None:
        """Change the input as a pass over the validation data does."""

    def go_back_to_opening(self) -> bool:
        """Undo the other passes since the latest `open`. Return whether that can be done."""
        return False

    def generators(self) -> Generators:
        """Return the input's own random generators."""
        return {}

    def identity(self) -> dict[str, Any]:
        """Return what, by name, should be the same when a run is resumed."""
        return {"the number of batches": self.adapter.num_batches}

    def place_of(self, index: int) -> dict[str, Any]:
        """Return the `indices` of the samples in a recent batch of this pass, if they are known."""
        for number, samples in reversed(list(self._noted)):
            if number == index:
                return {"indices": np.r_[samples] if isinstance(samples, slice) else samples}
        return {}

    def noting(self, order: Iterable[Any], first: int) -> Iterator[Any]:
        """Yield the samples of each batch from the one with this index on, and note them."""
        for number, samples in enumerate(order, first):
            if self.notes_places:
                self._noted.append((number, samples))
            yield samples

    def read_singly(self) -> None:
        """Have each read give one batch, where it would have given a group."""

    def size_of(self, item: Any) -> int:
        """Return how many batches one read gave."""
        return 1

    def last_batch_of(self, item: Any) -> Any:
        return item

    def after_hook(self, hooks_run: int) -> None:
        """The adapter's `on_epoch_begin` or `on_epoch_end` has run, as the nth of its events."""

    def get_state(self, trained: int) -> Any:
        """Return any other state, once this many batches have been trained in this process."""
        return None

    def set_state(self, state: Any) -> None:
        """Take what `get_state` returned. A replay follows, which ends with `after_replay`."""

    def after_replay(self) -> None:
        """The source is about to be read by Keras again."""

    def close(self) -> None:
        """The call is over."""

    def _rebuild_for_tensorflow(self, patches: Patches) -> None:
        """Make Keras's `tf.data.Dataset` again, from the tapped input.

        On TensorFlow, Keras has already wrapped the untapped source in a data set.
        """
        if BACKEND == "tensorflow":
            dataset = distributed(self.epoch_iterator, self.adapter.get_tf_dataset())
            patches.set(self.epoch_iterator, "_distributed_dataset", dataset)


class Tap:
    """Stands in for a data set or a loader, and differs only in what iterating over it gives."""

    def __init__(self, original: Any, open_pass: OpenPass) -> None:
        self._original = original
        self._open_pass = open_pass

    def __iter__(self) -> Iterator[Any]:
        return self._open_pass()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class LazyOrder:
    """The indices of a pass's batches, which are drawn at `draw` or else when first asked for."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self._make = make
        self._indices: Iterator[Any] | None = None

    def draw(self) -> Iterator[Any]:
        if self._indices is None:
            self._indices = self._make()
        return self._indices

    def __iter__(self) -> Iterator[Any]:
        yield from self.draw()


def distributed(epoch_iterator: Any, dataset: Any) -> Any:
    """Return a tf.data.Dataset as Keras would give it to the replicas."""
    return epoch_iterator._distribute_strategy.experimental_distribute_dataset(dataset)


def fingerprint(batch: Any) -> str:
    """Return a checksum of each array's shape, and of values spread evenly over it."""
    checksum = 0
    for leaf in keras.tree.flatten(batch):
        checksum = zlib.crc32(_sample(leaf), checksum)
    return f"{checksum:08x}"


def _sample(leaf: Any) -> bytes:
    if hasattr(leaf, "flat_values") or hasattr(leaf, "dense_shape"):  # TensorFlow's ragged, sparse.
        leaf = leaf.flat_values if hasattr(leaf, "flat_values") else leaf.values
    shape = repr(tuple(getattr(leaf, "shape", ()))).encode()
    try:
        return shape + _values(leaf)
    except (RuntimeError, TypeError):  # Such as an array that is sparse, or partly on other hosts.
        return shape


def _values(leaf: Any) -> bytes:
    if hasattr(leaf, "detach"):  # PyTorch's, whose types NumPy may lack.
        flat = leaf.detach().reshape(-1)
        return bytes(flat[:: _stride(len(flat))].cpu().double().numpy().tobytes())
    if not isinstance(leaf, (int, float, str, bytes)) and not hasattr(leaf, "__array__"):
        return b""
    array = np.asarray(leaf)
    values = array.flat[:: _stride(array.size)]
    return repr(values.tolist()).encode() if array.dtype == object else values.tobytes()


def _stride(size: int) -> int:
    # An odd one does not keep to the same columns of rows whose length is a power of two.
    return size // _MOST_VALUES | 1
