from pathlib import Path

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


def write_images(root, count=12, size=(10, 8)):
    """Writes noisy images of two classes that differ in colour."""
    from PIL import Image

    random = np.random.RandomState(0)
    for name, colour in (("red", (200, 40, 40)), ("blue", (40, 40, 200))):
        Path(root, name).mkdir(parents=True)
        for number in range(count):
            pixels = np.array(colour) + random.randint(-40, 40, (*size, 3))
            Image.fromarray(pixels.astype("uint8")).save(Path(root, name, f"{number}.png"))
