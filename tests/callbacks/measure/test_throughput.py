import pytest

from fitrig.callbacks import CompilationTimeCallback, CPUMemoryCallback, ThroughputEstimatorCallback
from tests.support.clocks import Clock, Takes
from tests.support.models import Rows, Spy, constant_model, evaluate, fit, losses


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def test_a_window_is_samples_over_time_without_compilation(clock):
    rows = Rows(6)
    callbacks = [ThroughputEstimatorCallback(100), Takes(clock, 50, 1, 9), rows]
    history = fit(constant_model(2), [1] * 6, callbacks).history
    assert rows.column("throughput") == history["throughput"] == [200 / 10]


def test_a_row_of_nothing_but_compilation_has_no_throughput(clock):
    rows = Rows(1)
    fit(constant_model(), [1] * 2, [ThroughputEstimatorCallback(8), Takes(clock, 50, 2), rows])
    assert [row.get("throughput") for row in rows.rows] == [None, 4]


@pytest.mark.parametrize(("given", "per_sample"), [(None, 1), (8, 1), (80, 10)])
def test_a_short_execution_counts_for_its_samples(clock, given, per_sample):
    model, spy = constant_model(2), Spy()
    callbacks = [ThroughputEstimatorCallback(given), Takes(clock, 1), spy]
    fit(model, [1] * 11, callbacks, batch_size=4, epochs=2)
    assert spy.column("throughput")[2:] == [8 * per_sample, 3 * per_sample]


def test_validation_is_left_out(clock):
    rows = Rows(4)
    callbacks = [ThroughputEstimatorCallback(1), Takes(clock, 2, in_evaluation=99), rows]
    fit(constant_model(), [1] * 2, callbacks, epochs=2, validation_data=losses([1]))
    assert rows.column("throughput") == [0.5]


def test_an_evaluation_of_one_execution_reports_it(clock):
    model, rows = constant_model(4), Rows(1)
    callbacks = [ThroughputEstimatorCallback(4), Takes(clock, 0, in_evaluation=2), rows]
    evaluate(model, [1] * 3, callbacks)
    evaluate(model, [1] * 3, callbacks)
    first, second = rows.column("throughput")
    assert first > 0
    assert second == 3 / 2


def test_compilation_time_is_logged_once(clock):
    model, rows = constant_model(), Rows(1)
    callbacks = [CompilationTimeCallback(), Takes(clock, 7, 1), rows]
    fit(model, [1] * 3, callbacks, epochs=2)
    evaluate(model, [1], callbacks)
    assert [row.get("Compilation Time") for row in rows.rows] == [7] + [None] * 6


def test_compile_only_ends_the_script_after_one_execution(capsys, caplog):
    model = constant_model(2)
    with pytest.raises(SystemExit) as stop:
        fit(model, [1] * 6, [CompilationTimeCallback(compile_only=True)])
    assert stop.value.code == 0
    assert int(model.optimizer.iterations.numpy()) == 2
    assert "Compilation Time: " in capsys.readouterr().out + caplog.text


def test_memory_is_sampled_a_few_times_a_second_at_most(monkeypatch):
    import time

    import psutil

    clock, spy, sampled = Clock(), Spy(), []
    real = psutil.virtual_memory
    monkeypatch.setattr(time, "monotonic", clock)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: sampled.append(clock.now) or real())
    fit(constant_model(), [1] * 16, [CPUMemoryCallback(), Takes(clock, 1 / 16), spy])
    assert len(sampled) == 4
    assert all(0 < percent < 100 for percent in spy.column("%CPU memory"))
    resident = psutil.Process().memory_info().rss / 2**20
    assert spy.column("process_memory_mb")[-1] == pytest.approx(resident, rel=0.2)
