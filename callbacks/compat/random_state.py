"""Random generators outside the model's variables, and their states."""

from __future__ import annotations

import ctypes
import itertools
import random
import re
import sys
from typing import Any, Callable, Container, Dict, Mapping, NamedTuple

import numpy as np

from .version import BACKEND, IS_KERAS_2

# The state of each generator, by its name.
States = Dict[str, Any]

_STATEFUL_RANDOM = re.compile(
    "Random(?!Index|Dataset|GammaGrad)|(Parameterized)?Truncated|Multinom"
)
_MERSENNE_TWISTER_BYTES = 625 * 4  # Its words, and its place among them.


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


def stateful_random_operations() -> list[str]:
    """While a step is traced, return its operations that keep their random state out of reach."""
    if BACKEND != "tensorflow" or IS_KERAS_2:  # On Keras 2.6, every dropout does.
        return []
    try:
        graph = sys.modules[BACKEND].compat.v1.get_default_graph().as_graph_def()
    except ValueError:  # It is over 2 GB.
        return []
    nodes = itertools.chain(graph.node, *(each.node_def for each in graph.library.function))
    return sorted({node.op for node in nodes if _STATEFUL_RANDOM.match(node.op)})


def generators_in(holders: Mapping[str, Any]) -> Generators:
    """Return the generators that some objects have as attributes, named `holder.attribute`."""
    return {
        f"{name}.{attribute}": _of_attribute(holder, attribute)
        for name, holder in holders.items()
        for attribute, value in getattr(holder, "__dict__", {}).items()
        if generator_of(value) is not None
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
    first = generator_of(getattr(holder, attribute))
    assert first is not None

    def present() -> Generator:
        return generator_of(getattr(holder, attribute, None)) or first

    return Generator(
        lambda: present().get(), lambda state: present().set(state), lambda: present().peek()
    )


def generator_of(value: Any) -> Generator | None:
    """Return a value as a `Generator`, or None if it is no random generator."""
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
