"""Generalized variance inflation factors, from the covariance of the slopes of all classes.

With R the correlation matrix of the slopes, the factor of a term is det(R_tt) det(inv(R)_tt), where
t indexes the term's coefficients. It is independent of the term's coding and the reference class.
"""

from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
lazy import pandas as pd

from softlogit.array_types import FloatArray, IndexArray
from softlogit.inference.fit_state import Estimate
from softlogit.inference.linear_hypotheses import make_omission_hypothesis

# A sandwich covariance is singular if its correlation matrix has a smaller Cholesky diagonal entry.
MIN_SANDWICH_PIVOT = 1e-6


def tabulate_variance_inflation(estimate: Estimate, terms: dict[Any, IndexArray]) -> Any:
    """Return the frame of `Inference.get_vif`. `terms` maps each term to its column indices."""
    if not set(estimate.kinds.tolist()) <= {"finite", "aliased"}:
        raise ValueError(
            "get_vif requires finite coefficients; got some that are infinite or undetermined. "
            "Use Firth's estimate."
        )
    n_logits = estimate.W.shape[1] - 1
    columns = np.array([j for term_columns in terms.values() for j in term_columns], np.intp)
    columns = np.sort(columns[estimate.to_user[columns].any(axis=1)])
    factor = _factor_slope_correlations(estimate, columns)
    inverse_factor = solve_triangular(factor, np.eye(len(factor))) if factor.size else factor

    rows = []
    for term_columns in terms.values():
        df = n_logits * len(term_columns)
        if estimate.aliases.size and len(make_omission_hypothesis(estimate, term_columns)) < df:
            log_inflation = np.inf
        else:
            indices = np.flatnonzero(np.tile(np.isin(columns, term_columns), n_logits))
            log_inflation = _compute_log_gram_determinant(factor[:, indices])
            log_inflation += _compute_log_gram_determinant(inverse_factor[indices].T)
        with np.errstate(over="ignore"):
            rows.append((np.exp(log_inflation), df, np.exp(log_inflation / (2 * max(df, 1)))))
    index = pd.Index(list(terms), name="term", tupleize_cols=False)
    return pd.DataFrame(rows, index, ["gvif", "df", "se_inflation"])


def _factor_slope_correlations(estimate: Estimate, columns: IndexArray) -> FloatArray:
    """Return an upper triangular U such that U'U is the correlation matrix of `columns`' slopes.

    The slopes are ordered by class. U is computed from a square root of the covariance in whitened
    coordinates, because the correlation matrix itself loses twice as many digits to collinearity.
    """
    if not len(columns):
        return np.zeros((0, 0))
    n_logits = estimate.W.shape[1] - 1
    scales = np.sqrt(estimate.covariance.diagonal().clip(1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(estimate.covariance / scales / scales[:, None])
    root = scales[:, None] * eigenvectors * np.sqrt(eigenvalues.clip(0))
    slope_roots = estimate.to_user[columns] @ root.reshape(n_logits, -1, len(root))
    slope_roots = slope_roots.reshape(-1, len(root))
    slope_roots /= np.linalg.norm(slope_roots, axis=1, keepdims=True).clip(1e-300)
    factor = np.linalg.qr(slope_roots.T, "r")
    is_rank_deficient = eigenvalues[0] < MIN_SANDWICH_PIVOT**2 * eigenvalues[-1]
    if is_rank_deficient and abs(factor.diagonal()).min() < MIN_SANDWICH_PIVOT:
        raise ValueError(
            f"get_vif requires a nonsingular covariance; got a singular one for {len(factor)} "
            "slopes. They outnumber the clusters, or a single cluster or row determines a linear "
            "combination of them. Use a table with cov_type='model'."
        )
    return factor


def _compute_log_gram_determinant(A: FloatArray) -> float:
    """Return log det(A'A)."""
    return 2 * float(np.log(abs(np.linalg.qr(A, "r").diagonal())).sum())
