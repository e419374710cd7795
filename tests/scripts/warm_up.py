"""A callback counts its own steps, for a warm-up and then a cosine.

Back ends: all
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class WarmUpCosine(keras.callbacks.Callback):
    step = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.step += 1
        share = min(self.step / 5, (1 + np.cos(np.pi * self.step / 20)) / 2)
        self.model.optimizer.learning_rate = 0.05 * share


model = keras.Sequential(
    [keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dropout(0.2), layers.Dense(2, "softmax")]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=8, epochs=3, callbacks=[WarmUpCosine()])
