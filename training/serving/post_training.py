"""Quantizing a converted model to int8 with NNCF."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..data.splits import SampleSet, Splits, in_batches, shuffled
from .formats import library
from .formats.openvino_ir import signal_stack_put_back
from .predictor import evaluate

_CALIBRATION_SAMPLES = 300
_RANKING_BATCH_SIZE = 8


@signal_stack_put_back()
def quantized(converted: Any, module: Any, data: Splits, max_drop: float | None) -> Any:
    """Return the model in int8, with ranges from training samples.

    Where that costs more than `max_drop` of the validation accuracy, the layers that cost the most
    are put back to floats until it does not.
    """
    nncf = library("nncf")
    # `nncf.set_log_level` would raise the level of the root logger's handlers too.
    logging.getLogger("nncf").setLevel(logging.ERROR)
    is_onnx = hasattr(converted, "graph")

    def feed(samples: SampleSet, indices: Any) -> Any:
        inputs = samples.inputs(np.atleast_1d(indices))
        return {converted.graph.input[0].name: inputs} if is_onnx else inputs

    drawn = shuffled(len(data.train), 0)[:_CALIBRATION_SAMPLES].tolist()
    calibration = nncf.Dataset(drawn, lambda index: feed(data.train, index))
    kind = nncf.ModelType.TRANSFORMER if data.tokenizer else None
    options = {"subset_size": len(drawn), "model_type": kind}
    # With weights of 8 bits, sums overflow on x86 processors without VNNI.
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    held_out = data.validation

    def accuracy(model: Any) -> float:
        return evaluate(module.runner(model), held_out)["accuracy"]

    def validate(model: Any, groups: Iterable[Any]) -> tuple[float, None]:
        run = module.runner(model) if is_onnx else lambda batch: model(batch)[0]
        hits = [run(held_out.inputs(each)).argmax(axis=1) == held_out.y[each] for each in groups]
        return float(np.concatenate(hits).mean()), None

    with contextlib.redirect_stdout(io.StringIO()):  # NNCF's progress bars have no switch.
        result = nncf.quantize(converted, calibration, advanced_parameters=advanced, **options)
        # This also spares NNCF a float accuracy of 0, by which it would divide.
        if max_drop is None or is_within(accuracy(converted) - accuracy(result), max_drop):
            return result
        groups = in_batches(held_out, np.arange(len(held_out)), _RANKING_BATCH_SIZE)
        validation = nncf.Dataset(groups, lambda group: feed(held_out, group))
        return nncf.quantize_with_accuracy_control(
            converted,
            calibration,
            validation,
            validate,
            max_drop=max_drop,
            advanced_quantization_parameters=advanced,
            **options,
        )


def is_within(drop: float, max_drop: float) -> bool:
    return round(drop, 9) <= max_drop
