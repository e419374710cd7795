"""Whatever relies on Keras's insides is in a `compat` folder, and is named in a test."""

import ast
import re
from collections import defaultdict

import pytest

from tests.callbacks.compat.test_private_names import OPTIONAL, TABLE
from tests.support.processes import run_python
from tests.test_imports import imports, nodes

# Private names of Python's, TensorFlow's and PyTorch's, in the files that deal with those directly.
OUTSIDE_COMPAT = {
    "callbacks/backends/clusters.py": {"_num_workers"},
    "callbacks/backends/tensorflow.py": {"_id_in_cluster", "_num_workers", "_numpy", "_replica_id"},
    "callbacks/backends/torch_cluster.py": {"_get_default_store"},
    "callbacks/buckets/bucket.py": {"_find"},
    "callbacks/run/watchdog.py": {"_exit"},
    "callbacks/core/signals.py": {"_exit"},
    "callbacks/recording/tapes_tensorflow.py": {"_value_specs"},
    "training/distributed/joining.py": {"_exit"},
    "training/distributed/strategies.py": {"_initialized"},
}
LOOKS_AT_FRAMES = {"_current_frames", "_getframe", "f_back", "f_locals", "currentframe"}


def foreign_private_names():
    """Returns, by file, the private attributes that it uses of objects from other files."""
    used, own = defaultdict(set), defaultdict(lambda: {"_asdict", "_fields", "_replace"})
    for path, node, _ in nodes("callbacks", "training"):
        if isinstance(node, ast.FunctionDef):
            own[path].add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            own[path].add(node.target.id)
        elif isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "super()")
            (own if is_own else used)[path].add(node.attr)
        elif isinstance(node, ast.Call) and re.search(r"(attr|\.set)$", ast.unparse(node.func)):
            used[path] |= {each.value for each in node.args if isinstance(each, ast.Constant)}
        elif isinstance(node, ast.Constant) and "compat" in path.parts:
            used[path].add(node.value)
    is_private = re.compile(r"_(?!fitrig)[a-z]\w+").fullmatch
    found = {p: {n for n in names - own[p] if is_private(str(n))} for p, names in used.items()}
    return {str(path): names for path, names in found.items() if names}


def test_only_compat_uses_private_attributes():
    found = {path: n for path, n in foreign_private_names().items() if "/compat/" not in path}
    assert found == OUTSIDE_COMPAT


def test_only_compat_imports_from_keras_src_or_looks_at_frames():
    packages = ("callbacks", "training")
    found = {path for path, name, _ in imports(*packages) if name.startswith("keras.src")}
    found |= {p for p, node, _ in nodes(*packages) if getattr(node, "attr", 0) in LOOKS_AT_FRAMES}
    assert {path.parts[:2] for path in found} == {(package, "compat") for package in packages}


def test_each_private_name_in_compat_is_in_the_table():
    listed = " ".join([*(names for *_, names in TABLE), *OPTIONAL.values()]).split()
    used = {n for p, names in foreign_private_names().items() if "/compat/" in p for n in names}
    assert used - LOOKS_AT_FRAMES - set(listed) == set()


@pytest.mark.slow
def test_training_on_one_device_leaves_the_class_keras_model_as_it_is():
    result = run_python(
        "import keras, fitrig.training\n"
        "before = dict(vars(keras.Model))\n"
        "fitrig.training.make_strategy()\n"
        "fitrig.training.Experiment('digits', epochs=1).train()\n"
        "print([name for name in vars(keras.Model) if name not in before])"
    )
    assert result.stdout.endswith("\n[]\n"), result.stderr
