"""Asking for a costly value only now and then."""

from __future__ import annotations

import math
import time
from typing import Callable, Generic, TypeVar

Value = TypeVar("Value")


class Sampled(Generic[Value]):
    """Calls `read` four times a second at most, and gives its last answer in between."""

    _value: Value

    def __init__(self, read: Callable[[], Value], seconds: float = 0.25) -> None:
        self._read = read
        self._seconds = seconds
        self._read_at = -math.inf

    def __call__(self) -> Value:
        now = time.monotonic()
        if now - self._read_at >= self._seconds:
            self._value, self._read_at = self._read(), now
        return self._value
