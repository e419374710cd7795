"""A shuffled Hugging Face stream in torchdata's loader.

Back ends: torch
"""

import datasets
import keras
import numpy as np
import torch
from keras import layers
from torchdata.stateful_dataloader import StatefulDataLoader

keras.utils.set_random_seed(0)
x = np.random.normal(size=(48, 4)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")


def collate(samples):
    return tuple(torch.tensor([each[key] for each in samples]) for key in "xy")


stream = (
    datasets.Dataset.from_dict({"x": x, "y": y}).to_iterable_dataset().shuffle(1, buffer_size=16)
)
model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(StatefulDataLoader(stream, batch_size=8, collate_fn=collate), epochs=4, shuffle=False)
