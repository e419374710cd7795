"""Fewer points that tell the same story: a long series' outline, its trend and its spikes."""

from __future__ import annotations

import numpy as np

from .series import Floats, Series

SPIKE_BLOCK = 50
_SPIKE_SPREADS = 4
# Where the loss hardly varies, its spread alone would make a spike of a rounding error.
_LEAST_RISE = 0.1


def thinned(series: Series, most: int) -> Series:
    """Return about `most` points: the ends, and the lowest and the highest of each stretch.

    A stretch also keeps its first value that is not finite, which breaks the line there.
    """
    if len(series) <= most:
        return series
    width = -(-len(series) // (most // 2 - 1))
    blocks = _blocks(series.values, width)
    finite = np.isfinite(blocks)
    starts = np.arange(len(blocks)) * width
    kept = np.hstack(
        [
            [0, len(series) - 1],
            starts + np.where(finite, blocks, np.inf).argmin(axis=1),
            starts + np.where(finite, blocks, -np.inf).argmax(axis=1),
            (starts + finite.argmin(axis=1))[~finite.all(axis=1)],
        ]
    )
    return series.at(np.unique(kept))


def means(series: Series, width: int) -> Series:
    """Return the mean of each `width` finite values, at the middle of their steps."""
    series = series.finite()
    starts = np.arange(0, len(series), width)
    counts = np.diff(starts, append=len(series))
    with np.errstate(over="ignore", invalid="ignore"):
        return Series(*(np.add.reduceat(a, starts) / counts for a in (series.steps, series.values)))


def spikes(series: Series) -> Series:
    """Return the peak of each run of steps that stand far above those before, highest rise first.

    Steps are taken in blocks of 50, each judged by the block before and the first by itself. Far
    above is over the median by 4 times the distance from the 10th to the 90th percentile.
    """
    series = series.finite()
    if len(series) < SPIKE_BLOCK // 2:
        return series.at(np.arange(0))
    width = min(SPIKE_BLOCK, len(series))
    whole = series.values[: len(series) // width * width].reshape(-1, width)
    before = np.maximum(np.arange(len(series)) // width - 1, 0)
    with np.errstate(over="ignore", invalid="ignore"):
        low, median, high = np.percentile(whole, (10, 50, 90), axis=1)
        allowed = np.maximum(_SPIKE_SPREADS * (high - low), _LEAST_RISE * abs(median))
        rise = series.values - median[before]
    above = np.flatnonzero(rise > allowed[before])
    burst = np.cumsum(np.diff(above, prepend=-2) > 1)
    highest_first = np.argsort(-rise[above], kind="stable")
    _, peaks = np.unique(burst[highest_first], return_index=True)
    return series.at(above[highest_first[np.sort(peaks)]])


def _blocks(values: Floats, width: int) -> Floats:
    # The last value is repeated to fill its block. It comes first, so argmin never picks a copy.
    return np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
