"""Trains a small pipelined ResNet on IPUs, then validates each of its checkpoints.

    python examples/ipu_resnet.py --replicas 2 --splits block2_conv1

Without the Poplar SDK the same flow runs on stock TensorFlow 2.6, on one device, with fitrig's own
queue and with no pipeline. The IPU branch has not run on IPU hardware; see docs/ipu.md.

The images are synthetic unless --data names a file, so the accuracy says nothing about a real task.
"""

from __future__ import annotations

import argparse
import importlib.util
import logging
import math
from pathlib import Path
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from fitrig.callbacks import CallbackFactory, OutfeedQueue
from fitrig.callbacks.core.stages import stages_of

keras = tf.keras
GROUPS = 4
TARGET_FIELD = "validation_accuracy"


class Ipus:
    """All that needs the Poplar SDK."""

    def __init__(self, args: argparse.Namespace) -> None:
        from ipu_tensorflow_addons.keras import layers, optimizers  # type: ignore[import-not-found]
        from tensorflow.python import ipu

        self.replicas: int = args.replicas
        self.queue = ipu.ipu_outfeed_queue.IPUOutfeedQueue
        self.optimizer = optimizers.AdamIpuOptimizer
        self._group_norm = layers.GroupNormalization
        self._accumulation = args.accumulation
        # A replica has an IPU for each stage, and they are handed out in powers of two.
        per_replica = 2 ** math.ceil(math.log2(len(args.splits) + 1))
        config = ipu.config.IPUConfig()
        config.auto_select_ipus = per_replica * args.replicas
        config.configure_ipu_system()
        self.strategy = ipu.ipu_strategy.IPUStrategy()

    def norm(self, name: str) -> Any:
        return self._group_norm(
            groups=GROUPS, beta_initializer="zeros", gamma_initializer="ones", name=name
        )

    def pipeline(self, model: Any, splits: list[str]) -> list[int]:
        assignments = model.get_pipeline_stage_assignment()
        stages = stages_of([assignment.layer.name for assignment in assignments], splits)
        for assignment, stage in zip(assignments, stages):
            assignment.pipeline_stage = stage
        model.set_pipeline_stage_assignment(assignments)
        model.set_pipelining_options(
            gradient_accumulation_steps_per_replica=self._accumulation,
            gradient_accumulation_reduction_method="mean",
        )
        return stages


class Stock:
    """The same on stock TensorFlow. The stages are worked out, and all run on one device."""

    replicas = 1
    optimizer = keras.optimizers.Adam

    def __init__(self, args: argparse.Namespace) -> None:
        self.strategy = tf.distribute.get_strategy()
        self._capacity = max(args.steps_per_execution, args.validation_steps)

    def queue(self) -> OutfeedQueue:
        return OutfeedQueue(self._capacity)

    def norm(self, name: str) -> Any:
        # Keras 2.6 has no group norm. This one also needs no statistics of the batch.
        return keras.layers.LayerNormalization(axis=(1, 2, 3), name=name)

    def pipeline(self, model: Any, splits: list[str]) -> list[int]:
        return stages_of([layer.name for layer in model.layers[1:]], splits)


def resnet(shape: tuple[int, ...], classes: int, width: int, norm: Callable[[str], Any]) -> Any:
    def convolve(x: Any, filters: int, size: int, stride: int, name: str) -> Any:
        x = keras.layers.Conv2D(filters, size, stride, "same", use_bias=False, name=name)(x)
        return norm(f"{name}_norm")(x)

    images = keras.Input(shape, name="images")
    x = keras.layers.ReLU(name="stem_relu")(convolve(images, width, 3, 1, "stem"))
    for number, stride in enumerate((1, 2, 2), start=1):
        block, filters = f"block{number}", width * 2 ** (number - 1)
        y = convolve(x, filters, 3, stride, f"{block}_conv1")
        y = convolve(keras.layers.ReLU(name=f"{block}_relu")(y), filters, 3, 1, f"{block}_conv2")
        shortcut = x if stride == 1 else convolve(x, filters, 1, stride, f"{block}_shortcut")
        x = keras.layers.Add(name=f"{block}_add")([shortcut, y])
        x = keras.layers.ReLU(name=f"{block}_out")(x)
    x = keras.layers.GlobalAveragePooling2D(name="pool")(x)
    return keras.Model(images, keras.layers.Dense(classes, name="logits")(x))


def enqueuing(function: Callable[[Any, Any], Any], queue: Any) -> Callable[[Any, Any], Any]:
    """Have a loss or a metric send its mean out. Keras's own logs show one replica of the IPUs."""

    def per_sample(labels: Any, logits: Any) -> Any:
        values = function(labels, logits)
        queue.enqueue(tf.reduce_mean(values))
        return values

    return per_sample


def cross_entropy(labels: Any, logits: Any) -> Any:
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def accuracy(name: str, queue: Any) -> Any:
    """Return a metric in per cent, as Graphcore's benchmark files expect it."""

    def percent(labels: Any, logits: Any) -> Any:
        return 100 * keras.metrics.sparse_categorical_accuracy(labels, logits)

    return keras.metrics.MeanMetricWrapper(enqueuing(percent, queue), name=name)


def load_data(args: argparse.Namespace, replicas: int) -> dict[str, Any]:
    if args.data:
        with np.load(args.data) as file:
            return {key: file[key] for key in ("x_train", "y_train", "x_test", "y_test")}
    logging.info("The data is synthetic: four classes, each a pattern of its own under noise.")
    random = np.random.RandomState(0)
    patterns = random.normal(0, 1, (4, 4, 4, 3)).repeat(4, axis=1).repeat(4, axis=2)
    data = {}
    for split, steps in (("train", args.steps_per_epoch), ("test", args.validation_steps)):
        labels = random.randint(0, 4, steps * replicas * args.micro_batch_size)
        noise = random.normal(0, 1, (len(labels), *patterns.shape[1:]))
        data[f"x_{split}"], data[f"y_{split}"] = patterns[labels] + noise, labels
    return data


def samples(images: Any, labels: Any) -> Any:
    scale = 255.0 if images.dtype == np.uint8 else 1.0
    pairs = (images.astype("float32") / scale, labels.astype("int32").reshape(-1, 1))
    return tf.data.Dataset.from_tensor_slices(pairs)


def train(args: argparse.Namespace, device: Ipus | Stock, model: Any, data: Any) -> None:
    loss_queue, accuracy_queue = device.queue(), device.queue()
    model.compile(
        optimizer=device.optimizer(learning_rate=args.learning_rate),
        loss=enqueuing(cross_entropy, loss_queue),
        metrics=[accuracy("training_accuracy", accuracy_queue)],
        steps_per_execution=args.steps_per_execution,
    )
    # fitrig's periods, like `steps_per_execution`, count the steps of one replica.
    callbacks = CallbackFactory.get_callbacks(
        log_period=args.steps_per_execution,
        images_per_execution=args.steps_per_execution * device.replicas * args.micro_batch_size,
        model=model,
        micro_batches_per_epoch=args.steps_per_epoch,
        outfeed_queues=[("loss", loss_queue), ("training_accuracy", accuracy_queue)],
        checkpoint_period=args.steps_per_epoch,
        checkpoint_dir=args.checkpoint_dir,
        hyperparams=args,
    )
    shuffled = data.shuffle(len(data), seed=0).repeat()
    model.fit(
        shuffled.batch(args.micro_batch_size, drop_remainder=True),
        # The SDK shares these batches out among the replicas.
        steps_per_epoch=args.steps_per_epoch * device.replicas,
        epochs=args.epochs,
        callbacks=callbacks,
        verbose=0,
    )


def validate(args: argparse.Namespace, device: Ipus | Stock, model: Any, data: Any) -> None:
    queue, steps = device.queue(), args.validation_steps
    batches = data.batch(args.micro_batch_size, drop_remainder=True)
    model.compile(metrics=[accuracy(TARGET_FIELD, queue)], steps_per_execution=steps)
    callbacks = CallbackFactory.get_callbacks(
        log_period=steps,
        images_per_execution=steps * device.replicas * args.micro_batch_size,
        model=model,
        micro_batches_per_epoch=steps,
        outfeed_queues=[(TARGET_FIELD, queue)],
        hyperparams=args,
        fields_to_remove=["loss"],
    )
    paths = sorted(Path(args.checkpoint_dir).glob("*.h5"))
    CallbackFactory.set_validation_only_callbacks(
        callbacks, paths, True, TARGET_FIELD, 100 * args.target_accuracy, tolerance=2.0
    )
    for path in paths:
        model.load_weights(str(path))
        model.evaluate(batches, steps=steps * device.replicas, callbacks=callbacks, verbose=0)
    logging.info("optimization_metric: %s", CallbackFactory.log_optimization_metric(callbacks))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train a ResNet, then validate its checkpoints. Steps are counted per replica.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--data", help="an .npz file of x_train, y_train, x_test and y_test; images are NHWC")
    add("--epochs", type=positive, default=3, help="each ends with a checkpoint")
    add("--steps-per-epoch", type=positive, default=32, help="a multiple of an execution's steps")
    add("--steps-per-execution", type=positive, default=16, help="a multiple of --accumulation")
    add("--accumulation", type=positive, default=4, help="steps an update, on IPUs")
    add("--validation-steps", type=positive, default=8, help="from the start of the test data")
    add("--micro-batch-size", type=positive, default=8, help="samples a step, on one replica")
    add("--replicas", type=positive, default=1, help="copies of the pipeline, on IPUs")
    add("--splits", nargs="+", default=["block2_conv1"], help="layers at which stages begin")
    add("--width", type=positive, default=16, help=f"the stem's channels, a multiple of {GROUPS}")
    add("--learning-rate", type=float, default=3e-3, help="of Adam")
    add("--target-accuracy", type=float, default=0.9, help="for epoch_to_target, from 0 to 1")
    add("--checkpoint-dir", default="checkpoints", help="a folder with no checkpoints in it")
    add("--wandb", action="store_true", help="log to Weights & Biases")
    return parser


def check(args: argparse.Namespace) -> None:
    """Hold both branches to the IPU's rules, and do so before minutes of compilation."""
    stages = len(args.splits) + 1
    multiples = [
        ("--accumulation", args.accumulation, 2 * stages, "twice the number of stages"),
        ("--steps-per-execution", args.steps_per_execution, args.accumulation, "--accumulation"),
        ("--steps-per-epoch", args.steps_per_epoch, args.steps_per_execution, "an execution"),
        ("--validation-steps", args.validation_steps, 2 * stages, "twice the number of stages"),
        ("--width", args.width, GROUPS, "the norm's groups"),
    ]
    for flag, value, unit, reason in multiples:
        if value % unit:
            raise ValueError(f"{flag} must be a multiple of {unit} ({reason}), not {value}.")
    if any(Path(args.checkpoint_dir).glob("*.h5")):
        raise ValueError(f"{args.checkpoint_dir} holds another run's checkpoints. Name a new one.")


def choose_device(args: argparse.Namespace) -> Ipus | Stock:
    # Asked of TensorFlow, so that an SDK without the addons is an error, not a run on the CPU.
    if importlib.util.find_spec("tensorflow.python.ipu") is not None:
        return Ipus(args)
    logging.info("There is no Poplar SDK here: running on stock TensorFlow, with one replica.")
    return Stock(args)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    parser = make_parser()
    args = parser.parse_args()
    tf.random.set_seed(0)
    try:
        check(args)
        device = choose_device(args)
        data = load_data(args, device.replicas)
        needed = args.validation_steps * device.replicas * args.micro_batch_size
        if len(data["x_test"]) < needed:
            raise ValueError(f"--validation-steps needs {needed} test images, and there are fewer.")
        shape, classes = data["x_train"].shape[1:], int(data["y_train"].max()) + 1
        with device.strategy.scope():
            # Validation has its own model, as it has its own metric and execution length.
            models = [resnet(shape, classes, args.width, device.norm) for _ in range(2)]
            stages, _ = (device.pipeline(model, args.splits) for model in models)
    except (ValueError, KeyError, OSError) as error:
        parser.error(str(error))
    logging.info("Layers in each stage: %s", np.bincount(stages).tolist())
    with device.strategy.scope():
        train(args, device, models[0], samples(data["x_train"], data["y_train"]))
        validate(args, device, models[1], samples(data["x_test"], data["y_test"]))


if __name__ == "__main__":
    main()
