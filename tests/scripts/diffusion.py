"""A denoising model, with a copy of its network that follows a moving average.

Back ends: tensorflow
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.random((48, 4)).astype("float32")


class Diffusion(keras.Model):
    def __init__(self):
        super().__init__()
        self.normalizer = layers.Normalization()
        self.network = keras.Sequential(
            [keras.Input((4,)), layers.Dense(6, "swish"), layers.Dense(4)]
        )
        self.average = keras.models.clone_model(self.network)
        self.seeds = keras.random.SeedGenerator(1)
        self.tracker = keras.metrics.Mean("noise_loss")

    def loss_of(self, network, images):
        noise = keras.random.normal(ops.shape(images), seed=self.seeds)
        return ops.mean((network(self.normalizer(images) + noise) - noise) ** 2)

    def train_step(self, images):
        with tf.GradientTape() as tape:
            loss = self.loss_of(self.network, images)
        self.optimizer.apply(tape.gradient(loss, self.network.weights), self.network.weights)
        for weight, average in zip(self.network.weights, self.average.weights, strict=True):
            average.assign(0.9 * average + 0.1 * weight)
        return {"noise_loss": self.tracker(loss)}

    def test_step(self, images):
        return {"noise_loss": self.tracker(self.loss_of(self.average, images))}


model = Diffusion()
model.normalizer.adapt(x)
model.compile(keras.optimizers.AdamW(0.01))
model.fit(x[:40], validation_data=(x[40:],), batch_size=8, epochs=3)
