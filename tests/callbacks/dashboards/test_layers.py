"""What a dashboard gets of layers.jsonl."""

import json

import numpy as np
import pytest

from fitrig.callbacks.core.layer_stats import LayerStats
from fitrig.callbacks.dashboards.feed import Feed
from fitrig.callbacks.storage.run_directory import RunDirectory


def stats_of(names):
    return LayerStats(names, *np.ones((3, len(names))))


def write(run, steps, names):
    run.path.mkdir(exist_ok=True)
    with run.layers.open("a") as file:
        file.writelines(f"{json.dumps(row)}\n" for s in steps for row in stats_of(names).rows(s))


def sent(run, cursor):
    feed = Feed(run, "id", cursor, draws_steps=False)
    return [message for batch in feed.batches({}, True) for message in batch], feed.cursor


def test_layers_are_grouped_by_block_or_else_with_their_neighbours():
    names = ["stem", *(f"block_{at}/{part}" for at in range(3) for part in ("q/dense", "k/dense"))]
    assert stats_of(names).grouped(7).names == names
    blocks = stats_of(names).grouped(4)
    assert blocks.names == ["stem", "block_0", "block_1", "block_2"]
    assert blocks.grad_norm == pytest.approx([1, 2**0.5, 2**0.5, 2**0.5])
    assert stats_of(names).grouped(2).names == ["stem to block_0", "block_1 to block_2"]


def test_a_model_of_5000_variables_is_48_keys_and_each_step_is_sent_once():
    run, names = RunDirectory("run"), [f"dense_{at}" for at in range(2500)]
    write(run, range(1, 13), names)  # More than one read's worth, so a read ends inside a step.
    messages, cursor = sent(run, {})
    assert [(each.step, len(each.values)) for each in messages] == [(s, 48) for s in range(1, 13)]
    for each in messages:
        assert each.values["layer_grad_norm/dense_0 to dense_156"] == pytest.approx(157**0.5)
        assert sum(value**2 for value in each.values.values()) == pytest.approx(7500)
    write(run, [13], names)
    assert [each.step for each in sent(run, cursor)[0]] == [13]


def test_a_long_run_is_sent_ever_more_rarely():
    run = RunDirectory("run")
    write(run, range(1, 5001), ["dense"])
    steps = [each.step for each in sent(run, {})[0]]
    assert (steps[:199], len(steps) < 900, steps[-1] > 4970) == (list(range(1, 200)), True, True)
