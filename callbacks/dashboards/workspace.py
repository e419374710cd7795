"""A saved W&B workspace, with sections for training, validation, speed, incidents and layers."""

from __future__ import annotations

import importlib.util
import re
from typing import Mapping

from ..core.installation import needs_extra
from ..core.layer_stats import NORMS
from .feed import Feed
from .record import DashboardRecord

_NAME = "fitrig"
_SPEED = re.compile(
    "throughput|tokens(_per_second)?|flops_per_second|mfu|.*_memory_mb|.*_share|worker_lag_seconds"
)
_LEFT_OUT = re.compile(
    "(val_|.*/)?(%CPU memory|Compilation Time|eta_seconds|slowest_worker)|steps/lr|incident/.*"
    "|layer_.*_norm/.*"
)


def require_workspaces() -> None:
    if importlib.util.find_spec("wandb_workspaces") is None:
        raise needs_extra("--dashboard", "wandb")


def sections_of(axes: Mapping[str, str]) -> dict[str, list[str]]:
    """Return each section's keys, with the losses first."""
    sections: dict[str, list[str]] = {
        "Training": [],
        "Validation": [],
        "Speed": [],
        "Incidents": [],
    }
    for key in sorted(axes, key=lambda key: (key != "steps/loss", not key.endswith("loss"), key)):
        if _LEFT_OUT.fullmatch(key):
            continue
        is_validation = axes[key] == "epoch" or key.startswith("val_")
        title = "Speed" if _SPEED.fullmatch(key) else "Validation" if is_validation else "Training"
        sections[title].append(key)
    sections["Incidents"] = ["incident/value", "incident/expected"]  # A later run may have some.
    return sections


def layer_charts_of(axes: Mapping[str, str]) -> dict[str, list[str]]:
    """Return a chart for each kind of norm, with a line for each group of layers."""
    charts = {kind: [key for key in axes if key.startswith(f"layer_{kind}/")] for kind in NORMS}
    return {f"{kind} by layer": keys for kind, keys in charts.items() if keys}


def save_workspace(record: DashboardRecord) -> str:
    """Save the workspace in the run's project, and return its URL. One that it has is replaced."""
    import wandb_workspaces.workspaces as workspaces
    from wandb_workspaces.reports.v2.interface import LinePlot

    feed, known = Feed(record.directory, "", {}, draws_steps=True), record.read()
    for _ in feed.batches({}, is_last=True):
        pass
    axes = feed.axes
    sections = [
        workspaces.Section(
            name=title,
            panels=[LinePlot(title=key, x=axes.get(key, "step"), y=[key]) for key in keys],
            is_open=True,
        )
        for title, keys in sections_of(axes).items()
    ]
    if charts := layer_charts_of(axes):
        panels = [
            LinePlot(title=title, x="step", y=[*ys], log_y=True) for title, ys in charts.items()
        ]
        sections.append(workspaces.Section(name="Layers", panels=[*panels], is_open=True))
    try:
        try:
            workspace = workspaces.Workspace.from_url(known["workspace"])
            workspace.sections = sections
        except (KeyError, ValueError):  # There is none yet, or it has been deleted.
            workspace = workspaces.Workspace(**known["wandb"], name=_NAME, sections=sections)
        url = str(workspace.save().url)
    except Exception as error:  # The client's errors have no common base.
        raise OSError(f"The workspace could not be saved: {error}") from error
    record.update(workspace=url)
    return url
