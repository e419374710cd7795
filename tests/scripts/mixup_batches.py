"""Mixup in a `PyDataset` that shuffles itself, for a model with two outputs.

Back ends: jax torch
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class Mixed(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(48)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows, share = self.order[8 * index :][:8], np.float32(np.random.beta(1, 1))
        inputs = share * x[rows] + (1 - share) * x[rows[::-1]]
        return inputs, {"label": share * y[rows] + (1 - share) * y[rows[::-1]], "copy": inputs}

    def on_epoch_end(self):
        np.random.shuffle(self.order)


given = keras.Input((4,))
hidden = layers.Dense(6, "tanh")(given)
model = keras.Model(given, {"label": layers.Dense(1)(hidden), "copy": layers.Dense(4)(hidden)})
model.compile("adam", {"label": "mse", "copy": "mae"}, loss_weights={"label": 1, "copy": 0.1})
model.fit(Mixed(), epochs=3)
