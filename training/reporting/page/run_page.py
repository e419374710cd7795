"""The page of one run, and of several side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ....callbacks.core.differences import differences, flattened
from ...runs.formats import DOT, counted, figure, metric, moment, setting, shortened
from ...runs.listing import Entry
from ...runs.values import numbers_in, section
from .charts import color_of
from .curves import learning_rate_card, loss_card, machine_cards, other_cards
from .families import without_shared_history
from .headlines import ranking_table, run_notices, run_tiles, runs_table
from .incidents import incidents_card
from .layers import layer_cards
from .markup import (
    Document,
    Html,
    badge,
    card,
    document,
    header,
    joined,
    pairs,
    part,
    swatch,
    table,
    tag,
)
from .media import media_cards
from .runs import Run
from .time_spent import time_card
from .validation import checkpoints_card, validation_parts

_IN_THE_SUBTITLE = {
    "model.name": "{}",
    "data.name": "on {}",
    "optimizer.name": "with {}",
    "batch_size": "in batches of {}",
}
_UNREADABLE = "config.yml is missing or cannot be read"


def run_page(run: Run) -> Document:
    config = run.config or {}
    words = (form.format(setting(config, k)) for k, form in _IN_THE_SUBTITLE.items() if k in config)
    subtitle = shortened(" ".join(words), 200) if "model.name" in config else ""
    return document(
        run.name,
        header(run.name, subtitle, badge(run.status)),
        *run_notices(run),
        run_tiles(run),
        *_charts([run]),
        part("Images, tables and histograms", *media_cards(run)),
        part(
            "Details",
            checkpoints_card(run),
            _settings_card("Config", config, _UNREADABLE if run.config is None else ""),
            tag(
                "div",
                _test_card(run),
                _resumes_card([run]),
                _settings_card("Environment", _environment(run)),
                class_="stack half",
            ),
        ),
    )


def comparison_page(runs: Sequence[Run], ranking: Sequence[Entry] = ()) -> Document:
    """Return the page of several runs. A folder has a `ranking` of all, and the best are drawn."""
    title = counted(len(ranking or runs), "run")
    unread = ", ".join(run.name for run in runs if run.config is None)
    read = [(index, run, run.config) for index, run in enumerate(runs) if run.config is not None]
    configs = [config for _, _, config in read]
    differing = _differing(configs)
    first = configs[0] if configs else {}
    shared = {key: first[key] for key in first if key not in (*differing, "run_dir")}
    rows = [(key, *(setting(config, key) for config in configs)) for key in differing]
    names = [joined([swatch(color_of(index)), run.name]) for index, run, _ in read]
    notes = ("" if rows else "nothing", f"{_UNREADABLE} in {unread}" if unread else "")
    differences_card = card(
        "What differs between the configs",
        table(("key", *names), rows) if rows else None,
        note=DOT.join(filter(None, notes)),
        size="whole",
    )
    return document(
        title,
        header(title, shortened(", ".join(run.name for run in runs), 200)),
        tag(
            "div",
            ranking_table(ranking, runs) if ranking else None,
            runs_table(runs),
            None if ranking else differences_card,
            class_="cards",
        ),
        tag("div", legend(runs), *_charts(runs)),
        part("Details", _settings_card("What the configs share", shared), _resumes_card(runs)),
    )


def legend(runs: Sequence[Run]) -> Html:
    """Return a button for each run, which page.js makes hide it in every chart."""
    buttons = (
        tag("button", swatch(color_of(at)), run.name, data_run=str(at), aria_pressed="true")
        for at, run in enumerate(runs)
    )
    return tag("nav", *buttons, class_="legend", aria_label="Show or hide a run")


def _charts(whole_runs: Sequence[Run]) -> list[Html | None]:
    runs = without_shared_history(whole_runs)
    return [
        part("Training", loss_card(runs), learning_rate_card(runs), incidents_card(runs)),
        *validation_parts(runs),
        part("Layers", *layer_cards(whole_runs)),
        part("Speed and memory", *machine_cards(runs), time_card(whole_runs)),
        part("Also logged in training", *other_cards(runs)),
    ]


def _differing(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for other in configs[1:] for key in differences(configs[0], other))
    # A NaN differs from itself, though not in its text.
    return [k for k in keys if k != "run_dir" and len({repr(c.get(k)) for c in configs}) > 1]


def _settings_card(title: str, settings: Mapping[str, Any], note: str = "") -> Html | None:
    if not (settings or note):
        return None
    rows = [(key, setting(settings, key)) for key in settings]
    return card(title, pairs(rows), note=note, size="half")


def _environment(run: Run) -> dict[str, Any]:
    return dict(flattened({**section(run.summary, "versions"), **section(run.summary, "hardware")}))


def _test_card(run: Run) -> Html | None:
    values = numbers_in(section(run.summary, "test"))
    return _settings_card("Test set", {name: metric(name, value) for name, value in values.items()})


def _resumes_card(runs: Sequence[Run]) -> Html | None:
    start = 1 if len(runs) == 1 else 0
    rows = [(run.name, figure(r.step), moment(r.time))[start:] for run in runs for r in run.resumes]
    shown = table(("run", "from step", "when")[start:], rows)
    return card("Resumes", shown, size="half") if rows else None
