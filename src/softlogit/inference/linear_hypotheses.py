"""Linear hypotheses H z = 0 on the flattened coefficients z, where H has orthonormal rows."""

import math

import numpy as np
from scipy.linalg import null_space

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.inference.fit_state import Estimate
from softlogit.objective.class_bases import flatten_coefficients


def make_hypothesis(contrasts: FloatArray) -> FloatArray:
    """Return the hypothesis that every row of `contrasts` is 0. The rows must be independent."""
    return np.asarray(np.linalg.qr(contrasts.T)[0].T)


def make_omission_hypothesis(estimate: Estimate, columns: IndexArray) -> FloatArray:
    """Return the hypothesis that `columns` can be omitted from the model.

    The reduced model spans all other columns, including aliased columns.
    """
    rows: Array
    if estimate.aliases.size and len(columns):
        other_columns = np.delete(estimate.compute_column_map(), columns, axis=1)
        lengths = np.linalg.norm(other_columns, axis=0)
        # The row of zeros keeps the matrix from being empty.
        spanning_rows = np.vstack(
            [(other_columns / np.where(lengths > 0, lengths, 1)).T, other_columns[:, 0] * 0]
        )
        rows = null_space(spanning_rows, 1e-10).T
    else:
        rows = make_hypothesis(estimate.to_user[columns])
    return np.asarray(np.kron(np.eye(estimate.W.shape[1] - 1), rows), np.float64)


def subtract_hypothesis(
    outer_hypothesis: FloatArray, inner_hypothesis: FloatArray, covariance: FloatArray
) -> FloatArray:
    """Return the part of `outer_hypothesis` that is uncorrelated with `inner_hypothesis`.

    `inner_hypothesis` is nested in `outer_hypothesis`. The correlation is that of their estimates.
    """
    if not len(inner_hypothesis):
        return outer_hypothesis
    right_vectors = np.linalg.svd(inner_hypothesis @ covariance @ outer_hypothesis.T).Vh
    return np.asarray(right_vectors[len(inner_hypothesis) :] @ outer_hypothesis)


def is_estimable(estimate: Estimate, hypothesis: FloatArray) -> bool:
    """Return False if `hypothesis` involves a coefficient that is not finite."""
    is_lost = (estimate.kinds != "finite") & (estimate.kinds != "aliased")
    if estimate.drift is None or not is_lost.any():
        return True
    drift = flatten_coefficients(estimate.compute_column_map() @ estimate.drift)
    return bool(np.linalg.norm(hypothesis @ drift) <= 1e-7 * np.linalg.norm(drift))


def compute_wald_statistic(estimate: Estimate, hypothesis: FloatArray) -> float:
    """Return the chi-square statistic, or NaN if the covariance of `hypothesis` is singular."""
    if not len(hypothesis):
        return 0.0
    covariance = hypothesis @ estimate.covariance @ hypothesis.T
    if covariance.diagonal().min() <= 0:
        return math.nan
    errors = np.sqrt(covariance.diagonal())
    z = hypothesis @ flatten_coefficients(estimate.W) / errors
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / errors / errors[:, None])
    if eigenvalues[0] < 1e-13 * eigenvalues[-1]:
        return math.nan
    return float(((z @ eigenvectors) ** 2 / eigenvalues).sum())
