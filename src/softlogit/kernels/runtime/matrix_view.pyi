from typing import Any

import numpy as np

from softlogit.array_types import Array, FloatArray, IndexArray

def is_storage_dtype(dtype: np.dtype[Any]) -> bool: ...
def is_narrow_float(dtype: np.dtype[Any]) -> bool: ...

class DenseView:
    n_rows: int
    n_columns: int
    def __init__(
        self,
        array: Array,
        rows: IndexArray | None = None,
        columns: IndexArray | None = None,
        center: FloatArray | None = None,
        scale: FloatArray | None = None,
    ) -> None: ...

class SparseView:
    starts: IndexArray
    indices: IndexArray
    values: FloatArray
    def __init__(self, starts: IndexArray, indices: IndexArray, values: FloatArray) -> None: ...

def find_common_base(coef: object, intercept: object) -> FloatArray | None: ...
