"""What a replay finds, and how that prints."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

_ROWS_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Replay:
    """One step of a run, trained again and explained. Print it for a summary.

    Attributes:
        step: The step.
        checkpoint: The name of the checkpoint from which training began; None for the first step.
        was_skipped: Whether the run left this batch out.
        batch: The step's batch as NumPy arrays: `x`, `y`, `sample_weight`, and `x/<name>` and so
            on for several inputs. Where the input tells, also the samples' `indices`.
        loss: The loss that the step has given now.
        logged_loss: The loss that the run recorded for it; None if it recorded none.
        reproduced: Whether the two agree to four digits; None if one is missing.
        sample_losses: Each sample's position in the batch and its loss, the worst first. It is
            empty for a model whose own `train_step` computes the loss.
        gradient_norms: The L2 norm of each layer's gradients, in the model's order.
        first_not_finite: The name of the first layer whose output is not finite. Failing that, the
            first that backpropagation gives such a gradient. Otherwise None.
        findings: What is not finite, in sentences: the batch, the weights, and that layer.
    """

    step: int
    checkpoint: str | None
    was_skipped: bool
    batch: dict[str, Any]
    loss: float | None
    logged_loss: float | None
    reproduced: bool | None
    sample_losses: list[tuple[int, float]]
    gradient_norms: dict[str, float]
    first_not_finite: str | None
    findings: list[str]

    def __repr__(self) -> str:
        what = "The batch skipped at step" if self.was_skipped else "Step"
        lines = [f"{what} {self.step:,}, replayed from {self.checkpoint or 'the first step'}", ""]
        lines += [self._verdict(), *(self.findings or ["All outputs and gradients are finite."])]
        indices = self.batch.get("indices", ())
        has_indices = len(indices) == len(self.sample_losses)
        worst = [
            (f"sample {at}" + (f" (index {indices[at]})" if has_indices else ""), loss)
            for at, loss in self.sample_losses
        ]
        largest = sorted(self.gradient_norms.items(), key=lambda pair: worst_first(pair[1]))
        lines += _table("Highest losses", "samples", worst)
        lines += _table("Largest gradient norms", "layers", largest)
        if "batch_index" in self.batch:
            lines += ["", f"It is the data set's batch {self.batch['batch_index']}."]
        return "\n".join(lines)

    def _verdict(self) -> str:
        loss = "The step logs no loss" if self.loss is None else f"The loss is {self.loss:.6g}"
        if self.reproduced is None:
            return f"{loss}. The run has recorded none to compare it with."
        if self.reproduced:
            return f"{loss}, as in the run. The same weights and batch give it again."
        return (
            f"{loss}, but was {self.logged_loss:.6g} in the run. If this is the run's model and "
            "data, the cause is the hardware or something unseeded, and not the data."
        )


def worst_first(value: float) -> float:
    """Return a key that sorts NaN first, and then the highest."""
    return -math.inf if math.isnan(value) else -value


def _table(title: str, noun: str, rows: list[tuple[str, float]]) -> list[str]:
    if not rows:
        return []
    shown, median = rows[:_ROWS_SHOWN], sum(rows[n // 2][1] for n in (len(rows) - 1, len(rows))) / 2
    width = max(len(name) for name, _ in shown)
    heading = f"{title}, of {len(rows):,} {noun} with a median of {median:.4g}"
    return ["", heading, *(f"  {name:<{width}}  {value:>10.4g}" for name, value in shown)]
