"""Which of a run's data sets a sweep is on, and which earlier scores it may use.

Ids cannot always tell: the same samples may come as arrays or as a stream, and code can change
unseen. A checkpoint's score then tells, which is why the caller is asked to compare rows.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from ..core.datasets import TEST, VALIDATION, check_name, differ, is_exact
from ..core.errors import BadInputError
from ..core.messages import console, show
from ..storage.run_directory import RunDirectory
from .ledger import Group, Ledger, Scoring, ValidationRow
from .results import digest, is_replaced
from .selection import Selection, selection_in

# Another batch size or another processor rounds the sums of float32 in another way.
_TOLERANCE = 1e-4
_UNNAMED = "data_"

# Returns a few rows of a group that the caller can compare with new evaluations.
FindRows = Callable[[Group], Sequence[ValidationRow]]


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments `name` and `select` of a sweep."""

    name: str | None = None
    select: bool | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            check_name(self.name, "name")
        if self.select not in (None, True, False):
            raise BadInputError(f"select must be True, False or None, not {self.select!r}.")
        if self.select and self.name == TEST:
            raise _test_never_selects()


class Candidate(NamedTuple):
    """One of the run's data sets, which may be the data of a sweep.

    Attributes:
        dataset: Its name.
        rows: The data is the same if the scores of these rows come out the same.
        is_likely: Whether the ids are the same. That decides if there are no rows to compare.
    """

    dataset: str
    rows: Sequence[ValidationRow]
    is_likely: bool


class DataSets:
    """The data sets that a run's checkpoints have been scored on, as they stand now."""

    def __init__(self, directory: RunDirectory, ledger: Ledger) -> None:
        self._directory, self._ledger = directory, ledger
        self._summary = directory.surviving_summary() or {}
        self.selection: Selection | None = selection_in(self._summary, ledger)

    def candidates(self, request: Request, data: str, find_rows: FindRows) -> list[Candidate]:
        """Return the sets that the data may be, the likeliest first.

        For a sweep that has a name, it matters only whether the data is that of the selection.
        """
        selected = [self.selection.dataset] if self.selection else []
        names = dict.fromkeys([*selected, *(e.scoring.dataset for e in self._ledger.groups())])
        asked = names if request.name is None else [n for n in selected if n == request.name]
        found = (each for name in asked for each in self._candidate(name, data, find_rows))
        return sorted(found, key=lambda each: not each.is_likely)

    def place(
        self, request: Request, data: str, same: str | None, is_unknown: bool = False
    ) -> tuple[str, bool]:
        """Return the name of a sweep's data set, and whether that set picks the best checkpoint.

        Args:
            request: What the user has asked for.
            data: The data's id.
            same: The candidate that has proved to be the same data, if any has.
            is_unknown: Whether there was a candidate that could not be compared.
        """
        selected = self.selection and self.selection.dataset
        if same is None and self.selection and self.selection.sweep:
            # Other weights have been saved under the same names, as a loop over folds does.
            selected = None if is_replaced(self._directory, self._summary.get("best")) else selected
        name = request.name or same
        if request.select and name == TEST:
            raise _test_never_selects()
        if request.name and name == selected and not (same or is_unknown or request.select):
            raise BadInputError(
                f"{name!r} picks the best checkpoint of {self._directory.name}, and its scores "
                "there are not those of this data. Give the data another name, or pass "
                "select=True to have it take that set's place."
            )
        is_free = selected is None and name != TEST and request.select is not False
        if is_free and request.name is None and (name is None or name.startswith(_UNNAMED)):
            name = VALIDATION
        if name is None:
            name = self._new_name(data)
            self._explain(name, selected, request)
        selects = is_free or name == selected if request.select is None else request.select
        return name, selects

    def earlier_sweep(self, dataset: str, settings: str) -> Group | None:
        """Return the latest sweep with these settings, or else one that has recorded none."""
        sweeps = [each for each in self._ledger.groups(dataset) if each.scoring.sweep]
        alike = (e for e in sweeps if settings in (e.scoring.settings, e.scoring.sweep))
        return next(alike, None) or next((e for e in sweeps if not e.scoring.settings), None)

    def scoring(self, dataset: str, data: str, settings: str, is_same: bool | None) -> Scoring:
        """Return what a sweep's rows are filed under. It shares that with `earlier_sweep` or not.

        Args:
            is_same: Whether a row of that sweep has come out the same; None if none could be tried.
        """
        earlier, groups = self.earlier_sweep(dataset, settings), self._ledger.groups(dataset)
        is_alike = earlier and settings in (earlier.scoring.settings, earlier.scoring.sweep)
        if earlier is not None and (is_same or (is_same is None and is_alike)):
            return Scoring(dataset, data, earlier.scoring.sweep, settings)
        sweep = digest(settings, str(len(groups))) if is_alike else settings
        return Scoring(dataset, data, sweep, settings)

    def _candidate(self, name: str, data: str, find_rows: FindRows) -> Iterator[Candidate]:
        groups, selection = self._ledger.groups(name), self.selection
        present = selection.data if selection and selection.dataset == name else None
        present = present or (groups[0].scoring.data if groups else None)
        groups = [each for each in groups if not differ(each.scoring.data, present)]
        is_likely = data in (present, *(each.scoring.data for each in groups))
        if is_exact(data) and is_likely:
            yield Candidate(name, [], True)
        elif not (is_exact(data) and differ(data, present)):
            yield Candidate(name, next(filter(None, map(find_rows, groups)), []), is_likely)

    def _new_name(self, data: str) -> str:
        name = _UNNAMED + digest(data)[:6]
        taken = {each.scoring.dataset for each in self._ledger.groups()}
        numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
        return next(each for each in (name, *numbered) if each not in taken)

    def _explain(self, name: str, selected: str | None, request: Request) -> None:
        if selected is not None and request.select is None:
            show(
                console,
                f"This is not the data of {selected!r}, which picks the best checkpoint of "
                f"{self._directory.name}. Its scores are kept apart, as {name!r}. Pass name= to "
                "name it, or select=True to have it pick the best.",
            )


def identify(
    candidates: Sequence[Candidate], metrics_of: Callable[[ValidationRow], Mapping[str, Any] | None]
) -> tuple[str | None, bool]:
    """Return the `same` and the `is_unknown` of `DataSets.place`.

    Args:
        metrics_of: Returns what a row's checkpoint scores on the data; None if it cannot be loaded.
    """
    is_unknown = False

    def agrees(row: ValidationRow) -> bool | None:
        new = metrics_of(row) or {}
        shared = row["metrics"].keys() & new
        # Metrics other than the loss may have been given other settings.
        return (
            come_out_the_same(row["metrics"], new, shared & {"loss"} or shared) if shared else None
        )

    for dataset, rows, is_likely in candidates:
        verdict = None
        for row in rows:
            if verdict is not False and (found := agrees(row)) is not None:
                verdict = found
        if is_likely if verdict is None else verdict:
            return dataset, False
        is_unknown |= verdict is None
    return None, is_unknown


def come_out_the_same(old: Mapping[str, Any], new: Mapping[str, Any], keys: Any = None) -> bool:
    """Return whether two sets of scores agree: in some keys, or else in all that either has."""
    return all(_is_close(old.get(key), new.get(key)) for key in keys or {*old, *new})


def _is_close(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_close, old, new))
    try:
        old, new = float(old), float(new)  # Strict JSON spells "NaN" out.
    except (TypeError, ValueError):
        return False
    are_nan = math.isnan(old) and math.isnan(new)
    return are_nan or math.isclose(old, new, rel_tol=_TOLERANCE, abs_tol=1e-7)


def _test_never_selects() -> BadInputError:
    return BadInputError(
        "This is the run's test set, and a test set never picks the best checkpoint. Leave out "
        "select=True, or give the data another name."
    )
