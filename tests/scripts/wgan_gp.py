"""A Wasserstein GAN with a gradient penalty. Only the first step builds its networks.

Back ends: tensorflow
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.random((48, 4)).astype("float32")


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([layers.Dense(6, "relu"), layers.Dense(4)])
        self.critic = keras.Sequential([layers.Dense(6, "tanh"), layers.Dense(1)])
        self.seeds = keras.random.SeedGenerator(1)

    def compile(self, generator_optimizer, critic_optimizer):
        super().compile()
        self.generator_optimizer, self.critic_optimizer = generator_optimizer, critic_optimizer

    def fakes_like(self, real):
        return self.generator(keras.random.normal((ops.shape(real)[0], 2), seed=self.seeds))

    def train_step(self, real):
        for _ in range(2):
            with tf.GradientTape() as tape:
                fakes = self.fakes_like(real)
                between = (fakes + real) / 2
                with tf.GradientTape() as inner:
                    inner.watch(between)
                    scores = self.critic(between)
                penalty = ops.mean((ops.norm(inner.gradient(scores, between), axis=1) - 1) ** 2)
                d_loss = ops.mean(self.critic(fakes) - self.critic(real)) + 10 * penalty
            weights = self.critic.trainable_weights
            self.critic_optimizer.apply(tape.gradient(d_loss, weights), weights)
        with tf.GradientTape() as tape:
            g_loss = -ops.mean(self.critic(self.fakes_like(real)))
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


model = Gan()
model.compile(keras.optimizers.Adam(0.01), keras.optimizers.RMSprop(0.01))
model.fit(tf.data.Dataset.from_tensor_slices(x).shuffle(48).batch(8), epochs=3)
