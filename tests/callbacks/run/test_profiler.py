"""`profile_steps` and `fitrig request RUN profile`, with each back end's own profiler."""

import gzip
import json
from pathlib import Path

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.backends.profilers import tracing_into
from fitrig.callbacks.compat.version import BACKEND
from fitrig.callbacks.run import requests
from fitrig.callbacks.storage.run_directory import RunDirectory
from tests.support.files import read_json, read_rows
from tests.support.models import Spy, constant_model, fit, keras_3_only
from tests.support.resuming import can_fuse


def listed(**settings):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **settings})


def windows():
    return sorted(path.name for path in Path("run/profiles").iterdir())


@pytest.mark.parametrize(
    ("fused", "window", "traced"),
    [(1, [9, 11], range(9, 12)), pytest.param(4, "6,10", range(5, 13), marks=pytest.mark.slow)],
)
def test_a_window_is_traced_and_left_out_of_the_throughput(fused, window, traced, capsys):
    if fused > 1 and not can_fuse():
        pytest.skip("this Keras fuses no steps on PyTorch")
    fit(constant_model(fused), [1] * 8, listed(profile_steps=window, log_every=1), epochs=2)
    assert windows() == [f"steps_{traced[0]:08d}-{traced[-1]:08d}"]
    timed = [row["step"] for row in read_rows("run/metrics.jsonl") if "throughput" in row]
    assert [step for step in timed if step > 4] == [s for s in range(5, 17) if s not in traced]
    (line,) = (each for each in capsys.readouterr().out.splitlines() if "Profiled" in each)
    assert line.startswith(f"Profiled steps {traced[0]} to {traced[-1]}. ")
    if BACKEND == "tensorflow":
        assert "run/profiles" in line
        assert b"ExecutorState" in next(Path("run/profiles").rglob("*.xplane.pb")).read_bytes()
    else:
        events = json.loads(gzip.decompress(Path(line.split()[-3]).read_bytes()))["traceEvents"]
        assert any("step" in each.get("name", "") or "aten::" in str(each) for each in events)


@keras_3_only
@pytest.mark.slow
def test_a_request_traces_the_next_steps_and_the_end_keeps_what_there_is(monkeypatch):
    from tests.support.requests import Asks

    monkeypatch.setattr(requests, "_SECONDS_BETWEEN_LOOKS", 0)
    asks = Asks(RunDirectory("run"), 2, "profile")
    fit(constant_model(), [1] * 16, [asks, Spy(), *listed(profile_steps=[15, 99])])
    assert asks.answer().startswith("Profiled steps 3 to 12. ")
    assert windows() == ["steps_00000003-00000012", "steps_00000015-00000016"]


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch lets a second profiler replace the first")
def test_a_profiler_that_fails_costs_only_the_trace(warnings_logged, tmp_path):
    with tracing_into(tmp_path / "own"):
        fit(constant_model(), [1] * 4, listed(profile_steps=[2, 3]))
    assert [each[:35] for each in warnings_logged()] == ["fitrig: the steps are not profiled:"]
    assert (read_json("run/summary.json")["steps"], Path("run/profiles").exists()) == (4, False)


@pytest.mark.parametrize("window", [5, [5], [0, 3], [4, 3], "soon", [1, 2, 3]])
def test_a_window_that_cannot_be_read_is_refused(window):
    with pytest.raises(ValueError, match=r"profile_steps must be \[first, last\]"):
        listed(profile_steps=window)
