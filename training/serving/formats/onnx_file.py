"""ONNX, which is run with ONNX Runtime."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import ExportError, Runner, library
from .int8_weights import as_int8

if TYPE_CHECKING:
    import keras

_FILE = "model.onnx"
_OPSET = 17
_ERRORS_ONLY = 3


def write(model: keras.Model, folder: Path) -> None:
    save(convert(model), folder)


def load(folder: Path) -> Runner:
    return runner(folder / _FILE)


def convert(model: keras.Model) -> Any:
    from .tracing import for_converters, unsupported

    function, onnx = for_converters(model), library("onnx")
    with _tf2onnx() as tf2onnx:
        try:
            converted, _ = tf2onnx.convert.from_function(function, function.input_signature, _OPSET)
        except Exception as error:  # tf2onnx raises whatever its handlers run into.
            raise ExportError(f"tf2onnx cannot convert {model.name}: {error}") from None
    # tf2onnx copies an operation that it does not know as it is.
    if left := {node.op_type for node in converted.graph.node if not onnx.defs.has(node.op_type)}:
        named = unsupported(model, "ONNX", left)
        raise named or ExportError(f"ONNX has no operation {min(left)}, which {model.name} uses.")
    if any(node.op_type == "QuantizeLinear" for node in converted.graph.node):
        _store_as_int8(converted.graph)
    return converted


def save(converted: Any, folder: Path) -> None:
    (folder / _FILE).write_bytes(converted.SerializeToString())


def runner(model: Any) -> Runner:
    runtime = library("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    session = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda batch: np.asarray(session.run(None, {name: batch})[0])


@contextlib.contextmanager
def _tf2onnx() -> Iterator[Any]:
    """Yield the library, kept from copying all weights at each pass: 18 GB for DistilBERT."""
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # `convert` tells what it fails at.
    os.environ.setdefault("TF2ONNX_CATCH_ERRORS", "false")
    library("tf2onnx.handler").tf_op("Erfc")(_Erfc)
    nodes = library("tf2onnx.graph").Node
    update = nodes.update_proto
    # Protobuf never frees what this overwrites, and a constant's value is read from elsewhere.
    nodes.update_proto = lambda node, *args: None if node.is_const() else update(node, *args)
    try:
        yield library("tf2onnx")
    finally:
        nodes.update_proto = update


class _Erfc:
    """Converts `Erfc` to ONNX.

    TensorFlow's exact GELU uses this, and tf2onnx knows only `Erf`.
    """

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        utils = library("tf2onnx.utils")
        dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0]))
        one = graph.make_const(utils.make_name("one"), np.ones((), dtype))
        erf = graph.make_node("Erf", node.input)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _store_as_int8(graph: Any) -> None:
    onnx = library("onnx")
    constants = {each.name: each for each in graph.initializer}
    for node in list(graph.node):
        if node.op_type not in ("Conv", "MatMul", "Gemm") or node.input[1] not in constants:
            continue
        is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
        name, axis = node.input[1], 0 if node.op_type == "Conv" or is_transposed else 1
        if parts := as_int8(onnx.numpy_helper.to_array(constants[name]), (axis,)):
            scales = parts[1].ravel()
            arrays = {"int8": parts[0], "scale": scales, "zero": np.zeros_like(scales, np.int8)}
            tensors = [onnx.numpy_helper.from_array(v, f"{name}_{k}") for k, v in arrays.items()]
            graph.initializer.remove(constants.pop(name))
            graph.initializer.extend(tensors)
            inputs = [tensor.name for tensor in tensors]
            to_floats = onnx.helper.make_node(
                "DequantizeLinear", inputs, [name], f"{name}_dequantize", axis=axis
            )
            graph.node.insert(0, to_floats)
