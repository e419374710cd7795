"""The values that a script's objects hold: noticing that one has changed, saving it, and back.

A saved value is a number, a text or None; or a dict that `pack` has made; or a list, whose first
item names the kind of value. docs/checkpoints.md lists the kinds.
"""

from __future__ import annotations

import collections
import io
import itertools
import sys
import zlib
from typing import Any, Callable, Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ..backends import device, variables
from ..compat.layers import is_variable
from ..compat.packing import pack, unpack
from ..compat.random_state import generator_of
from ..compat.version import IS_KERAS_2, keras
from ..core.by_value import is_users_class
from ..core.secrets import HIDDEN, without_secrets

SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_DEFAULTS = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_HAVE_VARIABLES = (keras.layers.Layer, keras.metrics.Metric, keras.optimizers.Optimizer)
_MOST_COMPARED_NUMBERS, _MOST_COMPARED_ITEMS = 2**18, 64
_DEEPEST = 8
# A smaller dict is saved key by key, since each of its values may be a growing list.
MOST_KEYS = 100

# Is given a container's path, its items, and a function that saves one item as text. Returns the
# key of the items that are kept elsewhere, and how many those are.
KeepElsewhere = Callable[[str, Sequence[Any], Callable[[Any], Any]], "tuple[str, int]"]


class LikelyStateError(TypeError):
    """A value cannot be saved, and is no file, plot or client. So training may depend on it."""


def mark_of(value: Any, ignored: Container[int] = (), most: int = _MOST_COMPARED_ITEMS) -> Any:
    """Return something small that is unequal once the value has changed, in place or not.

    Of a large array, or of many arrays, only an even sample is read.

    Args:
        value: Any value.
        ignored: The ids of variables whose changes do not count.
        most: How many of a container's items to look into.
    """
    if type(value) in SCALARS:
        return repr(value)
    if isinstance(value, (dict, list, tuple, set, frozenset, collections.deque)):
        items = [*value, *value.values()] if isinstance(value, dict) else list(value)
        if set(map(type, items)) <= set(SCALARS):
            return len(items), hash(tuple(items))
        sample = items[:: len(items) // most + 1] + items[-1:] if most else ()
        return len(items), [mark_of(each, ignored, most // 4) for each in sample]
    if isinstance(value, _HAVE_VARIABLES):
        return mark_of(_own_variables(value, ignored))
    if _is_numbers(value) and id(value) not in ignored:
        array = _as_array(value)
        return array.shape, zlib.crc32(array.flat[:: array.size // _MOST_COMPARED_NUMBERS | 1])
    if _is_iterator(value):  # Nothing shows how far it has been read.
        return object()
    generator = generator_of(value)
    return id(value) if generator is None else generator.peek()


class Packer:
    """Turns values into what a checkpoint can hold.

    Args:
        ignored: The ids of the variables that the checkpoint holds anyway.
        keep_elsewhere: Takes the older items of containers that only grow.
        as_text: Whether large arrays must become text too.
    """

    def __init__(
        self,
        ignored: Container[int],
        keep_elsewhere: KeepElsewhere | None = None,
        as_text: bool = False,
    ) -> None:
        self.ignored = ignored
        self._keep_elsewhere, self._as_text = keep_elsewhere, as_text

    def pack(self, value: Any, path: str = "", is_in_place: bool = False, depth: int = 0) -> Any:
        """Return the saved form of a value, or raise `TypeError`.

        Args:
            value: The value.
            path: Where it is. That tells one growing list from another.
            is_in_place: Whether the script makes this very object, so that a resume can fill it in.
            depth: In how many containers it is.
        """
        if isinstance(value, str) and path and _is_secret(path.rpartition("/")[2], value):
            raise TypeError(f"{path} looks like a secret, and checkpoints get shared.")
        if type(value) in SCALARS or isinstance(value, str):
            return value if type(value) in SCALARS else str.__str__(value)
        if depth > _DEEPEST or id(value) in self.ignored:
            raise TypeError(f"{path} holds itself, or a part of the model.")
        if isinstance(value, (dict, list, tuple, set, frozenset, collections.deque)):
            return self._container(value, path, is_in_place, depth)
        if _is_numbers(value):
            return self._numbers(value)
        if is_in_place and isinstance(value, _HAVE_VARIABLES):
            return ["variables", list(map(self._numbers, _own_variables(value, self.ignored)))]
        if is_in_place and (generator := generator_of(value)):
            return ["generator", pack(generator.get(), self._as_text)]
        if _is_iterator(value) or is_users_class(type(value)):
            raise LikelyStateError(type(value).__name__)
        return pack(value, self._as_text)

    def _container(self, value: Any, path: str, is_in_place: bool, depth: int) -> Any:
        def packed(item: Any, name: Any) -> Any:
            return self.pack(item, f"{path}/{name}", is_in_place, depth + 1)

        kind, setting = _kind_of(value, is_in_place)
        if isinstance(value, dict) and len(value) <= MOST_KEYS:
            pairs = ([self.pack(key), packed(item, key)] for key, item in value.items())
            return [kind, setting, None, [["tuple", None, None, pair] for pair in pairs]]
        items, kept = list(value.items() if isinstance(value, dict) else value), None
        inner = Packer(self.ignored, as_text=self._as_text)
        if self._keep_elsewhere is not None and isinstance(value, (dict, list)):
            kept = self._keep_elsewhere(path, items, Packer(self.ignored, as_text=True).pack)
            items = items[kept[1] :]
        return [kind, setting, kept, [inner.pack(e, "", is_in_place, depth + 1) for e in items]]

    def _numbers(self, value: Any) -> Any:
        array = _as_array(value)
        raw = np.array(array).view(f"u{array.itemsize}") if array.dtype.kind == "V" else array
        kind = "variable" if _is_variable(value) else "array"
        if _is_torch(value):
            kind = f"torch {value.device}"
        elif kind == "array" and not isinstance(value, np.ndarray):
            kind = "scalar" if isinstance(value, np.generic) else "tensor"
        dtype = str(value.dtype).rpartition(".")[2] if _is_torch(value) else array.dtype.name
        return ["numbers", kind, dtype, pack(raw, self._as_text)]


def restored(saved: Any, present: Any, lists: Mapping[str, Any], ignored: Container[int]) -> Any:
    """Undo `Packer.pack`.

    Args:
        saved: What that returned.
        present: The object to fill in, where it is of the same kind. With None, all is made anew.
        lists: The items that were kept elsewhere, by their keys.
        ignored: The ids of the variables that are not `present`'s own.
    """
    if not isinstance(saved, list):
        return unpack(saved)
    kind, *parts = saved
    if kind == "numbers":
        return _restored_numbers(None if id(present) in ignored else present, *parts)
    if kind == "generator":
        if generator := generator_of(present):
            generator.set(unpack(parts[0]))
        return present
    if kind == "variables":
        own = _own_variables(present, ignored) if isinstance(present, _HAVE_VARIABLES) else ()
        for variable, numbers in zip(own, parts[0]):
            restored(numbers, variable, lists, ignored)
        return present
    setting, kept, rest = parts
    nodes = itertools.chain(lists.get(kept[0], [])[: kept[1]] if kept else (), rest)
    was = list(present.items()) if isinstance(present, dict) else present
    was = itertools.chain(was if isinstance(was, (list, tuple)) else (), itertools.repeat(None))
    items = [restored(node, each, lists, ignored) for node, each in zip(nodes, was)]
    return _restored_container(kind, setting, items, present)


def _kind_of(container: Any, is_in_place: bool) -> tuple[str, Any]:
    """Return the name of a container's kind, and what it takes to make a new one."""
    if isinstance(container, collections.deque):
        return "deque", container.maxlen
    if isinstance(container, collections.defaultdict):
        default = container.default_factory
        if is_in_place or default in _DEFAULTS.values():
            return "defaultdict", getattr(default, "__name__", None)
    elif isinstance(container, dict):
        return "Counter" if isinstance(container, collections.Counter) else "dict", None
    elif isinstance(container, list) or type(container) in _SEQUENCES.values():
        return "list" if isinstance(container, list) else type(container).__name__, None
    elif isinstance(container, set):  # Keras wraps the sets that a layer holds.
        return "set", None
    raise TypeError(f"A checkpoint cannot hold a {type(container).__name__}.")


def _restored_container(kind: str, setting: Any, items: list[Any], present: Any) -> Any:
    made: Any
    if kind == "deque":
        made = collections.deque(items, setting)
    elif kind == "defaultdict":
        made = collections.defaultdict(_DEFAULTS.get(setting), items)
    elif kind in _SEQUENCES:
        made = _SEQUENCES[kind](items)
    else:
        made = collections.Counter(dict(items)) if kind == "Counter" else dict(items)
    if not isinstance(present, type(made)) or not hasattr(present, "clear"):
        return made
    present.clear()  # The script may have the same container under another name.
    (present.extend if hasattr(present, "extend") else present.update)(made)
    return present


def _restored_numbers(present: Any, kind: str, dtype: str, saved: Any) -> Any:
    array = unpack(saved)
    if kind.startswith("torch"):
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(np.array(array)).to(getattr(torch, dtype))
        if _is_torch(present) and present.shape == tensor.shape:
            present.detach().copy_(tensor)
            return present
        return tensor.to(kind.partition(" ")[2])
    array = np.array(array).view(dtype)
    if kind == "variable" and _is_variable(present) and tuple(present.shape) == array.shape:
        present.assign(array)
        return present
    if kind == "variable":
        make = keras.backend.variable if IS_KERAS_2 else keras.Variable
        return make(array, dtype=dtype)
    if kind == "tensor":
        return (keras.backend.constant if IS_KERAS_2 else keras.ops.convert_to_tensor)(array, dtype)
    is_alike = isinstance(present, np.ndarray) and present.flags.writeable
    if is_alike and (present.shape, present.dtype) == (array.shape, array.dtype):
        present[...] = array
        return present
    return array[()] if kind == "scalar" else array


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _is_secret(name: str, text: str) -> bool:
    return HIDDEN in without_secrets({name: text})[name]


def _own_variables(holder: Any, ignored: Container[int]) -> list[Any]:
    if id(holder) in ignored or not getattr(holder, "built", True):
        return []
    held: Iterable[Any] = holder.variables() if callable(holder.variables) else holder.variables
    return [each for each in held if id(each) not in ignored]


def _is_numbers(value: Any) -> bool:
    """Return whether a value is an array, a tensor or a variable that this process can read."""
    if isinstance(value, (np.ndarray, np.generic)):
        is_plain = value.dtype.kind in "biufV" and value.dtype.names is None
        return is_plain and not isinstance(value, np.memmap)
    if _is_torch(value):
        return True
    native = variables.native(value)
    is_tensor = _is_variable(value) or device.is_tensor(value)
    return is_tensor and not device.is_spread(native)


def _is_variable(value: Any) -> bool:
    is_tensorflows = hasattr(value, "assign") and hasattr(value, "read_value")
    return is_tensorflows or (not IS_KERAS_2 and is_variable(value))


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _as_array(value: Any) -> Any:
    if _is_torch(value):  # NumPy has no bfloat16 of PyTorch's.
        on_host = value.detach().cpu()
        return (on_host.float() if "bfloat" in str(value.dtype) else on_host).numpy()
    is_numpys = isinstance(value, (np.ndarray, np.generic))
    array = np.asarray(value if is_numpys else variables.view(value))
    if array.dtype.kind not in "biufV":
        raise TypeError(f"A checkpoint cannot hold a tensor of {array.dtype}.")
    return array
