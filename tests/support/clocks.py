"""Time that a test moves by hand, so that no result depends on how fast the machine is."""

import time

from fitrig.callbacks.compat.version import keras


class Clock:
    def __init__(self, monkeypatch=None):
        self.now = 1000.0
        if monkeypatch is not None:
            monkeypatch.setattr(time, "perf_counter", self)

    def __call__(self):
        return self.now


class Takes(keras.callbacks.Callback):
    """Makes executions take these many seconds on a clock, the last one over and over."""

    def __init__(self, clock, *seconds, in_evaluation=0.0, to_compile_evaluation=0.0):
        super().__init__()
        self.to_compile_evaluation = to_compile_evaluation
        self.clock, self.seconds, self.in_evaluation = clock, list(seconds), in_evaluation

    def on_train_batch_begin(self, batch, logs=None):
        self.clock.now += self.seconds.pop(0) if len(self.seconds) > 1 else self.seconds[0]

    def on_test_batch_begin(self, batch, logs=None):
        self.clock.now += self.in_evaluation + self.to_compile_evaluation
        self.to_compile_evaluation = 0.0
