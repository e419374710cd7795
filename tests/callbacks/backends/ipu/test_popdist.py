import json
import math
import socket
import subprocess
import sys
import types

import pytest

from fitrig.callbacks.backends.clusters import popdist_cluster
from tests.support.ipu_models import poplar_stack_only
from tests.support.models import tensorflow_only
from tests.support.processes import environment

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("popdist")]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """What each of two real processes saw, and the folder in which they ran."""
    folder, processes = tmp_path_factory.mktemp("poprun"), []
    try:
        for rank, end in enumerate(socket.socketpair()):
            with end:
                module = "tests.support.popdist_instance"
                command = [sys.executable, "-m", module, str(rank), str(end.fileno())]
                options = {"cwd": folder, "env": environment(), "pass_fds": [end.fileno()]}
                processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, **options))
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs], folder


def column(rows, key):
    return [row[key] for row in rows if key in row]


def test_there_is_no_cluster_outside_poprun(monkeypatch):
    assert popdist_cluster() is None
    assert "popdist" not in sys.modules
    popdist = types.ModuleType("popdist")
    popdist.getNumInstances = lambda: 1
    monkeypatch.setitem(sys.modules, "popdist", popdist)
    assert popdist_cluster() is None


@tensorflow_only
def test_sums_have_all_of_float64_through_an_all_reduce_of_float32(job):
    for rank, seen in enumerate(job[0]):
        assert seen["cluster"] == [rank, 2, False, True]
        assert seen["sum"][:4] == [2**40 + 1, 0.1 + 0.2, 2e300, math.inf]
        assert math.isnan(seen["sum"][4])
        assert seen["broadcast"] == "from 1"


@tensorflow_only
def test_every_instance_logs_the_means_of_the_whole_job(job):
    for seen in job[0]:
        rows = seen["stock"]["rows"]
        assert column(rows, "loss") == [(1 + 3 + 11 + 13) / 4, (5 + 7 + 15 + 17) / 4]
        assert (column(rows, "step"), column(rows, "lr")) == ([2, 4], [0.5, 0.5])
        assert seen["stock"]["history"] == [9]
        assert column(seen["stock"]["tested"], "loss") == [(1 + 1 + 1 + 9) / 4]


@tensorflow_only
def test_one_instance_can_save_alone(job):
    names = sorted(path.name[:13] for path in (job[1] / "checkpoints").iterdir())
    assert names == ["step_00000002", "step_00000004"]


@poplar_stack_only
def test_queues_are_combined_over_replicas_and_instances_and_then_corrected(job):
    for seen in job[0]:
        assert column(seen["ipu"]["rows"], "loss") == [50 + 1.5, 50 + 5.5]
        assert column(seen["ipu"]["tested"], "loss") == [2 * (50 + 3.5)]
        assert column(seen["ipu"]["plain"], "loss") == [50 + 2, 50 + 6]
