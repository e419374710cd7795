"""Data that a model is scored on, as `evaluate` is given it."""

from __future__ import annotations

import contextlib
import inspect
import sys
from typing import Any, NamedTuple

import numpy as np

from ...core.by_value import digest_of
from ...core.errors import BadInputError
from ...core.fingerprints import fingerprint_of_samples
from ..random_state import Generators, generators_in
from .describing import arrays_in, describe_stream


class GivenData(NamedTuple):
    """The arguments of `evaluate` that say what the data is."""

    x: Any
    y: Any = None
    sample_weight: Any = None
    steps: int | None = None

    @classmethod
    def of(cls, validation_data: Any, steps: int | None = None) -> GivenData:
        """Take data in the form of `fit`'s `validation_data`."""
        parts = validation_data if isinstance(validation_data, (tuple, list)) else [validation_data]
        return cls(*parts[:3])._replace(steps=steps)

    @property
    def arrays(self) -> list[Any] | None:
        """The data's arrays, or None if it is a stream."""
        return arrays_in(self.x, self.y, self.sample_weight)

    def id(self, workers: int = 1) -> str:
        """Return the data's id; see `core/datasets.py`. Arrays are read whole, and a stream not."""
        arrays = self.arrays
        kind = "part" if self.steps else "arrays" if arrays else "stream"
        try:
            held = fingerprint_of_samples(arrays) if arrays else _describe(self.x)
        except Exception:  # If Keras cannot read the data either, it will say why.
            kind, held = "stream", None
        return f"{kind if workers == 1 else f'share{workers}'}-{digest_of([held, self.steps])}"

    def generators(self) -> Generators:
        """Return the random generators that a data set or a loader has as attributes."""
        parts = {name: getattr(self.x, name, None) for name in ("dataset", "sampler")}
        return generators_in({"data": self.x, **parts})

    def is_tied_to(self, other: Any) -> bool:
        """Return whether reading this data would change the order of another input."""
        if not hasattr(self.x, "element_spec"):
            return self.x is other and not self.arrays
        from .tf_data import shares_a_shuffle

        return shares_a_shuffle(self.x, other)

    def is_endless(self) -> bool:
        """Return whether the data is known to have no end."""
        if hasattr(self.x, "element_spec"):
            infinite = sys.modules["tensorflow"].data.experimental.INFINITE_CARDINALITY
            return hasattr(self.x, "cardinality") and int(self.x.cardinality()) == infinite
        return getattr(self.x, "num_batches", 0) is None

    def refuse_hidden_labels(self, what: str) -> None:
        """Raise if every label is the whole number -1, with which a test set hides its labels."""
        is_array = isinstance(self.y, np.ndarray) or hasattr(self.y, "iloc")
        labels = np.asarray(self.y) if is_array else np.empty(0)
        if labels.size and labels.dtype.kind == "i" and (labels == -1).all():
            raise BadInputError(
                f"Every label of {what} is -1, which stands for a hidden label, so it cannot be "
                "scored. Use `predict` on it."
            )


def _describe(stream: Any) -> Any:
    if not inspect.isgenerator(stream):
        return describe_stream(stream)[0]
    # A generator's numbers change as it runs, so only its arrays and its texts are taken.
    code, values = stream.gi_code, inspect.getgeneratorlocals(stream)
    given = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    held = [code.co_name, *(each for each in given if isinstance(each, str))]
    for arrays in filter(None, map(arrays_in, given)):
        with contextlib.suppress(TypeError, ValueError):
            held.append(fingerprint_of_samples(arrays))
    return held
