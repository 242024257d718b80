"""Fits, paths and cross-validation with `lower_bounds` and `upper_bounds`."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reference
from bounded_problems import BoundedProblem, check_optimum, generate_bounds, generate_problem
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl
from softlogit.kernels.runtime import tracing

INF = np.inf


def make_problem(n_classes, n_rows=150, n_features=6, **options):
    """Return a problem with each kind of bound, including two that exclude 0."""
    X, y = reference.make_dataset(n_rows, n_features, n_classes, signal=2)
    shape = (n_classes if n_classes > 2 else 1, n_features)
    lower = np.broadcast_to(np.resize([0, -INF, -0.1, 0.3, -0.7, -INF], n_features), shape)
    upper = np.broadcast_to(np.resize([INF, 0, 0.1, INF, -0.2, INF], n_features), shape)
    return BoundedProblem(X, y, lower, upper, **options)


def make_frame(n_classes=2):
    X, y = reference.make_dataset(120, 2, n_classes, signal=2)
    frame = pd.DataFrame({"age": X[:, 0], "area": list("abc") * 40, "debt": X[:, 1]})
    return frame, np.array(["no", "yes", "zero"])[y]


@pytest.mark.parametrize("seed", range(50))
def test_generated_problem_matches_lbfgsb(seed):
    problem = generate_problem(seed)

    model = problem.fit()

    assert model.result_.status == "converged"
    objective = check_optimum(problem, model.coef_, model.intercept_)
    assert model.result_.objective == pytest.approx(objective, rel=1e-9)


def test_gap_of_truncated_fit_is_upper_bound():
    n_finite_gaps = 0
    for problem in map(generate_problem, range(100, 130)):
        optimum = problem.fit().result_.objective
        denominator = min(optimum, problem.minimize(is_null=True) - optimum)
        for max_iter in (0, 1, 3):
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                result = problem.fit(max_iter=max_iter).result_
            if np.isfinite(result.gap):
                n_finite_gaps += 1
                assert result.objective - optimum <= result.gap * denominator + 1e-12 * optimum
    assert n_finite_gaps > 45


@pytest.mark.parametrize("scale", [1, 1e-9, 3e7])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_active_coefficients_equal_their_bounds(n_classes, l1_ratio, scale):
    X, y = reference.make_dataset(300, 8, n_classes, signal=3)
    lower, upper = -0.1 / 3 / scale, 0.1 / 7 / scale
    model = sl.LogisticRegression(
        l1_ratio=l1_ratio, standardize=True, lower_bounds=lower, upper_bounds=upper
    )

    coef = model.fit((X + 100) * scale, y).coef_

    for bound in (lower, upper):
        assert np.any(coef == bound)
        np.testing.assert_array_equal(np.isclose(coef, bound, 1e-6, 0), coef == bound)


@pytest.mark.parametrize(("l1_ratio", "n_classes"), [(0, 2), (0, 3), (1, 2), (0.5, 3)])
def test_wide_sparse_fit_matches_lbfgsb(l1_ratio, n_classes):
    rng = np.random.default_rng(0)
    X = sparse.random_array((200, 300), density=0.03, format="csr", rng=rng)
    y = rng.integers(n_classes, size=200)
    bounds = generate_bounds(rng, (n_classes if n_classes > 2 else 1, 300))
    problem = BoundedProblem(X, y, *bounds, C=5, l1_ratio=l1_ratio)

    model = problem.fit()

    check_optimum(problem, model.coef_, model.intercept_)


def test_batched_sweeps_respect_bounds():
    rng = np.random.default_rng(0)
    X = sparse.random_array((8000, 4000), density=0.012, format="csr", rng=rng)
    y = X @ rng.standard_normal(4000) + rng.logistic(size=8000) > 0
    model = sl.LogisticRegression(lower_bounds=-0.1, upper_bounds=0.3)

    with tracing.capture_trace() as trace:
        batched = clone(model).set_params(n_threads=4).fit(X, y)
    serial = model.set_params(n_threads=1).fit(X, y)

    assert trace.work_counts["batched sweeps"] > 0
    assert (batched.coef_.min(), batched.coef_.max()) == (-0.1, 0.3)
    assert batched.result_.objective == pytest.approx(serial.result_.objective, rel=1e-6)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_tall_fit_takes_few_passes(l1_ratio):
    assert make_problem(2, 4000, 40, l1_ratio=l1_ratio).fit().result_.n_passes <= 16


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.5}, {"C": INF}])
def test_inactive_bounds_give_unbounded_fit(options, n_classes):
    X, y = reference.make_dataset(n_classes=n_classes)
    expected = sl.LogisticRegression(**options).fit(X, y)

    wide = sl.LogisticRegression(lower_bounds=-1e12, upper_bounds=50, **options).fit(X, y)
    infinite = sl.LogisticRegression(lower_bounds=-INF, **options).fit(X, y)

    np.testing.assert_allclose(wide.coef_, expected.coef_, atol=1e-6)
    np.testing.assert_array_equal(infinite.coef_, expected.coef_)
    assert not infinite.result_.is_bounded


def test_empty_columns_keep_bounds_that_exclude_zero():
    X, y = reference.make_dataset(100, 3, 2)
    wide_X = sparse.hstack([sparse.csr_array(X), sparse.csr_array((100, 50_000))], format="csr")
    lower = np.zeros(50_003)
    lower[-1] = 2

    model = sl.LogisticRegression(lower_bounds=lower).fit(wide_X, y)

    expected = sl.LogisticRegression(lower_bounds=0).fit(X, y)
    np.testing.assert_array_equal(model.coef_[0, 3:], lower[3:])
    assert model.result_.objective == pytest.approx(expected.result_.objective + 2)
    assert model.result_.is_bounded


def test_nearly_collinear_columns_are_not_combined():
    problem = make_problem(2, C=1e12)
    problem.X[:, 1] = problem.X[:, 0] + 1e-7 * problem.X[:, 1]
    problem.lower, problem.upper = np.full((1, 6), -0.5), np.full((1, 6), 0.5)

    model = problem.fit()

    check_optimum(problem, model.coef_, model.intercept_)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_warm_start_is_clipped_to_bounds(l1_ratio):
    problem = make_problem(3, l1_ratio=l1_ratio)
    model = sl.LogisticRegression(warm_start=True).fit(problem.X, problem.y)

    model.set_params(**problem.get_parameters()).fit(problem.X, problem.y)

    check_optimum(problem, model.coef_, model.intercept_)
    assert model.fit(problem.X, problem.y).n_iter_[0] <= 2


@pytest.mark.parametrize(("n_classes", "n_active"), [(4, 3), (3, 2), (3, 1), (2, 1)])
def test_classes_without_weight_satisfy_bounds(n_classes, n_active):
    problem = make_problem(n_classes)
    problem.weights = (problem.y < n_active) * 1.0

    model = problem.fit()

    np.testing.assert_array_equal(model.coef_, model.coef_.clip(problem.lower, problem.upper))
    assert model.predict_proba(problem.X)[:, n_active:].max() < 1e-9
    if n_active > 1:
        lower, upper = problem.lower[0], problem.upper[0]
        bounds = (lower, upper) if n_active > 2 else (lower - upper, upper - lower)
        expected = sl.LogisticRegression(lower_bounds=bounds[0], upper_bounds=bounds[1])
        expected.fit(problem.X[problem.y < n_active], problem.y[problem.y < n_active])
        np.testing.assert_allclose(
            model.predict_proba(problem.X)[:, :n_active],
            expected.predict_proba(problem.X),
            atol=1e-6,
        )


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("factors", [None, np.array([0, 1, 0, 2, 1, 1])])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_path_matches_lbfgsb(l1_ratio, factors, n_classes):
    problem = make_problem(n_classes, l1_ratio=l1_ratio, penalty_factor=factors)

    path = sl.regularization_path(problem.X, problem.y, 12, **problem.get_parameters())

    for C in path.Cs[[0, 5, -1]]:
        model = path.to_estimator(C)
        check_optimum(replace(problem, C=C), model.coef_, model.intercept_)


@pytest.mark.parametrize("factors", [None, np.array([0, 1, 0, 2, 1, 1])])
@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_default_path_starts_where_first_coefficient_moves(l1_ratio, factors):
    problem = make_problem(2, l1_ratio=l1_ratio, penalty_factor=factors)
    is_penalized = np.ones(6, bool) if factors is None else factors > 0

    path = sl.regularization_path(problem.X, problem.y, 2, eps=0.99, **problem.get_parameters())

    is_moved = 2 * path.coefs[:, 1] != np.clip(0, problem.lower, problem.upper)
    assert is_moved[:, is_penalized].sum(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_cross_validation_bounds_every_fold(l1_ratio, standardize):
    problem = make_problem(3, l1_ratio=l1_ratio, standardize=standardize)
    train, test = np.arange(100), np.arange(100, 150)
    parameters = problem.get_parameters()
    parameters["l1_ratios"] = parameters.pop("l1_ratio")

    model = sl.LogisticRegressionCV(5, [(train, test)], **parameters).fit(problem.X, problem.y)

    check_optimum(replace(problem, C=model.C_), model.coef_, model.intercept_)
    fold_problem = replace(problem, X=problem.X[train], y=problem.y[train], C=model.Cs_[1])
    rows = model.coefs_paths_[0, 0, 1]
    check_optimum(fold_problem, rows[:, :-1], rows[:, -1])


def test_search_ignores_signal_that_bounds_exclude():
    X, _ = reference.make_dataset(200, 3, 2)
    y = X @ [-3, -3, 0.5] + np.random.default_rng(1).logistic(size=200) > 0

    model = sl.LogisticRegressionCV(100, lower_bounds=0).fit(X, y)

    assert model.coef_[0, :2].tolist() == [0, 0]
    assert model.Cs_.max() <= 1e3


def test_mean_of_folds_stays_on_bound():
    X, y = reference.make_dataset(200, 4, 2, signal=4)
    model = sl.LogisticRegressionCV([1.0], 3, refit=False, lower_bounds=-0.1, upper_bounds=0.1)
    assert abs(model.fit(X, y).coef_).max() == 0.1


@pytest.mark.parametrize("is_complete", [False, True])
def test_separation_counts_only_within_bounds(is_complete):
    X, y = reference.make_dataset(100, 2, 2)
    X[:, 0] = y if is_complete else y * (np.arange(100) < 20)

    with pytest.warns(sl.SeparationWarning):
        separated = sl.LogisticRegression(INF, lower_bounds=[0, -INF]).fit(X, y)
    for limit in (0, 3):
        model = sl.LogisticRegression(INF, upper_bounds=[limit, INF]).fit(X, y)
        assert (model.result_.status, model.coef_[0, 0]) == ("converged", limit)

    assert separated.result_.status == "separated"
    assert 0 in separated.existence_.features
    assert separated.predict_proba(X)[X[:, 0] > 0, 1].min() > 1 - 1e-6


def test_iris_has_optimum_only_in_finite_box():
    X, y = load_iris(return_X_y=True)
    problem = BoundedProblem(X, y, np.full((3, 4), -5.0), np.full((3, 4), 5.0), C=INF)

    model = problem.fit()
    with pytest.warns(sl.SeparationWarning):
        sl.LogisticRegression(INF, lower_bounds=0).fit(X, y)

    check_optimum(problem, model.coef_, model.intercept_)


def test_finite_box_proves_gap_of_nearly_separated_classes():
    """Many probabilities are near 0, where a Newton step gives no dual point."""
    X, y = load_digits(return_X_y=True)
    model = sl.LogisticRegression(INF, lower_bounds=0, upper_bounds=2)
    assert model.fit(X[:600], y[:600] % 4).result_.status == "converged"


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("n_classes", "max_abs_coef"), [(2, 100), (2, 1e4), (3, 30), (4, 1e3)])
def test_distant_bounds_on_separating_feature_prove_gap(n_classes, max_abs_coef, fit_intercept):
    problem = make_problem(n_classes, n_rows=400, C=INF, fit_intercept=fit_intercept)
    problem.X[:, 0] = (problem.y == 1) & (np.arange(400) % 8 == 0)
    problem.upper = np.full(problem.upper.shape, INF)
    problem.upper[:, 0] = max_abs_coef
    problem.lower = -problem.upper

    model = problem.fit()

    assert model.result_.status == "converged"
    check_optimum(problem, model.coef_, model.intercept_)


def test_distant_bounds_on_only_free_coefficient_prove_gap():
    """Both features separate some rows, and the bound of 0 on the second is active."""
    y = np.arange(60) % 2
    X = np.float64(np.arange(60)[:, None] % 6 == [1, 3])
    bounds = np.array([[-100, -INF]]), np.array([[100.0, 0]])

    model = BoundedProblem(X, y, *bounds, C=INF, fit_intercept=False).fit()

    assert model.result_.status == "converged"
    assert model.result_.objective == pytest.approx(50 * np.log(2), rel=1e-7)
    assert model.coef_[0, 0] < 100


def test_path_with_separating_unpenalized_feature():
    X, y = reference.make_dataset(100, 2, 2)
    X[:, 0] = y * (np.arange(100) < 20)
    options = {"Cs": [0.1, 1], "penalty_factor": [0, 1]}

    path = sl.regularization_path(X, y, upper_bounds=[2, INF], **options)
    with pytest.warns(sl.SeparationWarning):
        sl.regularization_path(X, y, lower_bounds=0, **options)

    assert path.coefs[:, 1, 0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (5, [5, 5, 5, 5, 5]),
        ([5, 6, 7], [5, 6, 6, 6, 7]),
        (pd.Series([5, 6, 7]), [5, 6, 6, 6, 7]),
        ([5, 6, 7, 8, 9], [5, 6, 7, 8, 9]),
        ([[5, 6, 7, 8, 9]], [5, 6, 7, 8, 9]),
        ({"debt": 7, "area[b]": 9, "area": 6, "age": 5}, [5, 6, 9, 6, 7]),
        (pd.Series({"debt": 7, "area": 6, "age": 5}), [5, 6, 6, 6, 7]),
        ({"debt": {"yes": 7}, "area": [6], "age": 5}, [5, 6, 6, 6, 7]),
    ],
)
def test_forms_of_bounds_on_frame(value, expected):
    model = sl.LogisticRegression(1e-3, lower_bounds=value).fit(*make_frame())
    assert model.coef_[0].tolist() == expected


def test_bounds_by_class():
    frame, y = make_frame(3)
    table = pd.DataFrame({"debt": [3, 1, 2], "age": [6, 4, 5]}, ["zero", "no", "yes"])
    for value in (table, table.to_dict(), {"debt": [1, 2, 3], "age": [4, 5, 6]}):
        model = sl.LogisticRegression(1e-3, lower_bounds=value).fit(frame, y)
        assert model.coef_[:, [4, 0]].T.tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower_bounds": {"debt": 1}, "upper_bounds": 0}, "must not exceed upper_bounds.*'debt'"),
        ({"lower_bounds": np.nan}, "lower_bounds must contain only finite numbers"),
        ({"lower_bounds": [0, None, 0]}, "lower_bounds"),
        ({"lower_bounds": {"age": 0, "debt": np.nan}}, "got nan for feature 'debt'"),
        ({"lower_bounds": INF}, "lower_bounds must contain only finite numbers, or -inf"),
        ({"upper_bounds": -INF}, "upper_bounds must contain only finite numbers, or inf"),
        ({"upper_bounds": "positive"}, "upper_bounds must"),
        ({"upper_bounds": [1, 2]}, r"upper_bounds must be .* got shape \(2,\)"),
        ({"upper_bounds": np.ones((2, 5))}, r"upper_bounds must be .* got shape \(2, 5\)"),
        ({"upper_bounds": {"income": 0}}, "upper_bounds must name columns.*'income'"),
        ({"upper_bounds": {"age": [0, 1]}}, r"upper_bounds\['age'\] must be a number"),
        ({"upper_bounds": {"age": {"no": 0}}}, r"upper_bounds\['age'\] must be keyed by"),
        ({"upper_bounds": {"area[a]": 0}, "C": INF}, r"upper_bounds must name.*got.*area\[a\]"),
        ({"lower_bounds": 0, "l1_ratio": 1, "grouped": True}, "lower_bounds.*grouped=True"),
        ({"lower_bounds": 0, "solver": "gd"}, "lower_bounds.*solver='gd'"),
        ({"lower_bounds": 1, "penalty_factor": {"area": INF}}, "must include 0.*penalty_factor"),
    ],
)
def test_invalid_bounds_raise(options, message):
    with pytest.raises(ValueError, match=message):
        sl.LogisticRegression(**options).fit(*make_frame())


def test_named_bounds_require_frame():
    with pytest.raises(ValueError, match="lower_bounds must be positional"):
        sl.LogisticRegression(lower_bounds={"age": 0}).fit(*reference.make_dataset())


def test_infer_refuses_bounded_model():
    frame, y = make_frame()
    model = sl.LogisticRegression(INF, lower_bounds={"age": -10}).fit(frame, y)
    model = pickle.loads(pickle.dumps(model.set_params(lower_bounds=None)))
    with pytest.raises(ValueError, match="lower_bounds or upper_bounds"):
        sl.infer(model, frame, y)
