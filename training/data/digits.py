"""The 1,797 handwritten digits of E. Alpaydin and C. Kaynak (UCI), which scikit-learn ships."""

from __future__ import annotations

import numpy as np

from .config import DataConfig
from .splits import Samples, Source, hold_out

_TEST_SAMPLES = 360


class Digits(DataConfig):
    def read(self) -> Source:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = (digits.images[..., None] / 16).astype(np.float32)
        # Not the run's seed: every run is tested on the same samples.
        train, test = hold_out(Samples(images, digits.target.astype(np.int32)), _TEST_SAMPLES, 0)
        return Source(train, test, [str(digit) for digit in range(10)])
