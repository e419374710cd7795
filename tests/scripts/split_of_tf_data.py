"""Training and validation data are `take` and `skip` of one shuffled data set.

Back ends: all
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")
shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(48, seed=1)
model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(shuffled.take(40).batch(8), validation_data=shuffled.skip(40).batch(8), epochs=4)
