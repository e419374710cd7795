"""Which checkpoint a resume takes, where some do not know their place in the data."""

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.checkpoint.choice import choose_checkpoint
from fitrig.callbacks.loop.data_position import DataPosition
from fitrig.callbacks.storage.run_directory import RunDirectory
from tests.support.files import step_in_name
from tests.support.models import constant_model, fit
from tests.support.resuming import killed_after


@pytest.mark.parametrize(
    ("period", "steps", "inside_epochs", "chosen", "passed_over"),
    [
        (2, 7, True, 4, [6]),  # An exact resume costs no more than the epoch that was under way.
        (3, 10, True, 9, []),  # No epoch's end was saved.
        (2, 3, True, 2, []),
        (3, 19, True, 18, []),  # The last that was lies further back than its own epoch.
        (3, 19, False, 12, [18, 15]),
        (3, 10, False, None, [9, 6, 3]),
    ],
)
def test_with_epochs_of_4_steps(period, steps, inside_epochs, chosen, passed_over, monkeypatch):
    monkeypatch.setattr(DataPosition, "get_state", lambda *_: None)
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "checkpoint_every": period})
    with pytest.raises(KeyboardInterrupt):
        fit(constant_model(), [1] * 4, [killed_after(steps), *callbacks], epochs=9)
    choice = choose_checkpoint(RunDirectory("run"), inside_epochs=inside_epochs)
    assert (choice.checkpoint and step_in_name(choice.checkpoint)) == chosen
    assert list(map(step_in_name, choice.passed_over)) == passed_over
