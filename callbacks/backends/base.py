"""What a back end must be able to do."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, Callable, ContextManager, Iterator, Sequence, TypeVar

import numpy as np

from ..compat.version import keras
from ..core.errors import BadInputError
from ..core.process import available_cores

Tensor = Any
Function = TypeVar("Function", bound=Callable[..., Any])


def too_late_to_set(setting: str) -> BadInputError:
    return BadInputError(
        "deterministic_kernels needs a variable that is read before the GPU is first used. Start "
        f"the script with: {setting}"
    )


class Buffer(abc.ABC):
    """A mutable array on the device, which a step can write from however deep inside.

    Attributes:
        lasts: Whether the buffer outlives the trace that made it, so that the host can read it.
    """

    lasts = True

    @abc.abstractmethod
    def get(self) -> Tensor:
        """Return the value at this point of the step."""

    @abc.abstractmethod
    def set(self, value: Tensor) -> None: ...

    @abc.abstractmethod
    def add(self, value: Tensor) -> None: ...

    @abc.abstractmethod
    def set_row(self, index: Tensor, value: Tensor) -> None: ...

    @abc.abstractmethod
    def to_host(self) -> Any:
        """Return the value as a NumPy array, which the next step may overwrite."""


class Device(abc.ABC):
    """One back end.

    Attributes:
        end_of_data: What a train function raises when its data runs out.
        integer: The widest integer type that every device of the back end can store.
        reads_while_busy: Whether a value can be fetched with no wait for work that was sent later.
    """

    end_of_data: tuple[type[BaseException], ...] = (StopIteration,)
    integer = "int64"
    reads_while_busy = False

    @abc.abstractmethod
    def buffer(self, shape: Sequence[int], dtype: str) -> Buffer:
        """Make a buffer of zeros."""

    @abc.abstractmethod
    def detach(self, value: Any, dtype: str | None = None) -> Tensor:
        """Return `value` as a tensor that no gradient flows through."""

    @abc.abstractmethod
    def stack(self, scalars: Sequence[Any]) -> Tensor:
        """Return tensors and numbers as one float32 vector."""

    @abc.abstractmethod
    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return the gradients' joint L2 norm, without changing how they are compiled."""

    def dense(self, gradient: Tensor) -> Tensor:
        """Return a gradient, which may be sparse, as an ordinary tensor."""
        return keras.ops.convert_to_tensor(gradient, sparse=False)

    @abc.abstractmethod
    def stack_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return tensors of one shape and type as one tensor, along a new first axis."""

    def sum_over_replicas(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Return the whole batch's gradients, if these are one replica's."""
        return gradients

    @abc.abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def joined_on_host(self, tensors: Sequence[Tensor]) -> Any:
        """Return what steps have returned as one flat NumPy array, with one wait for the device."""

    @abc.abstractmethod
    def wait_for(self, tensor: Tensor) -> bool:
        """Wait for a value. Return whether this back end computes values after a call returns."""

    def on_compile(self, listener: Callable[[bool], None] | None) -> None:
        """Set what to call if this thread begins to trace a step (False) or to compile one (True).

        Only a back end that can compile a step again without tracing it calls the listener.
        """
        return

    def view(self, value: Any) -> Any:
        """Return one of the back end's variables or tensors as an array, if possible uncopied."""
        return np.asarray(value)

    def views(self, values: Sequence[Any]) -> Iterator[Any]:
        """Yield the `view` of each value."""
        return map(self.view, values)

    def is_spread(self, value: Any) -> bool:
        """Return whether other workers hold shards of a value, so that all must call `view`."""
        return False

    def can_copy_later(self, value: Any) -> bool:
        """Return whether a value is on an accelerator from which `start_copies` can copy it."""
        return False

    def is_on_an_accelerator(self, value: Any) -> bool:
        """Return whether a value is in other memory than the host's, or is spread over workers."""
        return self.can_copy_later(value) or self.is_spread(value)

    def start_copies(self, values: Sequence[Any], on_device: bool) -> Iterator[Any]:
        """Have the device copy values, before any later step, to device or pinned memory.

        The iterator waits for the copies, and frees each copy as it yields that copy's array.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def copies(self, values: Sequence[Any], to_host: bool) -> list[Any]:
        """Return tensors that hold the values as they are now, on their devices or on the host."""

    def bytes_of(self, value: Any) -> int:
        """Return the size of a tensor or a variable; 0 for anything else."""
        return int(getattr(value, "nbytes", 0))

    def spare_memory_bytes(self) -> int:
        """Return how much memory the fullest accelerator has had free at all times so far."""
        return 0

    def dtype_name(self, tensor: Tensor) -> str:
        return str(tensor.dtype.name)

    def flatten(self, structure: Any) -> list[Any]:
        return list(keras.tree.flatten(structure))

    def unflatten(self, structure: Any, leaves: Sequence[Any]) -> Any:
        return keras.tree.pack_sequence_as(structure, list(leaves))

    def first_rows(self, tensor: Tensor, count: int) -> Tensor:
        """Return exactly `count` rows of a tensor, filled up with zeros if it has fewer."""
        rows = tensor[:count]
        return keras.ops.pad(rows, [(0, count - len(rows))] + [(0, 0)] * (rows.ndim - 1))

    def length(self, tensor: Tensor) -> Any:
        """Return the size of the first axis."""
        return tensor.shape[0]

    def why_unobservable(self, model: Any) -> str | None:
        """Return why the model's steps cannot be recorded, or None if they can."""
        return None

    def own_signals(self) -> tuple[int, ...]:
        """Return the stop signals of which the back end itself takes note, in a handler in C."""
        return ()

    def threads(self) -> int:
        """Return among how many threads an operation on the CPU is divided."""
        return available_cores()

    def cpu_kernels(self) -> str:
        """Return the library whose kernels run on the CPU, if the back end has a choice."""
        return "default"

    def replicas(self, model: Any) -> int:
        """Return how many copies of the step run side by side, each on a part of the batch."""
        return 1

    def replica(self) -> int:
        """Return the number of the copy whose step is being run or traced."""
        return 0

    def on_each_replica(self, value: Any) -> Sequence[Any]:
        """Return a variable's copies on this worker's replicas; none if it is an ordinary one."""
        return ()

    def scope(self) -> Any:
        """Return a token for the current trace. Only a tensor's own trace can use the tensor."""
        return None

    def after(self, tensors: Sequence[Tensor]) -> ContextManager[Any]:
        """Return a context whose operations run only once these tensors have been computed."""
        return contextlib.nullcontext()

    def plain_python(self, function: Function) -> Function:
        """Keep source-rewriting compilers away from a function that is called inside a step."""
        return function

    def call_users(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the user's code from a `plain_python` function, as Keras would have called it."""
        return function(*args, **kwargs)

    def split_result(self, result: Any) -> tuple[Any, Any]:
        """Split a step's result into its logs and the rest, which on JAX is the state."""
        return result, None

    def join_result(self, logs: Any, rest: Any) -> Any:
        """Undo `split_result`."""
        return logs

    @abc.abstractmethod
    def is_deterministic(self) -> bool:
        """Return whether the back end is held to kernels that repeat themselves."""

    @abc.abstractmethod
    def make_deterministic(self) -> None:
        """Hold the process to those kernels. Raise if that had to be done at its start."""

    @abc.abstractmethod
    def accelerators(self) -> list[str]:
        """Return the names of this process's devices, other than the CPU."""

    @abc.abstractmethod
    def peak_memory_bytes(self) -> int | None:
        """Return the most memory that one of this process's accelerators has held, if known."""
