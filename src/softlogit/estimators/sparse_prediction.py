"""Predict from a `coef_` that is sparse or user-assigned, and so is not in the kernels' layout.

For a few rows, converting the layout costs more than the prediction, so `coef_` is read directly.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.designs.dense import DenseDesign
from softlogit.designs.protocol import OutputKind
from softlogit.designs.sparse import SparseDesign
from softlogit.inputs.coefficients import to_feature_major
from softlogit.kernels.runtime.blas_threads import ignore_float_errors
from softlogit.objective.prediction import predict_rows

# The minimum size of coef_ at which indexing it is faster than copying it.
MIN_COEF_COUNT_TO_AVOID_COPY = 2**14
# The minimum row count of a dense X at which copying coef_ is cheap relative to X @ coef_.T.
MIN_DENSE_ROWS_TO_COPY = 32

# A function with the arguments and the result of `predict_rows`.
type RowPredictor = Callable[[Any, FloatArray, OutputKind, FloatArray | None], FloatArray | None]


def predict_from_coef(
    design: DenseDesign | SparseDesign,
    coef: Any,
    intercept: Any,
    output_kind: OutputKind,
    offset: FloatArray | None,
    predict: RowPredictor = predict_rows,
) -> FloatArray | None:
    """Return `output_kind` for each row of `design`, or None if X or a logit is not finite.

    `coef` is a dense or sparse matrix of shape (n_outputs, n_features).
    """
    if coef.shape[0] * coef.shape[1] >= MIN_COEF_COUNT_TO_AVOID_COPY:
        if isinstance(design, SparseDesign):
            if design.matrix.nnz < design.n_features:
                design, coef = _restrict_to_nonzero_columns(design, coef)
        elif design.n_rows < MIN_DENSE_ROWS_TO_COPY:
            X = design.to_stored_matrix()
            if not np.isfinite(X).all():
                return None
            with ignore_float_errors():
                logits = np.asarray(coef @ X.T.astype(np.float64, copy=False)).T
            # With the logits as its offset, the kernel only adds the intercept and applies softmax.
            offset = np.ascontiguousarray(logits if offset is None else logits + offset)
            design = DenseDesign(np.zeros((len(X), 1)), 1)
            coef = np.zeros((coef.shape[0], 1))
    return predict(design, to_feature_major(coef, intercept), output_kind, offset)


def _restrict_to_nonzero_columns(design: SparseDesign, coef: Any) -> tuple[SparseDesign, Array]:
    """Return `design` and a dense `coef`, without the columns that have no stored value in X."""
    X = design.matrix
    # Column 0 is always included, so that the result has at least one column.
    columns, positions = np.unique(np.append(X.indices, [0]), return_inverse=True)
    csr_arrays: Any = X.data, positions[:-1], X.indptr
    restricted_design = SparseDesign(
        csr_array(csr_arrays, shape=(X.shape[0], len(columns))), design.n_threads
    )
    if isinstance(coef, np.ndarray):
        return restricted_design, coef[:, columns]
    return restricted_design, _take_sparse_columns(coef.tocsr(), columns)


def _take_sparse_columns(coef: Any, columns: IndexArray) -> Array:
    """Return `coef[:, columns]` as a dense array, for a CSR matrix `coef`.

    It uses binary search, because SciPy's column indexing takes O(n_features) time.
    """
    if not coef.has_canonical_format:
        return np.asarray(coef[:, columns].toarray())
    dense_coef = np.zeros((coef.shape[0], len(columns)))
    column_indices = columns.astype(coef.indices.dtype)
    for row, start, end in zip(dense_coef, coef.indptr[:-1], coef.indptr[1:], strict=True):
        if start < end:
            positions = start + coef.indices[start : end - 1].searchsorted(column_indices)
            row[:] = np.where(coef.indices[positions] == column_indices, coef.data[positions], 0)
    return dense_coef
