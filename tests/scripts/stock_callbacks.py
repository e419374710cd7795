"""Keras's own callbacks, with class weights and validation at every second epoch.

Back ends: all
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")
model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
callbacks = [
    keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=1),
    keras.callbacks.EarlyStopping("loss", 1, patience=5, restore_best_weights=True),
    keras.callbacks.ModelCheckpoint("best.weights.h5", "loss", 0, True, save_weights_only=True),
    keras.callbacks.CSVLogger("log.csv"),
    keras.callbacks.TerminateOnNaN(),
]
validation = {"validation_split": 0.25, "validation_freq": 2}
model.fit(x, y, 12, epochs=9, class_weight={0: 1, 1: 3}, callbacks=callbacks, **validation)
