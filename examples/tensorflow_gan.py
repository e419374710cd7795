"""Trains a GAN with two optimizers on TensorFlow, and saves a picture of the digits it draws.

    python examples/tensorflow_gan.py    # Stop it with Ctrl-C, and run it again.

fitrig finds both optimizers: it logs their rates and gradient norms, and a resume restores both.
The handwritten digits, by E. Alpaydin and C. Kaynak (UCI), come with scikit-learn.
"""

import argparse
import os
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits

from fitrig.callbacks import CallbackFactory

NOISE, PIXELS = 16, 64


def network(inputs: int, outputs: int, activation: str | None = None) -> keras.Model:
    hidden = [layers.Dense(128, "leaky_relu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs, activation)])


class Gan(keras.Model):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.generator = network(NOISE, PIXELS, "sigmoid")
        self.discriminator = network(PIXELS, 1)
        self.g_optimizer = keras.optimizers.Adam(1e-3, beta_1=0.5, name="generator")
        self.d_optimizer = keras.optimizers.Adam(5e-4, beta_1=0.5, name="discriminator")
        self.g_loss, self.d_loss = (keras.metrics.Mean(name) for name in ("g_loss", "d_loss"))
        self.seeds = keras.random.SeedGenerator(0)  # Unlike tf.random's state, this can be saved.

    def train_step(self, real: Any) -> dict[str, Any]:
        noise = keras.random.normal((ops.shape(real)[0], NOISE), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            on_real, on_fake = self.discriminator(real), self.discriminator(self.generator(noise))
            d_loss = ops.mean(ops.softplus(-on_real) + ops.softplus(on_fake))
            g_loss = ops.mean(ops.softplus(-on_fake))
        d_weights, g_weights = self.discriminator.weights, self.generator.weights
        d_gradients, g_gradients = (
            tape.gradient(d_loss, d_weights),
            tape.gradient(g_loss, g_weights),
        )
        self.d_optimizer.apply(d_gradients, d_weights)
        self.g_optimizer.apply(g_gradients, g_weights)
        return {"d_loss": self.d_loss(d_loss), "g_loss": self.g_loss(g_loss)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a GAN on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--run-dir", default="runs/gan")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    gan = Gan()
    gan.compile(optimizer=None, steps_per_execution=14)

    settings = {
        "run_dir": args.run_dir,
        "resume": True,
        "log_every": "10ep",
        "checkpoint_every": "10ep",
        "per_step": ["d_loss", "g_loss", "lr", "grad_norm"],
        "layer_stats_every": "1ep",
    }
    images = load_digits().data[:1792].astype("float32") / 16
    callbacks = CallbackFactory.from_hyperparams(settings)
    gan.fit(images, batch_size=64, epochs=args.epochs, verbose=0, callbacks=callbacks)

    drawn = ops.reshape(gan.generator(keras.random.normal((100, NOISE), seed=0)), (10, 10, 8, 8))
    framed = ops.pad(drawn, [(0, 0), (0, 0), (1, 1), (1, 1)])
    picture = Path(args.run_dir, "digits.png")
    keras.utils.save_img(picture, ops.reshape(ops.transpose(framed, (0, 2, 1, 3)), (100, 100, 1)))
    print(f"The generator's digits are in {picture}")


if __name__ == "__main__":
    main()
