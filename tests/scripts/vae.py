"""A variational autoencoder, with a step of its own and no `call`.

Back ends: tensorflow
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.random((48, 4)).astype("float32")


class Vae(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((4,)), layers.Dense(4)])
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(4, "sigmoid")])
        self.seeds = keras.random.SeedGenerator(1)
        self.total, self.kl = keras.metrics.Mean("loss"), keras.metrics.Mean("kl_loss")

    @property
    def metrics(self):
        return [self.total, self.kl]

    def train_step(self, data):
        with tf.GradientTape() as tape:
            mean, log_var = ops.split(self.encoder(data), 2, axis=1)
            noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
            decoded = self.decoder(mean + ops.exp(log_var / 2) * noise)
            kl = ops.mean(ops.exp(log_var) + mean**2 - 1 - log_var) / 2
            loss = ops.mean(keras.losses.binary_crossentropy(data, decoded)) + kl
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": self.total(loss), "kl_loss": self.kl(kl)}


model = Vae()
model.compile(keras.optimizers.Adam(0.01))
model.fit(x, batch_size=8, epochs=3)
