import pytest
import tensorflow as tf

from fitrig.callbacks import DebugCallback, OutFeedQueueCallback
from tests.support.ipu_models import ipu_model, poplar_stack_only, whole_batches
from tests.support.models import Rows, Spy
from tests.support.poplar import IPUOutfeedMode, IPUOutfeedQueue

pytestmark = poplar_stack_only
ALL, LAST = IPUOutfeedMode.ALL, IPUOutfeedMode.LAST


def nested(loss):
    return {"pair": (loss, 2 * loss), "vector": tf.cast(tf.stack([loss, 3 * loss]), tf.float16)}


@pytest.mark.parametrize(
    ("mode", "replicas", "mean", "shape"),
    [(ALL, 1, 3.5, (2,)), (ALL, 2, 3.5, (2, 2)), (LAST, 1, 4, (1,)), (LAST, 2, 4.5, (1, 2))],
)
def test_nested_values_in_both_modes(monkeypatch, mode, replicas, mean, shape):
    monkeypatch.setattr(IPUOutfeedQueue, "replicas", replicas)
    queue, rows, spy = IPUOutfeedQueue(mode), Rows(8 // replicas), Spy()
    model, data = ipu_model(2, queue, entry=nested), whole_batches(range(8))
    model.fit(data, callbacks=[OutFeedQueueCallback(queue, "q"), rows])
    (row,) = rows.rows
    assert [row["q/pair/0"], row["q/pair/1"], row["q/vector"]] == [mean, 2 * mean, 2 * mean]
    model.fit(data, callbacks=[DebugCallback(queue, "raw"), spy])
    assert spy.batches[-1]["raw/pair/0"].shape == shape
    assert spy.batches[-1]["raw/vector"].shape == (*shape, 2)
    assert spy.batches[-1]["raw/pair/1"].flat[-1] == 14


@pytest.mark.parametrize("mode", [ALL, LAST])
@pytest.mark.parametrize("traced", [False, True])
def test_a_queue_that_has_not_run_logs_nothing(mode, traced):
    queue, rows = IPUOutfeedQueue(mode), Rows(1)
    if traced:
        queue.trace(nested(1.0))
    callbacks = [OutFeedQueueCallback(queue, "q"), DebugCallback(queue, "raw"), rows]
    ipu_model(1).fit(whole_batches([1, 1]), callbacks=callbacks)
    assert [set(row) for row in rows.rows] == [{"step", "epoch", "loss"}]


def test_what_a_warm_up_left_in_the_queue_is_dropped():
    queue, rows = IPUOutfeedQueue(), Rows(1)
    model = ipu_model(1, queue)
    model.fit(whole_batches([100, 100]))
    model.fit(whole_batches([1, 3]), callbacks=[OutFeedQueueCallback(queue, "loss"), rows])
    assert rows.column("loss") == [2]


def test_validation_gets_the_mean_of_all_replicas():
    queue, rows = IPUOutfeedQueue(), Rows(1)
    callbacks, tests = [OutFeedQueueCallback(queue, "loss"), rows], whole_batches([10, 30])
    ipu_model(1, queue).fit(whole_batches([1, 3]), validation_data=tests, callbacks=callbacks)
    assert (rows.column("loss"), rows.column("val_loss")) == ([2], [20])


@pytest.mark.parametrize("callback", [OutFeedQueueCallback, DebugCallback])
def test_a_last_queue_that_only_training_fills_is_not_read_in_validation(callback):
    class OnlyInTraining:
        def enqueue(self, loss):
            if loss < 10:
                queue.enqueue(loss)

    queue, spy = IPUOutfeedQueue(LAST), Spy()
    history = ipu_model(1, OnlyInTraining()).fit(
        whole_batches([1, 3]),
        validation_data=whole_batches([10, 30]),
        callbacks=[callback(queue, "q"), spy],
    )
    assert tf.reduce_mean(spy.column("q")) == 2
    assert "val_q" not in history.history


@pytest.mark.parametrize("begins", [False, True])
def test_values_that_wait_when_a_hook_is_first_called_by_hand_are_kept(begins):
    queue, logs = IPUOutfeedQueue(), {}
    callback = OutFeedQueueCallback(queue, "q")
    for value in (1.0, 3.0):
        queue.enqueue(value)
    if begins:
        callback.on_train_begin()
    callback.on_train_batch_end(1, logs)
    callback.on_train_end()
    assert logs["q"] == 2
