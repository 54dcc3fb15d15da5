"""How far two results are apart."""

import numpy as np


def relative_error(actual, expected):
    """Relative L2 distance between two arrays or CPU tensors of one shape."""
    actual, expected = np.asarray(actual, dtype=np.float64), np.asarray(expected, dtype=np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
