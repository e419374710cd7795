"""The same network is trained on larger and larger images.

Back ends: all
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
images = np.random.random((16, 8, 8, 1)).astype("float32")
labels = np.random.randint(2, size=16)
parts = [layers.Conv2D(2, 2), layers.GlobalAveragePooling2D(), layers.Dense(2, "softmax")]
model = keras.Sequential([keras.Input((None, None, 1)), *parts])
model.compile("adam", "sparse_categorical_crossentropy")
for stage, stride in enumerate((2, 1)):
    small = images[:, ::stride, ::stride]
    model.fit(small, labels, batch_size=4, initial_epoch=2 * stage, epochs=2 * stage + 2)
