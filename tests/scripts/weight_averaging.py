"""Stochastic weight averaging, in a callback that updates its arrays in place.

Back ends: all
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class Swa(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.sums, self.count = self.model.get_weights(), 1
            return
        for total, weight in zip(self.sums, self.model.get_weights(), strict=True):
            total += weight
        self.count += 1

    def on_train_end(self, logs=None):
        self.model.set_weights([total / self.count for total in self.sums])


model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=12, epochs=5, callbacks=[Swa()])
