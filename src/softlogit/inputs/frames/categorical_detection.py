"""Detect the categorical columns of a training frame, and determine their levels."""

from typing import Any

import numpy as np

from softlogit.array_types import FloatArray, Mask
from softlogit.inputs.frames.category_codes import (
    FactorizedColumn,
    count_dask_levels,
    factorize_columns,
)
from softlogit.inputs.frames.column_kinds import classify_columns
from softlogit.inputs.frames.dataframes import get_column_names, is_dask, wrap_frame
from softlogit.inputs.frames.one_hot_encoding import CategoricalColumn, Encoding, ParsedColumns
from softlogit.inputs.frames.spellings import check_level_spellings, check_not_numeric_text
from softlogit.inputs.frames.vector_columns import VectorColumn

# The maximum row count at which distinct values are not evidence of an ID column.
MAX_ROWS_WITHOUT_ID_CHECK = 20


def factorize_categoricals(X: Any, n_threads: int = 1) -> ParsedColumns:
    """Return the factorized categorical columns and the vector columns of X, keyed by index."""
    X = wrap_frame(X, "X")
    indices, vectors = classify_columns(X)
    if indices and is_dask(X):
        return {**count_dask_levels(X, indices), **vectors}
    return {**factorize_columns(X, indices, n_threads), **vectors}


def check_no_categoricals(X: Any) -> None:
    """Raise a ValueError if X has a categorical or vector column, for callers with no encoding."""
    indices, vectors = classify_columns(X)
    if vectors:
        name = (get_column_names(X, "X") or [])[min(vectors)]
        raise ValueError(
            f"X must hold one number in each cell for this function, but its column {name!r} holds "
            f"vectors. Pass a matrix, or that column alone as X[{name!r}]."
        )
    if indices:
        name = (get_column_names(X, "X") or [])[indices[0]]
        raise ValueError(
            f"X must hold numbers for this function, but its column {name!r} is text or "
            "categorical. Encode it, as with get_dummies. Only estimators and fitting functions "
            "encode such columns."
        )


def find_encoding(
    X: Any,
    factorized: ParsedColumns,
    is_unpenalized: Mask,
    intercept: bool,
    weights: FloatArray | None,
    are_counts: bool,
) -> Encoding:
    """Return the encoding of the frame X, given its `factorized` categorical and vector columns.

    `is_unpenalized` has one entry per column of X. The indicators of an unpenalized column sum to
    the intercept, so its first level is dropped. Without an intercept, the first such column keeps
    all levels. Its levels with zero total weight are not identifiable, and are treated as unseen.
    """
    names = get_column_names(X, "X") or []
    categoricals = {}
    vector_lengths = {}
    has_constant = intercept
    for index, column in factorized.items():
        if isinstance(column, VectorColumn):
            vector_lengths[index] = column.length
            continue
        levels = read_levels(column, names[index], are_counts)
        base_index = None
        if is_unpenalized[index]:
            if weights is not None and (
                observed_levels := set(column.get_observed_values(weights))
            ):
                levels = tuple(level for level in levels if level in observed_levels)
            if has_constant and len(levels) > 1:
                base_index = 0
            has_constant = True
        categoricals[index] = CategoricalColumn(levels, base_index, bool(is_unpenalized[index]))
    return Encoding(tuple(names), categoricals, vector_lengths)


def read_levels(column: FactorizedColumn, name: Any, are_counts: bool) -> tuple[Any, ...]:
    """Return the levels of `column`, or raise a ValueError if it is not a valid categorical.

    If `are_counts` is True, y holds counts, so each level may have a single row.
    """
    levels = _list_observed_levels(column, name)
    if column.is_text:
        check_not_numeric_text(levels, name)
        check_level_spellings(levels, name)
    if not are_counts:
        _check_not_identifiers(column, name)
    return levels


def _list_observed_levels(column: FactorizedColumn, name: Any) -> tuple[Any, ...]:
    """Return the values that occur in `column`, in their declared order or else sorted."""
    levels = dict.fromkeys(column.get_observed_values())
    if column.is_text and (
        non_strings := [level for level in levels if not isinstance(level, str)]
    ):
        raise ValueError(
            f"X mixes text with values such as {non_strings[0]!r}, in column {name!r}. A column "
            "must contain only strings or only numbers; convert it to one type."
        )
    return tuple(levels if column.is_ordered else sorted(levels))


def _check_not_identifiers(column: FactorizedColumn, name: Any) -> None:
    """Raise a ValueError if over half of the rows of `column` have a unique value.

    That fraction is the Good-Turing estimate of the probability that a new row has an unseen level.
    """
    n_rows = int(column.counts.sum())
    n_singletons = int(np.count_nonzero(column.counts == 1))
    if n_rows > MAX_ROWS_WITHOUT_ID_CHECK and n_singletons > n_rows / 2:
        raise ValueError(
            f"X has values that are nearly all distinct, in column {name!r}. At most half of the "
            f"rows of a categorical column may have a unique value; got {n_singletons:,} of "
            f"{n_rows:,}. Drop the column if it contains IDs or free text, or convert it to a "
            "numeric dtype if it contains numbers."
        )
