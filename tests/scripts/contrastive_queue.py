"""Contrastive learning against a queue of earlier keys, with a momentum encoder.

Back ends: tensorflow
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.random((48, 4)).astype("float32")


class Contrastive(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential(
            [keras.Input((4,)), layers.GaussianNoise(0.1), layers.Dense(3)]
        )
        self.momentum = keras.models.clone_model(self.encoder)
        self.queue = tf.Variable(tf.zeros((16, 3)), trainable=False)

    def train_step(self, data):
        keys = self.momentum(data, training=True)
        with tf.GradientTape() as tape:
            logits = self.encoder(data, training=True) @ tf.transpose(
                tf.concat([keys, self.queue], 0)
            )
            loss = ops.mean(ops.sparse_categorical_crossentropy(tf.range(8), logits, True))
        self.optimizer.apply(tape.gradient(loss, self.encoder.weights), self.encoder.weights)
        self.queue.assign(tf.concat([keys, self.queue[:-8]], 0))
        for weight, slow in zip(self.encoder.weights, self.momentum.weights, strict=True):
            slow.assign(0.9 * slow + 0.1 * weight)
        return {"loss": loss}


model = Contrastive()
model.compile("adam")
model.fit(x, batch_size=8, epochs=3)
