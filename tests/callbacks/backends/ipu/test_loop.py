"""The SDK's loop, with two replicas: the even batches go to one, and the odd to the other."""

import json
from pathlib import Path

import pytest

from fitrig.callbacks import CallbackFactory, OutfeedQueue, OutFeedQueueCallback
from tests.support.clocks import Clock, Takes
from tests.support.ipu_models import ipu_model, poplar_stack_only, whole_batches
from tests.support.models import Rows
from tests.support.poplar import IPUOutfeedQueue

pytestmark = poplar_stack_only


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_steps_windows_throughput_and_checkpoints_count_one_replica(monkeypatch):
    queue, rows, clock = IPUOutfeedQueue(), Rows(4), Clock(monkeypatch)
    model = ipu_model(2, queue)
    callbacks = CallbackFactory.get_callbacks(0, 4, model, 8, [("loss", queue)], (), 6)
    takes = Takes(clock, 100, 0.5)
    history = model.fit(whole_batches(range(16)), epochs=2, callbacks=[*callbacks, takes, rows])
    assert rows.column("step") == [4, 8, 12, 16]
    assert rows.column("epoch") == [0.5, 1, 1.5, 2]
    assert rows.column("loss") == [3.5, 11.5, 3.5, 11.5]
    assert rows.column("throughput") == [4 / 0.5] * 4
    assert rows.column("Compilation Time") == [100]
    assert history.history["loss"] == [7.5, 7.5]
    names = sorted(path.name for path in Path("checkpoints").iterdir())
    assert names == ["step_00000006_epoch_0.75.h5", "step_00000012_epoch_1.5.h5"]


def test_without_a_queue_a_window_is_the_mean_of_the_replica_that_keras_shows():
    rows = Rows(2)
    ipu_model(2).fit(whole_batches(range(8)), callbacks=[rows])
    assert rows.column("loss") == [(1 + 3) / 2, (5 + 7) / 2]


def test_an_execution_cut_down_to_a_short_epoch_counts_for_its_share(monkeypatch):
    model, rows, takes = ipu_model(8), Rows(2), Takes(Clock(monkeypatch), 1)
    callbacks = [*CallbackFactory.get_callbacks(0, 16, model, 2), takes, rows]
    model.fit(whole_batches(range(4)), epochs=2, callbacks=callbacks)
    assert (rows.column("step"), rows.column("throughput")) == ([2, 4], [4])


def test_the_short_way_finds_the_batch_size_and_takes_steps_from_a_queue(monkeypatch):
    queue, takes = IPUOutfeedQueue(), Takes(Clock(monkeypatch), 2)
    hyperparams = {"run_dir": "run", "log_every": 4, "per_step": ["loss"]}
    callbacks = [
        OutFeedQueueCallback(queue, "loss"),
        *CallbackFactory.from_hyperparams(hyperparams),
    ]
    ipu_model(2, queue).fit(whole_batches(range(24), 3), callbacks=[*callbacks, takes])
    assert [row["loss"] for row in read_rows("run/steps.jsonl")] == [2.5, 8.5, 14.5, 20.5]
    (row,) = read_rows("run/metrics.jsonl")
    assert (row["step"], row["loss"], row["throughput"]) == (4, 11.5, 2 * 2 * 3 / 2)


def test_a_sweep_scores_the_best_checkpoint_over_all_replicas():
    queue, rows = IPUOutfeedQueue(), Rows(1)
    model, paths = ipu_model(1, queue), ["epoch_4.0.h5", "epoch_2.0.h5", "epoch_1.0.h5"]
    callbacks = [*CallbackFactory.get_callbacks(0, 2, model, 2, [("score", queue)]), rows]
    CallbackFactory.set_validation_only_callbacks(callbacks, paths, True, "score", 5)
    for values in ([9, 9, 9, 9], [9, 3, 9, 3], [0, 8, 0, 8]):
        model.evaluate(whole_batches(values), callbacks=callbacks)
    assert rows.column("score") == [9, 6, 4]
    assert rows.column("epoch_to_target")[-1] == 2
    assert CallbackFactory.log_optimization_metric(callbacks) == 1 / 2


def test_an_evaluation_after_the_device_has_failed_is_not_taken_for_validation():
    def fail(loss):
        raise ValueError("The model does not fit.")

    model, rows = ipu_model(1, IPUOutfeedQueue(), entry=fail), Rows(1)
    with pytest.raises(ValueError, match="does not fit"):
        model.fit(whole_batches([1, 1]), callbacks=[rows])
    model.compile("sgd", "mae")
    model.evaluate(whole_batches([3, 3]), callbacks=[rows])
    assert rows.column("loss") == [3]


@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_asynchronous_callbacks_are_refused_by_name_before_any_step(call):
    queue, rows = IPUOutfeedQueue(), Rows(1)
    model = ipu_model(1, queue)
    model.set_asynchronous_callbacks(True)
    with pytest.raises(ValueError, match=r"set_asynchronous_callbacks\(False\)"):
        getattr(model, call)(whole_batches([1, 1]), callbacks=[rows])
    assert not queue.enqueued
    model.set_asynchronous_callbacks(False)
    getattr(model, call)(whole_batches([1, 1]), callbacks=[rows])
    assert rows.column("loss") == [1]


def test_fitrigs_own_queue_is_refused():
    with pytest.raises(ValueError, match="Use the SDK's IPUOutfeedQueue"):
        ipu_model(1).fit(
            whole_batches([1, 1]), callbacks=[OutFeedQueueCallback(OutfeedQueue(), "q")]
        )
