"""A user's own script. Alone, it trains what the workers or devices are compared with."""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from fitrig.callbacks import CallbackFactory, DivergedError, OutfeedQueue
from fitrig.callbacks.backends.clusters import cluster_of_strategy
from fitrig.training import make_strategy, validate
from tests.support.models import Rows, Signaller, Spy, blobs, constant_model, losses

X, Y = blobs(33)  # In batches of 8, the last has one sample, and so one replica has none.


class Manual(keras.Sequential):
    """A step that scales no loss, and logs a value that no metric keeps."""

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"constant": tf.constant(7.0)}


def classifier(kind):
    keras.utils.set_random_seed(0)
    norm = [keras.layers.BatchNormalization(synchronized=True, momentum=0.5)] * (kind == "stock")
    layers = [keras.Input((4,)), keras.layers.Dense(8, "tanh"), *norm, keras.layers.Dense(3)]
    model = (Manual if kind == "manual" else keras.Sequential)(layers)
    optimizer = keras.optimizers.SGD(
        keras.optimizers.schedules.ExponentialDecay(0.3, 5, 0.5),
        momentum=0.9,
        weight_decay=0.1,
        global_clipnorm=0.4,
        gradient_accumulation_steps=2 if kind == "stock" else None,
        use_ema=kind == "scaled",
        ema_momentum=0.5,
    )
    if kind == "scaled":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=3)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    metrics = None if kind == "manual" else ["accuracy"]
    model.compile(optimizer, loss, metrics=metrics, steps_per_execution=3)
    return model


def training(strategy, name):
    results = {}
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    for kind in ("stock", "scaled", "manual"):
        with strategy.scope():
            model = classifier(kind)
        settings = {"run_dir": f"{name}_{kind}", "wandb": kind == "stock" and name == "workers"}
        settings.update(per_step=["loss", "lr", "grad_norm"], layer_stats_every=4)
        if kind == "stock":
            settings.update(validate_every=3, checkpoint_every=3)
        history = model.fit(
            data,
            epochs=2,
            verbose=0,
            shuffle=False,
            callbacks=CallbackFactory.from_hyperparams(settings),
            validation_data=(X[:11], Y[:11]) if kind == "stock" else None,
        ).history
        results[kind] = {
            "weights": np.concatenate([w.ravel() for w in model.get_weights()]).tolist(),
            "history": {k: v for k, v in history.items() if k != "throughput"},
        }
    with strategy.scope():
        judge = classifier("stock")
    rows = validate(
        judge, f"{name}_stock", X[:11], Y[:11], batch_size=4, results_dir=f"{name}_v"
    ).rows
    results["validated"] = {row["step"]: row["metrics"]["loss"] for row in rows}
    results.update(unusual_losses(strategy))
    results["predictions"] = model.predict(X[:10], batch_size=4, verbose=0).tolist()
    return results


class Penalty(keras.layers.Layer):
    def call(self, values):
        self.add_loss(keras.ops.mean(values**2))
        return values


def unusual_losses(strategy):
    """A mask that leaves the replicas unequal parts; two outputs and a mean of no samples."""
    keras.utils.set_random_seed(0)
    tokens = np.array([[1, 2, 3], [2, 1, 1], [3, 0, 0], [1, 0, 0], [2, 2, 0]])
    with strategy.scope():
        embedding = keras.layers.Embedding(4, 2, mask_zero=True)
        masked = keras.Sequential([keras.Input((3,)), embedding, keras.layers.Dense(1)])
        x = keras.Input((4,))
        forked = keras.Model(x, [keras.layers.Dense(1, name=n)(Penalty()(x)) for n in "ab"])
        masked.compile("sgd", "mse")
        forked.compile("sgd", ["mse", "mae"])
    results = {}
    for name, model, data in (
        ("masked", masked, (tokens, tokens[..., None] * 1.0)),
        ("forked", forked, (X[:5], (X[:5, :1], X[:5, 1:2]))),
    ):
        samples = tf.data.Dataset.from_tensor_slices(data)
        history = model.fit(samples.batch(4), verbose=0, shuffle=False).history
        # Alone, Keras counts a short batch as a whole one in each output's loss.
        last = model.evaluate(samples.batch(4 if name == "masked" else 5), verbose=0)
        results[name] = {
            "weights": np.concatenate([w.ravel() for w in model.get_weights()]).tolist(),
            "history": {"loss": history["loss"], "evaluated": last},
        }
    return results


def combining(strategy, rank):
    """Worker 1 is slow, logs a key of its own, and has more memory."""
    cluster, sums = cluster_of_strategy(strategy), []

    class Own(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            logs.update(
                mine=10.0 * rank, cache_memory_mb=5.0 + rank, **{"only": 4.0} if rank else {}
            )
            time.sleep(0.3 * rank)
            sums.append(0)

    def loss(y, predicted):
        queue.enqueue(keras.ops.mean(y))
        return keras.ops.abs(y - predicted)

    def counted(values):
        sums[-1:] = [count + 1 for count in sums[-1:]]
        return uncounted(values)

    with strategy.scope():
        queue, model = OutfeedQueue(), constant_model(2, loss=loss)
    rows, spy, uncounted = Rows(2), Spy(), cluster.sum
    listed = CallbackFactory.get_callbacks(
        0, 8, model, 8, [("queued", queue)], hyperparams={"distributed_training": True}
    )
    cluster.sum = counted
    data = tf.data.Dataset.from_tensor_slices(losses(range(31))).batch(4)
    history = model.fit(
        data, verbose=0, shuffle=False, callbacks=[Own(), *listed, rows, spy]
    ).history
    del cluster.sum
    threads = psutil.Process().num_threads()
    for _ in range(300):
        cluster.sum([1])
    threads = psutil.Process().num_threads() - threads
    return {"rows": rows.rows, "sums": sums, "history": history, "new_threads": threads}


def stopping(strategy, rank):
    """In each case only worker 1 has a reason to stop."""

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.model.stop_training = rank == 1 and batch == 3

    def fit(name, values, callbacks=(), epochs=1, **settings):
        with strategy.scope():
            model, spy = constant_model(2), Spy()
        listed = CallbackFactory.from_hyperparams({"run_dir": name, **settings})
        data, ending = tf.data.Dataset.from_tensor_slices(losses(values)).batch(2), None
        try:
            model.fit(data, epochs=epochs, verbose=0, callbacks=[spy, *listed, *callbacks])
        except (DivergedError, SystemExit) as error:
            ending = error.args[0]
        return [len(spy.batches), ending]

    signaller = Signaller("on_train_batch_end", *[signal.SIGTERM] * rank, at_call=3)

    def shard(worker):
        samples = tf.data.Dataset.from_tensor_slices(losses([1] * 5))
        return samples.shard(2, worker.input_pipeline_id).batch(1)

    with strategy.scope():
        model = constant_model()
    with pytest.raises(ValueError, match=r"have \[3, 2\] batches"):
        model.fit(strategy.distribute_datasets_from_function(shard), verbose=0, shuffle=False)

    return {
        "early": fit("early", [1] * 20, [Stop()]),
        "signal": fit("signal", [1] * 8, [signaller], epochs=3),
        "resumed": fit("signal", [1] * 8, epochs=3, resume=True),
        "diverged": fit("diverged", [1] * 9 + [np.nan] + [1] * 10),
    }


def skipping(strategy, name):
    """One sample of the 14th batch is bad, and so only one replica sees it."""
    x, y = blobs(161)
    x[13 * 8, 0] = np.nan
    with strategy.scope():
        model = classifier("scaled")
    callbacks = CallbackFactory.from_hyperparams({"run_dir": f"{name}_skip", "on_spike": "skip"})
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
    model.fit(data, verbose=0, shuffle=False, callbacks=callbacks)
    return np.concatenate([w.ravel() for w in model.get_weights()]).tolist()


if __name__ == "__main__":
    gc.freeze()  # Tracing would search all that was imported for garbage, again and again.
    name = sys.argv[1]
    if name == "devices":
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
    strategy = make_strategy(timeout_seconds=120)
    rank = cluster_of_strategy(strategy).rank
    results = {"replicas": strategy.num_replicas_in_sync, "training": training(strategy, name)}
    results["skipping"] = skipping(strategy, name)
    if "TF_CONFIG" in os.environ:
        results.update(combining=combining(strategy, rank), stopping=stopping(strategy, rank))
    Path(f"{name}_{rank}.json").write_text(json.dumps(results))
