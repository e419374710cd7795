"""Trains a digit classifier from a PyTorch DataLoader, in several processes.

    torchrun --nproc-per-node 2 examples/torch_workers.py    # Stop it, and run it again.

It needs Keras 3.16, which wraps the model in DDP, and scikit-learn, which has the handwritten
digits by E. Alpaydin and C. Kaynak (UCI).
"""

import argparse
import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch
from keras import layers
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from fitrig.callbacks import CallbackFactory


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a digit classifier under torchrun.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--run-dir", default="runs/torch_workers")
    args = parser.parse_args()
    keras.distribution.initialize()  # It gives each worker its own GPU, if there are any.
    keras.utils.set_random_seed(0)

    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    train, held_out = Subset(digits, range(1536)), Subset(digits, range(1536, 1792))
    sampler = DistributedSampler(train)  # Each worker reads its own share.
    reshuffle = keras.callbacks.LambdaCallback(on_epoch_begin=lambda e, _: sampler.set_epoch(e))

    hidden = [layers.Dense(128, "relu"), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["acc"])

    settings = {"run_dir": args.run_dir, "resume": True, "keep_last": 1, "keep_best": 1}
    settings["layer_stats_every"] = 10
    model.fit(
        DataLoader(train, 32, sampler=sampler),
        validation_data=DataLoader(held_out, 32, sampler=DistributedSampler(held_out)),
        epochs=args.epochs,
        shuffle=False,
        verbose=0,
        callbacks=[reshuffle, *CallbackFactory.from_hyperparams(settings)],
    )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
