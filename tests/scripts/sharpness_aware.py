"""Sharpness-aware minimization, as a model that wraps another.

Back ends: tensorflow
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class Sam(keras.Model):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def gradients(self, inputs, labels):
        with tf.GradientTape() as tape:
            predicted = self.network(inputs, training=True)
            loss = self.compute_loss(y=labels, y_pred=predicted)
        return tape.gradient(loss, self.trainable_weights), loss, predicted

    def train_step(self, data):
        gradients, loss, predicted = self.gradients(*data)
        moves = [0.05 * each / tf.linalg.global_norm(gradients) for each in gradients]
        for weight, move in zip(self.trainable_weights, moves, strict=True):
            weight.assign_add(move)
        gradients = self.gradients(*data)[0]
        for weight, move in zip(self.trainable_weights, moves, strict=True):
            weight.assign_sub(move)
        self.optimizer.apply(gradients, self.trainable_weights)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [data[1], predicted]))
        return {metric.name: metric.result() for metric in self.metrics}


parts = [
    keras.Input((4,)),
    layers.Dense(6),
    layers.BatchNormalization(),
    layers.Dense(2, "softmax"),
]
model = Sam(keras.Sequential(parts))
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=8, epochs=3)
