import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.distributed.placement import Placement, find_placement
from fitrig.training.distributed.slurm import expand_hosts
from tests.support.network import loopback_only
from tests.support.processes import environment

CLUSTER = {"worker": ["b:1", "a:2"], "chief": ["a:1"]}
SLURM = {
    "SLURM_JOB_ID": "2",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NODELIST": "n[01-02]",
    "SLURM_STEP_TASKS_PER_NODE": "2,1",
}
NODES = ("n01:24736", "n01:24737", "n02:24736")  # 20,000 + 2 * 37 * 64


def tf_config(kind="worker", index=1, **jobs):
    task = {"type": kind, "index": index}
    return {"TF_CONFIG": json.dumps({"cluster": {**CLUSTER, **jobs}, "task": task})}


@pytest.fixture
def place(monkeypatch):
    def find(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return find_placement()

    return find


@pytest.mark.parametrize(
    ("variables", "expected", "neighbours"),
    [
        ({}, Placement(), [0]),
        ({"TF_CONFIG": "{}"}, Placement(), [0]),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, Placement(), [0]),  # A batch script.
        (tf_config(), Placement(("a:1", "b:1", "a:2"), 2), [0, 2]),
        ({**SLURM, "SLURM_PROCID": "2", "PMI_SIZE": "3"}, Placement(NODES, 2), [2]),
        (
            {**SLURM, "SLURM_PROCID": "1", "SLURMD_NODENAME": "n02", "SLURM_LOCALID": "0"},
            Placement(NODES, 2),
            [2],
        ),
    ],
)
def test_places(place, variables, expected, neighbours):
    found = place(variables)
    assert (found, found.neighbours) == (expected, neighbours)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TF_CONFIG": "{'cluster'"}, "Cannot read TF_CONFIG"),
        (tf_config(index=5), "Cannot read TF_CONFIG"),
        (tf_config(ps=["c:1"]), "has the job 'ps'"),
        (tf_config(chief=["a:2"]), "a host:port of its own"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, "Slurm's variables"),
    ],
)
def test_mistakes(place, variables, message):
    with pytest.raises(BadInputError, match=message):
        place(variables)


def test_host_lists_keep_slurms_order():
    assert expand_hosts("r[1-2]n[01-02]") == ["r1n01", "r1n02", "r2n01", "r2n02"]
    assert expand_hosts("z,n[9-10,012]-ib,a1") == ["z", "n9-ib", "n10-ib", "n012-ib", "a1"]


def test_two_steps_of_a_job_have_other_ports(place):
    steps = [place({**SLURM, "SLURM_PROCID": "0", "SLURM_STEP_ID": step}) for step in "01"]
    assert not set(steps[0].addresses) & set(steps[1].addresses)


@pytest.mark.parametrize(
    ("variables", "seen", "threads", "gpus"),
    [
        ({}, 8, 4, [4, 5, 6, 7]),
        ({"SLURM_CPUS_PER_TASK": "8", "SLURM_GPUS_PER_TASK": "a100:8"}, 8, 8, [*range(8)]),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_GPUS_PER_TASK": "4"}, 8, 4, [4, 5, 6, 7]),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_GPUS_ON_NODE": "8"}, 4, 4, [0, 1, 2, 3]),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_GPUS_ON_NODE": "8"}, 8, 4, [4, 5, 6, 7]),
    ],
)
def test_what_srun_has_bound_is_not_divided_again(
    place, monkeypatch, variables, seen, threads, gpus
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(seen)))
    second_of_two = place({**SLURM, "SLURM_PROCID": "1", **variables})
    assert (second_of_two.threads, second_of_two.own_gpus([*range(seen)])) == (threads, gpus)


@pytest.mark.slow
def test_mpiexec_inside_a_step_of_srun_gives_each_its_own_rank():
    script = (
        "from fitrig.training.distributed.placement import find_placement; import pathlib; "
        "pathlib.Path(f'rank_{find_placement().rank}').touch()"
    )
    step = {**SLURM, "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    launcher = [Path(sys.executable).with_name("mpiexec"), "-launcher", "fork", "-n", "2"]
    command = [*loopback_only(), *launcher, sys.executable, "-c", script]
    subprocess.run(command, env={**environment(), **step}, check=True, timeout=120)
    assert sorted(path.name for path in Path().glob("rank_*")) == ["rank_0", "rank_1"]
