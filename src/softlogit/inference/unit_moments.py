"""Compute how the variance of the estimate is divided among the sampling units.

The working model is the fitted one, with independent rows. In coordinates where the total score
has unit covariance, let S_g be the covariance of the score of unit g. Fitting shrinks the scores,
so that the meat has the expectation I - sum_h n_h / (n_h - 1) sum_g (S_g - mean_h)^2 under a
design, and I - sum_g S_g^2 otherwise.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from softlogit import limits
from softlogit.array_types import FloatArray, IndexArray
from softlogit.designs.sums import Sums
from softlogit.inference.event_concentration import (
    compute_class_concentrations,
    compute_concentrated_covariance,
    sum_event_moments,
    sum_unit_events,
)
from softlogit.inference.sample import GroupKind, Groups, GroupSum, Sample, SampledRows
from softlogit.inference.sandwich import sum_by_group
from softlogit.inference.small_sample import UNREPLICATED_EIGENVALUE, SandwichMoments
from softlogit.objective.class_bases import get_class_basis
from softlogit.objective.hessian import compute_orthonormal_hessian

# An eigenvalue of the score correlation matrix below this fraction of the largest is roundoff.
MIN_RELATIVE_EIGENVALUE = 1e-13
# The minimum event concentration that is corrected for. A smaller one changes an interval by less
# than 0.2%, so the extra passes over the data are skipped.
MIN_EVENT_CONCENTRATION = 1e-3
# The minimum row count at which a group's covariance uses the Gram kernel instead of NumPy batches.
MIN_ROWS_FOR_GRAM_KERNEL = 512
# The number of floats in a batch of row factors, which keeps the batch in the cache.
BATCH_SIZE = limits.MAX_BLOCK_ENTRIES // 32


def compute_sandwich_moments(
    sample: Sample[SampledRows], W: FloatArray, contrasts: FloatArray
) -> SandwichMoments | None:
    """Return the moments of the sandwich at W, or None if complete separation leaves no variance.

    `contrasts` has a row for each table coefficient.
    """
    sampling = sample.sampling
    scores = sample.with_state(partial(_ScoreCovariances, W))
    whitening = _compute_whitening(scores.sum_over_rows(_ScoreCovariances.compute_total))
    if not whitening.size:
        return None
    fractions, rotation = np.linalg.eigh(_compute_expected_meat(scores, whitening))
    is_replicated = fractions > UNREPLICATED_EIGENVALUE
    fractions = np.where(is_replicated, fractions, 0.0)
    whitening = whitening @ rotation
    concentration = _compute_event_concentration(scores, whitening)
    if concentration is not None:
        fractions, rotation = _discount_fractions(fractions, concentration)
        whitening = whitening @ rotation
        concentration = rotation.T @ concentration @ rotation
    fractions = fractions * sampling.compute_variance_multiplier(sample.n_rows, len(whitening))

    coefficients = _normalize_rows(contrasts @ whitening)[0] * is_replicated
    coefficient_map = np.linalg.pinv(coefficients, 1e-7)
    directions, lengths = _normalize_rows(coefficients)
    products = _compute_variance_products(scores, whitening @ directions.T)
    if concentration is not None:
        roots = np.sqrt(np.einsum("ij,ij->i", directions @ concentration, directions).clip(0))
        products += np.outer(roots, roots)
    max_df = max(sampling.compute_design_df(sample.n_rows), 1)
    return SandwichMoments(whitening, fractions, coefficient_map * lengths, products, max_df)


class _ScoreCovariances:
    """Computes the model-based covariances of the per-row scores.

    Row n has the covariance v_n kron(Q_n, x_n x_n'), where Q_n is its softmax Jacobian and v_n =
    `variances[n]` depends on its weight.
    """

    def __init__(self, W: FloatArray, rows: SampledRows) -> None:
        problem, sampling = rows.problem, rows.sampling
        self.X, self.W = rows.X, W
        self.variances = problem.targets.get_row_weights(len(self.X))
        if sampling.weight_type == "sampling" and sampling.weights is not None:
            self.variances = self.variances * (sampling.weights / sampling.max_weight)
        self.problem = replace(problem, targets=replace(problem.targets, weights=self.variances))
        self.probabilities = problem.compute_row_outputs("probability", W)

    def compute_total(self) -> FloatArray:
        """Return the covariance of the total score."""
        return compute_orthonormal_hessian(self.problem, self.W)

    def compute_factors(self, rows: IndexArray | slice, directions: FloatArray) -> FloatArray:
        """Return factors of the score covariances of `rows` along the columns of `directions`.

        The result F has shape (n_rows, n_classes - 1, n_directions), and F_n' F_n is the covariance
        of row n's score.
        """
        X = self.X[rows]
        directions_by_class = directions.reshape(-1, X.shape[1], directions.shape[1])
        logits = (X @ directions_by_class).transpose(1, 0, 2)
        roots = _factor_class_covariances(self.probabilities[rows], self.variances[rows])
        return np.asarray(roots * logits if len(directions_by_class) == 1 else roots @ logits)

    def sum_squares(
        self, groups: IndexArray, weights: FloatArray, whitening: FloatArray
    ) -> FloatArray:
        """Return the weighted sum of the groups' squared score covariances, sum_g weights_g S_g^2.

        S_g is in the coordinates of `whitening`. `groups` contains the group index g of each row.
        """
        rank = whitening.shape[1]
        total = np.zeros((rank, rank))
        row_size = rank * (self.probabilities.shape[1] - 1)
        for group_indices, rows in _batch_equal_groups(groups, max(1, BATCH_SIZE // row_size)):
            if rows.shape[1] >= MIN_ROWS_FOR_GRAM_KERNEL:
                for group, group_rows in zip(group_indices, rows, strict=True):
                    covariance = compute_orthonormal_hessian(
                        self.problem.take_rows(group_rows), self.W
                    )
                    covariance = whitening.T @ covariance @ whitening
                    total += weights[group] * covariance @ covariance
                continue
            factors = self.compute_factors(rows.ravel(), whitening).reshape(len(rows), -1, rank)
            if factors.shape[1] < rank:
                products = (factors @ factors.mT) @ factors
            else:
                factors = products = factors.mT @ factors
            products = products * weights[group_indices, None, None]
            total += factors.reshape(-1, rank).T @ products.reshape(-1, rank)
        return total

    def compute_group_covariances(self, groups: IndexArray) -> FloatArray:
        """Return the score covariance of each group. `groups` has the group index of each row."""
        order = self.X.shape[1] * (self.probabilities.shape[1] - 1)
        covariances = np.empty((groups.max() + 1, order, order))
        for indices, rows in _batch_equal_groups(groups, max(1, BATCH_SIZE // order)):
            if rows.shape[1] >= MIN_ROWS_FOR_GRAM_KERNEL:
                for group, group_rows in zip(indices, rows, strict=True):
                    subproblem = self.problem.take_rows(group_rows)
                    covariances[group] = compute_orthonormal_hessian(subproblem, self.W)
                continue
            roots = _factor_class_covariances(
                self.probabilities[rows.ravel()], self.variances[rows.ravel()]
            )
            factors = roots[..., None] * self.X[rows.ravel(), None, None]
            factors = factors.reshape(len(rows), -1, order)
            covariances[indices] = factors.mT @ factors
        return covariances

    def iterate_variances(self, directions: FloatArray) -> Iterator[tuple[slice, FloatArray]]:
        """Yield slices of rows, with their scores' variances along each column of `directions`."""
        step = max(64, BATCH_SIZE // (directions.shape[1] * (self.probabilities.shape[1] - 1)))
        for start in range(0, len(self.X), step):
            rows = slice(start, start + step)
            factors = self.compute_factors(rows, directions)
            yield rows, np.einsum("nkj,nkj->nj", factors, factors)


def _compute_expected_meat(scores: Sample[_ScoreCovariances], whitening: FloatArray) -> FloatArray:
    identity, sizes = np.eye(whitening.shape[1]), scores.sampling.stratum_sizes
    sum_squares = partial(_sum_squared_covariances, scores, whitening)
    if sizes is None:
        return identity - sum_squares("unit", lambda units: units.weights)
    expected = identity - sum_squares("unit", lambda units: (sizes / (sizes - 1))[units.strata])
    if len(sizes) == 1:
        return np.asarray(expected + identity / (sizes[0] - 1))
    return expected + sum_squares("stratum", lambda strata: 1 / (sizes[strata.strata] - 1))


def _sum_squared_covariances(
    scores: Sample[_ScoreCovariances],
    whitening: FloatArray,
    kind: GroupKind,
    get_weights: Callable[[Groups], FloatArray],
) -> FloatArray:
    """Return `_ScoreCovariances.sum_squares` of all rows, for the groups of `kind`."""

    def sum_groups(covariances: FloatArray, groups: Groups) -> FloatArray:
        roots = np.sqrt(get_weights(groups))[:, None, None] * (
            whitening.T @ covariances @ whitening
        )
        stacked_roots = roots.reshape(-1, whitening.shape[1])
        return np.asarray(stacked_roots.T @ stacked_roots)

    def sum_directly(rows: _ScoreCovariances, codes: IndexArray, groups: Groups) -> FloatArray:
        return rows.sum_squares(codes, get_weights(groups), whitening)

    compute_totals = _ScoreCovariances.compute_group_covariances
    return scores.sum_over_groups(
        GroupSum(kind, compute_totals, sum_groups, len(whitening) ** 2, sum_directly)
    )


def _compute_event_concentration(
    scores: Sample[_ScoreCovariances], whitening: FloatArray
) -> FloatArray | None:
    """Return the whitened result of `compute_concentrated_covariance`, or None if it is 0."""
    event_sum: GroupSum[_ScoreCovariances, FloatArray] = GroupSum(
        "unit",
        lambda rows, units: sum_unit_events(rows.problem, rows.probabilities, units),
        sum_event_moments,
        2 * len(whitening) + 2,  # This is at least twice the number of classes.
    )
    concentrations = compute_class_concentrations(scores.sum_over_groups(event_sum))
    if concentrations.max() < MIN_EVENT_CONCENTRATION:
        return None
    covariance = scores.sum_over_rows(
        lambda rows: compute_concentrated_covariance(
            rows.problem, rows.probabilities, concentrations
        )
    )
    return np.asarray(whitening.T @ covariance @ whitening)


def _discount_fractions(
    fractions: FloatArray, concentration: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the eigenvalues and eigenvectors of the expected meat, reduced by `concentration`.

    The matrix is F^(1/2) (I - concentration) F^(1/2), where F is diag(`fractions`). The zeros of
    `fractions`, which mark the unreplicated directions, keep their indices.
    """
    replicated_indices = np.flatnonzero(fractions)
    block = np.ix_(replicated_indices, replicated_indices)
    roots = np.sqrt(fractions[replicated_indices])
    concentration_complement = np.eye(len(replicated_indices)) - concentration[block]
    discounted_fractions, rotation = np.zeros_like(fractions), np.eye(len(fractions))
    eigenvalues, rotation[block] = np.linalg.eigh(roots * concentration_complement * roots[:, None])
    discounted_fractions[replicated_indices] = eigenvalues.clip(2 * UNREPLICATED_EIGENVALUE)
    return discounted_fractions, rotation


def _compute_variance_products(
    scores: Sample[_ScoreCovariances], directions: FloatArray
) -> FloatArray:
    """Return `SandwichMoments.variance_products` for the columns of `directions`.

    With D_g the variances of unit g, the sum has D_g D_g' for each unit, and D_g D_f' / (n_h - 1)^2
    for each two units in a stratum of n_h units, whose deviations from its mean are correlated.
    """
    sampling, n_directions = scores.sampling, directions.shape[1]
    if sampling.stratum_sizes is None:
        pair_weights = np.array([1 / sampling.compute_design_df(scores.n_rows) ** 2])
    else:
        pair_weights = 1 / (sampling.stratum_sizes - 1.0) ** 2

    def compute_totals(rows: _ScoreCovariances, units: IndexArray) -> FloatArray:
        totals = np.zeros((units.max() + 1, n_directions))
        for batch, variances in rows.iterate_variances(directions):
            _add_by_group(totals, variances, units[batch])
        return totals

    def sum_batches(batches: Iterable[tuple[slice, FloatArray]], units: Groups) -> Sums:
        products = np.zeros((n_directions, n_directions))
        stratum_totals = np.zeros((len(pair_weights), n_directions))
        for batch, totals in batches:
            strata = np.zeros(len(totals), np.intp) if units.strata is None else units.strata[batch]
            products += totals.T * (units.weights[batch] * (1 - pair_weights[strata])) @ totals
            _add_by_group(stratum_totals, totals, strata)
        return Sums([products, stratum_totals])

    def sum_rows(rows: _ScoreCovariances, codes: IndexArray, units: Groups) -> Sums:
        return sum_batches(rows.iterate_variances(directions), units)

    products, stratum_totals = scores.sum_over_groups(
        GroupSum(
            "unit",
            compute_totals,
            lambda totals, units: sum_batches([(slice(None), totals)], units),
            n_directions,
            sum_rows if sampling.n_clusters is None else None,
        )
    )
    return np.asarray(products + stratum_totals.T * pair_weights @ stratum_totals)


def _add_by_group(totals: FloatArray, values: FloatArray, groups: IndexArray) -> None:
    present_groups, inverse = np.unique(groups, return_inverse=True)
    totals[present_groups] += sum_by_group(values, inverse)


def _batch_equal_groups(
    groups: IndexArray, max_rows: int
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield batches of equal-sized `groups`, as group indices and (n_groups, size) row indices."""
    sizes = np.bincount(groups)
    sorted_rows = np.argsort(groups, kind="stable")
    starts = np.cumsum(sizes) - sizes
    size_order = np.argsort(sizes, kind="stable")
    for same_size in np.split(size_order, np.flatnonzero(np.diff(sizes[size_order])) + 1):
        size = int(sizes[same_size[0]])
        step = max(1, max_rows // size)
        for start in range(0, len(same_size), step):
            batch = same_size[start : start + step]
            yield batch, sorted_rows[starts[batch, None] + np.arange(size)]


def _factor_class_covariances(probabilities: FloatArray, variances: FloatArray) -> FloatArray:
    """Return a square-root factor of each row's class covariance Q_n, scaled by `variances`.

    The result L has shape (n_rows, K - 1, K - 1), and L_n' L_n = variances_n B' Q_n B, where B is
    the orthonormal basis of the K classes. A multinomial draw is a sequence of binary choices
    between class k and the classes after it, and each choice gives one row of L_n.
    """
    basis = get_class_basis("orthonormal", probabilities.shape[1])
    roots = np.empty((len(probabilities), basis.shape[1], basis.shape[1]))
    later_total = probabilities[:, -1].clip(1e-300)
    later_mean = basis[-1]
    for k in reversed(range(basis.shape[1])):
        total = later_total + probabilities[:, k]
        fraction = probabilities[:, k] / total
        difference = basis[k] - later_mean
        roots[:, k] = np.sqrt(variances * fraction * later_total)[:, None] * difference
        later_mean = later_mean + fraction[:, None] * difference
        later_total = total
    return roots


def _compute_whitening(covariance: FloatArray) -> FloatArray:
    """Return a whitening matrix R such that R' `covariance` R = I.

    R has one column for each direction of nonzero variance.
    """
    scales = np.sqrt(covariance.diagonal().clip(1e-15 * covariance.diagonal().max() + 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / scales / scales[:, None])
    is_nonzero = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    return np.asarray(
        eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero]) / scales[:, None]
    )


def _normalize_rows(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return `matrix` with rows of length 1 or 0, and the original lengths."""
    lengths = np.linalg.norm(matrix, axis=1)
    return matrix / np.where(lengths > 0, lengths, 1)[:, None], lengths
