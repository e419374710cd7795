"""A teacher is trained, and then a student learns from it through `compute_loss`.

Back ends: all
"""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher

    def call(self, inputs):
        return self.student(inputs)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        soft = keras.losses.kl_divergence(self.teacher(x, training=False), y_pred)
        return ops.mean(soft + keras.losses.sparse_categorical_crossentropy(y, y_pred))


model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=16, epochs=1)
model.trainable = False
distiller = Distiller(keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax")]), model)
distiller.compile("adam")
distiller.fit(x, y, batch_size=8, epochs=3)
