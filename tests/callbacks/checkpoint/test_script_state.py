"""A script's callbacks and layers get back what training changed in them, and nothing else."""

import collections
import dataclasses
import enum
import random
import time
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import Callback, CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from tests.support.files import list_checkpoints
from tests.support.models import constant_model, fit, keras_3_only
from tests.support.resuming import after_executions, as_a_new_process, at_epoch_end


def train(*callbacks, epochs=3, model=None, steps=4, **settings):
    as_a_new_process()
    line = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True, **settings})
    return fit(model or constant_model(), range(steps), [*callbacks, *line], epochs=epochs)


def stop_after(count, *callbacks, **settings):
    with pytest.raises(SystemExit):
        train(*callbacks, at_epoch_end(count), **settings)


def sizes():
    return [path.stat().st_size for path in list_checkpoints(Path("run/checkpoints"))]


class Average:
    def __init__(self):
        self.total = 0.0


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(frozen=True)
class Frozen:
    size: int = 1


class Everything(keras.callbacks.Callback):
    def __init__(self, shared):
        super().__init__()
        self.shared, self.doomed, self.average = shared, 1, Average()
        self.settings = {"factor": 2, "count": 0}
        self.chance, self.array = random.Random(0), np.zeros(3)
        self.first = self.best = [0]
        self.phase, self.frozen = Phase.EARLY, Frozen()
        self.variable = keras.backend.variable(0.0) if IS_KERAS_2 else keras.Variable(0.0)

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            del self.doomed
            self.best, self.phase = [1], Phase.LATE
            self.values = [None, True, "a", b"b", float("inf"), np.float32(1), (1, 2), {3}, {4: 5}]
            self.by_key, self.counts = collections.defaultdict(list), collections.Counter("aab")
            self.recent = collections.deque(maxlen=2)
            self.tensor = self.variable + 7
        self.shared.append(epoch)
        self.by_key[epoch % 2].append(self.chance.random())
        self.recent.append(epoch)
        self.settings["count"] += self.settings["factor"]
        self.average.total += 1
        self.array[epoch] = 1
        self.variable.assign(self.variable + 1)

    def seen(self):
        plain = {
            k: v for k, v in vars(self).items() if k[0] != "_" and k not in ("model", "params")
        }
        plain.update(average=self.average.total, chance=self.chance.random())
        plain.update(variable=float(self.variable.numpy()), tensor=float(self.tensor))
        return repr(sorted(plain.items()))


def test_each_kind_of_value_comes_back_in_its_type_and_in_its_place():
    stock, resumed = Everything([]), Everything(shared := [])
    fit(constant_model(), range(4), [stock], epochs=3)
    stop_after(2, Everything([]))
    array, variable = resumed.array, resumed.variable
    train(resumed)
    assert resumed.seen() == stock.seen()
    assert (shared, resumed.array is array, resumed.variable is variable) == ([0, 1, 2], True, True)


def test_an_edited_setting_counts_and_get_state_overrides():
    class Counts(keras.callbacks.Callback):
        def __init__(self, size):
            super().__init__()
            self.size, self.total, self.nested = size, 0, {"size": size, "total": 0}

        def on_epoch_end(self, epoch, logs=None):
            self.total += self.size
            self.nested["total"] += self.nested["size"]

    class Forgets(Counts):
        def get_state(self):
            return None

        def set_state(self, state):
            pass

    stop_after(2, Counts(1), Forgets(1))
    train(counts := Counts(10), forgets := Forgets(10))
    assert (counts.total, counts.nested["total"], forgets.total) == (12, 12, 10)


@keras_3_only
def test_inside_an_epoch_its_begin_hook_counts_once_and_so_for_a_callback_of_fitrigs_kind():
    class Flips(Callback):
        def __init__(self):
            super().__init__()
            self.side, self.sides = 0, []

        def on_epoch_begin(self, epoch, logs=None):
            self.side = 1 - self.side

        def after_epoch(self, logs):
            self.sides.append(self.side)

    with pytest.raises(SystemExit):
        train(Flips(), after_executions(6))
    train(flips := Flips())
    assert flips.sides == [1, 0, 1]


class Holds(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.data, self.texts = np.ones(10**6), ["text"] * 10**5
        self.rows, self.by_epoch, self.history = [], {}, {}

    def on_epoch_end(self, epoch, logs=None):
        self.rows += [{"epoch": epoch, "array": np.full(2000, epoch)} for _ in range(3)]
        self.by_epoch.update({(epoch, n): n / 7 for n in range(300)})
        self.history.setdefault("values", []).extend(np.arange(2000) / 7 + epoch)


def test_data_that_is_only_held_is_not_saved_and_growing_lists_are_written_once():
    stop_after(9, Holds(), epochs=12, steps=1)
    _, *later = sizes()
    assert max(later) < min(later) + 2000 < 150_000
    log = Path("run/.fitrig/history.jsonl").read_text().splitlines()
    assert max(map(len, log[2:])) < 1.1 * min(map(len, log[2:]))
    stock, resumed = Holds(), Holds()
    fit(constant_model(), [0], [stock], epochs=12)
    train(resumed, epochs=12, steps=1)
    assert repr(resumed.rows) == repr(stock.rows)
    assert (resumed.by_epoch, resumed.history) == (stock.by_epoch, stock.history)


def test_a_list_that_grows_and_is_then_changed_in_place_or_emptied():
    class Sums(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.sums, self.recent = [], []

        def on_epoch_end(self, epoch, logs=None):
            self.sums += [np.zeros(1), np.zeros(1)] * (epoch < 2)
            for each in self.sums if epoch >= 2 else ():
                each += epoch
            self.recent = [] if epoch == 2 else self.recent
            self.recent += [epoch] * 3

    stop_after(5, Sums(), epochs=6)
    train(sums := Sums(), epochs=6)
    assert np.ravel(sums.sums).tolist() == [2 + 3 + 4 + 5] * 4
    assert sums.recent == [epoch for epoch in range(2, 6) for _ in range(3)]


def test_a_change_in_a_call_whose_checkpoint_is_gone_still_comes_back():
    class Once(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.first, self.rewards = None, []

        def on_epoch_end(self, epoch, logs=None):
            self.first = self.first or random.random()
            self.rewards.append(len(self.rewards))

    def script(calls):
        as_a_new_process()
        model, once = constant_model(), Once()
        line = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True, "keep_last": 1})
        for _ in range(calls):
            fit(model, [1], [once, *line])
        return once.first, once.rewards

    first, _ = script(7)
    assert script(8) == (first, list(range(8)))


def test_a_layer_that_a_callback_froze_stays_so_after_a_resume_in_the_same_process():
    class Freezes(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 0:
                self.model.layers[0].trainable = False

    def unfrozen():
        model = keras.Sequential([keras.Input((1,)), keras.layers.ReLU(), keras.layers.Dense(1)])
        model.compile("sgd", "mae")
        return model

    model, line = unfrozen(), {"run_dir": "run", "resume": True}
    for _ in range(2):
        callbacks = [Freezes(), at_epoch_end(), *CallbackFactory.from_hyperparams(line)]
        with pytest.raises(SystemExit):
            fit(model, range(4), callbacks, epochs=3)
    assert not train(Freezes(), model=unfrozen()).model.layers[0].trainable


def test_a_timer_leaves_out_the_stop_and_a_flag_goes_with_the_file_that_it_stands_for(monkeypatch):
    class Writes(keras.callbacks.Callback):
        is_open, epochs = False, 0

        def on_epoch_end(self, epoch, logs=None):
            if not self.is_open:
                self.file, self.is_open = Path("written").open("a"), True  # noqa: SIM115
            self.file.write(str(epoch))
            self.file.flush()
            self.seconds, self.since = time.time() - getattr(self, "since", 0), time.time()
            self.epochs += 1

    stop_after(2, Writes())
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 86_400)
    train(writes := Writes())
    assert (Path("written").read_text(), writes.epochs) == ("012", 3)
    assert writes.seconds < 86_400


def test_a_token_that_a_callback_has_renewed_is_not_saved():
    class Renews(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.api_token, self.headers = "sesame123", {"password": "sesame456"}
            self.phase = "warm and open"

    train(Renews(), epochs=1)
    saved = list_checkpoints(Path("run/checkpoints"))[0].read_bytes()
    assert (b"warm and open" in saved, b"sesame123" in saved) == (True, False)
    assert b"sesame456" not in saved


@keras_3_only
@pytest.mark.skipif(BACKEND == "jax", reason="its step cannot gain a variable")
def test_a_checkpoint_that_could_not_be_restored_is_named_at_its_save(warnings_logged):
    class Swaps(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.model.compile("adam", "mae")
                self.model.optimizer.build(self.model.trainable_variables)
                self.model.make_train_function()

    train(Swaps())
    (warning,) = warnings_logged()
    assert "could not restore step_00000008_epoch_2" in warning
    assert "another kind of optimizer" in warning
