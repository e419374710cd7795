"""A stateful recurrent layer, whose state a callback resets at each epoch.

Back ends: all
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
wave = np.sin(np.arange(37, dtype="float32"))
model = keras.Sequential(
    [keras.Input((3, 1), 2), layers.SimpleRNN(3, stateful=True), layers.Dense(1)]
)
model.compile("adam", "mse")
reset = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.layers[0].reset_state())
model.fit(wave[:36].reshape(12, 3, 1), wave[3::3], 2, epochs=3, shuffle=False, callbacks=[reset])
