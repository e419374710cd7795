"""Q-learning, in which a callback copies the weights to a target network now and then.

Back ends: all
"""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


class Bootstrap(keras.callbacks.Callback):
    def __init__(self, target):
        super().__init__()
        self.target, self.steps = target, 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if self.steps % 4 == 0:
            self.target.set_weights(self.model.get_weights())


model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
model.compile("adam", "huber")
target = keras.models.clone_model(model)
bootstrap = Bootstrap(target)
for _ in range(4):
    values = y[:, None] + 0.9 * ops.convert_to_numpy(target(x[::-1].copy()))
    model.fit(x, values, batch_size=16, callbacks=[bootstrap])
