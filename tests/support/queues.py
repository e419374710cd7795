import numpy as np


class ListQueue:
    """Any object with `enqueued` and `dequeue()` is a queue. This one gives what it was told to."""

    def __init__(self, *results, enqueued=True):
        self.results = list(results)
        self.enqueued = enqueued

    def dequeue(self):
        assert self.enqueued
        return self.results.pop(0) if self.results else np.zeros((0,))
