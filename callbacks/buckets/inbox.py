"""How a validator adds its results to a run that it does not own, and a user makes a request.

Each leaves a message in `inbox/`, with rows of validation.jsonl and fields of the summary, or with
a `request`. Readers lay the messages over the manifest's state. A trainer takes them into its
files, and deletes them.
"""

from __future__ import annotations

import contextlib
import json
import re
import time
import uuid
from typing import Any, Container, Dict, Mapping

from .bucket import Bucket

Messages = Dict[str, Dict[str, Any]]

_FOLLOWER = "inbox/follower"
_KEY = re.compile(rf"{_FOLLOWER}|inbox/\d{{20}}-[0-9a-f]{{8}}\.json")
_SECONDS_UNTIL_A_FOLLOWER_IS_GONE = 900.0


def post(bucket: Bucket, rows: str, summary: Mapping[str, Any], request: Any = None) -> str:
    """Leave a message, and return its key."""
    key = f"inbox/{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.json"
    bucket.write(key, json.dumps({"rows": rows, "summary": summary, "request": request}).encode())
    return key


def say_following(bucket: Bucket, is_following: bool) -> None:
    """Ask the trainer to delete no checkpoint before it is validated. This must be repeated."""
    if is_following:
        bucket.write(_FOLLOWER, json.dumps(time.time()).encode())
    else:
        bucket.delete([_FOLLOWER])


def read_inbox(bucket: Bucket, known: Messages, but: Container[str] = ()) -> tuple[Messages, bool]:
    """Return the messages in the order of their writing, and whether a validator is following."""

    def read(key: str) -> Any:
        with contextlib.suppress(FileNotFoundError, ValueError):  # Just taken, or on its way.
            return known[key] if key in known else json.loads(bucket.read(key))
        return None

    keys = sorted(key for key in bucket.list("inbox") if _KEY.fullmatch(key) and key not in but)
    found = {key: value for key, value in zip(keys, bucket.each(read, keys)) if value}
    return found, time.time() - found.pop(_FOLLOWER, 0.0) < _SECONDS_UNTIL_A_FOLLOWER_IS_GONE
