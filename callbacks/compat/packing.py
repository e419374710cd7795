"""Saving tuples, bytes, tensors and keys other than text, so that they come back unchanged.

Each of those becomes a dict whose first key begins with `@`.
"""

from __future__ import annotations

import base64
import sys
from typing import Any

import numpy as np

# Smaller arrays become text. A checkpoint whose number of arrays changes must be laid out anew,
# and how many random states it holds varies from step to step.
_LARGEST_AS_TEXT = 8192


def pack(value: Any, as_text: bool = False) -> Any:
    """Return `value` as numbers, text, None, arrays, lists and dicts with text as keys.

    With `as_text`, no array is left, however large.

    Raises:
        TypeError: If it holds anything else than those, tuples, bytes and PyTorch's tensors.
    """
    if isinstance(value, np.generic):
        return {"@scalar": pack(np.asarray(value))}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, bytes):
        return {"@bytes": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [pack(item, as_text) for item in value]
    if isinstance(value, tuple):
        return {"@tuple": pack(list(value), as_text)}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith(("@", "$")) for key in value):
            return {key: pack(item, as_text) for key, item in value.items()}
        return {"@items": [[pack(key), pack(item, as_text)] for key, item in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        if value.nbytes > _LARGEST_AS_TEXT and not as_text:
            return value
        return {"@array": [pack(value.tobytes()), value.dtype.name, list(value.shape)]}
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return {
            "@tensor": [pack(raw, as_text), str(value.dtype).rpartition(".")[2], list(value.shape)]
        }
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


def unpack(value: Any) -> Any:
    """Undo `pack`."""
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    unpacked = {key: unpack(item) for key, item in value.items()}
    tag = next(iter(unpacked), "")
    content: Any = unpacked.get(tag)
    if tag == "@scalar":
        return content[()]
    if tag == "@bytes":
        return base64.b64decode(content)
    if tag == "@tuple":
        return tuple(content)
    if tag == "@items":
        return dict(content)
    if tag == "@array":
        raw, dtype, shape = content
        return np.frombuffer(raw, dtype).reshape(shape).copy()
    if tag == "@tensor":
        import torch

        raw, dtype, shape = content
        return torch.from_numpy(raw).view(getattr(torch, dtype)).reshape(shape)
    return unpacked
