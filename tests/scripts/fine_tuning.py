"""A new head is trained on a frozen base, and then the whole model at a low rate.

Back ends: all
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")
base = keras.Sequential([keras.Input((4,)), layers.Dense(6), layers.BatchNormalization()])
model = keras.Sequential([keras.Input((4,)), base, layers.Dense(2, "softmax")])
for is_thawed, rate, epochs in ((False, 0.01, 1), (True, 0.001, 2)):
    base.trainable = is_thawed
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=8, epochs=epochs)
