"""Detect columns that cannot vary independently: a factor's indicators, powers and products."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from softlogit.analysis.existence.row_space import get_fixed_normals
from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.fitting.existence_result import format_names
from softlogit.inference.fit_state import Estimate
from softlogit.kernels.data.dense_scan import select_evenly_spaced_rows

# The search samples `ROWS_PER_COLUMN` evenly spaced rows per column (at least `MIN_ROW_COUNT`), and
# up to `ROWS_PER_INDICATOR` rows in which each indicator is 1.
ROWS_PER_COLUMN, MIN_ROW_COUNT, ROWS_PER_INDICATOR = 4, 500, 10
# The residual of an exact relation between unit-norm columns after rounding to float32.
TOLERANCE = 1e-4
# The maximum residual of a derived column that was rounded to a few digits.
MAX_ROUNDED_RESIDUAL = 0.02
# The maximum ratio of a rounded derived column's residual to the residual of a linear relation.
MAX_RESIDUAL_RATIO = 0.1
# The minimum number of distinct values in a power, or of nonzeros in a product. With fewer, the
# relation could hold by chance.
MIN_VALUE_COUNT = 5

# The index of a derived column, and the indices of the columns that it is computed from.
type Relation = tuple[int, list[int]]


class OneCounts(NamedTuple):
    """The number of 1s in each indicator column, by column index, and the number of rows."""

    counts: Counter[int]
    n_rows: int

    def select_base(self, columns: list[int], aliased_columns: list[int]) -> list[int]:
        """Return a list with the base-level column among `columns`, or [] if the base is all zeros.

        If every row has a 1 in `columns`, the base level is the first column in `aliased_columns`,
        or else the first indicator column.
        """
        indicator_columns = [j for j in columns if j in self.counts]
        if sum(self.counts[j] for j in indicator_columns) != self.n_rows:
            return []
        return ([j for j in indicator_columns if j in aliased_columns] + indicator_columns)[:1]


def count_ones(indicators: dict[int, Mask]) -> Counter[int]:
    return Counter({j: int(np.count_nonzero(is_one)) for j, is_one in indicators.items()})


def select_base_indicator(
    columns: list[int], indicators: dict[int, Mask], aliased_columns: list[int]
) -> list[int]:
    """Return `OneCounts.select_base` for `indicators` that cover all rows."""
    masks = {j: indicators[j] for j in columns if j in indicators}
    n_rows = max(map(len, masks.values()), default=0)
    return OneCounts(count_ones(masks), n_rows).select_base(columns, aliased_columns)


def find_overlaps(masks: list[Mask]) -> Mask:
    """Return a matrix whose entry (i, j), for j < i, is True if masks i and j share a row."""
    bits = np.array([np.packbits(mask) for mask in masks])
    overlaps = np.zeros((len(masks), len(masks)), bool)
    for index in range(1, len(masks)):
        nonzero_bytes = np.flatnonzero(bits[index])
        overlaps[index, :index] = (bits[:index, nonzero_bytes] & bits[index, nonzero_bytes]).any(1)
    return overlaps


def format_group_note(group: list[int], column_names: Any) -> str:
    """Return the note of a summary for the indicator columns at the indices `group`."""
    names = format_names(np.fromiter((column_names[j] for j in group), object))
    return f"The columns {names} are taken as the levels of one factor."


def group_indicators(
    indicators: dict[int, Mask], declared_groups: list[list[int]]
) -> list[list[int]]:
    """Return `group_exclusive_columns` for `indicators` that cover all rows."""
    overlaps = find_overlaps(list(indicators.values()))
    return group_exclusive_columns(list(indicators), overlaps, declared_groups)


def group_exclusive_columns(
    indicator_columns: list[int], overlaps: Mask, declared_groups: list[list[int]]
) -> list[list[int]]:
    """Return `declared_groups`, then mutually exclusive groups of the other `indicator_columns`.

    `overlaps` comes from `find_overlaps`. Each column, in order, joins the most recently created
    group that is 0 in all rows where the column is 1.
    """
    ungrouped_columns = indicator_columns
    for columns in declared_groups:
        if invalid_columns := sorted(set(columns) - set(ungrouped_columns)):
            raise ValueError(
                "Each column in factors must hold only 0s and 1s, be listed once, and be used with "
                f"discrete=True; got the columns {invalid_columns}."
            )
        ungrouped_columns = [j for j in ungrouped_columns if j not in columns]
    positions = {column: position for position, column in enumerate(indicator_columns)}
    groups: list[list[int]] = []
    for column in ungrouped_columns:
        overlapping_columns = set(compress(indicator_columns, overlaps[positions[column]].tolist()))
        for columns in reversed(groups):
            if overlapping_columns.isdisjoint(columns):
                columns.append(column)
                break
        else:
            groups.append([column])
    return [columns for columns in declared_groups if columns] + groups


def format_relation(relation: Relation, names: list[Any]) -> str:
    """Return the error message for effects that would hold a derived column fixed."""
    source_names = " and ".join(repr(names[j]) for j in relation[1])
    return (
        "Marginal effects require columns that can vary independently; got column "
        f"{names[relation[0]]!r}, which is a power, product or logarithm of {source_names}. "
        "Compute it in a formula, as in multinom('y ~ a * b + I(a**2)', data), which reports "
        "effects per variable."
    )


@dataclass(frozen=True)
class _SearchRows:
    """The rows that `select_search_rows` selects. `+` appends those of the next shards."""

    X: FloatArray
    noise: FloatArray
    is_evenly_spaced: Mask
    is_numeric: Mask

    def __add__(self, other: _SearchRows) -> _SearchRows:
        X = np.concatenate([self.X, other.X])
        is_evenly_spaced = np.concatenate([self.is_evenly_spaced, other.is_evenly_spaced])
        is_one = X[:, ~self.is_numeric] > 0.5
        is_retained = is_evenly_spaced | (
            is_one & (is_one.cumsum(axis=0) <= ROWS_PER_INDICATOR)
        ).any(1)
        noise = np.maximum(self.noise, other.noise)
        return _SearchRows(X[is_retained], noise, is_evenly_spaced[is_retained], self.is_numeric)


def find_derived_column(estimate: Estimate, indicator_columns: list[int]) -> Relation | None:
    """Return a relation among the columns of a fit that are not aliased, or None."""
    columns = np.flatnonzero(estimate.to_user[:-1].any(axis=1))
    if len(columns) < 2:
        return None
    is_numeric = np.array([column not in indicator_columns for column in columns.tolist()])
    n_rows = estimate.n_rows

    def sample_part(part: Estimate) -> _SearchRows:
        select_rows = partial(select_search_rows, len(part.X), len(columns))
        fraction = len(part.X) / n_rows
        rows = select_rows(map(np.flatnonzero, part.indicators.values()), fraction)
        is_evenly_spaced = np.zeros(len(rows), bool)
        is_evenly_spaced[np.searchsorted(rows, select_rows([], fraction))] = True
        return _SearchRows(*part.compute_columns(columns, rows), is_evenly_spaced, is_numeric)

    sample = estimate.sum_over_rows(sample_part)
    X, noise = sample.X, sample.noise
    for derived_column, source_columns in find_relations(X, noise, is_numeric):
        return int(columns[derived_column]), columns[source_columns].tolist()
    return None


def select_search_rows(
    row_count: int, column_count: int, indicator_rows: Iterable[IndexArray], fraction: float = 1.0
) -> IndexArray:
    """Return the row indices to pass to `find_relations`.

    `indicator_rows` contains, for each indicator, the indices of the rows in which it is 1.
    The `row_count` rows are `fraction` of all rows.
    """
    sampled_rows = select_evenly_spaced_rows(
        row_count, math.ceil(fraction * max(MIN_ROW_COUNT, ROWS_PER_COLUMN * column_count))
    )
    ones = [rows[:ROWS_PER_INDICATOR] for rows in indicator_rows]
    return np.unique(np.concatenate([sampled_rows, *ones])) if ones else sampled_rows


def find_relations(X: FloatArray, noise: FloatArray, is_numeric: Mask) -> Iterator[Relation]:
    """Yield the columns of `X` that are a product, a power or a logarithm of others.

    `noise` bounds the rounding error of each column. `is_numeric` is False for indicators.
    """
    yield from _find_products(X, noise, is_numeric)
    numeric_columns = np.flatnonzero(is_numeric)
    for derived_column, source_columns in _find_powers(X[:, is_numeric], noise[is_numeric]):
        yield int(numeric_columns[derived_column]), numeric_columns[source_columns].tolist()


def _find_products(X: FloatArray, noise: FloatArray, is_numeric: Mask) -> Iterator[Relation]:
    """Yield the columns of `X` that are products of two columns, regardless of centering."""
    # After subtracting a median, most of an indicator or of a sparse column is 0.
    X = X - np.partition(X, len(X) // 2, axis=0)[len(X) // 2]
    X[abs(X) <= noise] = 0
    X = np.column_stack([_normalize_columns(X), np.full(len(X), len(X) ** -0.5)])
    if len(X) <= X.shape[1] + 1:
        return  # With so few rows, every vector is in the span.
    inverse_gram = np.linalg.pinv(X.T @ X, 1e-14, hermitian=True)
    # `probe` is a random vector orthogonal to the span of X, so almost surely a product is
    # orthogonal to `probe` only if it lies in that span.
    probe = get_fixed_normals(len(X))
    for _ in range(2):
        probe = probe - X @ (inverse_gram @ (probe @ X))
    product_norms = np.sqrt((X**2).T @ X**2)
    is_spanned = np.triu(abs(X.T * probe @ X) < 2 * MAX_ROUNDED_RESIDUAL * product_norms)[:-1, :-1]
    is_spanned[np.diag(~is_numeric)] = False
    for i, j in np.argwhere(is_spanned).tolist():
        product, operands = X[:, i] * X[:, j] / product_norms[i, j], X[:, [i, j, -1]]
        if np.count_nonzero(product) < MIN_VALUE_COUNT:
            continue
        linear_residual = np.linalg.norm(product - operands @ np.linalg.lstsq(operands, product)[0])
        if linear_residual < 100 * TOLERANCE:
            continue  # The product is linear in its operands, as for a squared binary column.
        coefficients = inverse_gram @ (product @ X)
        residual = np.linalg.norm(product - X @ coefficients)
        if residual < _compute_max_residual(linear_residual):
            coefficients[[i, j, -1]] = 0
            if np.count_nonzero(abs(coefficients) > max(100 * TOLERANCE, 5 * residual)) == 1:
                yield int(abs(coefficients).argmax()), sorted({i, j})


def _find_powers(X: FloatArray, noise: FloatArray) -> Iterator[Relation]:
    """Yield each column of `X` whose values or logarithms are linear in another column's log."""
    value_counts = 1 + (np.diff(np.sort(abs(X), axis=0), axis=0) > noise).sum(axis=0)
    # Skip columns whose range is small relative to their magnitude, where log is nearly linear.
    has_wide_range = np.ptp(X, axis=0) > 0.1 * abs(X).max(axis=0)
    columns: IndexArray = np.flatnonzero((value_counts >= MIN_VALUE_COUNT) & has_wide_range)
    X = X[:, columns]
    logs: FloatArray = np.log(abs(X), where=X != 0, out=np.zeros(X.shape))
    logs = _normalize_columns(np.where(X != 0, logs - logs.sum(axis=0) / (X != 0).sum(axis=0), 0))
    log_correlations = np.tril(logs.T @ logs, -1)
    values = _normalize_columns(X - X.mean(axis=0))
    value_correlations = values.T @ logs
    np.fill_diagonal(value_correlations, 0)
    correlations = np.maximum(abs(log_correlations), abs(value_correlations))
    linear_residuals = np.sqrt((1 - np.square(values.T @ values)).clip(0))
    is_derived = 1 - correlations < _compute_max_residual(linear_residuals) ** 2
    for derived_column, source_column in columns[np.argwhere(is_derived)].tolist():
        yield derived_column, [source_column]


def _compute_max_residual(linear_residual: Any) -> Any:
    """Return the maximum residual at which a column counts as derived, given `linear_residual`."""
    return np.minimum(
        np.maximum(MAX_RESIDUAL_RATIO * linear_residual, TOLERANCE), MAX_ROUNDED_RESIDUAL
    )


def _normalize_columns(X: FloatArray) -> FloatArray:
    norms = np.sqrt(np.einsum("ij,ij->j", X, X))
    return np.asarray(X / np.where(norms > 0, norms, 1))
