"""Suggesting where to split a model, so that its stages do about equal work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import keras

from ...callbacks.core.errors import BadInputError
from .graph import Graph, require_graph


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
