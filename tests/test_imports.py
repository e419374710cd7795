"""The rules of docs/architecture.md on who may import whom."""

import ast
import graphlib
import sys
from importlib.util import resolve_name

import pytest

from tests.support.processes import ROOT, run_python

# From the top down. A part imports only from the rows below its own.
ORDER = {
    "callbacks": [
        "validation_list",
        "factory",
        "run",
        "adjust dashboards measure outfeed sinks spikes validation",
        "scores",
        "checkpoint",
        "callback",
        "loop",
        "recording",
        "backends",
        "compat",
        "buckets",
        "storage",
        "core",
    ],
    "training": [
        "__main__",
        "cli",
        "search",
        "api",
        "run",
        "config",
        "compression explaining reporting distributed",
        "runs serving",
        "evaluation",
        "loop",
        "models",
        "data optimizers",
        "compat fields",
        "process",
    ],
}
ORBAX_FORMAT = "orbax_format.py"  # It is imported only where that format is used.
FRAMEWORKS = {"keras", "tensorflow", "jax", "torch", "popdist"}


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


def inner_imports(package):
    """Yields the file and the imported name, both as the parts of a path inside the package."""
    for path, name, _ in imports(package):
        if name.startswith(f"fitrig.{package}.") and path.parts[1] != "__init__.py":
            yield path.with_suffix("").parts[1:], tuple(name.split(".")[2:])


@pytest.mark.parametrize("package", ORDER)
def test_each_part_imports_only_from_the_parts_below_it(package):
    level = {part: number for number, row in enumerate(ORDER[package]) for part in row.split()}
    parts = {path.relative_to(ROOT / package).parts[0] for path in (ROOT / package).rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {*level, "__init__"}
    found = [(user, name) for user, name in inner_imports(package) if user[0] != name[0]]
    assert [(user, name) for user, name in found if level[user[0]] >= level[name[0]]] == []


@pytest.mark.parametrize("package", ORDER)
def test_no_folder_is_in_an_import_circle_with_its_subfolders(package):
    graph = graphlib.TopologicalSorter()
    for user, name in inner_imports(package):
        folder = name[:2] if ROOT.joinpath(package, *name[:2]).is_dir() else name[:1]
        if len(user) > 1 and user[:-1] != folder:
            graph.add(user[:-1], folder)
    assert len(list(graph.static_order())) > len(ORDER[package])  # A circle raises CycleError.


@pytest.mark.parametrize("package", ORDER)
def test_no_file_is_in_an_import_circle(package):
    """Imports inside functions, and those for types alone, count too."""
    graph = graphlib.TopologicalSorter()
    for user, name in inner_imports(package):
        is_a_module = ROOT.joinpath(package, *name).with_suffix(".py").exists()
        imported = name if is_a_module else name[:-1]
        graph.add(user, imported)
    assert len(list(graph.static_order())) > 100  # A circle raises CycleError.


def test_the_library_never_imports_the_harness():
    assert [p for p, name, _ in imports("callbacks") if name.startswith("fitrig.training")] == []


def test_the_harness_imports_no_callback_of_a_family_but_by_its_public_name():
    """So it cannot search a list for one, or put one in another place."""
    families = {"adjust", "dashboards", "measure", "outfeed", "sinks", "validation"}
    used = (name.split(".") for _, name, _ in imports("training"))
    found = {name[-1] for name in used if name[1:2] == ["callbacks"] and name[2] in families}
    assert found == {"wandb_runs", "results_in", "sync"}


def test_only_backends_compat_and_recording_import_a_framework():
    found = {p for p, name, _ in imports("callbacks") if name.split(".")[0] in FRAMEWORKS}
    folders = {path.parts[1] for path in found if path.name != ORBAX_FORMAT}
    assert folders == {"backends", "compat", "recording"}


def test_the_library_needs_only_keras_numpy_h5py_and_psutil():
    at_top = [(path, name) for path, name, is_at_top in imports("callbacks") if is_at_top]
    loaded = {name.split(".")[0] for path, name in at_top if path.name != ORBAX_FORMAT}
    assert loaded - sys.stdlib_module_names - FRAMEWORKS == {"fitrig", "h5py", "numpy", "psutil"}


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
        "import sys, fitrig.callbacks, fitrig.training.cli.main, fitrig.training.cli.commands\n"
        "import fitrig.training.run.starting, fitrig.training.search.command\n"
        "from fitrig.training import Experiment, export, find_checkpoint, load_predictor\n"
        f"Experiment('text'); print(sorted(sys.modules.keys() & {FRAMEWORKS}))"
    )
    assert result.stdout == "[]\n", result.stderr
