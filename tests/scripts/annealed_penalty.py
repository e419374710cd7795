"""A callback anneals a penalty through a variable, and another through a plain number.

Back ends: all
"""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.random((48, 4)).astype("float32")


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layers.Dense(2), layers.Dense(4)
        self.beta, self.gamma = keras.Variable(0.0, trainable=False), 0.1

    def call(self, inputs):
        code = self.encoder(inputs)
        self.add_loss(self.beta * ops.mean(code**2) + self.gamma * ops.mean(ops.abs(code)))
        return self.decoder(code)


class Anneal(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.beta.assign(self.model.beta + 0.2)
        self.model.gamma *= 2


model = Autoencoder()
model.compile("adam", "mse")
model.fit(x, x, batch_size=10, epochs=4, callbacks=[Anneal()])
