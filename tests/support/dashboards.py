"""A run whose every number is known, for the tests of dashboards."""

import contextlib
from pathlib import Path

from fitrig.callbacks import CallbackFactory
from tests.support.models import constant_model, fit, losses, set_seed
from tests.support.resuming import as_a_new_process

# Four epochs of four steps, in windows of two, with a checkpoint at each epoch's end.
LOSSES = [(step, 2 if step % 4 else 6) for step in range(2, 17, 2)]
VAL_LOSSES = [(step, 9) for step in (4, 8, 12, 16)]
STEP_LOSSES = list(enumerate([1, 3, 5, 7] * 4, start=1))


def listed(**settings):
    return CallbackFactory.from_hyperparams(
        {"run_dir": "run", "resume": True, "log_every": 2, **settings}
    )


def seeded_model():
    """Other tests of this process may have set a seed, which a new process would not have."""
    set_seed()
    return constant_model()


def train(*more, values=(1, 3, 5, 7), epochs=4, **settings):
    """Runs the script until it ends, or until one of the callbacks stops it."""
    as_a_new_process()
    model = seeded_model()
    with contextlib.suppress(KeyboardInterrupt, SystemExit):
        callbacks = [*more, *listed(**settings)]
        fit(model, values, callbacks, epochs=epochs, validation_data=losses([9]))
    return model


def written_to_tensorboard(key, folder="run"):
    """Returns every point that the event files hold, also those that TensorBoard would forget."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    paths = sorted(Path(folder, "tensorboard").iterdir())
    events = (event for path in paths for event in LegacyEventFileLoader(str(path)).Load())
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == key]


def shown_by_tensorboard(key, folder="run"):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(f"{folder}/tensorboard")
    events.Reload()
    return [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(key)]
