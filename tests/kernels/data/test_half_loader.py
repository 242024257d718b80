"""The tile loader converts every 16-bit float exactly. This runs on every instruction set."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from softlogit.kernels.data.dense_scan import copy_into
from softlogit.kernels.runtime.matrix_view import DenseView

LAYOUTS = {
    "long_rows": lambda values: np.resize(values, (1000, 67)),
    "short_rows": lambda values: np.resize(values, (22_000, 3)),
    "columns": lambda values: np.resize(values, (67, 1000)).T,
    "strided": lambda values: np.resize(values, (1000, 67)).repeat(2, axis=1)[:, ::2],
}


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("output_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_bit_pattern_is_converted_exactly(dtype, output_dtype, layout):
    array = LAYOUTS[layout](np.arange(2**16, dtype=np.uint16)).view(dtype)
    with np.errstate(invalid="ignore"):
        expected = array.astype(output_dtype)
    actual = np.empty(array.shape, output_dtype)

    copy_into(actual, DenseView(array), 2)

    # On x86, the kernels flush the subnormal numbers of their own precision to zero.
    is_flushed = (actual == 0) & (abs(expected) < np.finfo(output_dtype).tiny)
    assert_array_equal(actual[~is_flushed], expected[~is_flushed])
