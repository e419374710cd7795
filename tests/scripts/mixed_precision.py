"""Half precision, in which one batch overflows and its update is left out.

Back ends: all
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")
x[20, 0] = 1e5
keras.mixed_precision.set_global_policy("mixed_float16")
model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 64.0), "mse")
model.fit(x, y, batch_size=8, epochs=3)
