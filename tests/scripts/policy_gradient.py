"""Reinforcement learning on a bandit, with a call to `fit` for each episode.

Back ends: all
"""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
policy = keras.Sequential([keras.Input((2,)), layers.Dense(2, "softmax")])
policy.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
for _ in range(6):
    states = np.random.normal(size=(12, 2)).astype("float32")
    chances = policy.predict_on_batch(states)[:, 1]
    actions = (np.random.random(12) < chances).astype("int32")
    rewards = (actions == (states[:, 0] > 0)) + 0.1
    policy.fit(states, actions, sample_weight=rewards, batch_size=4)
