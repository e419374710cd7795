"""Whether more of a metric is better, going by the whole words of the metric's name."""

from __future__ import annotations

import re

_WORDS = {
    "max": "acc accuracy auc auroc precision recall sensitivity specificity f1 fbeta iou miou r2 "
    "similarity",
    "min": "loss logloss error crossentropy hinge divergence perplexity poisson logcosh huber mae "
    "mse rmse mape msle",
}
_MODE_OF = {word: mode for mode, words in _WORDS.items() for word in words.split()}
# A name that ends in one of these is a loss, whatever it is a loss of: `dice_loss`.
_LAST_WORDS = ("loss", "error")
# Each of these may turn the direction round, as in `neg_loss`, or make it moot: `loss_scale`.
_DOUBTFUL = re.compile(
    "neg(ative)?|minus|inv(erse)?|not?|non|free|gain|gap|drop|reduction|decrease|improvement|"
    "scale|std|variance|ratio|delta|diff"
)


def infer_mode(metric: str) -> str | None:
    """Return "max" or "min" for a metric whose name leaves no doubt, else None."""
    name = metric.rpartition("/")[2] if _words_of(metric.rpartition("/")[2])[1] else metric
    words, modes = _words_of(name)
    if any(map(_DOUBTFUL.fullmatch, words)):
        return None
    if words and words[-1] in _LAST_WORDS:
        return "min"
    return modes.pop() if len(modes) == 1 else None


def _words_of(name: str) -> tuple[list[str], set[str]]:
    """Return a name's words, and the modes that they stand for. `mean_io_u` counts as `iou`."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]
    pairs = map("".join, zip(words, words[1:]))
    return words, {_MODE_OF[word] for word in (*words, *pairs) if word in _MODE_OF}
