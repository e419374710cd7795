"""What this process remembers of each model's calls to `fit`, whichever lists they were given."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, Mapping

from ..checkpoint.script_state import RunMemory
from ..core.continuation import Description
from ..core.progress import Progress


@dataclasses.dataclass
class Calls:
    """One model's calls to `fit` in one run. Nothing here may keep the model alive.

    Attributes:
        run_dir: The run's place as the script gives it, with any `{id}` still in it.
        id: What stands for `{id}`.
        first_weights: A hash of the weights that the model began with.
        count: How many calls have begun. A call that is made again counts once.
        awaits_resume: Whether the run has yet to be resumed. Until then its calls are skipped.
        can_be_repeated: Whether an exception ended the last call, which a resume could finish.
        has_source: Whether this process has recorded its source in the run.
        summary: The run's summary, as the last call left it.
        described: The last call's description.
        logged: The description that this process last wrote to the run's history log.
        model_at_end: What `describe_model` gave as the last call ended.
        carried: The state that a new list takes over from the last call's list, by key.
        script: What the calls have found of the state of the script's callbacks.
        resume: What the resume has read of the run, so that no file is read again for each call.
    """

    run_dir: str
    id: str = ""
    first_weights: str = ""
    count: int = 0
    awaits_resume: bool = False
    can_be_repeated: bool = False
    has_source: bool = False
    summary: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    described: Description = dataclasses.field(default_factory=dict)
    logged: Description = dataclasses.field(default_factory=dict)
    model_at_end: Description = dataclasses.field(default_factory=dict)
    carried: dict[str, Any] = dataclasses.field(default_factory=dict)
    script: RunMemory = dataclasses.field(default_factory=RunMemory)
    resume: Any = None

    def go_back_to_the_checkpoint(self) -> None:
        """Have the next call resume, and forget what was written to logs that it will cut back."""
        self.awaits_resume, self.resume, self.logged, self.script = True, None, {}, RunMemory()

    def as_the_script_has_it(self, of_model: Description) -> Description:
        """Return a model's description without what callbacks changed during earlier calls.

        A call that is skipped does not make those changes again, such as to the learning rate. So a
        value that is as the last call left it counts as the value with which that call began.
        """
        return {
            name: {key: self._at_begin(name, key, value) for key, value in part.items()}
            for name, part in of_model.items()
        }

    def _at_begin(self, part: str, key: str, value: Any) -> Any:
        is_unchanged = self.model_at_end.get(part, {}).get(key, self) == value
        is_built_since = not self.described.get("call", {}).get("built") and part == "model"
        before = self.described.get(part, {})
        return before.get(key, value) if is_unchanged and not is_built_since else value


# A model's `Progress` stands for the model.
calls_of: weakref.WeakKeyDictionary[Progress, Calls] = weakref.WeakKeyDictionary()
# By a run's id, the first weights of the model that this process gave the run to.
first_weights_in: dict[str, str] = {}
# By a place with its `{id}` filled in, the models that have had that experiment's description.
trials: dict[str, list[Calls]] = {}


def numbered(calls: Calls, experiment: str) -> str:
    """Return the id of a model's run: the experiment's, with a number for each later repetition.

    A repetition has the same description and other first weights, as in an ensemble.
    """
    models = trials.setdefault(calls.run_dir.replace("{id}", experiment), [])
    same = [n for n, each in enumerate(models) if each.first_weights == calls.first_weights]
    is_retried = bool(models) and models[-1].can_be_repeated
    number = same[0] if same else len(models) - is_retried
    models[number : number + 1] = [calls]
    return f"{experiment}-{number + 1}" if number else experiment
