"""The rules of docs/architecture.md on who may import whom."""

import ast
import sys
from importlib.util import resolve_name

import pytest

from tests.support.processes import ROOT, run_python

FAMILIES = ("adjust", "checkpoint", "measure", "outfeed", "sinks", "validation")
FRAMEWORKS = {"keras", "tensorflow", "jax", "torch", "popdist"}
# What a family may have beside `core` and `runtime`.
EXCEPTIONS = {"validation": ("checkpoint.format", "checkpoint.names")}


def nodes(*folders):
    for path in sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            yield path.relative_to(ROOT), node, node in tree.body


def imports(*folders):
    """Yields each import's file, its full name, and whether it runs when the file is loaded."""
    for path, node, is_at_top in nodes(*folders):
        if isinstance(node, ast.Import):
            yield from ((path, alias.name, is_at_top) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(("fitrig", *path.parent.parts))
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((path, f"{module}.{alias.name}", is_at_top) for alias in node.names)


@pytest.mark.parametrize("part", ["core", "runtime", *FAMILIES])
def test_the_parts_of_the_library_share_through_core_and_runtime(part):
    allowed = [part, "core", *["runtime"] * (part != "core"), *EXCEPTIONS.get(part, ())]
    prefixes = tuple(f"fitrig.callbacks.{name}." for name in allowed)
    own = [(p, name) for p, name, _ in imports(f"callbacks/{part}") if name.startswith("fitrig")]
    assert own
    assert [(path, name) for path, name in own if not name.startswith(prefixes)] == []


def test_every_part_of_the_library_has_its_rule():
    parts = {path.parent.name for path in (ROOT / "callbacks").glob("*/__init__.py")}
    assert parts == {"core", "runtime", *FAMILIES}


def test_the_library_never_imports_the_harness_nor_the_harness_its_command_line():
    assert [p for p, name, _ in imports("callbacks") if name.startswith("fitrig.training")] == []
    users = {p.parts[1] for p, n, _ in imports("training") if n.startswith("fitrig.training.cli")}
    assert users == {"__main__.py", "cli", "search"}  # A trial is a command line.


def test_only_runtime_imports_a_framework():
    found = {p.parts[1] for p, name, _ in imports("callbacks") if name.split(".")[0] in FRAMEWORKS}
    assert found == {"runtime"}


def test_only_runtime_touches_the_private_attributes_of_keras():
    def is_private_to_keras(node):
        is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_")
        owner = ast.unparse(node.value).rpartition(".")[2] if is_private else None
        return owner in ("model", "optimizer", "layer", "metric", "keras") and node.attr[1] != "_"

    assert {p.parts[1] for p, n, _ in nodes("callbacks") if is_private_to_keras(n)} == {"runtime"}


def test_the_library_needs_only_keras_numpy_h5py_and_psutil():
    loaded = {
        name.split(".")[0]
        for path, name, is_at_top in imports("callbacks")
        if is_at_top and not (path.parts[1] == "runtime" and name.split(".")[0] in FRAMEWORKS)
    }
    assert loaded - sys.stdlib_module_names == {"fitrig", "h5py", "numpy", "psutil"}


def test_imports_inside_the_project_are_relative():
    found = ((path, node) for path, node, _ in nodes("callbacks", "training"))
    statements = [
        (p, ast.unparse(n)) for p, n in found if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    assert [path for path, text in statements if text.split()[1].startswith("fitrig")] == []


def test_no_export_has_the_name_of_a_submodule():
    from fitrig import callbacks, training

    for package, folder in ((callbacks, "callbacks"), (training, "training")):
        assert not {path.stem for path in (ROOT / folder).iterdir()} & set(package.__all__)


def test_configs_reports_and_predictors_load_no_framework():
    result = run_python(
        "import sys, fitrig.callbacks, fitrig.training.cli.main, fitrig.training.cli.train\n"
        "import fitrig.training.search.command, fitrig.training.reporting.page.report\n"
        "from fitrig.training import Experiment, export, find_checkpoint, load_predictor\n"
        f"Experiment('text'); print(sorted(sys.modules.keys() & {FRAMEWORKS}))"
    )
    assert result.stdout == "[]\n", result.stderr
