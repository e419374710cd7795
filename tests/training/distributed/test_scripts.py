"""`make_strategy` and `model.fit`. One job of real processes serves all the tests."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.files import read_json, read_rows
from tests.support.wandb_files import offline_runs
from tests.training.distributed.jobs import by_tf_config, run_job

SCRIPT = [sys.executable, str(Path(__file__).with_name("script.py"))]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("scripts")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("scripts")
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(path)
        others = [([*SCRIPT, name], {}) for name in ("alone", "devices")]
        for code, output in run_job(*by_tf_config(*[[*SCRIPT, "workers"]] * 2), *others):
            assert code == 0, output
    return path


@pytest.mark.parametrize("kind", ["stock", "scaled", "manual", "masked", "forked"])
@pytest.mark.parametrize("name", ["workers_0", "workers_1", "devices_0"])
def test_replicas_train_as_one_process_does(folder, name, kind):
    alone, many = (read_json(folder / f"{each}.json") for each in ("alone_0", name))
    assert (alone["replicas"], many["replicas"]) == (1, 2)
    expected, found = alone["training"][kind], many["training"][kind]
    np.testing.assert_allclose(found["weights"], expected["weights"], atol=1e-5)
    for key, values in expected["history"].items():
        assert found["history"][key] == pytest.approx(values, abs=1e-5), key
    predictions = [each["training"]["predictions"] for each in (many, alone)]
    np.testing.assert_allclose(*predictions, atol=1e-4)


@pytest.mark.parametrize("name", ["workers", "devices"])
def test_the_run_directory_has_the_values_of_the_whole_job_once(folder, name):
    for file, keys in (("steps", ["loss", "lr"]), ("metrics", ["loss", "loss_max", "val_loss"])):
        alone, many = (read_rows(folder / f"{n}_stock/{file}.jsonl") for n in ("alone", name))
        assert [row["step"] for row in many] == [row["step"] for row in alone]
        for key in keys:
            expected = [row.get(key) for row in alone]
            assert [row.get(key) for row in many] == pytest.approx(expected, abs=1e-5)
    assert len(list((folder / f"{name}_stock/checkpoints").iterdir())) == 3
    assert len(offline_runs(folder)) == 1


@pytest.mark.parametrize("kind", ["stock", "scaled", "manual"])
@pytest.mark.parametrize("name", ["workers", "devices"])
def test_gradient_norms_are_those_of_the_whole_batch(folder, name, kind):
    for file, steps in (("steps", set(range(1, 11))), ("layers", {4, 8})):
        alone, many = (read_rows(folder / f"{n}_{kind}/{file}.jsonl") for n in ("alone", name))
        assert {row["step"] for row in many if row["grad_norm"]} == steps
        for row, expected in zip(many, alone, strict=True):
            assert row == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["workers", "devices"])
def test_validation_inside_epochs_and_afterwards_is_as_in_one_process(folder, name):
    rows = read_rows(folder / f"{name}_stock/validation.jsonl")
    alone = read_json(folder / "alone_0.json")["training"]["validated"]
    assert list(alone) == ["3", "8", "10"]  # Executions end there.
    assert {str(r["step"]): r["metrics"]["loss"] for r in rows} == pytest.approx(alone, abs=1e-5)
    validated = read_json(folder / f"{name}_0.json")["training"]["validated"]
    assert validated == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("rank", [0, 1])
def test_each_key_is_combined_in_its_own_way(folder, rank):
    found = read_json(folder / f"workers_{rank}.json")["combining"]

    def column(key):
        return [row[key] for row in found["rows"]]

    # The labels are 0 to 30, eight to an execution. Of the last seven, worker 1 has three.
    assert column("loss") == column("queued") == pytest.approx([3.5, 11.5, 19.5, 27])
    assert (column("step"), column("epoch")) == ([2, 4, 6, 8], [0.25, 0.5, 0.75, 1])
    assert column("mine") == pytest.approx([5, 5, 5, 30 / 7])
    assert (column("only"), column("cache_memory_mb"), column("lr")) == (
        [4] * 4,
        [6] * 4,
        [0.5] * 4,
    )
    assert found["history"]["loss"] == found["history"]["queued"] == pytest.approx([15])
    assert found["sums"][2] == 1  # By then no key is new.
    assert found["new_threads"] < 100  # With TensorFlow's own timeout, each sum leaves one.
    assert found["rows"][-1]["slowest_worker"] == 1
    assert found["rows"][-1]["worker_lag_seconds"] > 0


def test_one_workers_reason_to_stop_stops_all_at_one_step(folder):
    chief, other = (read_json(folder / f"workers_{rank}.json")["stopping"] for rank in (0, 1))
    assert chief == other
    assert chief == {
        "early": [2, None],
        "signal": [3, 143],
        "resumed": [3, None],
        "diverged": [3, 5],
    }
    assert [row["step"] for row in read_rows(folder / "signal/steps.jsonl")] == list(range(1, 13))
    assert read_json(folder / "diverged/summary.json")["status"] == "diverged"


@pytest.mark.parametrize("name", ["workers", "devices"])
def test_a_bad_batch_is_skipped_as_in_one_process(folder, name):
    alone, many = (read_json(folder / f"{each}_0.json")["skipping"] for each in ("alone", name))
    np.testing.assert_allclose(many, alone, atol=1e-4, equal_nan=False)
    (incident,) = read_rows(folder / f"{name}_skip/incidents.jsonl")
    saved = np.load(folder / f"{name}_skip" / incident["batch"])["x"]
    assert (incident["step"], saved.shape, np.isnan(saved).sum()) == (14, (8, 4), 1)
