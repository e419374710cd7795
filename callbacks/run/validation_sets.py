"""The `validation_sets` of a run: more data that `fit` validates on, beside its own."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping

from ..backends.logs import epoch_numbers
from ..compat.callback_lists import ListWatch
from ..compat.fit_call import calling_list
from ..compat.inputs.held_out import GivenData
from ..compat.random_state import restore, states_of
from ..compat.stock_callbacks import ema_swaps
from ..compat.version import keras
from ..core.datasets import VALIDATION, check_name, prefix_of
from ..core.errors import BadInputError
from ..core.executions import Logs
from ..loop.loop import Loop
from ..loop.validation_position import ValidationPosition


class ValidationSets:
    """Evaluates the model on each named set, and leaves training as it would be without them.

    The script's callbacks get no test hooks for these sets, since they could not tell one set from
    another. They get the results, in the logs of the epoch.

    Args:
        given: Each set by its name, in any form that `validation_data` takes but a generator.

    Attributes:
        data: The same, checked.
    """

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        if not isinstance(given, (Mapping, type(None))):
            raise BadInputError(
                f"validation_sets must map names to data, as in {{'noisy': (x, y)}}, and is a "
                f"{type(given).__name__}."
            )
        self.data = {name: _checked(name, data) for name, data in (given or {}).items()}

    def __bool__(self) -> bool:
        return bool(self.data)

    def __deepcopy__(self, memo: Any) -> ValidationSets:
        """A tuner copies its callbacks for each trial. They can share the data."""
        return self

    def check(self, loop: Loop) -> None:
        """Refuse a set that the call cannot evaluate, or not without changing its own inputs."""
        if self.data and not (loop.call.is_found and loop.watch.has_list):
            raise BadInputError("validation_sets needs Keras's `fit`, and not a loop of your own.")
        inputs = {"training": loop.call.x, "validation": loop.call.validation_data}
        for name, data in self.data.items():
            for kind in (kind for kind, other in inputs.items() if data.is_tied_to(other)):
                raise BadInputError(
                    f"The validation set {name!r} is the {kind} input of `fit`, or shares a "
                    f"shuffle with it, so reading it would change the order of {kind}. Make a "
                    "second data set of the same samples, with no shuffle."
                )

    def evaluate(
        self, loop: Loop, position: ValidationPosition, between_batches: Callable[[], None]
    ) -> Logs:
        """Return the results on all the sets, as `<name>/<metric>`."""
        logs: Logs = {}
        for name, data in self.data.items():
            generators = data.generators()
            states = states_of(generators)
            with loop.time_spent.on("validation"), position.on_other_set():
                try:
                    results = loop.model.evaluate(
                        data.x,
                        data.y,
                        sample_weight=data.sample_weight,
                        batch_size=loop.call.validation_batch_size if data.arrays else None,
                        verbose=0,
                        callbacks=[_Hooks(loop, between_batches)],
                        return_dict=True,
                    )
                except (TypeError, ValueError) as error:
                    message = f"Cannot evaluate the validation set {name!r}: {error}"
                    raise BadInputError(message) from error
                finally:
                    restore(generators, states)  # The training input may draw from them too.
            logs.update({prefix_of(name) + k: v for k, v in epoch_numbers(results).items()})
        return logs


class _Hooks(keras.callbacks.Callback):  # type: ignore[misc]
    """The only callback of a set's evaluation."""

    def __init__(self, loop: Loop, between_batches: Callable[[], None]) -> None:
        super().__init__()
        self._loop, self._between_batches = loop, between_batches

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        ListWatch.of(calling_list())  # Else Keras may call the batch hooks on another thread.

    def on_test_begin(self, logs: Logs | None = None) -> None:
        for swap in ema_swaps(self._loop.callbacks):  # The weights are put back afterwards.
            swap.on_test_begin(logs)

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._loop.watch.hooks_called += 1  # The watchdog takes this for a sign of life.
        self._loop.tell_members("forget_steps")  # What the step has enqueued is not training's.
        self._between_batches()


def _checked(name: Any, given: Any) -> GivenData:
    check_name(name, "A validation set's name")
    if name == VALIDATION:
        raise BadInputError(
            f"The name {VALIDATION!r} is that of `fit`'s validation_data. Pass the data there, or "
            "give it another name in validation_sets."
        )
    is_listed = isinstance(given, (tuple, list))
    if given is None or isinstance(given, str) or (is_listed and not 1 <= len(given) <= 3):
        raise BadInputError(
            f"The validation set {name!r} must be (x, y), (x, y, sample_weight) or a data set, "
            f"and is {given!r:.60}."
        )
    data = GivenData.of(given)
    if inspect.isgenerator(data.x) or data.is_endless():
        raise BadInputError(
            f"The validation set {name!r} is a generator, or has no end. It is read whole at each "
            "validation, so pass arrays, or a PyDataset, tf.data.Dataset or DataLoader that ends."
        )
    lengths = {int(each.shape[0]) for each in data.arrays or ()}
    if len(lengths) > 1 or 0 in lengths:
        raise BadInputError(
            f"The arrays of the validation set {name!r} must have one length above 0, and have "
            f"{sorted(lengths)}."
        )
    data.refuse_hidden_labels(f"the validation set {name!r}")
    return data
