"""What a resume reads of a run: its newest checkpoint, and what each of its calls to `fit` left."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, Callable, Mapping

from ..checkpoint.callback_states import SavedCall, read_calls
from ..checkpoint.choice import Metadata, ResumePoint, choose_checkpoint, resume_points, unreadable
from ..checkpoint.format import (
    DamagedCheckpointError,
    Verified,
    read_metadata,
    step_in_name,
    verify,
)
from ..compat.version import IS_KERAS_2, KERAS_VERSION
from ..core.cluster import Cluster
from ..core.continuation import Description
from ..core.differences import flattened
from ..storage.checksums import FOLDER_SUFFIX, index_of, stored_checksum
from ..storage.files import read_if_present
from ..storage.json_files import parse_row
from ..storage.run_directory import RunDirectory
from .description import comparable_hyperparams, parts_of_identity
from .exactness import ExactnessCheck

# Earlier releases recorded a function or an object as text, with its address.
_OBJECT_AS_TEXT = re.compile(r" at 0x[0-9a-f]+|^<.*>$")


class SavedRun:
    """Reads each file once, however many calls to `fit` a resume skips.

    Args:
        verified: A checkpoint that has just been verified, and is not verified again.
        last_step: Checkpoints after this step are not considered.

    Attributes:
        is_whole: Whether the history log has all the rows that the newest checkpoint counts.
        has_another_model: Whether this process had given the run to another model before.
        loaded: The checkpoint whose weights stand in for those of the last call that was skipped.
        has_warned: Whether the user has been told of such weights.
        unread_input: A weak reference to the input of the last call that was skipped.
        check: Compares the steps that are trained again. They may belong to a later call.
    """

    def __init__(self, verified: Path | None, last_step: float = math.inf) -> None:
        self._last_step = last_step
        self.is_whole = True
        self.has_another_model = self.has_warned = False
        self.loaded: str | None = None
        self.unread_input: Callable[[], Any] | None = None
        self.check: ExactnessCheck | None = None
        self._trusted = verified
        self._verified: dict[tuple[str, str | None], Verified | None] = {}
        self._damaged: dict[Path, str] = {}
        self._choice: ResumePoint | None = None
        self._inside_epochs = True
        self._calls: dict[int, SavedCall] = {}
        self._read_until: tuple[int, int] | None = None
        self._names: dict[int, str] | None = None
        self._stand_in: tuple[int, str | None] = 0, None

    def begin_call(self, directory: RunDirectory, cluster: Cluster, inside_epochs: bool) -> None:
        """Serve a call. `inside_epochs` says whether its loop can begin inside an epoch."""
        self._directory, self._cluster = directory, cluster
        if inside_epochs != self._inside_epochs:
            self._inside_epochs, self._choice = inside_epochs, None

    @property
    def passed_over(self) -> dict[Path, str]:
        return {} if self._choice is None else self._choice.passed_over

    def newest(self) -> ResumePoint:
        """Return the checkpoint from which the run goes on. This is for the chief."""
        if self._choice is None:
            self._choice = choose_checkpoint(
                self._directory,
                _other_stack,
                inside_epochs=self._inside_epochs,
                before_step=self._last_step + 1,
                check=self._verify,
            )
        return self._choice

    def newest_for_all(self) -> str | None:
        """Return that checkpoint's name on every worker, now that no other trainer can add one."""

        def choose() -> str | None:
            self._choice = None
            return self._name_of(self.newest().checkpoint)

        name = self._cluster.from_chief(choose)
        while name is not None and self._is_damaged(self._directory.checkpoints / name):
            name = self._cluster.from_chief(choose)
        return name

    def last_call(self) -> int:
        """Return the number of the call to `fit` that saved the newest checkpoint, or 0."""
        metadata = self.newest().metadata
        return int(metadata.get("fit", 1)) if metadata else 0

    def limits(self) -> dict[str, Any]:
        """Return the newest checkpoint's fields that say how much of the history log counts."""
        metadata = self.newest().metadata
        return {"step": metadata.get("step", 0), "log_sizes": metadata.get("log_sizes", {})}

    def call(self, number: int, newest: Metadata | None = None) -> SavedCall:
        """Return what the history log holds of a call. Workers pass the chief's `limits`."""
        newest = newest or (self.limits() if self._choice else {"step": 0})
        until = newest["step"], newest.get("log_sizes", {}).get(self._directory.history.name, 0)
        if until != self._read_until:
            self._calls, self.is_whole = read_calls(self._directory.history, *until)
            self._read_until = until
        return self._calls.get(number) or SavedCall()

    def call_ends(self) -> dict[int, int]:
        return {number: call.step for number, call in self._calls.items()}

    def end_of_call(self, number: int) -> tuple[str | None, bool]:
        """Return a checkpoint for a call that had ended, and whether it is that call's last.

        Where the call's own is gone, it is the next that is left. A call with no step has none.
        """
        if not self.call(number).step and self._calls and self.is_whole:
            return None, False
        if self._stand_in[0] < number:
            self._stand_in = self._first_call_with_a_checkpoint(number)
        return self._stand_in[1], self._stand_in[0] == number

    def description_of(self, number: int, now: Description) -> Description:
        """Return a call's description or, for a run that has none, what the run does record."""
        described = self.call(number).description
        if described or number != self.last_call():
            return described
        metadata, summary = self.newest().metadata, self._directory.surviving_summary() or {}
        workers = metadata["arithmetic"].get("workers", now["call"]["workers"])
        described = {"call": {"workers": workers}}
        batching = metadata.get("loop") or summary.get("batching") or {}
        if metadata.get("loop") or batching.get("batch_size"):
            recorded = (
                parts_of_identity(batching)
                if metadata.get("loop")
                else {"batch_size": {"batch_size": batching["batch_size"]}}
            )
            recorded["data"] = dict(flattened({"data": recorded.get("data", {})}))
            described.update(
                {part: {**now[part], **recorded[part]} for part in recorded.keys() & now.keys()}
            )
        config = parse_row(read_if_present(self._directory.config_copy) or b"")
        if config is not None:
            described.update(_with_recorded_hyperparams(config, now))
        return described

    def _first_call_with_a_checkpoint(self, first: int) -> tuple[int, str | None]:
        if self._names is None:
            paths = resume_points(self._directory)
            self._names = {step_in_name(path) or 0: self._name_of(path) or "" for path in paths}
        for number in range(first, self.last_call()):
            name = self._names.get(self.call(number).step)
            if name is not None and self._is_usable(name):
                return number, name
        return self.last_call(), self._name_of(self.newest().checkpoint)

    def _name_of(self, path: Path | None) -> str | None:
        return None if path is None else path.relative_to(self._directory.checkpoints).as_posix()

    def _is_usable(self, name: str) -> bool:
        path = self._directory.checkpoints / name
        try:
            whole = self._verify(self._directory.fetch(path), slice(None))
        except (DamagedCheckpointError, FileNotFoundError):
            return False
        except OSError as error:
            raise unreadable(self._directory, path, error) from error
        return whole is not None and bool(whole.metadata["resumable"])

    def _verify(self, path: Path, share: slice | None = None) -> Verified | None:
        """Verify a checkpoint once. Of a folder, each worker reads a share of the files."""
        if path in self._damaged:
            raise DamagedCheckpointError(self._damaged[path])
        key = str(path), stored_checksum(path) if index_of(path).exists() else None
        if path == self._trusted:
            return Verified(key[1] or "", read_metadata(path) or {})
        if key not in self._verified:
            own = slice(self._cluster.rank, None, self._cluster.size)
            # Only the latest is kept, since each holds a checkpoint's metadata.
            whole, newest = verify(path, share or own), self._choice and self._choice.checkpoint
            self._verified = {k: v for k, v in self._verified.items() if k[0] == str(newest)}
            self._verified[key] = whole
        return self._verified[key]

    def _is_damaged(self, path: Path) -> bool:
        """Return whether another worker finds damage in its share of the chosen folder."""
        cluster, problem = self._cluster, ""
        if path.suffix != FOLDER_SUFFIX or cluster.size == 1:
            return False

        def check() -> None:
            nonlocal problem
            try:
                if not cluster.is_chief and path.exists():  # Else the restore says what is wrong.
                    self._verify(path)
            except DamagedCheckpointError as error:
                problem = str(error)

        cluster.on_all(check)
        problems = [each.decode() for each in cluster.gather(problem.encode()) if each]
        if problems:
            self._damaged[path] = problems[0]
        return bool(problems)


def _other_stack(metadata: Metadata) -> str | None:
    wrote = metadata["arithmetic"]["keras"]
    if wrote.startswith("2.") == IS_KERAS_2:
        return None
    return (
        f"Keras {wrote} wrote it, and keeps an optimizer's state in another way than Keras "
        f"{KERAS_VERSION} does. Resume it there"
    )


def _with_recorded_hyperparams(config: Mapping[str, Any], now: Description) -> Description:
    """Return the hyperparameters of a run that has no description, and a rate that they explain."""
    new = now["hyperparams"]
    old = comparable_hyperparams(config, None)
    for key, value in list(old.items()):
        is_object = isinstance(value, str) and (
            _OBJECT_AS_TEXT.search(value) or not isinstance(new.get(key, ""), str)
        )
        if is_object or (key not in new and "epochs" in key.lower()):
            del old[key]
            old.update({k: v for k, v in new.items() if f"{k}.".startswith(f"{key}.")})
    rates = {k: v for k, v in now["optimizer_settings"].items() if k.endswith(".learning_rate")}
    changed = [(old[key], new[key]) for key in old.keys() & new.keys() if old[key] != new[key]]
    earlier = {key: was for key, rate in rates.items() for was, value in changed if value == rate}
    return {"hyperparams": old, "optimizer_settings": {**now["optimizer_settings"], **earlier}}
