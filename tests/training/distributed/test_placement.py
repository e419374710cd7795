import json

import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.distributed.placement import Placement, find_placement

CLUSTER = {"worker": ["b:1", "a:2"], "chief": ["a:1"]}
SLURM = {
    "SLURM_JOB_ID": "2",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NODELIST": "n[01-02]",
    "SLURM_STEP_TASKS_PER_NODE": "2,1",
}
NODES = ("n01:20128", "n01:20129", "n02:20128")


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
