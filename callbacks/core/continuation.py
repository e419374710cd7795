"""The one rule that says whether a call to `fit` may continue a run. It needs no Keras.

A description is a dict of parts, such as `model` and `data`, and each part is a flat dict. Its part
`call` says how the call was made, and is not compared. A part that either side lacks is not
compared either: the runs of earlier releases record only a few.
"""

from __future__ import annotations

from typing import Any, Collection, Dict, Iterator, Mapping, NamedTuple

from .errors import BadInputError
from .secrets import HIDDEN

Description = Dict[str, Dict[str, Any]]

# Each part with its name in `allow_changes`, and whether it may change while a run is unfinished.
_PARTS = {
    "model": ("model", False),
    "optimizer": ("optimizer", False),
    "loss": ("loss", False),
    "data": ("data", False),
    "seed": ("seed", False),
    "batch_size": ("batch_size", False),
    "optimizer_settings": ("optimizer", True),
    "validation_data": ("data", True),
    "hyperparams": (None, True),
}
_OF_ONE_WORKER = ("data", "validation_data", "batch_size")
# What a fork may change without being asked to, beside any adjustment.
_FREE_IN_A_FORK = ("data", "loss", "batch_size")
_MOST_LINES = 12


class Difference(NamedTuple):
    """One value that is not as the run has it.

    Attributes:
        name: What `allow_changes` calls the difference.
        detail: Which value it is, such as `optimizer.learning_rate`.
        old: The run's value.
        new: The call's value.
        is_adjustment: Whether an unfinished run may take the new value without being asked to.
    """

    name: str
    detail: str
    old: Any
    new: Any
    is_adjustment: bool = False

    def __str__(self) -> str:
        return f"{self.detail} was {self.old!r:.120} and is now {self.new!r:.120}"


class Standing(NamedTuple):
    """Where the run stands.

    Attributes:
        epochs_begun: How many of the call's epochs have had a step.
        is_finished: Whether the call has nothing left to train.
        has_later_call: Whether the run has gone on to a later call of `fit`.
        has_another_model: Whether this process has given the run to another model before. The call
            may then be a new trial or fold.
        is_strict: Whether to refuse adjustments too, as `fitrig train` does.
    """

    epochs_begun: int = 0
    is_finished: bool = False
    has_later_call: bool = False
    has_another_model: bool = False
    is_strict: bool = False


def check_continuation(
    run: str,
    before: Description,
    now: Description,
    standing: Standing,
    allowed: Collection[str] = (),
    also: Collection[Difference] = (),
) -> list[Difference]:
    """Return the differences with which a call may continue a run, or raise `BadInputError`.

    Args:
        run: The run's name.
        before: The description that the run has of this call.
        now: The description of the call.
        standing: Where the run stands.
        allowed: The names in `allow_changes`.
        also: Differences that the caller has found, and that no description shows.
    """
    if standing.has_later_call:  # A script gives all its calls the same hyperparameters.
        now = {part: values for part, values in now.items() if part != "hyperparams"}
    found = [*differences_between(before, now), *_in_epochs(before, now, standing), *also]
    may_adjust = not any(standing[1:])
    refused = [
        e for e in found if not (_is_allowed(e, allowed) or (may_adjust and e.is_adjustment))
    ]
    if refused:
        raise BadInputError(_refusal(run, refused, standing))
    return found


def check_fork(
    point: str, before: Description, now: Description, standing: Standing, allowed: Collection[str]
) -> list[Difference]:
    """Return the differences with which a call may go on from another run's checkpoint, or raise.

    Args:
        point: The run and the step, as in `runs/a@4000`.
        before: The description that the parent has of this call.
        now: The description of the call.
        standing: Where the parent stood at that step.
        allowed: The names in `allow_changes`.
    """
    found = [*differences_between(before, now), *_in_epochs(before, now, standing)]
    has_ended = standing.is_finished or standing.has_later_call
    if has_ended:  # A new value would take no effect in this call, but it may be for a later one.
        without = {part: values for part, values in now.items() if part != "hyperparams"}
        refused = [*differences_between(before, without), *_in_epochs(before, now, standing)]
    else:
        refused = [e for e in found if not (e.is_adjustment or e.name in _FREE_IN_A_FORK)]
    refused = [each for each in refused if not _is_allowed(each, allowed)]
    if not refused:
        return found
    if any(each.name == "epochs" for each in refused) or (has_ended and standing.is_finished):
        advice = "`epochs` counts the parent's epochs too, and leaves none to train. Raise it."
    elif has_ended:
        advice = "This call to `fit` had ended by then. Make the change in a later call."
    else:
        names = sorted({each.name for each in refused})
        advice = f"To fork all the same, set allow_changes to {names}."
    lines = [f"  {each}" for each in refused[:_MOST_LINES]]
    raise BadInputError("\n".join([f"Cannot fork from {point}:", *lines, advice]))


def differences_between(before: Description, now: Description) -> Iterator[Difference]:
    old_call, new_call = before.get("call", {}), now.get("call", {})
    other = {key for key in old_call.keys() & new_call.keys() if old_call[key] != new_call[key]}
    for part, (name, is_adjustment) in _PARTS.items():
        if part not in before or part not in now or ("workers" in other and part in _OF_ONE_WORKER):
            continue
        old, new = before[part], now[part]
        if part == "optimizer_settings":
            old, new = _folded(old, new), _folded(new, old)
        keys = list({**old, **new})
        if part == "model" and "built" in other:  # Building adds layers.
            keys = ["model.class"]
        elif "keras" in other and part != "hyperparams":  # A new version may add settings.
            keys = [key for key in keys if key in old and key in new]
        for key in keys:
            pair = old.get(key), new.get(key)
            if "python" in other and key.endswith(".code"):  # Its bytecode is another.
                continue
            if repr(pair[0]) != repr(pair[1]) and pair[0] != pair[1] and HIDDEN not in repr(pair):
                yield Difference(name or key, key, *pair, is_adjustment)


def _folded(settings: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings in which an object, such as a schedule, is one value if it is a new one."""
    folded = dict(settings)
    for key in (key for key in settings if key.endswith(".class") and key not in others):
        name = key[: -len("class")]
        own = {k[len(name) :]: folded.pop(k) for k in list(folded) if k.startswith(name)}
        if "class" in own:  # Else it is part of an object that has been folded.
            kind = own.pop("class")
            folded[name[:-1]] = f"{kind}({', '.join(f'{k}={v!r}' for k, v in own.items())})"
    return folded


def _in_epochs(before: Description, now: Description, standing: Standing) -> Iterator[Difference]:
    old, new = (each.get("call", {}).get("epochs") for each in (before, now))
    # Later calls have trained on from where this call ended, so it cannot be made longer either.
    is_lowered = new is not None and new < standing.epochs_begun
    if is_lowered or (standing.has_later_call and old not in (None, new)):
        yield Difference("epochs", "epochs", old or standing.epochs_begun, new)


def _is_allowed(difference: Difference, allowed: Collection[str]) -> bool:
    return any(f"{difference.name}.".startswith(f"{name}.") for name in allowed)


def _refusal(run: str, refused: list[Difference], standing: Standing) -> str:
    firsts: Mapping[str, Difference] = {each.name: each for each in reversed(refused)}
    shown = list(dict.fromkeys(map(str, [*reversed(list(firsts.values())), *refused])))
    if len(shown) > _MOST_LINES:
        shown[_MOST_LINES:] = [f"and {len(shown) - _MOST_LINES:,} more"]
    if any(not each.is_adjustment for each in refused) or standing.is_strict:
        why = "it was made by another experiment"
    elif standing.is_finished or standing.has_later_call:
        why = "this call to `fit` has been trained to its end with other settings"
    else:
        why = "this process has trained another model there with other settings"
    names = sorted(firsts)
    return "\n".join(
        [
            f"Cannot resume {run}: {why}.",
            *(f"  {line}" for line in shown),
            "The run has not been changed. To train this as a new experiment, choose another "
            "run_dir, or put {id} in run_dir to give each experiment a folder of its own. To "
            "branch it off one of the run's checkpoints, also set fork_from. To go on "
            f"with the run all the same, set allow_changes to {names}"
            + (", and raise epochs." if standing.is_finished and "epochs" not in names else "."),
        ]
    )
