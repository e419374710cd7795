"""The page of a sweep."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from ....callbacks.core.errors import BadInputError
from ....callbacks.core.run_directory import RunDirectory
from .curves import loss_card
from .document import document, header
from .formats import ABSENT, DOT, brief_setting, figure, metric, setting, shortened
from .markup import Html, badge, card, notice, pairs, part, table, tag, tile, tiles
from .run_page import legend
from .runs import Run, read_run
from .sweep_charts import parameter_card, progress_card
from .sweeps import Sweep, Trial
from .validation import validation_cards

_BEST_FEW = 5
_MOST_PARAMETER_CHARTS = 24


def sweep_page(sweep: Sweep, page_folder: Path) -> str:
    """Return the page, whose links to the trials' own reports start from `page_folder`."""
    goal = "maximize" if sweep.maximize else "minimize"
    runs = _best_runs(sweep)
    curves = (loss_card(runs, "half"), *validation_cards(runs, 1, "half")) if runs else ()
    return document(
        sweep.name,
        header(sweep.name, f"{sweep.method} search to {goal} {sweep.objective}"),
        None if sweep.scored else notice(f"No trial has a value of {sweep.objective}."),
        _tiles(sweep),
        part("Search", progress_card(sweep), _best_card(sweep)),
        part(
            f"{sweep.objective} against each parameter",
            *(parameter_card(sweep, key) for key in sweep.varied[:_MOST_PARAMETER_CHARTS]),
        ),
        part("Trials", _leaderboard(sweep, page_folder)),
        part("Curves of the best trials", legend(runs), *curves) if any(curves) else None,
    )


def _tiles(sweep: Sweep) -> Html:
    best = [
        tile(f"Best {sweep.objective}", metric(sweep.objective, t.score), f"trial {t.number}")
        for t in sweep.scored[:1]
    ]
    states = Counter(trial.state for trial in sweep.trials)
    return tiles(
        *best,
        tile("Trials", figure(len(sweep.trials))),
        *(
            tile(state.capitalize(), figure(count), f"{count / len(sweep.trials):.0%} of trials")
            for state, count in states.most_common()
        ),
    )


def _best_card(sweep: Sweep) -> Html | None:
    if not sweep.scored:
        return None
    best = sweep.scored[0]
    rows = [(key, setting(best.parameters, key)) for key in best.parameters]
    return card("Best parameters", pairs(rows), note=f"trial {best.number}")


def _leaderboard(sweep: Sweep, page_folder: Path) -> Html | None:
    if not sweep.trials:
        return None
    ranks = {trial.number: str(rank) for rank, trial in enumerate(sweep.scored, 1)}
    has_errors = any(trial.error for trial in sweep.trials)
    rows = [
        (
            ranks.get(trial.number, ABSENT),
            _link(trial, page_folder),
            metric(sweep.objective, trial.value),
            badge(trial.state),
            *(shortened(brief_setting(trial.parameters, key), 80) for key in sweep.varied),
            *([trial.error or ""] if has_errors else []),
        )
        for trial in sweep.trials
    ]
    shown = table(
        ("rank", "trial", sweep.objective, "state", *sweep.varied, *["error"] * has_errors),
        rows,
        numeric=(0, 1, 2),
        best=sweep.trials.index(sweep.scored[0]) if sweep.scored else None,
    )
    notes = ["best first"]
    if any(trial.state == "stopped" for trial in sweep.trials):
        notes.append("stopped trials were ended early")
    return card("Leaderboard", shown, note=DOT.join(notes), size="whole")


def _link(trial: Trial, page_folder: Path) -> str:
    if trial.folder is not None and os.path.isfile(report := RunDirectory(trial.folder).report):
        with contextlib.suppress(ValueError):  # On Windows, another drive has no relative path.
            relative = Path(os.path.relpath(report.resolve(), page_folder.resolve())).as_posix()
            return tag("a", str(trial.number), href=quote(os.fsencode(relative)))
    return str(trial.number)


def _best_runs(sweep: Sweep) -> list[Run]:
    runs: list[Run] = []
    for trial in sweep.scored:
        if trial.folder is not None and len(runs) < _BEST_FEW:
            with contextlib.suppress(BadInputError):  # Another machine may have run it.
                runs.append(read_run(RunDirectory(trial.folder), f"trial {trial.number}"))
    return runs
