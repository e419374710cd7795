"""A callback keeps a moving average of the weights in variables of its own.

Back ends: all
"""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class Shadow(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.shadows = [keras.Variable(each, trainable=False) for each in self.model.get_weights()]

    def on_train_batch_end(self, batch, logs=None):
        for shadow, weight in zip(self.shadows, self.model.get_weights(), strict=True):
            shadow.assign(0.8 * shadow + 0.2 * ops.convert_to_tensor(weight))

    def on_train_end(self, logs=None):
        self.model.set_weights([each.numpy() for each in self.shadows])


model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=8, epochs=3, callbacks=[Shadow()])
