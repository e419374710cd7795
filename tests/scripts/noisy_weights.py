"""A callback shakes the weights with a generator of its own, by the latest losses.

Back ends: all
"""

import collections

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class Shake(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.chance, self.recent = np.random.default_rng(1), collections.deque(maxlen=4)

    def on_train_batch_end(self, batch, logs=None):
        self.recent.append(logs["loss"])
        size, weights = 0.01 * np.mean(self.recent), self.model.get_weights()
        self.model.set_weights([each + self.chance.normal(0, size, each.shape) for each in weights])


model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=8, epochs=3, callbacks=[Shake()])
