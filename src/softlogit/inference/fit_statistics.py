"""The deviance and the dispersion of a fit."""

import math

import numpy as np
from scipy.special import xlogy

from softlogit.array_types import FloatArray
from softlogit.inference.fit_state import Estimate
from softlogit.inference.marginal_effects import compute_fitted_probabilities


def compute_count_statistics(estimate: Estimate, n_rows: float) -> tuple[float, float, float]:
    """Return the deviance, Pearson's statistic, and their degrees of freedom, for rows of counts.

    In `n_rows`, a row with a frequency weight w counts as w rows.
    """
    saturated_loglik, pearson = estimate.sum_over_rows(_sum_count_terms).tolist()
    deviance = max(2 * (saturated_loglik - estimate.loglik), 0.0)
    df = n_rows * (estimate.W.shape[1] - 1) - len(estimate.covariance)
    return deviance, pearson, df if df > 0 else math.nan


def _sum_count_terms(estimate: Estimate) -> FloatArray:
    """Return the log-likelihood of the saturated model, and Pearson's statistic."""
    rows = estimate.rows
    assert rows.outcomes is not None
    saturated_loglik = rows.weights @ xlogy(rows.outcomes, rows.outcomes).sum(axis=1)
    P = compute_fitted_probabilities(estimate).T
    squared_residuals = np.square(rows.outcomes - P) / np.where(P > 0, P, np.inf)
    return np.array([saturated_loglik, rows.weights @ squared_residuals.sum(axis=1)])
