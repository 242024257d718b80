"""An int16 copy of a dense array, which is shared by the views of its rows."""

import mmap

import numpy as np

from softlogit.array_types import Array, FloatArray
from softlogit.kernels.data.dense_scan import compute_column_max_abs, quantize_to_int16
from softlogit.kernels.runtime.matrix_view import DenseView
from softlogit.kernels.runtime.resources import get_memory_limit

# Scaled entries are below 2^15 in magnitude. An entry that would round up to 2^15 saturates.
MAGNITUDE_BITS = 15
# This cap keeps the scale of a column of tiny values finite in float64.
MAX_SCALE_EXPONENT = 1000
# Passes apply the center and the scale in float32, where larger values could overflow.
MAX_AFFINE_MAGNITUDE = 2.0**60


def is_memory_mapped(array: Array) -> bool:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner.obj if isinstance(owner, memoryview) else owner, mmap.mmap)


def can_quantize(array: Array) -> bool:
    """Return whether an int16 copy takes 1/4 of `array` and at most 1/4 of the memory limit."""
    return (
        array.itemsize == 8 and 8 * array.size <= get_memory_limit() and not is_memory_mapped(array)
    )


class QuantizedCopy:
    """An int16 copy of `array`, stored as `values` = round((array - center) * scale).

    Each scale is a power of two. `column_max_abs` has the column maxima of abs(array - center), or
    is None to compute them.
    """

    def __init__(
        self, array: Array, center: FloatArray, column_max_abs: FloatArray | None, n_threads: int
    ) -> None:
        if column_max_abs is None:
            centered_view = DenseView(array, None, None, center, np.ones(len(center)))
            column_max_abs = compute_column_max_abs(centered_view, n_threads)
        _, exponents = np.frexp(column_max_abs)
        self.center = center
        self.scale = np.ldexp(1.0, (MAGNITUDE_BITS - exponents).clip(max=MAX_SCALE_EXPONENT))
        self.scale[column_max_abs == 0] = 1
        self.values = quantize_to_int16(DenseView(array, None, None, center, self.scale), n_threads)

    def compute_affine_transform(
        self, center: FloatArray, scale: FloatArray
    ) -> tuple[FloatArray, FloatArray] | None:
        """Return the center and scale that map `values` to (array - center) * scale.

        Return None if either is too large for float32 arithmetic.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            transform = (center - self.center) * self.scale, scale / self.scale
        is_in_range = all((abs(vector) < MAX_AFFINE_MAGNITUDE).all() for vector in transform)
        return transform if is_in_range else None
