"""A queue that is a plain tensor, with a pointer, and a head that only the step calls.

Back ends: torch
"""

import keras
import numpy as np
import torch
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.random((48, 4)).astype("float32")


class Contrastive(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = layers.Dense(5, "tanh"), layers.Dense(3)
        self.head_optimizer = keras.optimizers.Adam(0.01)
        self.queue, self.pointer = torch.zeros(24, 3), 0

    def call(self, inputs):
        return self.encoder(inputs)

    def train_step(self, data):
        queries, keys = (self.head(self(data + 0.1 * torch.randn_like(data))) for _ in range(2))
        logits = queries @ torch.cat([keys.detach(), self.queue]).T
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(8))
        self.zero_grad()
        loss.backward()
        with torch.no_grad():
            for optimizer, part in (
                (self.optimizer, self.encoder),
                (self.head_optimizer, self.head),
            ):
                optimizer.apply([each.value.grad for each in part.weights], part.weights)
            self.queue[self.pointer : self.pointer + 8] = keys
        self.pointer = (self.pointer + 8) % 24
        return {"loss": loss.detach()}


model = Contrastive()
model.compile("adam")
model.fit(x, batch_size=8, epochs=3)
