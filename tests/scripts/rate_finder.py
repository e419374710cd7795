"""A callback raises the rate at each step, and the best rate then trains the model.

Back ends: all
"""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class RateFinder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.history = {}

    def on_train_begin(self, logs=None):
        self.first_weights = self.model.get_weights()

    def on_train_batch_end(self, batch, logs=None):
        rate = float(ops.convert_to_numpy(self.model.optimizer.learning_rate))
        self.history.setdefault("rate", []).append(rate)
        self.history.setdefault("loss", []).append(logs["loss"])
        self.model.optimizer.learning_rate = rate * 1.5

    def on_train_end(self, logs=None):
        self.model.set_weights(self.first_weights)


model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2, "softmax")])
model.compile(keras.optimizers.SGD(0.001), "sparse_categorical_crossentropy")
finder = RateFinder()
model.fit(x, y, batch_size=8, epochs=3, callbacks=[finder])
model.optimizer.learning_rate = finder.history["rate"][np.argsort(finder.history["loss"])[9]]
model.fit(x, y, batch_size=8)
