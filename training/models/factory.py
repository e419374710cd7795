"""Building a model by name, and editing it as its config asks."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import keras
from pydantic import ValidationError

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ..compat.graph import Graph, fresh_names, require_graph
from .architectures.catalog import model_section
from .architectures.config import ModelConfig
from .editing.freezing import freeze, unfreeze
from .editing.pipeline import place_stages
from .editing.recompute import find_recomputed
from .editing.replacements import pad_first_convolution, replace_batch_norm
from .editing.segments import Recomputed, Segment, grouped, run_by_steps


def create_model(
    name: str,
    input_shape: Sequence[int | None],
    num_classes: int,
    *,
    training: bool = True,
    **keys: Any,
) -> keras.Model:
    """Return an uncompiled model that gives logits.

        model = create_model("resnet20", (32, 32, 3), 10, norm="group", recompute="stage*_block*")

    Args:
        name: As `model.name` in a config.
        input_shape: Of one sample. Images have values from 0 to 1. `(None,)` is token ids.
        num_classes: The number of logits.
        training: False for a model that is to load a checkpoint. It has the same layers, but no
            pretrained weights, recomputation or placement.
        **keys: The other keys of a config's `model` section, which docs/models.md lists.

    Raises:
        ValueError: If a name or a key is unknown, or does not suit the model.
    """
    try:
        config = model_section({"name": name, **keys})
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "unknown_key":
            raise BadInputError(f"{name} has no key {key!r}.{problem['msg']}") from None
        raise BadInputError(f"{key}: {problem['msg'].removeprefix('Value error, ')}") from None
    if num_classes < 1:
        raise BadInputError(f"num_classes must be 1 or more, not {num_classes}.")
    model = build_model(
        config if training else config.for_checkpoints(), tuple(input_shape), num_classes
    )
    if training:
        arrange(model, config)
    return model


def build_model(config: ModelConfig, input_shape: tuple[Any, ...], num_classes: int) -> keras.Model:
    """Return the layers of a config's model, with its edits and its frozen parts."""
    with fresh_names():
        model = config.build(input_shape, num_classes)
        _make_weights(model, config.name, input_shape)
        if config.norm != "batch":
            model = replace_batch_norm(model, config.norm)
        if config.pad_input:
            model = pad_first_convolution(model)
    if config.freeze:
        freeze(model, *config.freeze)
    if config.unfreeze:
        unfreeze(model, *config.unfreeze)
    return model


def summary_of(model: keras.Model) -> str:
    lines: list[str] = []
    model.summary(print_fn=lambda text, **_: lines.append(text), expand_nested=True)
    return "\n".join(lines)


def _make_weights(model: keras.Model, name: str, input_shape: tuple[int, ...]) -> None:
    try:
        if not model.built and type(model) is keras.Sequential:
            model.build((None, *input_shape))
        if not model.built:
            model(keras.ops.zeros((2, *input_shape)))
    except ValueError as error:
        raise BadInputError(f"{name} cannot take samples of shape {input_shape}: {error}") from None


def arrange(model: keras.Model, config: ModelConfig) -> None:
    """Apply `recompute` and `pipeline_splits`. They change how layers run, not their weights."""
    _log_summary(model, config.name)
    if not config.recompute and not config.pipeline_splits:
        return
    require_graph(model, "model.recompute" if config.recompute else "model.pipeline_splits")
    graph = Graph(model)
    spans = find_recomputed([(*call.within, call.name) for call in graph.calls], config.recompute)
    segments: Sequence[Segment] = [Recomputed(graph, s, grouped(graph, s, ())) for s in spans]
    if spans:
        logger.info(f"Recomputing {sum(map(len, spans))} layers, in {len(spans)} stretches")
    if config.pipeline_splits:
        segments = place_stages(
            model, graph, config.pipeline_splits, config.pipeline_devices, segments
        )
    run_by_steps(model, graph, grouped(graph, range(len(graph.calls)), segments))


def _log_summary(model: keras.Model, name: str) -> None:
    if not logger.isEnabledFor(logging.INFO):  # The table of a large model takes seconds.
        return
    logger.info(summary_of(model))
    logger.info(f"{name} has {model.count_params():,} parameters")
