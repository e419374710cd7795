"""From the bytes of a file that a person has saved to its text."""

from __future__ import annotations

import codecs

from ...callbacks.harness_api import BadInputError


def decode_text(raw: bytes, name: object) -> str:
    """Read UTF-16 with its byte-order mark, UTF-8 with or without one, or else Windows-1252."""
    utf_16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if utf_16 else ("utf-8-sig", "cp1252"):
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise BadInputError(f"{name} is not text. Save it as UTF-8.")
