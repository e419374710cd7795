import re

import keras
import numpy as np

from tests.support.files import read_rows
from tests.support.processes import ROOT


def test_the_example_on_the_first_screen():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    exec(example, {"model": model, "x": np.ones((320, 2)), "y": np.ones(320)})
    assert [row["step"] for row in read_rows("runs/first/steps.jsonl")] == list(range(1, 28))
