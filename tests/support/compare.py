"""How far two results are apart."""

import numpy as np


def assert_same_change(actual, expected, plain, least=0.02):
    """From `plain`, the result without a node. The change is so large that ignoring the node would fail."""
    actual, expected, plain = map(np.asarray, (actual, expected, plain))
    assert relative_error(expected, plain) > least
    assert relative_error(actual - plain, expected - plain) < 1e-3


def relative_error(actual, expected):
    """Relative L2 distance between two arrays or CPU tensors of one shape."""
    actual, expected = np.asarray(actual, dtype=np.float64), np.asarray(expected, dtype=np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
