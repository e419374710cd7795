import json
import math
from pathlib import Path

import numpy as np
import yaml

from fitrig.callbacks.storage import json_files
from fitrig.callbacks.storage.yaml_text import to_yaml


def test_json_is_strict():
    value = [math.nan, np.float32("inf"), {"a": -math.inf}, np.arange(2), Path("p")]
    expected = ["NaN", "Infinity", {"a": "-Infinity"}, [0, 1], "p"]
    assert json.loads(json_files.dumps(value)) == expected


def test_yaml_reads_back_as_it_was():
    config = {
        "rate": 1e-7,
        "texts": ["no", "1e3", "a: b", "# c", "é\n\x85😀", "", "null"],
        "nested": {"empty": {}, "none": None, "on": True, "list": [{"a": 1}], "far": math.inf},
    }
    assert yaml.safe_load(to_yaml(config)) == config
