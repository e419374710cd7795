"""A GAN whose step is written in PyTorch, and draws from PyTorch's generator.

Back ends: torch
"""

import keras
import numpy as np
import torch
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.random((48, 4)).astype("float32")


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        self.critic = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
        self.optimizers = [keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.02)]
        self.built = True

    def descend(self, loss, network, optimizer):
        self.zero_grad()
        loss.backward()
        with torch.no_grad():
            optimizer.apply([each.value.grad for each in network.weights], network.weights)
        return loss.detach()

    def train_step(self, real):
        fakes = self.generator(torch.randn(len(real), 2))
        d_loss = ops.softplus(self.critic(fakes.detach())) + ops.softplus(-self.critic(real))
        d_loss = self.descend(d_loss.mean(), self.critic, self.optimizers[0])
        g_loss = ops.softplus(-self.critic(fakes)).mean()
        return {
            "d_loss": d_loss,
            "g_loss": self.descend(g_loss, self.generator, self.optimizers[1]),
        }


model = Gan()
model.compile()
model.fit(x, batch_size=8, epochs=3)
