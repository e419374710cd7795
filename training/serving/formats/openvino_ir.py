"""OpenVINO's IR: `model.xml` and `model.bin`."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import ExportError, Runner, library
from .int8_weights import as_int8

if TYPE_CHECKING:
    import keras

_FILE = "model.xml"

_STACK_T_BYTES = 64  # More than it takes anywhere.


@contextlib.contextmanager
def logging_put_back() -> Iterator[None]:
    """Restore the root logger after the block.

    A conversion that fails leaves the root logger silent, and so all later warnings.
    """
    root = logging.getLogger()
    level, filters, handlers = root.level, root.filters[:], root.handlers[:]
    try:
        yield
    finally:
        root.setLevel(level)
        root.filters, root.handlers = filters, handlers


@contextlib.contextmanager
def signal_stack_put_back() -> Iterator[None]:
    """Restore the thread's signal stack after the block.

    Each `Core` gives the thread a stack for signals and, when it is freed, the one before.

    That one may be a freed `Core`'s. The next Ctrl-C or SIGTERM is then a segmentation fault.
    """
    if sys.platform != "linux":
        yield
        return
    sigaltstack, before = ctypes.CDLL(None).sigaltstack, ctypes.create_string_buffer(_STACK_T_BYTES)
    sigaltstack(None, before)
    try:
        yield
    finally:
        sigaltstack(before, None)


def write(model: keras.Model, folder: Path) -> None:
    save(convert(model), folder)


def load(folder: Path) -> Runner:
    return runner(folder / _FILE)


def convert(model: keras.Model) -> Any:
    """Go straight from TensorFlow. By way of ONNX, a model trained for int8 would run in floats."""
    from .tracing import for_converters, unsupported

    openvino = library("openvino")
    try:
        with logging_put_back():
            converted = openvino.convert_model(for_converters(model).get_concrete_function())
    except Exception as error:  # Each of OpenVINO's failures has a class of its own.
        lists = re.findall(r"(?:found for operations?:|translator found for) ([\w, ]+)", str(error))
        named = unsupported(model, "OpenVINO", re.findall(r"\w+", " ".join(lists)))
        raise named or ExportError(f"OpenVINO cannot convert {model.name}: {error}") from None
    for output in converted.outputs:
        if "logits" in output.names:
            output.set_names({"logits"})
    _fold_shapes(converted)
    if any(node.get_type_name() == "FakeQuantize" for node in converted.get_ops()):
        _store_as_int8(converted)
    return converted


def save(converted: Any, folder: Path) -> None:
    library("openvino").save_model(converted, folder / _FILE, compress_to_fp16=False)


def runner(model: Any) -> Runner:
    compiled = compile_model(model)
    return lambda batch: np.array(compiled(batch)[0])


@signal_stack_put_back()
def compile_model(model: Any) -> Any:
    core = library("openvino").Core()
    core.set_property({"ENABLE_MMAP": False})  # The export may be replaced while it is in use.
    # Left to itself, OpenVINO computes in bfloat16 where the processor can.
    return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def _fold_shapes(converted: Any) -> None:
    """Replace the shape of each constant with a constant.

    A table that is kept only for its shape would stay in the file as floats, beside its int8.
    """
    for node in converted.get_ordered_ops():
        source = node.input_value(0) if node.get_type_name() == "ShapeOf" else None
        if source is not None and source.get_node().get_type_name() == "Constant":
            shape = library("openvino.opset13").constant(
                list(source.shape), node.get_element_type()
            )
            node.output(0).replace(shape.output(0))


def _store_as_int8(converted: Any) -> None:
    ops = library("openvino.opset13")
    for node in converted.get_ordered_ops():
        axes = _channel_axes(node)
        source = node.input_value(1).get_node() if axes else None
        if source is None or source.get_type_name() != "Constant":
            continue
        if parts := as_int8(source.get_data(), axes):
            floats = ops.convert(ops.constant(parts[0]), np.float32)
            node.input(1).replace_source_output(ops.multiply(floats, parts[1]).output(0))
    converted.validate_nodes_and_infer_types()


def _channel_axes(node: Any) -> tuple[int, ...]:
    if node.get_type_name() == "MatMul":
        return (0,) if node.get_attributes()["transpose_b"] else (1,)
    return {"Convolution": (0,), "GroupConvolution": (0, 1)}.get(node.get_type_name(), ())
