import numpy as np
import pytest

from fitrig.callbacks.core.fingerprints import fingerprint_of_samples


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64", "int64", "U3", "bool"])
def test_any_one_value_counts_and_the_order_of_the_samples_does_not(dtype):
    x, y = np.random.RandomState(0).randint(2, size=(40, 5)).astype(dtype), np.arange(40)
    seen, order = {fingerprint_of_samples([x, y])}, np.random.RandomState(1).permutation(40)
    assert fingerprint_of_samples([x[order], y[order]]) in seen
    seen.add(fingerprint_of_samples([x, y[order]]))
    for at in np.ndindex(x.shape):
        changed = x.copy()
        changed[at] = x[x != x[at]][0]
        seen.add(fingerprint_of_samples([changed, y]))
    assert len(seen) == 2 + x.size


def test_an_array_that_is_read_in_pieces_is_read_to_its_end():
    x = np.zeros((3000, 500), "float32")
    before, x[-1, -1] = fingerprint_of_samples([x]), -0.5
    assert fingerprint_of_samples([x]) != before
