"""Whatever training depends on comes back at a resume: callbacks, optimizers and schedules."""

import inspect
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks.compat.packing import pack, unpack
from fitrig.callbacks.compat.version import BACKEND, keras
from tests.support.inputs import X, Y, arrays
from tests.support.models import keras_3_only, weights_of
from tests.support.resuming import (
    Script,
    after_executions,
    at_epoch_end,
    dropout_model,
    in_validation,
    killed_after,
    model_as_new,
)

pytestmark = keras_3_only
callbacks, optimizers = keras.callbacks, keras.optimizers


def script(optimizer=None, mine=list, **arguments):
    def make():
        more = {"callbacks": mine(), "validation_data": (X[:8], Y[:8]), "epochs": 4, **arguments}
        model = model_as_new() if optimizer is None else dropout_model(optimizer=optimizer())
        return model, arrays(**more)

    return Script(make, checkpoint_every=4)


def stops():
    return at_epoch_end(), after_executions(2), in_validation(), killed_after(5)


@pytest.mark.slow
def test_the_callbacks_that_steer_training():
    def mine():
        return [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            callbacks.ReduceLROnPlateau(factor=0.5, patience=1, cooldown=2, min_delta=9),
            callbacks.EarlyStopping(patience=4, min_delta=9, restore_best_weights=True),
            callbacks.LambdaCallback(on_epoch_end=lambda *_: np.random.shuffle([1, 2, 3])),
            callbacks.TerminateOnNaN(),
            callbacks.ProgbarLogger(),
        ]

    assert script(mine=mine, epochs=9).check(*stops())["epochs"] == [0, 1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_moving_averages_that_are_swapped_in(swap_on_epoch):
    script(
        lambda: optimizers.Adam(0.05, use_ema=True, ema_momentum=0.9),
        lambda: [callbacks.SwapEMAWeights(swap_on_epoch)],
    ).check(*stops())


class Saves(list):
    """Notes the step and the name of each save that a callback of Keras's makes."""

    def of(self, callback, method):
        save = getattr(callback, method)

        def noted(*arguments, **named):
            self.append(
                (int(callback.model.optimizer.iterations), arguments[:1], named.get("step"))
            )
            return save(*arguments, **named)

        setattr(callback, method, noted)
        return callback


def model_checkpoint(folder):
    path = f"{folder}/{{epoch}}_{{batch}}.weights.h5"
    return callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=5), "_save_model"


def backup(folder):
    return callbacks.BackupAndRestore(folder, save_freq=5), "_save_model"


def orbax(folder):
    if not hasattr(callbacks, "OrbaxCheckpoint") or BACKEND != "jax":
        pytest.skip("Orbax is tested with JAX")
    settings = {"save_freq": 5, "save_on_background": False}
    return callbacks.OrbaxCheckpoint(str(Path(folder).absolute()), **settings), "_save_checkpoint"


@pytest.mark.slow
@pytest.mark.parametrize("make", [model_checkpoint, backup, orbax])
def test_callbacks_that_save_do_so_at_the_same_steps(make):
    unbroken, resumed = Saves(), Saves()
    stock = script(mine=lambda: [unbroken.of(*make("a"))]).run()
    stopped = script(mine=lambda: [resumed.of(*make("b"))])
    stopped.stop("run", at_epoch_end(), after_executions(2), in_validation())
    assert weights_of(stopped.run("run")) == weights_of(stock)
    assert resumed == unbroken
    assert [step for step, *_ in resumed] == [5, 10, 15, 20]


def test_a_best_that_is_kept_between_epochs():
    def mine():
        settings = {"save_best_only": True, "save_weights_only": True, "save_freq": 7}
        return [callbacks.ModelCheckpoint("best.weights.h5", "loss", **settings)]

    script(mine=mine).check(after_executions(13))


@pytest.mark.slow
@pytest.mark.parametrize("append", [False, True])
def test_a_csv_logger_has_each_epoch_once(append):
    script(mine=lambda: [callbacks.CSVLogger("stock.csv")]).run()
    stopped = script(mine=lambda: [callbacks.CSVLogger("resumed.csv", append=append)])
    stopped.stop("run", after_executions(4), killed_after(3), at_epoch_end(2), killed_after(7))
    stopped.run("run")
    assert Path("resumed.csv").read_text() == Path("stock.csv").read_text()


def test_rows_that_others_have_added_to_a_csv_file_stay():
    stopped = script(mine=lambda: [callbacks.CSVLogger("all.csv", append=True)], epochs=2)
    stopped.stop("run", at_epoch_end())
    with Path("all.csv").open("a") as file:
        file.write("0,9,9\n")
    stopped.run("run")
    assert [line[:4] for line in Path("all.csv").read_text().splitlines()][2] == "0,9,"


@pytest.mark.slow
@pytest.mark.tf_data
def test_tensorboard_goes_on_counting_batches():
    made = []
    stopped = script(mine=lambda: made.append(callbacks.TensorBoard("logs")) or made[-1:])
    stopped.check(after_executions(8))
    assert [each._global_train_batch for each in made] == [24, 8, 24, 24]


@pytest.mark.slow
def test_a_remote_monitor_hears_of_each_epoch_once():
    import http.server
    import json
    import threading

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["epoch"])
            self.send_response(200)
            self.end_headers()

    heard = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        stopped = script(mine=lambda: [callbacks.RemoteMonitor(root, send_as_json=True)])
        stopped.stop("run", at_epoch_end(), in_validation())
        stopped.run("run")
        server.shutdown()
    assert heard == [0, 1, 2, 3]


def multi_optimizer():
    second = {".*bias": optimizers.RMSprop(0.01)}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(0.05), second))


WRAPPERS = {
    "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(
        optimizers.Adam(0.05), dynamic_growth_steps=3
    ),
    "MultiOptimizer": multi_optimizer,
    "accumulation": lambda: optimizers.Adam(0.05, gradient_accumulation_steps=3),
    "overwriting averages": lambda: optimizers.SGD(0.1, use_ema=True, ema_overwrite_frequency=5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_optimizers_that_wrap_or_accumulate(name):
    script(WRAPPERS[name], epochs=2).check(after_executions(4), in_validation())


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="it compiles nothing, and they are the same on all")
def test_every_other_optimizer_that_keras_ships():
    kinds = [kind for kind in vars(optimizers).values() if inspect.isclass(kind)]
    kinds = [kind for kind in kinds if issubclass(kind, optimizers.Optimizer)]
    plain = [kind for kind in kinds if kind.__name__ not in ("Optimizer", *WRAPPERS)]
    assert len(plain) >= 13
    for kind in plain:
        stopped = script(kind, epochs=1, validation_data=None)
        stopped.stop(kind.__name__, after_executions(2))
        assert weights_of(stopped.run(kind.__name__)) == weights_of(stopped.run()), kind


@pytest.mark.skipif(BACKEND == "jax", reason="a compiled step cannot change such a variable")
def test_a_schedule_that_counts_in_a_variable_of_its_own():
    class Counting(optimizers.schedules.LearningRateSchedule):
        def __init__(self):
            self.calls = keras.Variable(0.0, trainable=False)

        def __call__(self, step):
            self.calls.assign_add(1.0)
            return 0.5 / (1 + self.calls)

    script(lambda: optimizers.SGD(Counting()), epochs=2).check(after_executions(4))


class TwoNetworks(keras.Model):
    """Its optimizers are built by its first step, as a GAN's are."""

    def __init__(self, native=False):
        super().__init__()
        self.nets = [keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]) for _ in "ab"]
        self.first, self.others = optimizers.Adam(0.05), {"second": optimizers.Adam(0.01)}
        self.built = True
        if native:
            import torch

            self.native = torch.optim.Adam([each.value for each in self.nets[1].weights], 0.01)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.native, 0.9)

    def train_step(self, *arguments):
        x = arguments[-1][0] + keras.random.normal((4,))
        for net, optimizer in zip(self.nets, (self.first, self.others["second"])):
            loss, gradients = differentiate(net, x)
            if hasattr(self, "native") and net is self.nets[1]:
                for weight, gradient in zip(net.weights, gradients):
                    weight.value.grad = gradient
                self.native.step()
                self.scheduler.step()
            else:
                optimizer.apply(gradients, net.trainable_weights)
        return {"loss": loss}


class TwoNetworksOnJax(TwoNetworks):
    """Runs eagerly, and hands Keras the variables' new values as the step's state."""

    def train_step(self, state, batch):
        groups = (self.trainable_variables, self.non_trainable_variables)
        for group, values in zip(groups, state):
            for variable, value in zip(group, values):
                variable.assign(value)
        logs = super().train_step(batch)
        return logs, (*([each.value for each in group] for group in groups), *state[2:])


def differentiate(net, x):
    weights = [weight.value for weight in net.trainable_weights]
    if BACKEND == "jax":
        import jax

        return jax.value_and_grad(lambda at: (net.stateless_call(at, [], x)[0] ** 2).mean())(
            weights
        )
    if BACKEND == "torch":
        import torch

        loss = (net(x) ** 2).mean()
        return loss.detach(), list(torch.autograd.grad(loss, weights))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(net(x) ** 2)
    return loss, tape.gradient(loss, weights)


@pytest.mark.parametrize("native", [False, True] if BACKEND == "torch" else [False])
def test_optimizers_that_a_model_holds_and_builds_late(native):
    def make():
        model = (TwoNetworksOnJax if BACKEND == "jax" else TwoNetworks)(native)
        model.compile(run_eagerly=BACKEND == "jax")
        return model, arrays(epochs=2)

    Script(make, per_step=["loss"]).check(after_executions(3), at_epoch_end())


@pytest.mark.slow
def test_a_metric_with_a_value_for_each_class_stays_in_the_history():
    def make():
        model = dropout_model()
        model.compile("adam", "categorical_crossentropy", metrics=[keras.metrics.F1Score()])
        labels = np.eye(3, dtype="float32")[Y]
        return model, arrays(y=labels, validation_data=(X, labels))

    resumed = Script(make).check(at_epoch_end(), in_validation())
    assert np.shape(resumed["history"]["val_f1_score"]) == (3, 3)


def test_other_libraries_get_their_state_back_as_they_gave_it():
    state = {1: (2, b"\x00"), "@key": [np.float32(3), None], "$float": {"a": 2**100}}
    assert unpack(pack(state)) == state
    assert type(unpack(pack(state))["@key"][0]) is np.float32
    for size in (3, 9000):
        np.testing.assert_array_equal(unpack(pack(np.arange(size))), np.arange(size), strict=True)
