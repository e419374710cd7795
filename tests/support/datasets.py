import numpy as np


def write_npz(path, train=100, test=37, **changes):
    """Writes three classes of points that a small model can mostly tell apart."""
    random = np.random.RandomState(0)
    y = random.randint(0, 3, train + test)
    x = (np.eye(4)[y] + random.normal(0, 0.4, (len(y), 4))).astype("float32")
    arrays = {"x_train": x[:train], "y_train": y[:train], "x_test": x[train:], "y_test": y[train:]}
    arrays = {key: value for key, value in {**arrays, **changes}.items() if value is not None}
    np.savez(path, **arrays)
    return arrays
