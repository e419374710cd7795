"""`model.pipeline_splits`: consecutive stages, each with its weights on one device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from ....callbacks.core.errors import BadInputError
from ....callbacks.core.messages import logger
from ....callbacks.core.stages import stages_of
from ...compat.graph import Graph, require_graph
from ...compat.private_names import move_to_current_device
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
                        move_to_current_device(variable)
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


def suggest_splits(model: keras.Model, stages: int) -> list[str]:
    """Return the layers at which stages 1, 2, ... should begin, for `pipeline_splits`.

    The work is estimated from shapes. A cut is made only where one tensor would cross it, so never
    inside a residual block, unless the model has too few such places.
    """
    require_graph(model, "suggest_splits")
    return balanced_splits(Graph(model), stages, ())


def balanced_splits(graph: Graph, stages: int, whole: Sequence[range]) -> list[str]:
    """As `suggest_splits`, with no cut inside the spans that are to stay whole."""
    names = [call.name for call in graph.calls]
    cuts = [i for i, name in enumerate(names) if i and names.index(name) == i]
    cuts = [i for i in cuts if not any(span.start < i < span.stop for span in whole)]
    if not 0 < stages <= len(cuts) + 1:
        raise BadInputError(f"The model can have 1 to {len(cuts) + 1} stages, not {stages}.")
    narrow = [i for i in cuts if len(graph.crossing(i)) == 1]
    allowed = narrow if len(narrow) >= stages - 1 else cuts
    return [names[i] for i in balanced_cuts(call_costs(graph), allowed, stages)]


def call_costs(graph: Graph) -> list[int]:
    """Return for each call its multiplications by weights, plus its outputs, for one sample."""
    costs = []
    for call in graph.calls:
        shapes = [[size or 1 for size in graph.tensors[x].shape[1:]] for x in call.outputs]
        cost = sum(map(math.prod, shapes))
        if call.layer is not None and not isinstance(call.layer, keras.layers.Embedding):
            is_first = getattr(call.layer, "data_format", None) == "channels_first"
            positions = math.prod(shapes[0][1:] if is_first else shapes[0][:-1])
            kernels = (weight.shape for weight in call.layer.weights if weight.ndim > 1)
            cost += positions * sum(map(math.prod, kernels))
        costs.append(cost)
    return costs


def balanced_cuts(costs: Sequence[int], allowed: Sequence[int], stages: int) -> list[int]:
    """Return those of the allowed positions that make the costliest stage least costly."""
    before = [0, *itertools.accumulate(costs)]
    ends = [*allowed, len(costs)]
    # For each end, the best way to reach it in the stages so far: the worst cost, and the cuts.
    best: dict[int, tuple[int, list[int]]] = {end: (before[end], []) for end in ends}
    for _ in range(stages - 1):
        best = {
            end: min(
                (max(worst, before[end] - before[cut]), [*cuts, cut])
                for cut, (worst, cuts) in best.items()
                if cut < end
            )
            for end in ends
            if end > min(best)
        }
    return best[len(costs)][1]
