"""What each worker but the chief adds to a checkpoint: its place in the data, and random state."""

from __future__ import annotations

import base64
import json
import math
import zlib
from typing import Any, Mapping

import numpy as np

from ..backends import variables
from ..core.cluster import Cluster
from .format import decode, encode

# Such as seeds, metrics and moving statistics. A larger one is taken to be a frozen weight.
_LARGEST_OWN_VARIABLE = 2**16


def gathered(cluster: Cluster, state: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the workers' states, which `encode` must be able to hold, as one value of metadata."""
    arrays: list[Any] = []
    encoded = encode(state and dict(state), arrays)
    texts = [[base64.b64encode(array.tobytes()).decode(), array.shape] for array in arrays]
    parts = cluster.gather(zlib.compress(json.dumps([encoded, texts]).encode(), 1))
    return {"sizes": list(map(len, parts)), "bytes": np.frombuffer(b"".join(parts), np.uint8)}


def state_of(workers: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """Return one worker's state from what `gathered` returned."""
    start = sum(workers["sizes"][:rank])
    encoded, texts = json.loads(zlib.decompress(workers["bytes"][start:][: workers["sizes"][rank]]))

    def array(position: int) -> Any:
        text, shape = texts[position]
        raw = np.frombuffer(base64.b64decode(text), np.uint8)
        return raw.view((np.void, len(raw) // (math.prod(shape) or 1) or 1)).reshape(shape).copy()

    return dict(decode(encoded, array) or {})


def own_variables(model: Any) -> dict[str, Any]:
    """Return the variables that DDP lets differ from worker to worker, by group and position."""
    return {
        f"{group}/{position}": variable
        for group, members in variables.state_variables(model).items()
        for position, variable in enumerate(members)
        if group in ("model", "metrics", "random")
        and (group != "model" or not variable.trainable)
        and math.prod(variable.shape) <= _LARGEST_OWN_VARIABLE
    }
