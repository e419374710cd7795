"""`model.pipeline_splits`: consecutive stages, each with its weights on one device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import keras
import tensorflow as tf

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ...callbacks.core.stages import stages_of
from .balance import balanced_splits, call_costs
from .graph import Graph
from .segments import Segment, Stage, grouped


def place_stages(
    model: keras.Model,
    graph: Graph,
    splits: Sequence[str],
    devices: Sequence[str],
    recomputed: Sequence[Segment],
) -> list[Stage]:
    """Move the weights to their stages' devices, and return the stages."""
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    if replicas > 1:
        raise BadInputError(
            f"model.pipeline_splits spreads one replica over devices, and cannot be used with "
            f"{replicas} replicas. Use one worker and no distribution strategy."
        )
    advice = _advice(graph, len(splits) + 1, recomputed)
    spans = _spans(graph, splits, advice)
    for span, segment in itertools.product(spans, recomputed):
        if segment.span.start < span.start < segment.span.stop:
            raise BadInputError(
                f"model.pipeline_splits cuts at {graph.calls[span.start].name!r}, inside the "
                f"stretch of model.recompute from {graph.calls[segment.span.start].name!r}."
                + advice
            )
    placed = list(zip(spans, _devices(devices, len(spans)), strict=True))
    costs, moved = call_costs(graph), set()
    for number, (span, device) in enumerate(placed):
        for call in graph.calls[span.start : span.stop]:
            for variable in call.layer.variables if call.layer is not None else ():
                if id(variable) not in moved:  # A shared layer stays where it first runs.
                    moved.add(id(variable))
                    with tf.device(device):
                        variable._initialize(variable.numpy())
        share = sum(costs[span.start : span.stop]) / sum(costs)
        logger.info(
            f"Stage {number} on {device}, from {graph.calls[span.start].name}: "
            f"{share:.0%} of the work"
        )
    if advice:
        logger.info(advice.strip())
    model.supports_jit = False  # XLA compiles for one device.
    return [Stage(graph, span, grouped(graph, span, recomputed), device) for span, device in placed]


def _spans(graph: Graph, splits: Sequence[str], advice: str) -> list[range]:
    try:
        stages = stages_of([call.name for call in graph.calls], splits)
    except BadInputError as error:
        raise BadInputError(f"model.pipeline_splits: {error}{advice}") from None
    starts = [stages.index(stage) for stage in range(len(splits) + 1)]
    return [range(*ends) for ends in itertools.pairwise([*starts, len(stages)])]


def _advice(graph: Graph, stages: int, recomputed: Sequence[Segment]) -> str:
    try:
        splits = ",".join(balanced_splits(graph, stages, [each.span for each in recomputed]))
    except BadInputError:
        return ""
    return f" For {stages} balanced stages: --model.pipeline_splits={splits}"


def _devices(named: Sequence[str], stages: int) -> list[str]:
    present = {
        device.name.rpartition("device:")[2]: device.name
        for kind in ("GPU", "CPU")
        for device in tf.config.list_logical_devices(kind)
    }
    wanted = [name.upper().removeprefix("/").removeprefix("DEVICE:") for name in named]
    for name in wanted:
        if name not in present:
            raise BadInputError(
                f"model.pipeline_devices has {name!r}. The devices are {', '.join(present)}."
            )
    found = wanted or [name for name in present if name.startswith("GPU")] or list(present)
    if len(found) < stages:
        raise BadInputError(
            f"model.pipeline_splits makes {stages} stages, and there is only {', '.join(found)}. "
            "Use fewer splits, or name a device for each stage in model.pipeline_devices, "
            "where one may come twice."
        )
    return [present[name] for name in found[:stages]]
