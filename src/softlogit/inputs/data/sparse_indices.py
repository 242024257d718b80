"""Validate the index arrays of SciPy sparse matrices."""

from typing import Any

import numpy as np

from softlogit.array_types import Array
from softlogit.inputs.messages import format_values


def check_sparse_indices(X: Any, name: str) -> None:
    """Raise a ValueError if the sparse matrix X, passed as the parameter `name`, is malformed.

    SciPy's `check_format` may modify the matrix, and its conversions do not check bounds.
    """

    def make_error(cause: str) -> ValueError:
        return ValueError(f"{name} is a malformed sparse matrix: {cause}.")

    def check_index_range(indices: Array, limit: int) -> None:
        if indices.dtype.kind not in "iu":
            raise make_error(f"indices must have an integer dtype; got {indices.dtype}")
        if X.data.ndim != (expected_ndim := 3 if X.format == "bsr" else 1):
            raise make_error(f"data must have ndim={expected_ndim}; got shape {X.data.shape}")
        if indices.shape != X.data.shape[:1]:
            raise make_error(f"indices must have shape {X.data.shape[:1]}; got {indices.shape}")
        if indices.size and (indices.min() < 0 or indices.max() >= limit):
            raise make_error(
                f"indices must be in [0, {limit}); got the range [{indices.min()}, {indices.max()}]"
            )

    if X.format == "coo":
        for indices, limit in zip(X.coords, X.shape, strict=True):
            check_index_range(indices, limit)
    elif X.format in ("csr", "csc", "bsr"):
        shape = np.floor_divide(X.shape, X.blocksize if X.format == "bsr" else 1)
        major_size, limit = shape[::-1] if X.format == "csc" else shape
        indptr = X.indptr
        if indptr.shape != (major_size + 1,):
            raise make_error(f"indptr must have shape ({major_size + 1},); got {indptr.shape}")
        if not (indptr[0] == 0 and indptr[-1] <= len(X.indices)):
            raise make_error(
                f"indptr must start at 0 and end at or below len(indices)={len(X.indices)}; got "
                f"{indptr[0]} and {indptr[-1]}"
            )
        if not (is_ordered := indptr[1:] >= indptr[:-1]).all():
            raise make_error(
                f"indptr must be non-decreasing; got a decrease at index {is_ordered.argmin() + 1}"
            )
        check_index_range(X.indices, limit)
    elif X.format == "lil":
        lengths = list(map(len, X.rows))
        if len(lengths) != X.shape[0]:
            raise make_error(f"rows must have length {X.shape[0]}; got {len(lengths)}")
        if lengths != (data_lengths := list(map(len, X.data))):
            raise make_error(
                f"the lists in data must have the lengths [{format_values(lengths)}] of those in "
                f"rows; got [{format_values(data_lengths)}]"
            )
        for row in X.rows:
            if row and not (min(row) >= 0 and max(row) < X.shape[1]):
                raise make_error(
                    f"indices must be in [0, {X.shape[1]}); got the range [{min(row)}, {max(row)}]"
                )
    elif X.format == "dia" and X.offsets.shape != X.data.shape[:1]:
        raise make_error(f"offsets must have shape {X.data.shape[:1]}; got {X.offsets.shape}")
