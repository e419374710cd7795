"""The folder of one sweep. docs/sweeps.md describes its files."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.secrets import without_secrets
from ...callbacks.storage import json_files
from ...callbacks.storage.files import write_text
from ...callbacks.storage.run_directory import RunDirectory
from ...callbacks.storage.yaml_text import to_yaml
from .plan import Plan

if TYPE_CHECKING:
    from .study import Trial

FORMAT_VERSION = 1


class SweepFolder:
    """A sweep's folder. Its trials are ordinary runs beside it."""

    def __init__(self, plan: Plan, storage: str | None) -> None:
        self._plan = plan
        # Each database numbers its own trials.
        mark = (
            ""
            if storage is None
            else f"-{zlib.crc32(without_secrets(storage).encode()) % 16**4:04x}"
        )
        self.path = Path("runs") / f"{plan.name}{mark}"
        self.best_config = self.path / "best.yml"
        self.database_url = f"sqlite:///{self.path.as_posix()}/study.db"

    def create(self) -> None:
        try:
            (self.path / "logs").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInputError(f"Cannot write to {self.path}: {error.strerror}.") from None

    def refuse_leftovers(self) -> None:
        """Raise if an earlier study's trials are here, since a new study would resume them."""
        for trial in sorted(self.path.parent.glob(f"{self.path.name}_trial_*")):
            raise BadInputError(
                f"{trial} is from a sweep whose database has gone. Move its trials away, or give "
                "this sweep another name."
            )

    def run_of(self, number: int) -> RunDirectory:
        return RunDirectory(f"{self.path}_trial_{number:03d}")

    def log_of(self, number: int) -> Path:
        return self.path / "logs" / f"trial_{number:03d}.log"

    def last_words(self, number: int) -> str:
        lines = self.log_of(number).read_text("utf-8", errors="replace").strip().splitlines()
        return lines[-1].removeprefix("fitrig: ").removeprefix("command line: ") if lines else ""

    def record(self, trials: Sequence[Trial]) -> None:
        """Write sweep.json and the best config, from trials that are sorted best first."""
        plan = self._plan
        record = {
            "format_version": FORMAT_VERSION,
            "name": plan.name,
            "method": plan.file.method,
            "objective": plan.objective._asdict(),
            "trials": [
                {**dataclasses.asdict(t), "run_dir": f"../{self.run_of(t.number).path.name}"}
                for t in trials
            ],
        }
        write_text(self.path / "sweep.json", json_files.dumps(record, indent=2) + "\n")
        if (best := best_of(trials)) is not None:
            write_text(self.best_config, to_yaml(without_secrets(plan.settings(best.parameters))))


def best_of(trials: Sequence[Trial]) -> Trial | None:
    return next((t for t in trials if t.value is not None and t.state != "diverged"), None)
