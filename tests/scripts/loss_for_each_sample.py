"""A siamese network whose step returns the loss of each triplet.

Back ends: tensorflow
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.random((48, 4)).astype("float32")


class Siamese(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = layers.Dense(3)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            anchor, near, far = map(self.embed, data)
            loss = ops.relu(ops.sum((anchor - near) ** 2 - (anchor - far) ** 2, axis=1) + 1)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


model = Siamese()
model.compile("adam")
model.fit(tf.data.Dataset.from_tensor_slices((x, x + 0.1, x[::-1])).batch(8), epochs=3)
