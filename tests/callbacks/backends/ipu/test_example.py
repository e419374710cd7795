import math
import re
import sys
from pathlib import Path

import pytest

from tests.support.ipu_models import poplar_stack_only
from tests.support.processes import ROOT, run

pytestmark = poplar_stack_only

EXAMPLE = str(ROOT / "examples" / "ipu_resnet.py")
SMALL = "--epochs 2 --steps-per-epoch 8 --steps-per-execution 4 --validation-steps 4 --width 4"
WITH_DOUBLES = (
    "import runpy, sys; from tests.support import poplar; poplar.install(replicas=2); "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


def rows_with(key, output):
    lines = re.findall(r"^batch (\d+): (.*)$", output, re.MULTILINE)
    rows = [{"batch": n, **dict(re.findall(r"([\w %]+): ([^ ,]+)[^,]*,? ?", x))} for n, x in lines]
    return [{name: float(value) for name, value in row.items()} for row in rows if key in row]


@pytest.mark.parametrize("sdk", [False, True], ids=["stock", "doubles"])
def test_it_trains_saves_and_sweeps(sdk):
    start = ["-c", WITH_DOUBLES, EXAMPLE, "--replicas", "2"] if sdk else [EXAMPLE]
    result = run([sys.executable, *start, *SMALL.split(), "--target-accuracy", "0.5"])
    assert result.returncode == 0, result.stderr
    assert ("There is no Poplar SDK" in result.stderr) != sdk
    assert "The data is synthetic" in result.stderr
    assert "Layers in each stage: [10, 20]" in result.stderr

    trained = rows_with("training_accuracy", result.stderr)
    assert [(row["batch"], row["epoch"]) for row in trained] == [
        (4 * n, n / 2) for n in range(1, 5)
    ]
    assert trained[-1]["loss"] < trained[0]["loss"]
    assert {row["lr"] for row in trained} == {0.003}
    names = sorted(path.name for path in Path("checkpoints").iterdir())
    assert names == ["step_00000008_epoch_1.h5", "step_00000016_epoch_2.h5"]

    swept = rows_with("validation_accuracy", result.stderr)
    assert [(row["epoch"], "loss" in row) for row in swept] == [(1, False), (2, False)]
    shortfalls = [max(0.5 - row["validation_accuracy"] / 100, 0) for row in swept]
    best = max(math.exp(-0.5 * (s / 0.02) ** 2) / n for n, s in enumerate(shortfalls, start=1))
    reported = re.findall(r"^optimization_metric: (.*)$", result.stderr, re.MULTILINE)
    assert [float(value) for value in reported] == [pytest.approx(best, rel=1e-3)]


def test_a_misspelt_split_is_refused_with_near_names():
    result = run([sys.executable, EXAMPLE, *SMALL.split(), "--splits", "blok2_conv1"])
    assert result.returncode == 2
    assert "Near names: 'block2_conv1'" in result.stderr
    assert not Path("checkpoints").exists()
