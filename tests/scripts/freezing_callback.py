"""A callback freezes a layer and raises the dropout. A traced step notices neither.

Back ends: tensorflow torch
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class Freeze(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.model.layers[0].trainable = False
            self.model.layers[1].rate = 0.6


model = keras.Sequential(
    [keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dropout(0.1), layers.Dense(2, "softmax")]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=8, epochs=4, callbacks=[Freeze()])
