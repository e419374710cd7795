"""The figures at the top of the page: tiles for one run, and a table for several."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...runs.formats import (
    ABSENT,
    DOT,
    counted,
    duration,
    figure,
    listed_setting,
    metric,
    progress,
)
from ...runs.listing import Entry
from ...runs.values import finite, numbers_in, section
from .charts import color_of
from .curves import first_not_finite
from .markup import Html, badge, card, joined, notice, swatch, table, tag, tile, tiles
from .runs import Run
from .time_spent import mean_throughput
from .validation import place_of

_MOST_HYPERPARAMS = 12


def run_tiles(run: Run) -> Html:
    return tiles(*_tiles(run))


def run_notices(run: Run) -> Iterator[Html]:
    """Yield what a reader must know before trusting the figures."""
    step = figure(run.steps)
    if run.status == "diverged":
        first = finite(run.summary.get("diverged_at")) or first_not_finite(run)
        when = f"by step {step}" if first is None else f"at step {figure(first)}"
        yield notice(f"This run diverged {when}.", grave=True)
    elif run.status == "failed":
        yield notice(f"This run failed after {counted(run.steps, 'step')}.", grave=True)
    elif run.status == "killed":
        yield notice(f"This run was killed: its logs end at step {step}, and nothing trains it.")
    elif run.status == "interrupted":
        yield notice(f"This run was interrupted at step {step}.")
    elif run.status == "running":
        yield notice(f"This run is still going. The page shows it as it was at step {step}.")
    if parent := section(run.summary, "parent"):
        at = figure(finite(parent.get("step")))
        yield notice(
            f"This run is a fork of {parent.get('run')}, whose first {at} steps it shares."
        )
    findings = run.summary.get("layer_findings")
    for each in findings if isinstance(findings, list) else ():
        if isinstance(each, dict):
            yield notice(f"By step {figure(finite(each.get('step')))}, {each.get('text')}")
    if reason := run.summary.get("stopped_early"):
        yield notice(f"Stopped early: {str(reason).rstrip('.')}.")
    if not (run.per_step or run.windows or run.evaluations):
        yield notice("Nothing has been logged.")


def runs_table(runs: Sequence[Run]) -> Html:
    columns: dict[str, list[str]] = {}
    for index, run in enumerate(runs):
        for heading, text in _cells(run).items():
            columns.setdefault(heading, [ABSENT] * len(runs))[index] = text
    results_first = sorted(columns, key=lambda heading: not heading.startswith(("best", "test")))
    headings = [heading for heading in results_first if set(columns[heading]) != {ABSENT}]
    rows = [
        (
            joined([swatch(color_of(index)), run.name]),
            badge(run.status),
            *(columns[heading][index] for heading in headings),
        )
        for index, run in enumerate(runs)
    ]
    shown = table(("run", "status", *headings), rows, numeric=range(2, len(headings) + 2))
    return card("Results", shown, size="whole")


def ranking_table(ranking: Sequence[Entry], drawn: Sequence[Run]) -> Html:
    """Return a line for each run of a folder, the best first."""
    keys = list(dict.fromkeys(key for entry in ranking for key in entry["hyperparams"]))
    keys = keys[:_MOST_HYPERPARAMS]
    swatches = {run.directory.name: swatch(color_of(at)) for at, run in enumerate(drawn)}
    rows = [
        (
            ABSENT if entry["best"] is None else str(at + 1),
            joined([swatches.get(entry["run"]), entry["run"]]),
            badge(entry["status"]),
            ""
            if entry["best"] is None
            else f"{entry['metric']} {metric(entry['metric'], entry['best'])}",
            progress(entry),
            entry["parent"] or "",
            *(listed_setting(entry, key) for key in keys),
        )
        for at, entry in enumerate(ranking)
    ]
    shown = table(("rank", "run", "status", "best", "progress", "parent", *keys), rows, numeric=[0])
    note = f"{len(drawn)} of them are drawn below" if len(drawn) < len(ranking) else ""
    return card("Ranking", tag("div", shown, class_="lines"), note=note, size="whole")


def _tiles(run: Run) -> Iterator[Html]:
    key, target = run.criterion.key, run.criterion.target
    if run.best is not None:
        mean = f"mean of {run.best.averaged} to " if run.best.averaged else ""
        yield tile(f"Best {key}", metric(key, run.best.values.get(key)), mean + place_of(run.best))
    if (test := _test(run)) is not None:
        which = "best" if section(run.summary, "best") else "last"
        yield tile(f"Test {test[0]}", metric(*test), f"of the {which} checkpoint")
    if target is not None:
        steps, seconds = (finite(run.summary.get(f"{k}_to_target")) for k in ("steps", "time"))
        details = (
            None if steps is None else counted(steps, "step"),
            None if seconds is None else duration(seconds),
        )
        label = f"Epochs to {metric(key, target)}"
        yield tile(label, _epochs_to_target(run), DOT.join(filter(None, details)))
    if (loss := _last_loss(run)) is not None:
        yield tile("Last loss", figure(loss[0]), loss[1])
    epoch = _last_epoch(run)
    details = (
        None if epoch is None else counted(epoch, "epoch"),
        counted(len(run.resumes), "resume") if run.resumes else None,
    )
    yield tile("Steps", figure(run.steps), DOT.join(filter(None, details)))
    if run.seconds is not None:
        more = run.validation_seconds
        detail = f"and {duration(more)} to validate" if more else ""
        yield tile("Training time", duration(run.seconds), detail)
    if (throughput := mean_throughput(run.windows)) is not None:
        yield tile("Throughput", figure(throughput), "samples a second")


def _cells(run: Run) -> dict[str, str]:
    key, cells = run.criterion.key, {}
    if run.best is not None:
        cells[f"best {key}"] = metric(key, run.best.values.get(key))
    if (test := _test(run)) is not None:
        cells[f"test {test[0]}"] = metric(*test)
    loss = _last_loss(run)
    return cells | {
        "epochs to target": ABSENT if run.criterion.target is None else _epochs_to_target(run),
        "time to target": duration(finite(run.summary.get("time_to_target"))),
        "last loss": figure(None if loss is None else loss[0]),
        "steps": figure(run.steps),
        "training time": duration(run.seconds),
        "samples/s": figure(mean_throughput(run.windows)),
        "resumes": figure(len(run.resumes) or None),
    }


def _test(run: Run) -> tuple[str, float] | None:
    values = numbers_in(section(run.summary, "test"))
    name = run.criterion.metric
    return (name, values[name]) if name in values else next(iter(values.items()), None)


def _epochs_to_target(run: Run) -> str:
    epoch = finite(run.summary.get("epoch_to_target"))
    if epoch is not None:
        return figure(epoch)
    if finite(run.summary.get("steps_to_target")) is not None or not run.evaluations:
        return ABSENT  # Reached at an unknown epoch, or never put to the test.
    return "not yet" if run.status == "running" else "not reached"


def _last_loss(run: Run) -> tuple[float, str] | None:
    window, step = run.windows.get("loss"), run.per_step.get("loss")
    if step is not None and (window is None or first_not_finite(run) is not None):
        return float(step.values[-1]), f"at step {figure(step.steps[-1])}"
    return None if window is None else (float(window.values[-1]), "the window's mean")


def _last_epoch(run: Run) -> float | None:
    """Return the epoch of the last step, if a row tells it."""
    epochs = run.series("epoch")
    return finite(float(epochs.values[-1])) if epochs and epochs.steps[-1] == run.steps else None
