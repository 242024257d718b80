"""Check that pairing rows by position does not conflict with their pandas indexes."""

from typing import Any

import numpy as np
lazy from pandas.util import hash_pandas_object

from softlogit.array_types import Array
from softlogit.inputs.frames.dataframes import get_row_index


def check_row_count(name: str, length: int, n_rows: int) -> None:
    if length != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {name} must have "
            f"{n_rows} rows; got {length}."
        )


def check_row_order(X: Any, reference_name: str = "X", /, **row_data: Any) -> None:
    """Raise a ValueError if the index of a value in `row_data` is a permutation of `X.index`.

    `reference_name` is the parameter that X was passed as.
    """
    if (index := get_row_index(X)) is None:
        return
    for name, values in row_data.items():
        if (other_index := get_row_index(values)) is not None and _is_reordered(index, other_index):
            raise make_row_order_error(name, reference_name)


def make_row_order_error(name: str, reference_name: str = "X") -> ValueError:
    return ValueError(
        f"The index of {name} holds the same labels as that of {reference_name}, in another order, "
        "so the row alignment is ambiguous. To align rows by label, pass "
        f"{name}.loc[{reference_name}.index]. To align them by position, pass {name}.values."
    )


def _is_reordered(index: Any, other_index: Any) -> bool:
    """Return True if `other_index` has the labels of `index` in a different order."""
    if len(index) != len(other_index) or index.equals(other_index):
        return False
    if index.dtype.kind == other_index.dtype.kind == "i" and not (
        index.hasnans or other_index.hasnans
    ):
        codes, other_codes = index.to_numpy(), other_index.to_numpy()
    else:
        codes, other_codes = np.split(index.append(other_index).factorize()[0], 2)
    if codes.sum() != other_codes.sum():  # This avoids the sort for nearly all unequal label sets.
        return False
    return not np.array_equal(codes, other_codes) and np.array_equal(
        np.sort(codes), np.sort(other_codes)
    )


def compute_index_digest(table: Any) -> Array:
    """Return a digest of `table.index`, with which Dask partitions are compared without transfer.

    Its shape is (1, 3): the row count, the sum of the label hashes, and the position-weighted sum.
    """
    hashes = hash_pandas_object(get_row_index(table), index=False).to_numpy()
    positions = np.arange(len(hashes), dtype=np.uint64)
    return np.array([[len(hashes), hashes.sum(), hashes @ positions]], np.uint64)


def are_reordered(digests: Array, other_digests: Array) -> bool:
    """Return True if two indexes have the same labels in different orders.

    Each argument stacks the digests of consecutive blocks, whose boundaries may differ.
    """

    def combine_digests(block_digests: Array) -> tuple[int, int, int]:
        lengths, sums, weighted_sums = block_digests.T
        return (
            lengths.sum(),
            sums.sum(),
            (weighted_sums + (lengths.cumsum() - lengths) * sums).sum(),
        )

    digest, other_digest = combine_digests(digests), combine_digests(other_digests)
    return digest[:2] == other_digest[:2] and digest != other_digest
