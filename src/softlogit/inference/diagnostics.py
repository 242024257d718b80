"""Residuals and influence measures, which have a value for each fitted row.

A row is one unit with all of its weight, as in R's glm. The functions that return arrays read only
`estimate.rows`, so they apply to any subset of the rows.
"""

from typing import Any

import numpy as np
from scipy.special import xlogy
lazy import pandas as pd

from softlogit.array_types import FloatArray
from softlogit.inference.fit_state import Estimate
from softlogit.inference.marginal_effects import compute_fitted_probabilities
from softlogit.kernels.hessian.leverage import compute_row_influence
from softlogit.objective.class_bases import unflatten_covariance

RESIDUAL_KINDS = ("response", "pearson", "deviance")


def compute_observed_proportions(estimate: Estimate) -> FloatArray:
    """Return each class's proportion of each training row, with shape (n_classes, n_rows)."""
    outcomes = estimate.rows.outcomes
    if outcomes is None:
        raise ValueError(
            "Diagnostics require the outcomes, which this table's pickle format omitted. Pass the "
            "training data to attach_data."
        )
    if outcomes.ndim == 2:
        return outcomes.T
    return np.asarray(np.arange(estimate.W.shape[1])[:, None] == outcomes, np.float64)


def compute_residuals(estimate: Estimate, kind: str, weight_scale: float) -> FloatArray:
    """Return the residual of each cell, with shape (n_classes, n_rows).

    The squares of the "pearson" and "deviance" kinds sum to those statistics, for the row weights
    times `weight_scale`. A separated cell has a residual of 0.
    """
    T, P = compute_observed_proportions(estimate), compute_fitted_probabilities(estimate)
    differences = _subtract_probabilities(T, P)
    if kind == "response":
        return differences
    weights = weight_scale * estimate.rows.weights
    P = P.clip(np.finfo(np.float64).tiny, out=P)
    if kind == "pearson":
        differences *= np.sqrt(weights)
        differences /= np.sqrt(P, out=P)
        return differences
    deviances = _compute_cell_deviances(T, P, differences)
    deviances *= 2 * weights
    return np.copysign(np.sqrt(deviances, out=deviances), differences, out=deviances)


def make_residual_table(
    residuals: FloatArray, kind: str, index: Any, classes: list[Any], reference_index: int
) -> Any:
    """Return `residuals` as a frame with a column per class or, for two classes, as a series."""
    if len(classes) > 2:
        return pd.DataFrame(residuals.T, index, pd.Index(classes, tupleize_cols=False), copy=False)
    values = residuals[1 - reference_index]
    if kind != "response":
        signs = values - residuals[reference_index]
        values = np.copysign(np.sqrt(np.einsum("kn,kn->n", residuals, residuals)), signs)
    return pd.Series(values, index, name=classes[1 - reference_index], copy=False)


def compute_influence(
    estimate: Estimate, weight_scale: float, n_threads: int
) -> dict[str, FloatArray]:
    """Return each row's leverage and Cook's distance, for the row weights times `weight_scale`."""
    rows = estimate.rows
    T, P = compute_observed_proportions(estimate), compute_fitted_probabilities(estimate)
    residuals = _subtract_probabilities(T, P)
    residuals *= rows.weights
    inverse_hessian = estimate.covariance if estimate.bread is None else estimate.bread
    leverages, squared_steps = compute_row_influence(
        rows.X,
        unflatten_covariance(inverse_hessian, len(P)),
        P.T,
        np.ascontiguousarray(rows.weights),
        np.ascontiguousarray(residuals.T),
        n_threads,
    )
    distances = squared_steps.clip(0) * (weight_scale / len(inverse_hessian))
    return {"leverage": leverages, "cooks_distance": distances}


def _subtract_probabilities(T: FloatArray, P: FloatArray) -> FloatArray:
    """Return T - P, with 1 - p computed as the sum of the other probabilities where T is 1."""
    differences: FloatArray = np.subtract(T, P, order="C")
    is_certain = T == 1
    differences *= ~is_certain
    differences -= is_certain * differences.sum(axis=0)
    return differences


def _compute_cell_deviances(T: FloatArray, P: FloatArray, differences: FloatArray) -> FloatArray:
    """Return t log(t / p) - (t - p) for each cell, which is nonnegative."""
    deviances: FloatArray = xlogy(T, T / P) - differences
    # The two terms cancel if t is near p, so a Taylor series in t / p - 1 is used there.
    is_near = abs(differences) < 1e-3 * P
    ratios = differences[is_near] / P[is_near]
    series = 1 / 2 - ratios * (1 / 6 - ratios * (1 / 12 - ratios / 20))
    deviances[is_near] = differences[is_near] * ratios * series
    return deviances
