"""From the bytes of a file that a person has saved to its text."""

from __future__ import annotations

import chardet

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import Notices

SAVE_AS = "Save it as text in UTF-8; a workbook, as CSV."


class Decoder:
    """Decodes files, and says once for each encoding that it has had to assume it.

    Args:
        encoding: The files' encoding, if the user has named it.
        advice: What the user can do if the wrong one is assumed.
    """

    def __init__(self, encoding: str | None = None, advice: str = "save it as UTF-8") -> None:
        self._encoding = encoding and known_encoding(encoding)
        self._advice, self._notices = advice, Notices()

    def decode(self, raw: bytes, name: object) -> str:
        encoding = self._encoding or _detected(raw)
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            message = f"{name} is not plain text in {encoding}: see line {line}. {SAVE_AS}"
            raise BadInputError(message) from None
        if not (self._encoding or raw.isascii() or encoding.lower().startswith("utf")):
            self._refuse_if_mixed(raw, name, encoding)
            message = f"{name} is read as {encoding}. If that is wrong, {self._advice}."
            self._notices.warn(encoding, message)
        return text.removeprefix("\ufeff")

    def _refuse_if_mixed(self, raw: bytes, name: object, encoding: str) -> None:
        """In a file that was joined from two, one word has two spellings, and one label too."""
        lines = {n: line for n, line in enumerate(raw.splitlines(), 1) if not line.isascii()}
        others = [n for n, line in lines.items() if "\ufffd" in line.decode("utf-8", "replace")]
        in_utf_8 = lines.keys() - set(others)
        # In other alphabets than Western Europe's, a short line can be valid UTF-8 by chance.
        if others and in_utf_8 and (len(in_utf_8) >= len(others) or encoding == "Windows-1252"):
            raise BadInputError(
                f"{name} mixes two encodings: line {min(in_utf_8)} is UTF-8, and line {others[0]} "
                f"is not. Mend the stray lines or, if there are none, {self._advice}."
            )


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise BadInputError(f"{name!r} is not an encoding, as cp1251 and gbk are.") from None
    return name


def _detected(raw: bytes) -> str:
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(raw, encoding_era=era, max_bytes=len(raw) + 1, prefer_superset=True)
    return found["encoding"] or "utf-8"
