"""How numbers and settings read on the page and in the terminal."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

ABSENT = "\N{EN DASH}"
DOT = " \N{MIDDLE DOT} "


def figure(value: float | None) -> str:
    """Return a number to four digits, or to the unit if it has more before the point."""
    if value is None:
        return ABSENT
    if not math.isfinite(value):
        return json.dumps(value)
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e12 else f"{value:.4g}"


def is_share(key: str) -> bool:
    return key.endswith(("accuracy", "_share")) or key == "mfu"


def metric(key: str, value: float | None) -> str:
    # A user's own accuracy may be a percentage already.
    is_fraction = value is not None and is_share(key) and 0 <= value <= 1
    return f"{value:.2%}" if is_fraction else figure(value)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if seconds < 59.95:
        return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2g} s"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))


def age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    units = (("days", 86400), ("h", 3600), ("min", 60))
    return next(
        (f"{seconds / n:.0f} {u}" for u, n in units if seconds >= 2 * n), f"{seconds:.0f} s"
    )


def bytes_in_words(count: float) -> str:
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
    unit, size = next(((u, n) for u, n in units if count >= n), ("kB", 1e3))
    return f"{count / size:,.1f} {unit}"


def progress(entry: Mapping[str, Any]) -> str:
    """Return how far a run or a sweep of a listing has got."""
    if "trials" in entry or entry["steps"] is None:
        return counted(entry["trials"], "trial") if "trials" in entry else ""
    epoch, epochs = entry["epoch"], entry["epochs"]
    total = f"/{epochs}" if epochs and epoch is not None and epoch <= epochs else ""
    return f"step {entry['steps']:,}" + ("" if epoch is None else f", epoch {figure(epoch)}{total}")


def moment(iso_8601: str) -> str:
    try:
        when = datetime.fromisoformat(iso_8601.replace("Z", "+00:00"))
    except ValueError:
        return iso_8601
    return f"{when:%Y-%m-%d %H:%M:%S %Z}".strip()


def counted(count: float, noun: str) -> str:
    return f"{figure(count)} {noun}{'' if count == 1 else 's'}"


def setting(config: Mapping[str, Any], key: str) -> str:
    """Return a config's value in full, much as it would be written in YAML."""
    if key not in config:
        return ABSENT
    value = config[key]
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def brief_setting(config: Mapping[str, Any], key: str) -> str:
    """Like `setting`, but without the 17 digits of a number that was drawn at random."""
    value = config.get(key)
    return f"{value:.4g}" if isinstance(value, float) else setting(config, key)


def listed_setting(entry: Mapping[str, Any], key: str) -> str:
    """Return a hyperparameter of a listing's run, for a narrow column."""
    values = entry["hyperparams"]
    return "" if values.get(key) is None else shortened(brief_setting(values, key), 24)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"
