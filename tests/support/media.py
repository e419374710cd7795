"""A user's callback that logs images, a table and a histogram at each epoch's end."""

import numpy as np
import wandb

from fitrig.callbacks.compat.version import IS_KERAS_2, keras

HOSTILE = "<script>alert(1)</script>"


class LogsMedia(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["weights"] = wandb.Histogram([0, 1, 1], num_bins=2)
        if not IS_KERAS_2:  # That stack has no Pillow.
            image = wandb.Image(np.full((4, 4, 3), 60 * epoch, "uint8"), caption=HOSTILE)
            logs["samples"] = [image]
            logs["guesses"] = wandb.Table(["text", "score"], [[HOSTILE, epoch]])
