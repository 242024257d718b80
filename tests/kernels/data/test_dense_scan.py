import numpy as np
import pytest
from numpy.testing import assert_array_equal

from softlogit.kernels.data.dense_scan import compute_column_max_abs, copy_into
from softlogit.kernels.runtime.matrix_view import DenseView

# The shapes lie on both sides of each window size.
SHAPES = [(1, 1), (700, 3), (300, 15), (70, 16), (517, 33), (23, 128), (9, 129), (261, 425)]


def make_integer_valued_matrix(shape, order):
    return np.random.default_rng(0).integers(-30_000, 30_000, shape).astype(float, order=order)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", SHAPES)
def test_column_max_abs_matches_numpy(shape, order):
    X = make_integer_valued_matrix(shape, order)
    X[-1, -1] = np.nan
    assert_array_equal(compute_column_max_abs(DenseView(X), 2), abs(X).max(axis=0))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", SHAPES)
def test_copy_into_preserves_values(shape, order):
    X = make_integer_valued_matrix(shape, order)
    for dtype in (np.float64, np.float32, np.int16):
        out = np.zeros(shape, dtype)
        copy_into(out, DenseView(X), 2)
        assert_array_equal(out, X)
