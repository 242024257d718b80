"""A ridge with non-negative coefficients on a sparse X, which coordinate descent solves."""

import warnings

import numpy as np
import pytest
from scipy import optimize, sparse, special
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl
from softlogit.kernels.runtime import tracing

C = 10


def make_sparse_dataset(seed, n_copies=1):
    """Return X, with `n_copies` of each column, and binary labels."""
    rng = np.random.default_rng(seed)
    X = sparse.random_array((1500, 3000 // n_copies), density=0.01, format="csr", rng=rng)
    y = X @ rng.standard_normal(X.shape[1]) + rng.logistic(size=1500) > 1
    return sparse.hstack([X] * n_copies, format="csr") / 3, y


def compute_minimum(X, y):
    """Return the minimum of the objective by L-BFGS-B."""

    def compute_objective_and_gradient(parameters):
        coef = parameters[:-1]
        logits = X @ coef + parameters[-1]
        residuals = special.expit(logits) - y
        objective = np.logaddexp(0, logits).sum() - logits[y].sum() + coef @ coef / (2 * C)
        return objective, np.append(X.T @ residuals + coef / C, residuals.sum())

    return optimize.minimize(
        compute_objective_and_gradient,
        np.zeros(X.shape[1] + 1),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, None)] * X.shape[1] + [(None, None)],
        options={"ftol": 1e-14, "gtol": 1e-9},
    ).fun


@pytest.mark.parametrize(("seed", "n_copies"), [(0, 1), (1, 1), (2, 5)])
def test_gap_bounds_the_excess_objective(seed, n_copies):
    """Copies of a column leave their bounds together, after sweeps have omitted them."""
    X, y = make_sparse_dataset(seed, n_copies)
    minimum = compute_minimum(X, y)

    for max_iter in (3, 6, 9, 100):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = sl.LogisticRegression(C, lower_bounds=0, max_iter=max_iter).fit(X, y)
        assert model.result_.objective / minimum - 1 <= model.result_.gap + 1e-12

    assert model.result_.status == "converged"
    assert model.result_.objective == pytest.approx(minimum, rel=1e-6)
    assert model.coef_.min() == 0


@pytest.mark.parametrize(("n_threads", "is_batched"), [(2, False), (4, True)])
def test_sweeps_are_batched_from_four_threads(n_threads, is_batched):
    rng = np.random.default_rng(0)
    X = sparse.random_array((8000, 8000), density=0.006, format="csr", rng=rng)
    y = X @ rng.standard_normal(8000) + rng.logistic(size=8000) > 0

    with tracing.capture_trace() as trace:
        model = sl.LogisticRegression(lower_bounds=0, n_threads=n_threads).fit(X, y)

    assert model.result_.status == "converged"
    assert (trace.work_counts["batched sweeps"] > 0) == is_batched
