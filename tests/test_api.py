"""The public surface, which every later version must keep.

A line of api.txt may gain optional arguments or choices, and lines may be added. None may go.
To write the file anew: `python -m tests.test_api`.
"""

import dataclasses
from pathlib import Path

import typer

from docs.make_api_reference import EXTENSION, NOT_MADE_BY_USERS, arguments, public_members
from docs.make_config_reference import tables
from fitrig import callbacks, training
from fitrig.callbacks.core.settings import RunSettings
from fitrig.training.cli.main import app
from fitrig.training.config.loading import recipes
from fitrig.training.search.parameters import Parameter
from fitrig.training.search.sweep_file import Hyperband, Metric, SweepFile
from fitrig.training.serving.formats import FORMATS

PINNED = Path(__file__).with_name("api.txt")


def signature_of(kind, member):
    value = getattr(kind, member)
    return arguments(value) if callable(value) else ""


def names():
    for package in (callbacks, training):
        for name in package.__all__:
            export, full = getattr(package, name), f"{package.__name__}.{name}"
            if dataclasses.is_dataclass(export):
                yield from (f"{full}.{field}" for field in public_members(export))
                continue
            if name not in EXTENSION:
                yield full + ("" if name in NOT_MADE_BY_USERS else arguments(export))
            yield from (f"{full}.{e}{signature_of(export, e)}" for e in public_members(export))


def keys():
    fields = dataclasses.fields(RunSettings)
    yield from (
        f"hyperparams {name}"
        for name in {"wandb_params", "mlflow_params", *(f.name for f in fields)}
    )
    for section, kinds, rows in tables():
        place = f"config {section or 'top'}{f' [{kinds}]' if kinds else ''}"
        yield place
        for key in rows:
            yield f"{place} {key.name} = {key.default} {'|'.join(key.choices)}".rstrip()
    for part in (SweepFile, Metric, Hyperband, Parameter):
        yield f"sweep {part.__name__}: {' '.join(part.model_fields)}"


def commands():
    top = typer.main.get_command(app)
    for name, command in {"": top, **top.commands}.items():
        for each in command.params:
            is_flag = each.param_type_name == "option"
            yield f"fitrig {name} {'/'.join(each.opts) if is_flag else each.name.upper()}"
    yield from (f"recipe {name}" for name in recipes())
    yield from (f"format {name}" for name in FORMATS)


def surface():
    return sorted({*names(), *keys(), *commands()})


def test_the_surface_is_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


def test_each_export_has_a_docstring_and_can_be_completed():
    for package in (callbacks, training):
        assert set(package.__all__) <= set(dir(package))
        assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
