"""Random ill-conditioned problems, on which a NumPy solver must not improve a converged fit."""

import warnings
from functools import cache

import numpy as np
import pytest
import reference
from scipy import optimize, sparse, special
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl
from softlogit import cost_model

N_RIDGE_PROBLEMS = 300
N_LASSO_PROBLEMS = 80


def make_ill_conditioned_features(rng, N, D):
    """Return features that may be heavy-tailed, correlated or sparse."""
    X = rng.standard_t(rng.choice([1.5, 30, 30]), (N, D))
    if rng.random() < 0.3:
        X = 0.05 * X + rng.standard_normal((N, 1))
    if rng.random() < 0.25:
        X[:, -1] = np.isin(np.arange(N), rng.choice(N, 3))
    if rng.random() < 0.2:
        X *= rng.random(X.shape) < 0.2
    return X


def corrupt_features(rng, X):
    """Add duplicate columns, missing-value codes, scales and offsets that are unrelated to y."""
    N, D = X.shape
    if rng.random() < 0.25:
        X[:, 1] = X[:, 0] + rng.choice([0, 1e-4, 1e-8]) * rng.standard_normal(N)
    if rng.random() < 0.2:
        X[rng.integers(N, size=2), rng.integers(D, size=2)] = rng.choice([-999, 999_999, 2**31])
    if rng.random() < 0.3:
        X *= 10 ** rng.uniform(-4, 6, D)
    if rng.random() < 0.15:
        X[:, rng.integers(D)] += rng.choice([2020, 1.7e9])
    return X.astype(rng.choice(["f8", "f8", "f4"]), order=rng.choice(["C", "F"]))


def make_random_problem(seed, is_lasso):
    rng = np.random.default_rng([seed, is_lasso])
    N = rng.choice([25, 200, 3000], p=[0.3, 0.6, 0.1])
    D = rng.integers(2, 9)
    K = rng.integers(2, 6)
    X = make_ill_conditioned_features(rng, N, D)
    logits = rng.choice([0, 1, 10]) * np.tanh(X) @ rng.standard_normal((D, K))
    y = np.r_[np.arange(K), (logits + rng.gumbel(size=(N, K))).argmax(axis=1)[K:]]
    T = reference.to_target_matrix(y)
    if rng.random() < 0.2:
        T = 0.8 * T + 0.2 * rng.dirichlet(np.ones(K), N)
    order = np.argsort(y, kind="stable") if rng.random() < 0.3 else np.arange(N)
    options = {
        "C": 10 ** rng.uniform(-4, 3 if is_lasso else 10),
        "l1_ratio": rng.choice([1, 0.5]) if is_lasso else 0,
        "fit_intercept": bool(rng.random() < 0.8),
        "penalty_factor": np.ones(D),
    }
    if rng.random() < 0.3:
        options["penalty_factor"] = rng.lognormal(0, 2, D) * (rng.random(D) < 0.7)
    if not is_lasso and rng.random() < 0.15:
        options["C"] = np.inf
    weights = rng.lognormal(0, rng.choice([0, 0, 3]), N) * rng.choice([1, 1, 1e-4, 1e6])
    offset = rng.standard_normal((N, K)) * rng.choice([0, 0, 0, 3])
    is_sparse, is_large = rng.random(2) < [0.25, 0.4]
    return corrupt_features(rng, X[order]), T[order], weights, offset, options, is_sparse, is_large


class ReferenceSolver:
    """The objective F on centered and scaled columns, with independent minimizers."""

    def __init__(self, X, T, weights, offset, options):
        X = X.astype(float)
        l1_ratio = options["l1_ratio"]
        self.center = np.median(X, axis=0) * options["fit_intercept"]
        self.scale = np.r_[np.linalg.norm(X - self.center, axis=0) + 1e-9, np.sqrt(len(X))]
        self.A = np.c_[X - self.center, np.full(len(X), options["fit_intercept"])] / self.scale
        self.T = T
        self.weights = weights
        self.offset = offset
        strengths = np.r_[options["penalty_factor"] / options["C"], 0]
        self.ridge = (1 - l1_ratio) * strengths * (2 if T.shape[1] == 2 else 1) / self.scale**2
        self.lasso = l1_ratio * strengths / self.scale

    def convert_result(self, result):
        """Return the coefficients of `result` in this solver's coordinates, one row per class."""
        intercepts = result.intercept + result.coef.astype(np.longdouble) @ self.center
        return np.c_[result.coef, (intercepts - intercepts.mean()).astype(float)] * self.scale

    def evaluate_smooth_part(self, W):
        loss, gradient = reference.compute_loss_and_gradient(
            self.A, self.T, W, self.weights, self.offset
        )
        return loss + (self.ridge * W**2).sum() / 2, gradient + self.ridge * W

    def compute_objective(self, W):
        return self.evaluate_smooth_part(W)[0] + (self.lasso * abs(W)).sum()

    def minimize_by_newton(self, W, columns):
        """Return the objective after Newton steps on `columns` from `W`.

        Each step uses a square root of the Hessian, which avoids squaring its condition number.
        """
        K = len(W)
        A = self.A[:, columns] * np.sqrt(self.weights)[:, None]
        for _ in range(40):
            P = special.softmax(self.A @ W.T + self.offset, axis=1)
            roots = np.sqrt(P)[:, :, None] * (np.eye(K) - P[:, None, :])
            root = np.einsum("njk,ni->njki", roots, A).reshape(len(A) * K, -1)
            root = np.vstack([root, np.diag(np.tile(np.sqrt(self.ridge[columns]), K))])
            column_norms = np.linalg.norm(root, axis=0) + 1e-150
            inverse_root = (
                np.linalg.pinv(np.linalg.qr(root / column_norms, "r"), 1e-11)
                / column_norms[:, None]
            )
            step = np.zeros_like(W)
            gradient = self.evaluate_smooth_part(W)[1][:, columns].ravel()
            step[:, columns] = (inverse_root @ (inverse_root.T @ gradient)).reshape(K, -1)
            best_W = min(
                (W - step_length * step for step_length in 4.0 ** np.arange(-5, 3)),
                key=self.compute_objective,
            )
            if not self.compute_objective(best_W) < self.compute_objective(W) * (1 - 1e-12):
                break
            W = best_W
        return self.compute_objective(W)

    def minimize_by_lbfgsb(self, W):
        """Return the objective after L-BFGS-B on the positive and negative parts of `W`."""

        def evaluate_split_objective(split_coef):
            positive_part, negative_part = split_coef.reshape(2, *W.shape)
            value, gradient = self.evaluate_smooth_part(positive_part - negative_part)
            slopes = np.array([self.lasso + gradient, self.lasso - gradient])
            return value + (self.lasso * (positive_part + negative_part)).sum(), slopes.ravel()

        start = np.array([W, -W]).clip(0).ravel()
        solver_options = {"maxiter": 100, "ftol": 0, "gtol": 0}
        bounds = optimize.Bounds(0, np.inf)
        return optimize.minimize(
            evaluate_split_objective, start, jac=True, bounds=bounds, options=solver_options
        ).fun


@cache
def fit_and_verify(seed, is_lasso):
    """Fit the problem of `seed`, assert optimality if it converged, and return its status."""
    X, T, weights, offset, options, is_sparse, is_large = make_random_problem(seed, is_lasso)
    model = sl.LogisticRegression(max_iter=3000, **options)
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True) as caught_warnings,
    ):
        warnings.simplefilter("always", ConvergenceWarning)
        if is_large:  # Use the policy for large problems: a float32 phase and no polishing.
            patch.setattr(cost_model, "MAX_SMALL_PROBLEM_SIZE", 0)
        result = model.fit(sparse.csr_array(X) if is_sparse else X, T, weights, offset).result_
    assert bool(caught_warnings) == (result.status != "converged")
    if result.status == "converged":
        reference_solver = ReferenceSolver(X, T, weights, offset, options)
        W = reference_solver.convert_result(result)
        with np.errstate(all="ignore"):
            value = reference_solver.compute_objective(W)
            null_objective = reference_solver.minimize_by_newton(0 * W, [-1])
            minimum = (
                reference_solver.minimize_by_lbfgsb(W)
                if is_lasso
                else reference_solver.minimize_by_newton(W, slice(None))
            )
        assert result.objective == pytest.approx(value, rel=1e-7, abs=1e-13 * null_objective)
        min_denominator = (1e-7 if is_lasso else 1e-14) * null_objective
        assert (
            value - minimum
            <= 1e-6 * max(min(minimum, null_objective - minimum), min_denominator)
            + 1e-13 * null_objective
        )
    return result.status


@pytest.mark.parametrize("seed", range(N_RIDGE_PROBLEMS))
def test_converged_ridge_fit_is_optimal(seed):
    assert fit_and_verify(seed, False) != "max_iter"


@pytest.mark.parametrize("seed", range(N_LASSO_PROBLEMS))
def test_converged_lasso_fit_is_optimal(seed):
    assert fit_and_verify(seed, True) != "unverified"


def test_nearly_all_fits_are_certified():
    for problem_count, is_lasso, max_failure_rate in (
        (N_RIDGE_PROBLEMS, False, 0.015),
        (N_LASSO_PROBLEMS, True, 0.03),
    ):
        statuses = [fit_and_verify(seed, is_lasso) for seed in range(problem_count)]
        assert np.isin(statuses, ["converged", "separated"], invert=True).mean() <= max_failure_rate
