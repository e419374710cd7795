"""`fitrig sweep`, from the file to the leaderboard."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from ...callbacks.core.installation import needs_extra
from ...callbacks.core.output import tolerating_lost_output
from ...callbacks.core.secrets import without_secrets
from ..process.exits import FAILED
from ..process.terminal import open_console
from ..reporting.closing import print_labelled
from ..reporting.page.report import write_report
from .folder import SweepFolder, best_of
from .plan import Plan, load_plan

if TYPE_CHECKING:
    from .study import Trial

_LEADERS_SHOWN = 20


@tolerating_lost_output()
def run_sweep(source: str, count: int | None, jobs: int, storage: str | None) -> None:
    plan = load_plan(source)
    if importlib.util.find_spec("optuna") is None:
        raise needs_extra("fitrig sweep", "sweep")
    from .runner import Runner
    from .study import Study

    folder, console, count = SweepFolder(plan, storage), open_console(), plan.trial_count(count)
    study = None if storage is None else Study(plan, storage)  # A wrong URL leaves nothing behind.
    folder.create()
    study = study or Study(plan, folder.database_url)
    if not study.trials():
        folder.refuse_leftovers()
    console.print(
        f"Sweeping {count} trial{'s' * (count != 1)} ({plan.file.method}) to {plan.objective.goal} "
        f"{plan.objective.name}, in {folder.path}"
    )
    try:
        Runner(plan, study, folder, jobs).run(count, lambda t: console.print(_line(plan, t)))
    finally:
        trials = study.trials()
        folder.record(trials)
        _print_leaderboard(console, plan, folder, trials)
    if trials and all(trial.state == "failed" for trial in trials):
        sys.exit(FAILED)


def _line(plan: Plan, trial: Trial) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in _varied(plan, trial).items())
    result = without_secrets(trial.error, also_those_in=trial.parameters)
    result = result or f"{plan.objective.name} {_shown(trial.value)}"
    return f"Trial {trial.number} {trial.state} ({settings}): {result}"


def _print_leaderboard(
    console: Console, plan: Plan, folder: SweepFolder, trials: Sequence[Trial]
) -> None:
    if not trials:
        return
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("trial", plan.objective.name, "state", *_varied(plan, trials[0])):
        table.add_column(heading, justify="right", overflow="fold")
    best = best_of(trials)
    for trial in trials[:_LEADERS_SHOWN]:
        cells = (trial.number, _shown(trial.value), trial.state, *_varied(plan, trial).values())
        table.add_row(*map(str, cells), style="bold green" if trial is best else None)
    console.print(table, soft_wrap=False)
    lines: dict[str, Any] = {"Best trial": f"none has a value of {plan.objective.name}"}
    if best is not None:
        lines = {"Best trial": folder.run_of(best.number).name, "Best config": folder.best_config}
    write_report([folder.path])
    print_labelled(console, {**lines, "Report": folder.path / "report.html"})


def _varied(plan: Plan, trial: Trial) -> dict[str, Any]:
    parameters, shown = plan.file.parameters, without_secrets(trial.parameters)
    return {key: shown[key] for key in parameters if parameters[key].distribution != "constant"}


def _shown(value: float | None) -> str:
    return "none" if value is None else f"{value:.5g}"
