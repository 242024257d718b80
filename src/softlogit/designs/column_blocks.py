"""A matrix stored as a sum of column blocks, so that a few columns can be replaced cheaply."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from softlogit.array_types import FloatArray, IndexArray, Mask, RowIndexer

# Below this fraction of nonzeros, SciPy's sparse products are faster than dense products.
MAX_SPARSE_BLOCK_DENSITY = 0.1
# The roundoff error of a sum, relative to the sum of the absolute values of its terms.
RELATIVE_ROUNDOFF_TOLERANCE = 1e-8


class ColumnBlock(NamedTuple):
    """The values of some columns of [X 1], in the user's coordinates."""

    values: Any
    """A dense or sparse matrix. A single row is broadcast to all rows."""
    columns: IndexArray
    """The column indices. The intercept has the last index."""


# A column that is in no block is 0.
type ColumnBlocks = list[ColumnBlock]


def make_column_block(values: Any, columns: Any) -> ColumnBlock:
    """Return a block that stores `values` as dense or as sparse, depending on their density."""
    is_dense = isinstance(values, np.ndarray)
    n_nonzeros = np.count_nonzero(values) if is_dense else values.nnz
    if values.shape[0] > 1 and n_nonzeros < MAX_SPARSE_BLOCK_DENSITY * np.prod(values.shape):
        return ColumnBlock(csr_array(values), np.asarray(columns, np.intp))
    return ColumnBlock(values if is_dense else values.toarray(), np.asarray(columns, np.intp))


def omit_block_columns(blocks: ColumnBlocks, columns: Any) -> ColumnBlocks:
    """Return `blocks` without `columns`. A block that has none of them is not copied."""
    remaining_blocks = []
    for values, block_columns in blocks:
        indices = np.flatnonzero(~np.isin(block_columns, columns))
        if len(indices) == len(block_columns) > 0:
            remaining_blocks.append(ColumnBlock(values, block_columns))
        elif len(indices):
            remaining_blocks.append(make_column_block(values[:, indices], block_columns[indices]))
    return remaining_blocks


def take_block_rows(blocks: ColumnBlocks, rows: RowIndexer) -> ColumnBlocks:
    """Return `blocks` restricted to `rows`. A block with a single row is unchanged."""
    if isinstance(rows, slice) and rows == slice(None):
        return blocks
    return [
        ColumnBlock(values if values.shape[0] == 1 else values[rows], columns)
        for values, columns in blocks
    ]


def multiply_blocks(blocks: ColumnBlocks, matrix: FloatArray, n_rows: int) -> FloatArray:
    """Return `(blocks @ matrix).T`, with shape (matrix.shape[1], n_rows).

    The result is transposed because NumPy is faster when the last axis is the long one.
    """
    product, constant = None, np.zeros((matrix.shape[1], 1))
    for values, columns in blocks:
        block_product = matrix[columns].T @ values.T
        if values.shape[0] == 1:
            constant += block_product
        elif product is None:
            product = np.ascontiguousarray(block_product)
        else:
            product += block_product
    if product is None:
        return constant.repeat(n_rows, axis=1)
    if constant.any():
        product += constant
    return product


def find_moved_rows(blocks: ColumnBlocks, directions: FloatArray | None, n_rows: int) -> Mask:
    """Return True for each row whose product with any column of `directions` exceeds roundoff."""
    if directions is None or not directions.size:
        return np.zeros(n_rows, bool)
    abs_blocks = [ColumnBlock(abs(values), columns) for values, columns in blocks]
    bounds = RELATIVE_ROUNDOFF_TOLERANCE * multiply_blocks(abs_blocks, abs(directions), n_rows)
    return np.asarray((abs(multiply_blocks(blocks, directions, n_rows)) > bounds).any(axis=0))


def scale_block_rows(blocks: ColumnBlocks, row_scales: FloatArray) -> ColumnBlocks:
    """Return `diag(row_scales) @ blocks`."""
    return [ColumnBlock(values * row_scales[:, None], columns) for values, columns in blocks]


def sum_weighted_rows(blocks: ColumnBlocks, weights: FloatArray, n_columns: int) -> FloatArray:
    """Return `weights @ blocks`, with shape (len(weights), n_columns)."""
    sums = np.zeros((len(weights), n_columns))
    for values, columns in blocks:
        is_broadcast = values.shape[0] == 1
        block_weights = weights.sum(axis=1, keepdims=True) if is_broadcast else weights
        sums[:, columns] += block_weights @ values
    return sums
