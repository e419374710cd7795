"""Ending the trials that are doing worst, as W&B's hyperband does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, model_validator

from ..config.fields import Count, Number, Section


class Hyperband(Section):
    """The `early_terminate` section. An iteration is one validated checkpoint."""

    type: Literal["hyperband"]
    min_iter: Count | None = None
    max_iter: Count | None = None
    s: Count | None = None
    eta: Annotated[Number, Field(gt=1)] = 3
    strict: bool = False

    @model_validator(mode="after")
    def _has_brackets(self) -> Hyperband:
        if self.max_iter is None and self.min_iter is None:
            raise ValueError("needs min_iter, or max_iter and s")
        if self.max_iter is not None and self.s is None:
            raise ValueError("needs s, the number of brackets, beside max_iter")
        return self

    def is_bracket(self, iteration: int) -> bool:
        """Return whether trials are compared after this many iterations."""
        if self.max_iter is not None:
            return any(
                int(self.max_iter / self.eta ** (k + 1)) == iteration for k in range(self.s or 0)
            )
        bracket = float(self.min_iter or 1)
        while int(bracket) < iteration:
            bracket *= self.eta
        return int(bracket) == iteration

    def is_behind(self, cost: float, others: Sequence[float]) -> bool:
        """Return whether a trial falls outside the best 1 / eta of those that got as far."""
        ranked = sorted([cost, *others])
        return cost > ranked[int(len(ranked) / self.eta)]
