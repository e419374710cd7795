"""`fitrig export`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rich import box
from rich.table import Table

from ...callbacks.core.errors import BadInputError
from ..reporting.closing import print_labelled
from ..reporting.terminal import open_console
from ..serving import exporting
from .flags import split_arguments, the_only

_ROWS: dict[str, Callable[[dict[str, float]], str]] = {
    "validation accuracy": lambda figures: f"{figures['accuracy']:.2%}",
    "size": lambda figures: f"{figures['bytes'] / 1e6:,.3f} MB",
    "latency of one sample": lambda figures: f"{figures['latency_ms']:,.3f} ms",
}


def export(arguments: Sequence[str], format: str | None, **options: Any) -> None:
    plain, flags = split_arguments(arguments)
    run = the_only(plain, "run directory")
    if run is None:
        raise BadInputError("Name a run directory, as in `fitrig export runs/mine --format onnx`.")
    result = exporting.export(run, format, **{**dict(flags), **options})
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in ("original", result.path.name):
        table.add_column(heading, justify="right")
    for name, shown in _ROWS.items():
        table.add_row(name, shown(result.original), shown(result.exported))
    console = open_console()
    console.print(table, soft_wrap=False)
    print_labelled(console, {"Checkpoint": result.checkpoint.name, "Export": result.path})
