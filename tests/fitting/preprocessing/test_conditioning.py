"""On collinear, shifted and constant columns, a result must describe the returned model."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import Objective
from scipy import sparse, special
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import softlogit as sl
from softlogit.fitting.preprocessing import decorrelation
from softlogit.kernels.linalg.compensated_product import multiply_compensated
from softlogit.objective.evaluation import Point
from softlogit.solvers.line_search import make_ray, run_line_search

to_fractions = np.vectorize(Fraction, otypes=[object])


def compute_exact_objective(X, y, ridge, rows):
    """Return the ridge objective of the coefficients `rows`, with exact rational logits."""
    logits = to_fractions(np.c_[reference.to_dense(X), np.ones(len(y))]) @ to_fractions(rows.T)
    log_P = special.log_softmax((logits - logits[:, :1]).astype(float), axis=1)
    return -log_P[np.arange(len(y)), y].sum() + (ridge * rows[:, :-1] ** 2).sum() / 2


def make_collinear_intervals(span, n_classes=2, n_rows=400, origin=0.0):
    """Return X with start and end columns, X with those rotated by 45 degrees, and y.

    The signal is in end - start, and the starts are uniform over `span` from `origin`.
    """
    signal, y = reference.make_dataset(n_rows, 2, n_classes, seed=n_classes, signal=3)
    start = origin + np.random.default_rng(0).integers(0, int(span), n_rows)
    length = np.round(2 * signal[:, 0]) + 9
    X_decorrelated = np.c_[(2 * start + length) / np.sqrt(2), length / np.sqrt(2), signal[:, 1]]
    return np.c_[start, start + length, signal[:, 1]], X_decorrelated, y


def assert_converged_to_minimum(result, X, y, minimum):
    value = compute_exact_objective(X, y, result.ridge, result.rows)
    assert result.status == "converged"
    assert result.objective == pytest.approx(value, rel=1e-10)
    assert value <= minimum * (1 + 1e-6)


def test_compensated_matmul_is_accurate_under_cancellation():
    rng = np.random.default_rng(0)
    A = rng.standard_normal((20, 6)) * 1e12
    B = rng.standard_normal((6, 3))
    A[:, -1] = -A[:, :-1] @ B[:-1, 0] / B[-1, 0]
    assert_allclose(
        multiply_compensated(A, B), (to_fractions(A) @ to_fractions(B)).astype(float), rtol=1e-13
    )


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("C", [1e-3, 1, np.inf])
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(("span", "origin"), [(1e6, 1.7e9), (1e9, 0), (1e11, 1.7e12)])
def test_collinear_fit_converges_to_optimum(span, origin, n_classes, C, container):
    X, X_decorrelated, y = make_collinear_intervals(span, n_classes, origin=origin)
    X_padded = np.c_[X, np.zeros((len(X), 12))]
    result = sl.LogisticRegression(C).fit(container(X_padded), y).result_
    assert_converged_to_minimum(
        result, X_padded, y, Objective(X_decorrelated, y, C).compute_minimum()
    )


@pytest.mark.parametrize(
    "options",
    [
        {"fit_intercept": False},
        {"solver": "quasi-newton"},
        {"penalty_factor": [0, 0, 1]},
        {"penalty_factor": [0, 3, 1]},
        {"penalty_factor": [0, 0, 1], "l1_ratio": 1e-9},
    ],
    ids=str,
)
def test_collinear_fit_converges_to_optimum_with_nondefault_options(options):
    X, X_decorrelated, y = make_collinear_intervals(1e10, 3)
    penalty_factors = np.array(options.get("penalty_factor", [1, 1, 1]))
    if not penalty_factors[0]:  # With an unpenalized start, the end is equivalent to the length.
        X_decorrelated = np.c_[X[:, 0], X[:, 1] - X[:, 0], X[:, 2]]
    objective = Objective(
        X_decorrelated,
        y,
        penalty_factors=penalty_factors,
        intercept=options.get("fit_intercept", True),
    )

    result = sl.LogisticRegression(**options).fit(X, y).result_
    assert result.status == "converged"
    assert compute_exact_objective(
        X, y, result.ridge, result.rows
    ) <= objective.compute_minimum() * (1 + 1e-6)


@pytest.mark.parametrize("extra_column", ["length", "end"])
def test_collinear_fit_converges_to_optimum_with_exactly_dependent_column(extra_column):
    X, X_decorrelated, y = make_collinear_intervals(1e10)
    start = X[:, 0]
    length = X[:, 1] - X[:, 0]
    if extra_column == "length":
        X = np.c_[X, length]
        X_decorrelated = np.c_[X_decorrelated, length]
    else:
        X = np.c_[X, X[:, 1]]
        X_decorrelated = np.c_[
            (3 * start + 2 * length) / np.sqrt(3), length * np.sqrt(2 / 3), X[:, 2]
        ]
    for C in (1, np.inf):
        result = sl.LogisticRegression(C).fit(X, y).result_
        assert_converged_to_minimum(result, X, y, Objective(X_decorrelated, y, C).compute_minimum())


def test_fit_detects_columns_that_differ_in_few_rows():
    X, _, y = make_collinear_intervals(1e10, n_rows=40_000)
    is_long = np.isin(np.arange(len(y)), np.flatnonzero(y)[7:67:2])
    is_long[np.flatnonzero(y == 0)[5]] = True
    X[:, 1] = X[:, 0] + is_long
    X_decorrelated = np.c_[(X[:, 0] + X[:, 1]) / np.sqrt(2), is_long / np.sqrt(2), X[:, 2]]
    assert_converged_to_minimum(
        sl.LogisticRegression().fit(X, y).result_,
        X,
        y,
        Objective(X_decorrelated, y).compute_minimum(),
    )


def test_fit_detects_collinearity_masked_by_outliers():
    X, X_decorrelated, y = make_collinear_intervals(1e9, origin=1e9)
    has_missing_end = np.isin(
        np.arange(len(y)),
        np.flatnonzero(y == (X_decorrelated[y == 0, 1].mean() > X_decorrelated[:, 1].mean()))[:20],
    )
    X[has_missing_end, 1] = 0
    minimum = Objective(X_decorrelated[~has_missing_end], y[~has_missing_end]).compute_minimum()

    assert_converged_to_minimum(sl.LogisticRegression().fit(X, y).result_, X, y, minimum)


def test_fit_converges_to_optimum_on_uncentered_polynomial():
    signal, y = reference.make_dataset(400, 1, 3, signal=3)
    years = np.round(2000 + 10 * signal)
    X = years ** np.arange(1, 5)
    objective = Objective((years - 2000) ** np.arange(1, 5), y, np.inf)
    assert_converged_to_minimum(
        sl.LogisticRegression(np.inf).fit(X, y).result_, X, y, objective.compute_minimum()
    )


def test_all_interfaces_match_decorrelated_fit():
    X, X_decorrelated, y = make_collinear_intervals(1e10, 3)
    for model in (
        sl.LogisticRegressionCV([0.1, 1, 10]),
        sl.GroupSparseLogisticRegression(3, C=np.inf),
        sl.FirthLogisticRegression(),
    ):
        expected = clone(model).fit(X_decorrelated, y).predict_proba(X_decorrelated)
        assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=1e-4)

    paths = [sl.regularization_path(features, y, 5, l1_ratio=0) for features in (X, X_decorrelated)]
    assert set(paths[0].statuses) == {"converged"}
    assert_allclose(paths[0].objectives, paths[1].objectives, rtol=1e-6)

    assert sl.check_existence(X, y).rank == 4
    for model in (sl.LogisticRegression(np.inf), sl.FirthLogisticRegression()):
        actual, expected = (
            sl.infer(model.fit(features, y), features, y) for features in (X, X_decorrelated)
        )
        assert_allclose(actual.z[:, 2:], expected.z[:, 2:], rtol=1e-5)
        assert_allclose(actual.wald_test([0, 1])[:2], expected.wald_test([0, 1])[:2], rtol=1e-4)


def test_path_converges_on_collinear_columns_at_weak_ridge():
    X, X_decorrelated, y = make_collinear_intervals(1e9, 3)
    path = sl.regularization_path(X * 1e-9, y, [1e12, 1e20], l1_ratio=0)
    assert set(path.statuses) == {"converged"}
    assert path.objectives[1] == pytest.approx(Objective(X_decorrelated, y, 100).compute_minimum())


def test_collinear_dask_fit_converges_to_optimum():
    da = pytest.importorskip("dask.array")
    X, X_decorrelated, y = make_collinear_intervals(1e10, 3)
    for C in (1, np.inf):
        result = sl.LogisticRegression(C).fit(da.from_array(X, (150, 3)), y).result_
        assert_converged_to_minimum(result, X, y, Objective(X_decorrelated, y, C).compute_minimum())


@pytest.mark.parametrize(
    ("C", "span", "max_gap"),
    [
        (1, 1e7, 1e-6),
        (1, 1e8, 1e-5),
        (1, 1e9, 1e-2),
        (1, 1e10, None),
        (1, 1e11, None),
        (np.inf, 1e6, 1e-6),
        (np.inf, 1e7, 1e-6),
        (np.inf, 1e8, None),
        (np.inf, 1e9, None),
        (np.inf, 1e10, None),
        (np.inf, 1e11, None),
    ],
)
def test_gap_bounds_the_error_when_newton_steps_are_inexact(C, span, max_gap, monkeypatch):
    """Decorrelation is disabled. If `max_gap` is None, rounding must prevent certification."""
    monkeypatch.setattr(decorrelation, "find_near_dependencies", lambda *_: None)
    monkeypatch.setattr("softlogit.analysis.existence.row_space.RANK_TOLERANCE", 1e-13)
    X, X_decorrelated, y = make_collinear_intervals(span)
    minimum = Objective(X_decorrelated, y, C).compute_minimum()

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = sl.LogisticRegression(C, max_iter=300).fit(X, y).result_

    assert (
        compute_exact_objective(X, y, result.ridge, result.rows) / minimum - 1 <= result.gap + 1e-9
    )
    if max_gap is None:
        assert result.status != "converged"
    else:
        assert result.gap <= max_gap


@pytest.mark.parametrize(
    ("options", "span", "expects_convergence"),
    [
        (options, span, span <= max_convergent_span)
        for options, max_convergent_span in [
            ({"solver": "gd"}, 1e4),
            ({"l1_ratio": 1}, 1e9),
            ({"l1_ratio": 0.5, "grouped": True}, 1e9),
        ]
        for span in [1e4, 1e9, 1e11, 1e14]
    ],
    ids=str,
)
def test_collinear_fit_reports_converged_only_near_optimum(options, span, expects_convergence):
    """Gradient descent and the lasso do not decorrelate X, so they fail on the longest spans."""
    X, X_decorrelated, y = make_collinear_intervals(span, 3)
    max_objective = 1.01 * Objective(X_decorrelated, y, 100).compute_minimum()

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = sl.LogisticRegression(100, max_iter=300, **options).fit(X, y).result_

    assert (result.status == "converged") == expects_convergence
    if expects_convergence:
        assert result.objective < max_objective


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
def test_gap_includes_rounding_error_of_large_intercept(l1_ratio):
    X, y = reference.make_dataset(400, 2, 3, signal=3)
    X[:, 0] = 2.0**52 + np.round(3 * X[:, 0])

    with pytest.warns(ConvergenceWarning, match="center"):
        result = sl.LogisticRegression(l1_ratio=l1_ratio).fit(X, y).result_
    value = (
        compute_exact_objective(X, y, result.ridge, result.rows) + l1_ratio * abs(result.coef).sum()
    )
    minimum = sl.LogisticRegression(l1_ratio=l1_ratio).fit(X - [2.0**52, 0], y).result_.objective
    assert result.objective == pytest.approx(value, rel=1e-10)
    assert 1e-6 < value / minimum - 1 <= result.gap

    with pytest.warns(ConvergenceWarning, match="stalled"):
        path = sl.regularization_path(X, y, [1.0], l1_ratio=l1_ratio)
    value = (
        compute_exact_objective(X, y, result.ridge, path.rows[0]) + l1_ratio * abs(path.coefs).sum()
    )
    assert path.objectives[0] == pytest.approx(value, rel=1e-10)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "model",
    [
        sl.LogisticRegression(np.inf),
        sl.LogisticRegression(1e40),
        sl.LogisticRegression(l1_ratio=1, penalty_factor=np.arange(24) != 3),
        sl.FirthLogisticRegression(),
        sl.GroupSparseLogisticRegression(4),
    ],
    ids=repr,
)
def test_sum_of_proportions_is_treated_as_constant(model, dtype, container):
    X, y = reference.make_dataset(200, 3, 3)
    components = np.random.default_rng(0).random((200, 9)).astype(dtype)
    total = (100 * components / components.sum(axis=1, keepdims=True)).sum(axis=1)
    assert np.ptp(total)
    X_rounded, X_exact = (
        np.c_[X, last_column, np.zeros((200, 20))] for last_column in (total, np.full(200, 100))
    )

    fitted_model = clone(model).fit(container(X_rounded), y)

    assert abs(fitted_model.coef_[:, 3]).max() < 1e-9
    expected = clone(model).fit(X_exact, y).predict_proba(X_exact)
    assert_allclose(fitted_model.predict_proba(X_rounded), expected, atol=1e-6)


def test_rounded_copy_of_column_is_aliased():
    X, y = reference.make_dataset(300, 2, 3)
    expected = sl.LogisticRegression(np.inf).fit(X, y).predict_proba(X)
    X_small_shift, X_large_shift = (np.c_[X, X[:, 0] + shift] for shift in (27315.0, 1.7e9))
    model = sl.LogisticRegression(np.inf).fit(X_small_shift, y)
    assert (model.result_.status, model.existence_.aliased.tolist()) == ("converged", [2])
    assert_allclose(model.predict_proba(X_small_shift), expected, atol=1e-9)
    assert_allclose(model.coef_[:, 0], model.coef_[:, 2])

    with pytest.warns(ConvergenceWarning, match="columns numbered 0, 2 are collinear"):
        model.fit(X_large_shift, y)
    assert (model.result_.status, model.result_.collinear.tolist()) == ("collinear", [0, 2])
    assert_allclose(model.predict_proba(X_large_shift), expected, atol=1e-6)


def test_line_search_rejects_step_at_roundoff_scale():
    class RoundoffObjective:
        """An objective that decreases as its gradient predicts only for steps below 1e-9."""

        n_threads = 1

        def evaluate(self, W):
            return Point(W, 1 - W[0, 0] if W[0, 0] < 1e-9 else 2.0, -np.ones((1, 1)), 0.0)

    start = RoundoffObjective().evaluate(np.zeros((1, 1)))
    assert run_line_search(RoundoffObjective(), start, make_ray(start, np.ones((1, 1)), 1)) is None


def test_standardization_is_accurate_for_shifted_columns_without_intercept():
    X, y = reference.make_dataset()
    X[:, 0] += 1e9
    result = sl.GroupSparseLogisticRegression(6, fit_intercept=False).fit(X, y).result_
    assert_allclose(result.ridge, X.var(axis=0), rtol=1e-6)


@pytest.mark.parametrize("C", [1, np.inf])
def test_gap_bounds_error_on_microsecond_timestamps(C):
    X, X_decorrelated, y = make_collinear_intervals(1e14, origin=1.7e15)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = sl.LogisticRegression(C).fit(X, y).result_

    value = compute_exact_objective(X, y, result.ridge, result.rows)
    minimum = Objective(X_decorrelated, y, C).compute_minimum()
    assert value / minimum - 1 <= result.gap + 1e-9 < 1e-3


@pytest.mark.parametrize("model", [sl.LogisticRegression(np.inf), sl.FirthLogisticRegression()])
def test_informative_float32_ulps_are_not_treated_as_constant(model):
    signal, y = reference.make_dataset(500, 1, 2, signal=3)
    steps = np.round(2 * signal).clip(-6, 6)
    X = (48.8566 + steps * 2.0**-18).astype(np.float32)
    expected = clone(model).fit(steps, y).predict_proba(steps)
    assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=1e-6)


def test_roundoff_residual_of_sum_is_treated_as_constant():
    X, y = reference.make_dataset(200, 3, 3)
    components = np.random.default_rng(0).random((200, 5))
    total, float32_total = (
        (values / values.sum(1)[:, None]).sum(1) for values in (components, np.float32(components))
    )
    for column in (1 - total, 100 * float32_total.astype(float)):
        assert not sl.LogisticRegression(np.inf).fit(np.c_[X, column], y).coef_[:, -1].any()

    small_scale_model = sl.LogisticRegression(np.inf).fit(X * 1e-16, y)
    assert_allclose(small_scale_model.coef_ * 1e-16, sl.LogisticRegression(np.inf).fit(X, y).coef_)


def test_firth_warns_when_intercept_exceeds_float64_precision():
    signal, y = reference.make_dataset(400, 1, 2, signal=3)
    steps = np.round(3 * signal)

    with pytest.warns(ConvergenceWarning, match="center"):
        model = sl.FirthLogisticRegression().fit(steps + 2.0**52, y)

    centered_model = sl.FirthLogisticRegression().fit(steps, y)
    assert model.result_.objective > centered_model.result_.objective * (1 + 1e-6)
    assert_allclose(
        sl.infer(model, steps + 2.0**52, y).z[:, 1], sl.infer(centered_model, steps, y).z[:, 1]
    )


@pytest.mark.parametrize("seed", range(4))
def test_fit_separates_near_dependency_from_many_exact_dependencies(seed):
    rng = np.random.default_rng(seed)
    X, X_decorrelated, y = make_collinear_intervals(1e9, n_rows=600)
    counts = rng.poisson(0.5, (600, 40))
    counts = np.c_[counts, counts @ rng.integers(0, 30, (40, 40))]

    for C in (1e30, np.inf):
        result = sl.LogisticRegression(C).fit(np.c_[X, counts], y).result_
        minimum = Objective(np.c_[X_decorrelated, counts[:, :40]], y, np.inf).compute_minimum()
        assert_converged_to_minimum(result, np.c_[X, counts], y, minimum)
        assert abs(result.coef).max() < 100
