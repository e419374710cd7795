"""The `compression` section, in NNCF's convention: an entry for each `algorithm`."""

from __future__ import annotations

import bisect
import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from ...callbacks.core.errors import did_you_mean
from ...callbacks.core.progress import ceil_steps
from ..fields.sections import Count, Number, Positive, Section, Share, key_error, listed

_Epoch = Annotated[Number, Field(ge=0)]
_Switch = Annotated[
    bool, BeforeValidator(lambda v: {"enable": True, "disable": False}.get(str(v), v))
]
# A comma in one of these is part of a regular expression.
_Scopes = Annotated[
    list[str], BeforeValidator(lambda v: [v] if str(v).startswith("{re}") else listed(v))
]


class QuantizationParams(Section):
    num_init_samples: Count = 256
    """Samples to calibrate the ranges on."""
    overflow_fix: _Switch = True
    """Keep weights to 7 bits. With 8, sums overflow on x86 processors without VNNI."""


class SparsityParams(Section):
    schedule: Literal["polynomial", "exponential", "multistep"] = "polynomial"
    """How sparsity rises."""
    sparsity_init: Share = 0
    """The share of zeros at the start."""
    sparsity_target: Share = 0.5
    """The share of zeros in the end."""
    sparsity_target_epoch: _Epoch = 1
    """Epochs until the target is reached."""
    sparsity_freeze_epoch: _Epoch | None = None
    """Epochs until it stops rising."""
    power: Positive = 3
    """Of the polynomial: above 1, it rises fastest at first."""
    multistep_steps: Annotated[list[_Epoch], BeforeValidator(listed)] = Field(default_factory=list)
    """The epochs after which `multistep` takes its next level."""
    multistep_sparsity_levels: Annotated[list[Share], BeforeValidator(listed)] = Field(
        default_factory=list
    )
    """Its levels: one more than it has steps."""
    update_per_optimizer_step: bool = False
    """Prune within epochs too."""
    steps_between_updates: Count = 1
    """How often to prune within an epoch."""
    steps_per_epoch: Count | None = None
    """For data of unknown length."""
    weight_importance: Literal["normed_abs", "abs"] = "normed_abs"
    """A weight's size, over its layer's norm or by itself."""

    @model_validator(mode="after")
    def _only_rises(self) -> SparsityParams:
        steps, levels = self.multistep_steps, self.multistep_sparsity_levels
        if self.schedule != "multistep" and (steps or levels):
            raise key_error("schedule", "must be multistep for the multistep keys to count")
        if self.schedule == "multistep" and len(levels) != len(steps) + 1:
            raise key_error("multistep_sparsity_levels", "needs one more than multistep_steps has")
        if steps != sorted(steps) or levels != sorted(levels):
            raise key_error("multistep_steps", "and multistep_sparsity_levels must each rise")
        if self.sparsity_init > self.sparsity_target:
            raise key_error("sparsity_init", "is above sparsity_target")
        if self.steps_between_updates > 1 and not self.update_per_optimizer_step:
            raise key_error("steps_between_updates", "needs update_per_optimizer_step")
        return self

    def level_at(self, epochs: float) -> float:
        """Return the share of zeros that is due after this many epochs."""
        epochs = min(epochs, self._last_rise)
        if self.schedule == "multistep":
            return self.multistep_sparsity_levels[bisect.bisect_right(self.multistep_steps, epochs)]
        first, last = self.sparsity_init, self.sparsity_target
        left = 1 - epochs / self.sparsity_target_epoch if self.sparsity_target_epoch else 0
        if self.schedule == "exponential":
            return float(1 - (1 - last) * ((1 - first) / (1 - last)) ** left)
        return float(last - (last - first) * left**self.power)

    def last_update(self, steps_per_epoch: int) -> int:
        """Return the number of steps after which the masks are final."""
        whole, part = divmod(self._last_rise, 1)
        every = self.steps_between_updates if self.update_per_optimizer_step else steps_per_epoch
        within = math.ceil(ceil_steps(part * steps_per_epoch) / every) * every
        return int(whole) * steps_per_epoch + min(within, steps_per_epoch)

    @property
    def _last_rise(self) -> float:
        is_stepped = self.schedule == "multistep"
        end = max(self.multistep_steps, default=0) if is_stepped else self.sparsity_target_epoch
        return end if self.sparsity_freeze_epoch is None else min(end, self.sparsity_freeze_epoch)


class Entry(Section):
    algorithm: str
    """`quantization` or `magnitude_sparsity`."""
    ignored_scopes: _Scopes = Field(default_factory=list)
    """Layers to spare: names, patterns, or `{re}` and a regex."""


class Quantization(Entry):
    params: QuantizationParams = Field(default_factory=QuantizationParams)


class Sparsity(Entry):
    params: SparsityParams = Field(default_factory=SparsityParams)

    @model_validator(mode="before")
    @classmethod
    def _with_init_among_params(cls, value: Any) -> Any:
        """Move `sparsity_init` into `params`.

        NNCF has `sparsity_init` beside `params`.
        """
        if not isinstance(value, dict) or "sparsity_init" not in value:
            return value
        entry = dict(value)
        entry["params"] = {"sparsity_init": entry.pop("sparsity_init"), **entry.get("params", {})}
        return entry


class CompressionConfig(Section):
    """The entries by their algorithm. It is written, and written back, as an entry or a list."""

    quantization: Quantization | None = None
    magnitude_sparsity: Sparsity | None = None

    def __bool__(self) -> bool:
        return bool(self.quantization or self.magnitude_sparsity)

    @model_serializer
    def _as_written(self) -> Any:
        entries = [
            each.model_dump() for each in (self.magnitude_sparsity, self.quantization) if each
        ]
        return entries[0] if len(entries) == 1 else entries


def compression_section(value: Any) -> CompressionConfig:
    if isinstance(value, CompressionConfig):
        return value
    kinds, entries = {"quantization": Quantization, "magnitude_sparsity": Sparsity}, {}
    for entry in [] if value is None else value if isinstance(value, list | tuple) else [value]:
        if not isinstance(entry, dict) or "algorithm" not in entry:
            raise ValueError(f"must be entries such as {{algorithm: quantization}}, not {entry!r}")
        name = str(entry["algorithm"])
        if name not in kinds:
            hint = did_you_mean(name, kinds)
            raise key_error("algorithm", f"is {name!r}, which is none of {', '.join(kinds)}.{hint}")
        if name in entries:
            raise key_error("algorithm", f"is {name} in two entries")
        entries[name] = kinds[name].model_validate(entry)  # type: ignore[attr-defined]
    return CompressionConfig(**entries)
