"""One call to the device, as the callbacks see it."""

from __future__ import annotations

import itertools
from typing import Any, Container, Dict, Mapping, Sequence

from .layer_stats import LayerStats
from .readings import Reading

Logs = Dict[str, Any]


def is_among(key: str, keys: Container[str]) -> bool:
    """Return whether a key is one of these, or is of the form `<one of these>/<name>`."""
    return key in keys or str(key).partition("/")[0] in keys


class Execution:
    """What really happened in one execution, or in several that are reported together.

    Attributes:
        steps: How many batches ran.
        lengths: How many batches each of the executions ran.
        samples: The size of each batch, over all replicas; None where the model is not observed.
        seconds: Time since the execution before it, or since its epoch or evaluation began.
        compiled: Whether that time includes compilation.
        profiled: Whether a profiler has slowed it.
        tracing_seconds: The part of the time that is known to be compilation.
        input_seconds: The part spent waiting for input; None where that is not measured.
        layers: The statistics of the steps whose layers were measured, by their place from 0.
        readings: How each key of the logs enters a window. Other keys enter as they stand.
        recorded: Whether its steps are recorded one by one, so that windows are cut inside it.
    """

    __slots__ = (
        "compiled",
        "input_seconds",
        "layers",
        "lengths",
        "profiled",
        "readings",
        "recorded",
        "samples",
        "seconds",
        "steps",
        "tracing_seconds",
    )

    def __init__(self, steps: int, samples: Sequence[float] | None = None) -> None:
        self.steps = steps
        self.lengths: Sequence[int] = (steps,)
        self.samples = samples
        self.seconds = 0.0
        self.compiled = self.profiled = False
        self.layers: Mapping[int, LayerStats] = {}
        self.tracing_seconds = 0.0
        self.input_seconds: float | None = None
        self.readings: dict[str, Reading] = {}
        self.recorded = False

    @property
    def is_steady(self) -> bool:
        """Whether its time shows the run's speed, with neither a compiler nor a profiler in it."""
        return not (self.compiled or self.profiled)

    @property
    def ends(self) -> list[int]:
        """How many of the steps had run as each of the executions ended."""
        return list(itertools.accumulate(self.lengths))

    def publish(self, logs: Logs, key: str, reading: Reading, shown: float | None = None) -> None:
        """Put a reading's value in the logs, and keep the reading for the windows."""
        logs[key] = reading.logged = reading.overall() if shown is None else shown
        self.readings[key] = reading

    def reading(self, logs: Logs, key: str) -> Reading | None:
        """Return the reading behind `logs[key]`, unless a callback has changed or removed it."""
        reading = self.readings.get(key)
        if reading is not None and logs.get(key) is reading.logged:
            return reading
        return None
