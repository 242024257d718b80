"""Probabilities and their derivatives, averaged over the rows, with their Jacobians.

Under separation they are the limit model's. Arrays by row and class have shape (n_classes, n_rows).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from softlogit import limits
from softlogit.array_types import FloatArray, IndexArray, Mask, RowIndexer
from softlogit.designs.column_blocks import (
    ColumnBlock,
    ColumnBlocks,
    find_moved_rows,
    multiply_blocks,
    scale_block_rows,
    sum_weighted_rows,
    take_block_rows,
)
from softlogit.inference.fit_state import Estimate, TrainingRows

# The maximum logit shift for which exp(shift) can be squared without overflow.
MAX_LOGIT_SHIFT = 100
# The entry count of the temporary arrays for one batch of rows, and its minimum row count.
BATCH_ENTRIES = 2**15
MIN_BATCH_ROWS = 2048

# The status of an average over all rows is the last of these that it has in some subset of them.
STATUS_PRECEDENCE = ("finite", "unreplicated", "separated", "aliased", "reference")


class Average(NamedTuple):
    """A weighted mean over the rows, for each class."""

    value: FloatArray
    jacobian: FloatArray
    """Shape (n_classes, n_classes, rank): the derivative of each value by each entry of W.T."""
    compute_row_values: Callable[[], FloatArray] | None
    """Returns the values that are averaged. It is deferred because they can be large."""
    status: str = "finite"

    def subtract(self, other: Average) -> Average:
        """Return this average minus `other`."""
        compute_minuend, compute_subtrahend = self.compute_row_values, other.compute_row_values
        if compute_minuend is None or compute_subtrahend is None:
            return self if compute_minuend is None else other
        status = other.status if self.status == "finite" else self.status
        jacobian = self.jacobian - other.jacobian
        return Average(
            self.value - other.value,
            jacobian,
            lambda: compute_minuend() - compute_subtrahend(),
            status,
        )


class EvaluatedRows(NamedTuple):
    """The training rows, possibly with some columns replaced, and their probabilities."""

    blocks: ColumnBlocks
    P: FloatArray | None
    """None if the probabilities of some row are not estimable, for the reason `status`."""
    status: str = "finite"


def select_training_rows(estimate: Estimate, indices: RowIndexer) -> Estimate:
    """Return `estimate` with only the training rows at `indices`, and only what averages read."""
    if isinstance(indices, slice) and indices == slice(None):
        return estimate
    rows = estimate.rows
    selected_rows = TrainingRows(
        X=rows.X[indices],
        weights=rows.weights[indices],
        offset=rows.offset[indices] if isinstance(rows.offset, np.ndarray) else rows.offset,
        indicators={},
        cells=None if rows.cells is None else rows.cells[indices],
    )
    return replace(estimate, training_rows=selected_rows)


def make_undefined_average(estimate: Estimate, status: str) -> Average:
    """Return an average that has no value, for the reason `status`."""
    rank, n_classes = estimate.W.shape
    return Average(np.full(n_classes, np.nan), np.zeros((n_classes, n_classes, rank)), None, status)


def subtract_base_level(
    estimate: Estimate,
    averages: Iterable[Average],
    columns: list[int],
    base_columns: Iterable[int],
    aliased_columns: list[int],
) -> dict[int, Average]:
    """Return the effect of each of the indicator `columns` of a factor.

    `averages` has the mean probabilities at the base level, and then those at each of `columns`.
    """
    base_average, *level_averages = averages
    effects = {
        j: level.subtract(base_average) for j, level in zip(columns, level_averages, strict=True)
    }
    statuses = dict.fromkeys(base_columns, "reference") | dict.fromkeys(aliased_columns, "aliased")
    return effects | {j: make_undefined_average(estimate, status) for j, status in statuses.items()}


class RowAverager:
    """Averages probabilities and derivatives over the training rows, with some columns replaced."""

    def __init__(
        self, estimate: Estimate, observed_blocks: ColumnBlocks, check_aliases: bool = True
    ) -> None:
        """Store the estimate and the observed columns.

        If `check_aliases` is False, aliased columns are treated as absent from the model.
        """
        self.estimate = estimate
        self.observed = observed_blocks
        self.aliases = estimate.aliases if check_aliases else estimate.aliases[:, :0]
        self.row_weights = estimate.rows.weights / estimate.rows.weights.sum()
        self.n_rows = len(self.row_weights)
        self.coefficients = estimate.to_user @ estimate.W

    def select_rows(self, indices: RowIndexer) -> RowAverager:
        """Return the averager of the rows at `indices`."""
        estimate = select_training_rows(self.estimate, indices)
        if estimate is self.estimate:
            return self
        return RowAverager(estimate, take_block_rows(self.observed, indices), self.aliases.size > 0)

    def evaluate_fit(self) -> EvaluatedRows:
        """Return the observed rows with their fitted probabilities."""
        return EvaluatedRows(self.observed, compute_fitted_probabilities(self.estimate))

    def evaluate(self, rows: ColumnBlocks, offset: FloatArray | None = None) -> EvaluatedRows:
        """Return `rows` with their probabilities. `offset` replaces the training offset."""
        estimate, separated_cells = self.estimate, None
        if find_moved_rows(rows, self.aliases, self.n_rows).any():
            return EvaluatedRows(rows, None, "aliased")
        if self._has_unobserved_logit_change(rows, estimate.drift):
            return EvaluatedRows(rows, None, "separated")
        if estimate.drift is not None and estimate.rows.cells is not None:
            is_separated = find_moved_rows(rows, estimate.drift, self.n_rows)
            separated_cells = estimate.rows.cells & is_separated[:, None]
        logits = multiply_blocks(rows, self.coefficients, self.n_rows)
        P = _apply_softmax(
            logits, estimate.rows.offset if offset is None else offset, separated_cells
        )
        is_unreplicated = self._has_unobserved_logit_change(rows, estimate.unreplicated_direction)
        return EvaluatedRows(rows, P, "unreplicated" if is_unreplicated else "finite")

    def average_probabilities(self, evaluated_rows: EvaluatedRows) -> Average:
        """Return the mean probabilities of `evaluated_rows`."""
        rows, P, status = evaluated_rows
        if P is None:
            return make_undefined_average(self.estimate, status)
        jacobian = _compute_jacobian(rows, P, self.row_weights, len(self.coefficients))
        return Average(P @ self.row_weights, jacobian @ self.estimate.to_user, lambda: P, status)

    def average_probabilities_on_grid(
        self, fixed_blocks: ColumnBlocks, grid_values: FloatArray, columns: IndexArray
    ) -> list[Average]:
        """Return the mean probabilities with `columns` set to each row of `grid_values` in turn."""
        estimate = self.estimate
        optional_bases = estimate.drift, estimate.unreplicated_direction
        directions = np.hstack(
            [self.aliases, *(basis for basis in optional_bases if basis is not None)]
        )
        n_classes = estimate.W.shape[1]
        setting_size = self.n_rows + n_classes**2 * len(self.coefficients)
        batch_size = max(1, limits.get_max_block_entries() // setting_size)

        averages: dict[int, Average] = {}
        remaining_indices: IndexArray = np.arange(len(grid_values))
        while remaining_indices.size:
            # Settings with the same status as `first_setting` and similar logits reuse its softmax.
            first_setting = ColumnBlock(grid_values[remaining_indices[:1]], columns)
            changes = grid_values[remaining_indices] - first_setting.values
            shifts = changes @ self.coefficients[columns]
            is_moved = find_moved_rows([ColumnBlock(changes, columns)], directions, len(changes))
            is_similar = ~(is_moved | (np.ptp(shifts, axis=1) > MAX_LOGIT_SHIFT))
            similar_indices, shifts = remaining_indices[is_similar], shifts[is_similar]
            remaining_indices = remaining_indices[~is_similar]

            _, P, status = self.evaluate([*fixed_blocks, first_setting])
            if P is None:
                averages |= dict.fromkeys(
                    similar_indices.tolist(), make_undefined_average(estimate, status)
                )
                continue
            for start in range(0, len(similar_indices), batch_size):
                batch = slice(start, start + batch_size)
                batch_settings = ColumnBlock(grid_values[similar_indices[batch]], columns)
                shifted_averages = self._average_shifted(
                    fixed_blocks, batch_settings, P, shifts[batch], status
                )
                averages |= zip(similar_indices[batch].tolist(), shifted_averages, strict=True)
        return [averages[index] for index in range(len(grid_values))]

    def average_derivative(
        self,
        evaluated_rows: EvaluatedRows,
        derivatives: ColumnBlocks,
        offset_derivative: FloatArray | None = None,
    ) -> Average:
        """Return the mean derivative of the probabilities at `evaluated_rows`.

        `derivatives` contains the derivatives of the design columns. `offset_derivative`, of shape
        (n_classes,), is the derivative of each class's offset.
        """
        estimate, (rows, P, status) = self.estimate, evaluated_rows
        if P is None:
            return make_undefined_average(estimate, status)
        if find_moved_rows(derivatives, estimate.aliases, self.n_rows).any():
            return make_undefined_average(estimate, "aliased")
        if find_moved_rows(derivatives, estimate.drift, self.n_rows).any():
            return make_undefined_average(estimate, "separated")
        is_unreplicated = find_moved_rows(
            derivatives, estimate.unreplicated_direction, self.n_rows
        ).any()

        logit_slopes = multiply_blocks(derivatives, self.coefficients, self.n_rows)
        if offset_derivative is not None:
            logit_slopes += offset_derivative[:, None]
        row_slopes = _differentiate_softmax(P, logit_slopes)
        n_columns = len(self.coefficients)
        jacobian = _compute_jacobian(rows, P, self.row_weights, n_columns, row_slopes)
        jacobian += _compute_jacobian(derivatives, P, self.row_weights, n_columns)
        return Average(
            row_slopes @ self.row_weights,
            jacobian @ estimate.to_user,
            lambda: row_slopes,
            "unreplicated" if is_unreplicated else status,
        )

    def _average_shifted(
        self,
        fixed_blocks: ColumnBlocks,
        grid_values: ColumnBlock,
        P: FloatArray,
        shifts: FloatArray,
        status: str,
    ) -> Iterator[Average]:
        """Yield the average of P after each row of `shifts` is added to every row's logits.

        A shift u turns p into p exp(u) / z, so every sum is a matrix product.
        """
        n_classes, n_columns = len(P), len(self.coefficients)
        multipliers = np.exp(shifts - shifts.max(axis=1)[:, None])
        inverse_totals = multipliers @ P
        np.reciprocal(inverse_totals, out=inverse_totals)
        means = multipliers * (inverse_totals @ (P * self.row_weights).T)
        inverse_squares = np.square(inverse_totals, out=inverse_totals)

        jacobians = np.zeros((len(shifts), n_classes, n_classes, n_columns))
        n_fixed_values = sum(values.size for values, _ in fixed_blocks)
        for k, j in zip(*_get_class_pairs(n_classes), strict=True):
            weights = self.row_weights * P[k] * P[j]
            # The weights multiply the smaller operand.
            if inverse_squares.size < n_fixed_values:
                sums = sum_weighted_rows(fixed_blocks, inverse_squares * weights, n_columns)
            else:
                weighted_blocks = scale_block_rows(fixed_blocks, weights)
                sums = sum_weighted_rows(weighted_blocks, inverse_squares, n_columns)
            total_weights = inverse_squares @ weights
            sums[:, grid_values.columns] += total_weights[:, None] * grid_values.values
            jacobians[:, k, j] = -(multipliers[:, k] * multipliers[:, j])[:, None] * sums
            jacobians[:, j, k] = jacobians[:, k, j]
        for mean, jacobian, multiplier in zip(means, jacobians, multipliers, strict=True):
            jacobian = _fill_diagonal(jacobian) @ self.estimate.to_user
            yield Average(mean, jacobian, partial(_rescale_probabilities, P, multiplier), status)

    def _has_unobserved_logit_change(
        self, rows: ColumnBlocks, directions: FloatArray | None
    ) -> bool:
        """Return True if `directions` cause a nonzero logit change in `rows` that is not observed.

        A row's change is observed if it equals the change of the same row in `self.observed`.
        """
        if directions is None:
            return False
        differences = rows + [ColumnBlock(-values, columns) for values, columns in self.observed]
        is_moved = find_moved_rows(rows, directions, self.n_rows)
        return bool((is_moved & find_moved_rows(differences, directions, self.n_rows)).any())


class ColumnSlopes:
    """Averages the derivatives by single columns of the design, at the observed or evaluated rows.

    The results equal those of `RowAverager.average_derivative`. They are cheaper for many columns,
    because the Jacobian is linear in a column's logit slopes, which are equal in all rows.
    """

    def __init__(
        self, estimate: Estimate, n_columns: int, evaluated_rows: EvaluatedRows | None = None
    ) -> None:
        """`n_columns` is the number of columns that will be averaged."""
        self.estimate, self.is_whitened = estimate, evaluated_rows is None
        rank, n_classes = estimate.W.shape
        self.blocks, self.P, self.status = evaluated_rows or EvaluatedRows(
            [ColumnBlock(estimate.X, np.arange(rank))], compute_fitted_probabilities(estimate)
        )
        if self.P is None:
            return
        self.row_weights = estimate.rows.weights / estimate.rows.weights.sum()
        weighted_P = self.P * self.row_weights
        self.mean_curvature = np.diag(weighted_P.sum(axis=1)) - weighted_P @ self.P.T
        self.basis_jacobians = None
        if n_columns >= n_classes:
            # Adding a constant to the logit slopes has no effect, so class 0 needs no Jacobian.
            basis = np.eye(n_classes)[1:]
            self.basis_jacobians = np.array([self._differentiate_curvature(row) for row in basis])

    def average_slope(self, column: int) -> Average:
        """Return the average marginal effect of the user's `column`."""
        estimate = self.estimate
        direction = estimate.to_user[column]
        if self.P is None:
            return make_undefined_average(estimate, self.status)
        if not direction.any():
            return make_undefined_average(estimate, "aliased")
        if estimate.drift is not None and estimate.drift[column].any():
            return make_undefined_average(estimate, "separated")
        logit_slopes = direction @ estimate.W
        if self.basis_jacobians is None:
            jacobian = self._differentiate_curvature(logit_slopes)
        else:
            jacobian = np.einsum("k,kijl", logit_slopes[1:] - logit_slopes[0], self.basis_jacobians)
        unreplicated_direction = estimate.unreplicated_direction
        is_unreplicated = (
            unreplicated_direction is not None and unreplicated_direction[column].any()
        )
        return Average(
            self.mean_curvature @ logit_slopes,
            jacobian + self.mean_curvature[:, :, None] * direction,
            partial(_differentiate_softmax, self.P, logit_slopes[:, None]),
            "unreplicated" if is_unreplicated else self.status,
        )

    def _differentiate_curvature(self, logit_slopes: FloatArray) -> FloatArray:
        """Return the Jacobian of the mean of Q @ `logit_slopes`, where Q is a softmax Jacobian."""
        assert self.P is not None
        to_user = self.estimate.to_user
        n_columns = to_user.shape[1] if self.is_whitened else len(to_user)
        row_slopes = _differentiate_softmax(self.P, logit_slopes[:, None])
        jacobian = _compute_jacobian(self.blocks, self.P, self.row_weights, n_columns, row_slopes)
        return jacobian if self.is_whitened else jacobian @ to_user


def compute_fitted_probabilities(estimate: Estimate) -> FloatArray:
    """Return the probabilities of the training rows, with shape (n_classes, n_rows)."""
    rows = estimate.rows
    return _apply_softmax(estimate.W.T @ rows.X.T, rows.offset, rows.cells)


def _apply_softmax(
    logits: FloatArray, offset: FloatArray | float, excluded_cells: Mask | None
) -> FloatArray:
    """Overwrite `logits` with the probabilities, and return them."""
    if isinstance(offset, np.ndarray):
        logits += offset.T
    if excluded_cells is not None:
        logits[excluded_cells.T] = -np.inf
    logits -= logits.max(axis=0)
    P: FloatArray = np.exp(logits, out=logits)
    P /= P.sum(axis=0)
    return P


def _rescale_probabilities(P: FloatArray, class_multipliers: FloatArray) -> FloatArray:
    return np.asarray(P * class_multipliers[:, None] / (class_multipliers @ P))


def _differentiate_softmax(P: FloatArray, logit_changes: FloatArray) -> FloatArray:
    """Return the directional derivative of each row's probabilities `P` along `logit_changes`."""
    slopes: FloatArray = logit_changes - np.einsum("kn,kn->n", P, logit_changes)
    slopes *= P
    return slopes


def _compute_jacobian(
    rows: ColumnBlocks,
    P: FloatArray,
    row_weights: FloatArray,
    n_columns: int,
    row_slopes: FloatArray | None = None,
) -> FloatArray:
    """Return the derivative of a weighted sum, with shape (n_classes, n_classes, n_columns).

    The sum is of `P`, or of `row_slopes` at fixed logit slopes. For classes k != j, block (k, j) is
    -sum_n row_weights[n] q_n x_n, where x_n is row n of `rows`. q_n is P[k, n] P[j, n], or its
    derivative along `row_slopes`. The diagonal blocks make each block row sum to 0.
    """
    n_classes = len(P)
    n_pairs = n_classes * (n_classes - 1) // 2
    pair_sums = np.zeros((n_pairs, n_columns))
    for batch in _split_rows(P.shape[1], n_pairs):
        weighted_P = P[:, batch] * row_weights[batch]
        factors = (P if row_slopes is None else row_slopes)[:, batch]
        pair_weights = np.empty((n_pairs, factors.shape[1]))
        for k in range(1, n_classes):
            pairs = pair_weights[k * (k - 1) // 2 :][:k]
            np.multiply(weighted_P[k], factors[:k], out=pairs)
            if row_slopes is not None:
                pairs += factors[k] * weighted_P[:k]
        pair_sums -= sum_weighted_rows(take_block_rows(rows, batch), pair_weights, n_columns)
    jacobian = np.zeros((n_classes, n_classes, n_columns))
    larger_classes, smaller_classes = _get_class_pairs(n_classes)
    jacobian[larger_classes, smaller_classes] = pair_sums
    jacobian[smaller_classes, larger_classes] = pair_sums
    return _fill_diagonal(jacobian)


@cache
def _get_class_pairs(n_classes: int) -> tuple[IndexArray, IndexArray]:
    return np.tril_indices(n_classes, -1)


def _split_rows(n_rows: int, row_size: int) -> list[slice]:
    """Return slices of rows for which arrays of `row_size` values per row stay in the cache."""
    step = max(MIN_BATCH_ROWS, BATCH_ENTRIES // row_size)
    if n_rows <= step:
        return [slice(None)]
    return [slice(start, start + step) for start in range(0, n_rows, step)]


def _fill_diagonal(jacobian: FloatArray) -> FloatArray:
    """Set the diagonal of `jacobian` so that each row sums to 0, as softmax is shift-invariant."""
    diagonal = np.arange(len(jacobian))
    jacobian[diagonal, diagonal] = 0
    jacobian[diagonal, diagonal] = -jacobian.sum(axis=1)
    return jacobian
