"""Scripts in the shapes that people publish end as on stock Keras, stopped or not."""

import os
import re
import signal
import zlib
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks.compat.version import BACKEND
from tests.support.any_script import run_script
from tests.support.files import read_json
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

# Those libraries are in the environment that has TensorFlow too.
MARKS = {
    "hugging_face_stream": [pytest.mark.tf_data],
    "keras_hub_classifier": [pytest.mark.transfer],
}
NOT_EXACT = {"gan_with_tf_random": "draws from `tf.random` (RandomStandardNormal)"}


def scripts():
    for path in sorted((ROOT / "tests/scripts").glob("*.py")):
        backends = re.search("Back ends: (.*)", path.read_text())[1].split()
        if backends == ["all"] or BACKEND in backends:
            yield pytest.param(path, id=path.stem, marks=MARKS.get(path.stem, ()))


def finished(script, folder, line):
    code, printed, outcome = run_script(script, folder, line)
    assert code == 0, printed
    return outcome, [each for each in re.findall("fitrig: (.*)", printed) if "at step" not in each]


def summaries(folder):
    return [read_json(path) for path in Path(folder).glob("runs/*/summary.json")]


@pytest.mark.parametrize("script", scripts())
def test_stock_and_with_the_line_and_resumed_in_a_new_process(script):
    def assert_same(outcome, expected, tolerance):
        assert outcome["weights"] == expected["weights"]
        pairs = zip(outcome["histories"], expected["histories"], stock["histories"], strict=True)
        for one, other, keys in pairs:
            for key in keys:
                np.testing.assert_allclose(one[key], other[key], rtol=tolerance)

    stock, _ = finished(script, "stock", line=False)
    assert stock["weights"]
    unbroken, warned = finished(script, "unbroken", line=True)
    # TensorFlow may add up a loss in another order once fitrig reads it too.
    assert_same(unbroken, stock, tolerance=2e-7 * (BACKEND == "tensorflow"))
    assert [NOT_EXACT[script.stem] in e for e in warned] == [True] * (script.stem in NOT_EXACT)

    # Each script meets one of the signals on this back end, and with `EVERY_CASE=1` both.
    numbers = [signal.SIGTERM, signal.SIGKILL]
    if not os.environ.get("EVERY_CASE"):
        del numbers[zlib.crc32(f"{script.stem} {BACKEND}".encode()) % 2]
    step = sum(each["steps"] for each in summaries("unbroken")) * 3 // 5 + 1
    for number in numbers:
        code, printed, _ = run_script(script, number.name, True, (number, step))
        assert code in (-number, 128 + number), printed
        resumed, warnings = finished(script, number.name, line=True)
        assert any(each["resumes"] for each in summaries(number.name)), warnings
        if script.stem not in NOT_EXACT:
            assert warnings == []
            assert_same(resumed, unbroken, tolerance=0)
