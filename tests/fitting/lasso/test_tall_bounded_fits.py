"""Fits that read a dense working set in place, and proofs from the Hessian of the subsample."""

import warnings
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import reference
from bounded_problems import BoundedProblem, check_optimum, generate_bounds
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl
from softlogit.fitting.smooth.policy import override_policy
from softlogit.kernels.working_set import dense_columns

CONVERTER_BY_LAYOUT = {
    "C order": np.ascontiguousarray,
    "Fortran order": np.asfortranarray,
    "float32": np.float32,
    "float16": np.float16,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
}


@pytest.fixture
def in_place_pass(monkeypatch):
    spy = Mock(wraps=dense_columns.run_dense_pass)
    monkeypatch.setattr(dense_columns, "run_dense_pass", spy)
    return spy


def generate_tall_problem(seed, n_rows=5000, n_features=24):
    """Return a problem with random options, whose X is exact in float16."""
    rng = np.random.default_rng(seed)
    n_classes = rng.choice([2, 2, 3])
    X, y = reference.make_dataset(n_rows, n_features, n_classes, seed, signal=2)
    X = np.float64(np.float16(X + rng.choice([0, 20])))
    bounds = generate_bounds(rng, (n_classes if n_classes > 2 else 1, n_features))
    problem = BoundedProblem(X, y, *bounds, C=rng.choice([1, 30]), l1_ratio=rng.choice([0, 0.5, 1]))
    problem.standardize = bool(rng.random() < 0.3)
    problem.fit_intercept = bool(rng.random() < 0.7)
    if rng.random() < 0.4:
        problem.weights = rng.choice([0, 0.5, 1, 7], n_rows, p=[0.1, 0.3, 0.3, 0.3])
    if rng.random() < 0.3:
        problem.offset = rng.standard_normal((n_rows, n_classes))
    if rng.random() < 0.3:
        problem.y = 0.9 * reference.to_target_matrix(y) + 0.1 / n_classes
    return problem


def check_fit(problem, model):
    assert model.result_.status == "converged"
    objective = check_optimum(problem, model.coef_, model.intercept_)
    assert model.result_.objective == pytest.approx(objective, rel=1e-9)


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(2 * list(CONVERTER_BY_LAYOUT))))
def test_fit_in_place_matches_lbfgsb(seed, layout, in_place_pass):
    problem = generate_tall_problem(seed)

    model = replace(problem, X=CONVERTER_BY_LAYOUT[layout](problem.X)).fit()

    assert in_place_pass.called
    check_fit(problem, model)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_path_without_memory_for_a_copy_matches_path_with_it(
    n_classes, grouped, in_place_pass, monkeypatch
):
    X, y = reference.make_dataset(600, 150, n_classes, signal=3)
    X = X * np.geomspace(0.01, 10, 150) + 100
    expected = sl.regularization_path(X, y, Cs=8, grouped=grouped, tol=1e-9)
    in_place_pass.reset_mock()
    monkeypatch.setattr(dense_columns, "is_copy_within_budget", lambda n_bytes: False)

    path = sl.regularization_path(X, y, Cs=8, grouped=grouped, tol=1e-9)

    assert in_place_pass.called
    np.testing.assert_allclose(path.objectives, expected.objectives, rtol=1e-8)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_wide_lasso_does_not_read_all_columns_in_its_steps(n_classes, in_place_pass):
    X, y = reference.make_dataset(100, 5000, n_classes, signal=3)

    model = sl.LogisticRegression(l1_ratio=1).fit(X, y)

    assert model.result_.status == "converged"
    assert not in_place_pass.called


def test_fit_in_place_on_many_threads_matches_lbfgsb(in_place_pass):
    """Rows of weight 0 are dropped by a view, and the Hessian samples the rows of that view."""
    problem = replace(generate_tall_problem(1, 12_000), l1_ratio=0, C=1.0)
    problem.weights = np.resize([1.0, 0.0, 2.0], 12_000)

    model = problem.fit(n_threads=16)

    assert in_place_pass.called
    check_fit(problem, model)


def make_unpenalized_problem(n_classes, seed=0):
    X, y = reference.make_dataset(6000, 5, n_classes, seed, signal=2)
    lower = np.tile([0, -np.inf, -0.1, -np.inf, -np.inf], (n_classes if n_classes > 2 else 1, 1))
    return BoundedProblem(X, y, lower, np.full_like(lower, np.inf), C=np.inf)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_subsample_proves_gap_and_existence_in_fewer_passes(n_classes):
    problem = make_unpenalized_problem(n_classes)
    with override_policy(use_subsample_hessian_certificate=False):
        expected = problem.fit()

    model = problem.fit()

    check_fit(problem, model)
    assert model.existence_.exists
    assert model.existence_.rank == expected.existence_.rank
    assert model.result_.n_passes < expected.result_.n_passes


@pytest.mark.parametrize("n_classes", [2, 3])
def test_gap_from_subsample_is_upper_bound(n_classes):
    problem = make_unpenalized_problem(n_classes, seed=1)
    minimum = problem.minimize()
    denominator = min(minimum, problem.minimize(is_null=True) - minimum)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        results = [problem.fit(max_iter=2**i, tol=0.5).result_ for i in range(6)]

    assert np.isfinite(results[-1].gap)
    for result in results:
        assert result.objective - minimum <= result.gap * denominator + 1e-12 * minimum


@pytest.mark.parametrize("n_classes", [2, 3])
def test_column_outside_subsample_is_fitted(n_classes):
    problem = make_unpenalized_problem(n_classes)
    problem.X[:, -1] = np.arange(len(problem.y)) % 160 == 1

    model = problem.fit()

    check_fit(problem, model)
    assert model.existence_.exists


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("remainder", [0, 1], ids=["in the subsample", "outside it"])
def test_rare_separating_column_is_reported(n_classes, remainder):
    problem = make_unpenalized_problem(n_classes)
    problem.X[:, -1] = (np.arange(len(problem.y)) % 160 == remainder) & (problem.y == 1)

    with pytest.warns(sl.SeparationWarning):
        model = problem.fit()

    assert model.result_.status == "separated"
