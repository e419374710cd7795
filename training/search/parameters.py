"""One parameter of a sweep file, and its distribution."""

from __future__ import annotations

import bisect
import itertools
import math
from statistics import NormalDist
from typing import Any

from pydantic import model_validator

from ...callbacks.core.errors import did_you_mean
from ..fields.sections import Number, Positive, Section, key_error, typed

# What each needs. Those that begin with `q_` are then rounded to a multiple of `q`.
_RANGE = ("min", "max")
_NEEDS = {
    "constant": (),
    "categorical": ("values",),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _RANGE,
    "inv_log_uniform": _RANGE,
    "inv_log_uniform_values": _RANGE,
    **{
        prefix + name: needs
        for name, needs in {
            "uniform": _RANGE,
            "log_uniform": _RANGE,
            "log_uniform_values": _RANGE,
            "normal": (),
            "log_normal": (),
            "beta": ("a", "b"),
        }.items()
        for prefix in ("", "q_")
    },
}
_EDGE = 1e-12  # The ends of a normal distribution are infinite.
_LARGEST_EXPONENT = 700


class Parameter(Section):
    distribution: str
    value: Any = None
    values: list[Any] = []  # noqa: RUF012
    probabilities: list[Number] = []  # noqa: RUF012
    min: Number = 0
    max: Number = 0
    q: Positive = 1
    mu: Number = 0
    sigma: Positive = 1
    a: Positive = 1
    b: Positive = 1

    @model_validator(mode="before")
    @classmethod
    def _with_a_distribution(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            raise ValueError(f"must be a section such as {{value: {keys}}} or {{values: [...]}}")
        if "distribution" in keys or keys.keys() - cls.model_fields.keys():
            return keys
        if "value" in keys:
            name = "constant"
        elif "values" in keys:
            name = "categorical"
        elif "min" in keys or "max" in keys:
            is_whole = all(type(typed(keys.get(bound), str)) is int for bound in _RANGE)
            name = "int_uniform" if is_whole else "uniform"
        else:
            raise ValueError("needs value, values, min and max, or a distribution")
        return {**keys, "distribution": name}

    @model_validator(mode="after")
    def _complete(self) -> Parameter:
        name = self.distribution
        if name not in _NEEDS:
            hint = did_you_mean(name, _NEEDS) or f" They are {', '.join(_NEEDS)}."
            raise key_error("distribution", f"is {name!r}, which is not known.{hint}")
        for key in ("value",) if name == "constant" else _NEEDS[name]:
            if key not in self.model_fields_set or (key == "values" and not self.values):
                raise ValueError(f"needs {key} for the distribution {name}")
        if self.min > self.max:
            raise key_error("min", f"is {self.min:g}, which is above max")
        if name.endswith("log_uniform_values") and self.min <= 0:
            raise key_error("min", f"must be above 0 for {name}")
        if name.endswith("log_uniform") and max(-self.min, self.max) > _LARGEST_EXPONENT:
            raise key_error("max", f"is an exponent in {name}. Use {name}_values")
        weights = self.probabilities
        if weights and (len(weights) != len(self.values) or min(weights) < 0):
            raise key_error("probabilities", "must have a number from 0 to 1 for each value")
        if weights and not math.isclose(sum(weights), 1, abs_tol=1e-3):
            raise key_error("probabilities", f"must add up to 1, not {sum(weights):g}")
        return self

    @property
    def choices(self) -> list[Any] | None:
        """Every value that it can take, for a grid; None if there is no end to them."""
        if self.distribution == "constant":
            return [self.value]
        if self.distribution == "int_uniform":
            return list(range(int(self.min), int(self.max) + 1))
        if self.distribution == "q_uniform":  # As at W&B: from min in steps of q, without max.
            count = max(math.ceil((self.max - self.min) / self.q), 1)
            points = [float(f"{self.min + step * self.q:.12g}") for step in range(count)]
            return points if self.min % 1 or self.q % 1 else list(map(int, points))
        return self.values or None

    def at(self, quantile: float) -> Any:
        """Return the value that has this share of the distribution below it."""
        quantile = min(max(quantile, _EDGE), 1 - _EDGE)
        if self.distribution == "constant":
            return self.value
        if self.distribution.startswith("categorical"):
            edges = list(itertools.accumulate(self.probabilities or [1] * len(self.values)))
            return self.values[bisect.bisect_right(edges, quantile * edges[-1])]
        if self.distribution == "int_uniform":
            return int(self.min) + math.floor(quantile * (int(self.max) - int(self.min) + 1))
        value = self._continuous(self.distribution.removeprefix("q_"), quantile)
        # Six digits are plenty, and keep flags and leaderboards readable.
        return self._rounded(value) if self.distribution[:2] == "q_" else float(f"{value:.6g}")

    def _continuous(self, name: str, quantile: float) -> float:
        if name == "beta":
            from scipy.special import betaincinv

            return float(betaincinv(self.a, self.b, quantile))
        if name.endswith("normal"):
            drawn = NormalDist(self.mu, self.sigma).inv_cdf(quantile)
            return drawn if name == "normal" else math.exp(min(drawn, _LARGEST_EXPONENT))
        low, high = self.min, self.max
        if name.endswith("_values"):
            low, high = math.log(low), math.log(high)
        elif name == "inv_log_uniform":  # Its bounds are those of log(1 / x).
            low, high = -high, -low
        drawn = low + quantile * (high - low)
        return drawn if name == "uniform" else math.exp(drawn)

    def _rounded(self, value: float) -> float:
        rounded = round(value / self.q) * self.q
        return float(f"{rounded:.12g}") if self.q % 1 else int(rounded)
