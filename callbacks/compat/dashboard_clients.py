"""The private names of W&B's and MLflow's clients. Neither package is imported here."""

from __future__ import annotations

import sys
from typing import Any


def active_mlflow_experiment() -> str | None:
    """Return the id that `mlflow.set_experiment` has set."""
    return getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_experiment_id", None)


def file_of(wandb_media: Any) -> str | None:
    """Return the path of the file that an object such as `wandb.Audio` has written."""
    return getattr(wandb_media, "_path", None)


def caption_of(wandb_media: Any) -> str | None:
    return getattr(wandb_media, "_caption", None)
