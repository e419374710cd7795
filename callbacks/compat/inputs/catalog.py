"""Which source stands for each of Keras's data adapters."""

from __future__ import annotations

from typing import Any

from ..fit_loop import UnsupportedLoop
from ..version import BACKEND
from .arrays import JaxArrays, TorchArrays
from .py_dataset import PyDatasetSource, PyDatasetWithWorkers
from .source import Source
from .streams import GeneratorSource, GrainSource
from .torch_loader import DataLoaderSource, StatefulLoaderSource


def source_of(epoch_iterator: Any) -> Source:
    """Return the source beneath one of Keras's epoch iterators.

    Raises:
        UnsupportedLoop: If its adapter is of an unknown kind, or lacks what the source uses.
    """
    adapter = epoch_iterator.data_adapter
    try:
        kind = _kind_for(epoch_iterator)
        for name in kind.needs:
            if not hasattr(adapter, name):
                raise UnsupportedLoop(f"this Keras's {type(adapter).__name__} has no `{name}`")
        return kind(epoch_iterator)
    except (AttributeError, TypeError) as error:  # Sources look inside other libraries' objects.
        raise UnsupportedLoop(f"its input is not laid out as expected ({error})") from error


def _kind_for(epoch_iterator: Any) -> type[Source]:
    adapter = epoch_iterator.data_adapter
    name = type(adapter).__name__
    if name == "ArrayDataAdapter" and BACKEND != "tensorflow":
        return JaxArrays if BACKEND == "jax" else TorchArrays
    if name == "ArrayDataAdapter":
        from .tf_data import DatasetInGraph, TensorFlowArrays

        return TensorFlowArrays if TensorFlowArrays.suits(epoch_iterator) else DatasetInGraph
    if name == "TFDatasetAdapter":
        from .tf_data import DatasetInGraph, DatasetInPython

        return DatasetInGraph if BACKEND == "tensorflow" else DatasetInPython
    if name == "PyDatasetAdapter":
        return PyDatasetWithWorkers if getattr(adapter, "enqueuer", None) else PyDatasetSource
    if name == "TorchDataLoaderAdapter":
        is_stateful = hasattr(getattr(adapter, "_dataloader", None), "load_state_dict")
        return StatefulLoaderSource if is_stateful else DataLoaderSource
    if name == "GrainDatasetAdapter":
        return GrainSource
    if name == "GeneratorDataAdapter":
        return GeneratorSource
    raise UnsupportedLoop(f"it does not know how to read a {name}")
