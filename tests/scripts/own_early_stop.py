"""An early stop that is written by hand, with a helper object, and keeps the best.

Back ends: all
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class Best:
    def __init__(self):
        self.value, self.weights = np.inf, None


class StopAtMinimum(keras.callbacks.Callback):
    def __init__(self, patience):
        super().__init__()
        self.patience, self.waited, self.best = patience, 0, Best()

    def on_epoch_end(self, epoch, logs=None):
        self.waited += 1
        if logs["val_loss"] < self.best.value - 1:
            self.best.value, self.best.weights = logs["val_loss"], self.model.get_weights()
            self.waited = 0
        if self.waited >= self.patience:
            self.model.stop_training = True
            self.model.set_weights(self.best.weights)


model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=12, epochs=9, validation_split=0.25, callbacks=[StopAtMinimum(4)])
