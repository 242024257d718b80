"""Gradient descent: its iterates, step rules and convergence rates."""

import itertools

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl

STEP_RULES = ["safe", "optimal", "backtracking"]


def make_scaled_dataset(max_scale, n_classes=3):
    X, y = reference.make_dataset(300, 4, n_classes)
    return X * np.geomspace(1, max_scale, 4), y


@pytest.mark.parametrize("basis", ["orthonormal", "deviation"])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_iterates_match_numpy_reference(n_classes, basis):
    X, y = reference.make_dataset(100, 3, n_classes)
    X = X * [1, 1e-9, 1] + [30, 0, 0]
    weights = np.linspace(1, 40, 100)
    iterates = []

    with pytest.warns(ConvergenceWarning, match="max_iter=20"):
        result = sl.gradient_descent(
            X,
            y,
            basis=basis,
            C=0.1,
            fit_intercept=True,
            sample_weight=weights,
            max_iter=20,
            callback=iterates.append,
        )

    X = np.c_[X, np.ones(100)]
    ridge = np.r_[result.ridge, 0]
    B = linalg.helmert(n_classes).T
    step = 1 / (np.linalg.norm(X.T * weights @ X, 2) / 2 + ridge.max())
    if basis == "deviation":
        B = np.r_[np.eye(n_classes - 1), -np.ones((1, n_classes - 1))]
        step /= n_classes
    assert result.step == pytest.approx(step)
    W = np.zeros((n_classes, 4))
    T = reference.to_target_matrix(y)
    for iteration, state in enumerate(iterates, 1):
        W -= step * B @ B.T @ (reference.compute_loss_and_gradient(X, T, W, weights)[1] + ridge * W)
        loss, gradient = reference.compute_loss_and_gradient(X, T, W, weights)
        assert_allclose(np.c_[state.coef, state.intercept], W, rtol=1e-8)
        assert state.objective == pytest.approx(loss + (ridge * W**2).sum() / 2)
        assert state.gradient_norm == pytest.approx(np.linalg.norm(gradient + ridge * W))
        assert result.history.gradient_norm[iteration] == pytest.approx(state.gradient_norm)
    assert len(iterates) == result.n_iter == 20


@pytest.mark.parametrize("C", [np.inf, 0.1])
@pytest.mark.parametrize(
    ("step", "accelerate", "precondition"),
    list(itertools.product(STEP_RULES, *[[False, True]] * 2)),
)
def test_every_variant_descends_to_the_optimum(step, accelerate, precondition, C):
    X, y = make_scaled_dataset(6)
    X = np.c_[X, X[:, 0]]

    result = sl.gradient_descent(
        sparse.csr_array(X), y, step=step, accelerate=accelerate, precondition=precondition, C=C
    )

    assert (result.status, result.step_rule, result.fit_intercept) == ("converged", step, False)
    expected_objective = reference.Objective(X, y, C, intercept=False).compute_minimum()
    assert result.objective == pytest.approx(expected_objective, rel=1e-12)
    assert np.diff(result.history.objective).max() < 1e-11
    # The minimum-norm solution has equal coefficients on the duplicated column.
    assert_allclose(result.coef[:, 0], result.coef[:, -1], atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [{}, {"step": "optimal"}, {"step": "optimal", "basis": "deviation"}, {"precondition": True}],
)
@pytest.mark.parametrize("max_scale", [2.5, 10, 40])
def test_observed_rate_matches_predicted_rate(max_scale, options):
    result = sl.gradient_descent(
        *make_scaled_dataset(max_scale), tol=1e-18, max_iter=10**6, **options
    )
    assert 1 - result.observed_rate == pytest.approx(1 - result.predicted_rate, rel=0.01)


def test_optimal_step_matches_spectrum_and_is_slower_than_acceleration():
    X, y = make_scaled_dataset(30)
    result = sl.gradient_descent(X, y, step="optimal")
    lambda_min, lambda_max = sl.hessian_extremes(X, result)
    assert result.step == pytest.approx(2 / (lambda_min + lambda_max), rel=1e-4)
    assert result.predicted_rate == pytest.approx(
        (lambda_max - lambda_min) / (lambda_max + lambda_min)
    )
    for step in STEP_RULES:
        assert sl.gradient_descent(X, y, step=step, accelerate=True).n_iter < result.n_iter / 4


def test_optimal_step_decreases_objective_from_distant_start():
    X, y = reference.make_dataset(300, 2, 2, signal=30)
    result = sl.gradient_descent(X, y, step="optimal", W0=[[3, -5], [-3, 5]])
    assert result.step > 10 / sl.spectral_bounds(X, result).lipschitz
    assert result.status == "converged"
    assert np.diff(result.history.objective).max() < 1e-11


def test_optimal_step_falls_back_to_safe_under_separation():
    X, y = load_iris(return_X_y=True)
    with pytest.warns(sl.SeparationWarning, match="fell back to 'safe'"):
        result = sl.gradient_descent(X, y, step="optimal")
    assert (result.status, result.step_rule, result.n_iter) == ("separated", "safe", 1000)
    assert (np.diff(result.history.objective) < 0).all()
    assert result.predicted_rate is None


@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize("C", [np.inf, 1.0])
@pytest.mark.parametrize("step_multiple", [1.05, 3, 1e3, 1e300])
def test_divergent_step_raises(step_multiple, C, accelerate):
    X, y = make_scaled_dataset(3)
    max_stable_step = 2 / sl.hessian_extremes(X, sl.gradient_descent(X, y, C=C))[1]
    with pytest.raises(ValueError, match="diverges"):
        sl.gradient_descent(X, y, step=step_multiple * max_stable_step, C=C, accelerate=accelerate)
    assert sl.gradient_descent(X, y, step=0.95 * max_stable_step, C=C).status == "converged"


def test_callback_returning_true_stops_fit():
    result = sl.gradient_descent(
        *make_scaled_dataset(3), callback=lambda state: state.iteration == 3
    )
    assert (result.status, result.n_iter) == ("stopped", 3)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("options", [None, {"step": "backtracking", "precondition": False}])
def test_estimator_with_gd_solver_converges(options, n_classes):
    X, y = make_scaled_dataset(1e4 if options is None else 5, n_classes)
    model = sl.LogisticRegression(solver="gd", solver_options=options).fit(X + 3, y)
    assert model.result_.solver == "gd"
    assert reference.Objective(X + 3, y).compute_gap(model) < 1e-6


@pytest.mark.parametrize(
    "options",
    [{"step": 0}, {"step": "fast"}, {"basis": "J"}, {"callback": 3}, {"W0": np.ones((1, 4))}],
)
def test_invalid_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sl.gradient_descent(*make_scaled_dataset(1), **options)
    with pytest.raises(ValueError, match="solver_options"):
        sl.LogisticRegression(solver_options=options).fit(*make_scaled_dataset(1))


def test_optimal_step_is_one_when_preconditioned_eigenvalues_are_equal():
    X, y = reference.make_dataset(120, 6, signal=2)
    options = {"C": 1, "step": "optimal", "precondition": True, "accelerate": True}
    for scale in (1e-100, 1e-30, 1e-9):
        assert sl.gradient_descent(X * scale, y, **options).step == pytest.approx(1)
