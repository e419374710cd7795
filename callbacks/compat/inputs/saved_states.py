"""Rewriting what a `Reader` has saved, for a replay that is not to repeat all of it."""

from __future__ import annotations

import json
import zlib
from typing import Any, Mapping

from .passes import OPENING, Record


def events_of(saved: Mapping[str, Any]) -> list[Any]:
    events = saved["events"]
    return json.loads(zlib.decompress(events)) if isinstance(events, bytes) else list(events)


def up_to_the_first_batch(saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a state whose replay checks the first pass, and reads as little as it can."""
    at = min((at for at, record in saved["passes"].items() if record["trained"]), default=None)
    if at is None:
        return None
    record = {**saved["passes"][at], "ahead": []}
    events = [*events_of(saved)[:at], record["first"]["end"]]
    events += events_of(saved)[at + 1 : record["last"]["at"]]
    keras = {**saved["keras"], "has_iterator": False}
    return {**saved, "events": events, "passes": {at: record}, "live": None, "keras": keras}


def with_batches_of_another_size(
    saved: Mapping[str, Any], old: int, new: int, length: int | None
) -> dict[str, Any]:
    """Return a state at the batch of the new size that holds the next sample.

    Args:
        saved: A reader's state.
        old: The batch size that it had.
        new: The batch size now.
        length: How many batches a pass has now, if that is known.
    """

    def resized(record: Record) -> Record:
        trained, first, last = record["trained"] * old // new, record["first"], record["last"]
        return {
            "trained": trained,
            "opening": record["opening"],
            "first": first and {**first, "end": 1, "fingerprint": None},
            "last": {"index": trained - 1, "at": last["at"], "fingerprint": None}
            if trained
            else None,
            "ahead": [],
            "draws": {at: each for at, each in record["draws"].items() if at in (OPENING, 0)},
        }

    counters = {
        "steps_seen": saved["keras"]["steps_seen"] * old // new,
        "steps_per_execution": None,
        "length": length,
        "length_at_epoch_begin": length,
    }
    passes = {at: resized(record) for at, record in saved["passes"].items()}
    if saved["live"] is not None:  # Keras counts a short last execution as whole.
        counters["steps_seen"] = passes[saved["live"]]["trained"]
    return {
        **saved,
        "events": [n * old // new if isinstance(n, int) else n for n in events_of(saved)],
        "passes": passes,
        "source": None,
        "keras": {**saved["keras"], **counters},
    }
