import logging

import numpy as np
import pytest

from fitrig.callbacks import DebugCallback, OutFeedQueueCallback
from tests.support.models import Rows, Spy, constant_model, evaluate, fit, losses
from tests.support.queues import ListQueue


def test_the_mean_takes_the_place_of_keras_running_mean():
    queue, rows, spy = ListQueue(np.array([1, 3]), np.array([10, 30]), [50]), Rows(4), Spy()
    history = fit(constant_model(2), [7] * 5, [OutFeedQueueCallback(queue, "loss"), spy, rows])
    assert spy.column("loss") == [2, 20, 50]
    assert rows.column("loss") == [11, 50]
    assert history.history["loss"] == [94 / 5]


def test_steps_count_by_their_samples_and_replicas_are_averaged():
    queue, rows = ListQueue(np.array([[0, 2], [8, 10]])), Rows(2)
    fit(constant_model(2), [1] * 4, [OutFeedQueueCallback(queue, "q"), rows], batch_size=3)
    assert rows.column("q") == [(1 * 3 + 9) / 4]


def test_validation_does_not_leak_into_training():
    queue, rows = ListQueue([1], [100], [3], [300]), Rows(2)
    callbacks = [OutFeedQueueCallback(queue, "q"), rows]
    fit(constant_model(), [1], callbacks, epochs=2, validation_data=losses([1]))
    assert (rows.column("q"), rows.column("val_q")) == ([2], [100, 300])


def test_an_evaluation_reports_the_mean_of_all_its_executions():
    queue, rows = ListQueue({"a": [1, 2]}, {"a": [6]}), Rows(1)
    evaluate(constant_model(2), [1] * 3, [OutFeedQueueCallback(queue, "q"), rows])
    assert rows.column("q/a") == [3]


@pytest.mark.parametrize("queue", [ListQueue(enqueued=False), ListQueue([], np.zeros((0, 2)))])
def test_an_empty_queue_logs_nothing(queue):
    rows = Rows(1)
    fit(constant_model(), [1, 1], [OutFeedQueueCallback(queue, "q"), rows])
    assert [set(row) for row in rows.rows] == [{"step", "epoch", "loss"}] * 2


def test_debug_values_are_raw(caplog):
    caplog.set_level(logging.INFO, "debug_callback")
    queue, rows, spy = ListQueue(np.array([4, 5]), np.ones((2, 500))), Rows(2), Spy()
    fit(constant_model(2), [1] * 4, [DebugCallback(queue, "raw"), spy, rows])
    assert [values.shape for values in spy.column("raw")] == [(2,), (2, 500)]
    assert "raw: [4 5]" in caplog.text
    assert rows.column("raw") == [[4, 5]]


def test_a_pair_the_wrong_way_round_is_refused():
    with pytest.raises(ValueError, match=r"\(name, queue\) pairs"):
        OutFeedQueueCallback("loss", ListQueue())
