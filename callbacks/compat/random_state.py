"""Random generators outside the model's variables, and their states in types that can be saved.

The generators need their tuples, bytes, tensors and keys back unchanged. Each of those becomes a
dict whose first key begins with `@`.
"""

from __future__ import annotations

import base64
import ctypes
import random
import sys
from typing import Any, Callable, Container, Dict, Mapping, NamedTuple

import numpy as np

from .version import BACKEND

# The state of each generator, by its name.
States = Dict[str, Any]

_MERSENNE_TWISTER_BYTES = 625 * 4  # Its words, and its place among them.

# Smaller arrays become text. A checkpoint whose number of arrays changes must be laid out anew,
# and how many random states it holds varies from step to step.
_LARGEST_AS_TEXT = 8192


class Generator(NamedTuple):
    """A random generator of any library.

    Attributes:
        get: Returns its state, as numbers, text, arrays, lists and dicts.
        set: Takes such a state.
        peek: Returns, within microseconds, a value that changes when numbers are drawn.
    """

    get: Callable[[], Any]
    set: Callable[[Any], None]
    peek: Callable[[], Any]


Generators = Dict[str, Generator]


def host_generators() -> Generators:
    """Return the global generators from which code that prepares data may draw."""
    found = {"python": _of_python(random), "numpy": _of_numpy(np.random.mtrand._rand)}
    if "torch" in sys.modules:  # A DataLoader uses it on every back end.
        found["torch"] = _of_torch(sys.modules["torch"].default_generator)
    return found


def seed_host_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def global_states(but: Container[str] = ()) -> States:
    """Return the state of every global generator, those of accelerators included."""
    return {name: each.get() for name, each in _global_generators().items() if name not in but}


def restore_global(states: Mapping[str, Any]) -> None:
    if "tensorflow" in states and BACKEND == "tensorflow":
        sys.modules[BACKEND].random.get_global_generator()  # It is made at its first use.
    restore(_global_generators(), states)


def generators_in(holders: Mapping[str, Any]) -> Generators:
    """Return the generators that some objects have as attributes, named `holder.attribute`."""
    return {
        f"{name}.{attribute}": _of_attribute(holder, attribute)
        for name, holder in holders.items()
        for attribute, value in getattr(holder, "__dict__", {}).items()
        if _of_any(value) is not None
    }


def of_tensorflow_variable(variable: Any) -> Generator:
    """Return the generator whose state a TensorFlow variable holds."""
    return Generator(variable.numpy, variable.assign, lambda: variable.numpy().tobytes())


def states_of(generators: Generators) -> States:
    return {name: generator.get() for name, generator in generators.items()}


def restore(generators: Generators, states: Mapping[str, Any]) -> None:
    """Set each generator that has a state here, and leave the others as they are."""
    for name in states.keys() & generators.keys():
        generators[name].set(states[name])


def _global_generators() -> Generators:
    found = host_generators()
    if BACKEND == "torch":
        torch = sys.modules[BACKEND]
        for number, generator in enumerate(torch.cuda.default_generators):
            found[f"torch.cuda:{number}"] = _of_torch(generator)
        if torch.backends.mps.is_available():
            found["torch.mps"] = _of_torch(torch.mps._get_default_mps_generator())
    elif BACKEND == "tensorflow":
        from tensorflow.python.ops.stateful_random_ops import global_generator

        if global_generator is not None:
            found["tensorflow"] = of_tensorflow_variable(global_generator.state)
    return found


def _of_attribute(holder: Any, attribute: str) -> Generator:
    """Return the generator that an object holds as an attribute.

    The attribute is looked up at each use: a data set may make a new generator each epoch.
    """
    first = _of_any(getattr(holder, attribute))
    assert first is not None

    def present() -> Generator:
        return _of_any(getattr(holder, attribute, None)) or first

    return Generator(
        lambda: present().get(), lambda state: present().set(state), lambda: present().peek()
    )


def _of_any(value: Any) -> Generator | None:
    if isinstance(value, np.random.Generator):
        return _of_bit_generator(value.bit_generator)
    if isinstance(value, np.random.RandomState):
        return _of_numpy(value)
    if type(value) is random.Random:
        return _of_python(value)
    is_torch = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Generator)
    return _of_torch(value) if is_torch else None


def _of_python(generator: Any) -> Generator:
    def get() -> list[Any]:
        version, words, gauss = generator.getstate()
        return [version, np.array(words, np.uint32), gauss]

    def set_state(state: Any) -> None:
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))

    return Generator(get, set_state, generator.getstate)


def _of_numpy(generator: Any) -> Generator:
    def peek() -> Any:
        bits = generator._bit_generator
        if not isinstance(bits, np.random.MT19937):
            return _comparable(bits.state)
        # `get_state` takes fifty times as long, and this is asked at every batch.
        return ctypes.string_at(bits.ctypes.state_address, _MERSENNE_TWISTER_BYTES)

    def set_state(state: Any) -> None:
        generator.set_state(state if isinstance(state, dict) else tuple(state))

    return Generator(generator.get_state, set_state, peek)


def _of_bit_generator(bits: Any) -> Generator:
    def set_state(state: Any) -> None:
        bits.state = state

    return Generator(lambda: bits.state, set_state, lambda: _comparable(bits.state))


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _of_torch(generator: Any) -> Generator:
    def set_state(state: Any) -> None:
        generator.set_state(sys.modules["torch"].from_numpy(np.array(state)))

    def get() -> Any:
        return generator.get_state().numpy()

    return Generator(get, set_state, lambda: get().tobytes())


def pack(value: Any) -> Any:
    """Return `value` as numbers, text, None, arrays, lists and dicts with text as keys.

    Raises:
        TypeError: If it holds anything else than those, tuples, bytes and PyTorch's tensors.
    """
    if isinstance(value, np.generic):
        return {"@scalar": pack(np.asarray(value))}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, bytes):
        return {"@bytes": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [pack(item) for item in value]
    if isinstance(value, tuple):
        return {"@tuple": pack(list(value))}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith(("@", "$")) for key in value):
            return {key: pack(item) for key, item in value.items()}
        return {"@items": [[pack(key), pack(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        if value.nbytes > _LARGEST_AS_TEXT:
            return value
        return {"@array": [pack(value.tobytes()), value.dtype.name, list(value.shape)]}
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return {"@tensor": [pack(raw), str(value.dtype).rpartition(".")[2], list(value.shape)]}
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


def unpack(value: Any) -> Any:
    """Undo `pack`."""
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    unpacked = {key: unpack(item) for key, item in value.items()}
    tag = next(iter(unpacked), "")
    content: Any = unpacked.get(tag)
    if tag == "@scalar":
        return content[()]
    if tag == "@bytes":
        return base64.b64decode(content)
    if tag == "@tuple":
        return tuple(content)
    if tag == "@items":
        return dict(content)
    if tag == "@array":
        raw, dtype, shape = content
        return np.frombuffer(raw, dtype).reshape(shape).copy()
    if tag == "@tensor":
        import torch

        raw, dtype, shape = content
        return torch.from_numpy(raw).view(getattr(torch, dtype)).reshape(shape)
    return unpacked
