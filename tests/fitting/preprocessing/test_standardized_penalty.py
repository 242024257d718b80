"""Tests of `standardize=True` against fits to manually scaled columns."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.model_selection import KFold

import softlogit as sl

X, Y = reference.make_dataset(150, 4)
X = np.where(abs(X) > 1.2, X, 0) * [1e5, 1, 1e-4, 30]
WEIGHTS = np.arange(150) % 4


def compute_standard_deviations(X, weights=None):
    return np.sqrt(np.cov(X.T, aweights=weights, ddof=0).diagonal())


@pytest.mark.parametrize("container", [np.asarray, csr_array])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fit_intercept": False},
        {"l1_ratio": 0.5, "penalty_factor": [0, 1, 2, 3]},
        {"l1_ratio": 1.0, "grouped": True},
    ],
)
def test_standardized_fit_matches_fit_to_scaled_columns(container, options):
    scale = compute_standard_deviations(X, WEIGHTS)
    prescaled_fit = sl.LogisticRegression(0.1, tol=1e-12, **options).fit(X / scale, Y, WEIGHTS)
    model = sl.LogisticRegression(0.1, tol=1e-12, standardize=True, **options)
    assert_allclose(
        model.fit(container(X), Y, WEIGHTS).coef_ * scale, prescaled_fit.coef_, atol=1e-6
    )
    assert model.result_.objective == pytest.approx(prescaled_fit.result_.objective)


def test_standardized_fit_ignores_shifts_constant_columns_and_zero_weight_rows():
    model = sl.LogisticRegression(0.1, standardize=True)
    expected = model.fit(X[1:], Y[1:]).coef_
    X_shifted = np.c_[X + np.array([0, 1e9, 0, 0]), np.full(150, 0.1), np.zeros(150)]
    X_shifted[0] = 1e200
    model.fit(X_shifted, Y, np.arange(150) > 0)
    assert_allclose(model.coef_, np.c_[expected, np.zeros((3, 2))], rtol=1e-5, atol=1e-12)
    with pytest.raises(ValueError, match="variance overflows"):
        model.fit(X * 1e200, Y)


def test_standardized_path_matches_path_on_scaled_columns():
    path = sl.regularization_path(X, Y, 4, standardize=True, tol=1e-12)
    prescaled_fit = sl.regularization_path(X / compute_standard_deviations(X), Y, 4, tol=1e-12)
    assert_allclose(path.Cs, prescaled_fit.Cs)
    assert_allclose(path.coefs * compute_standard_deviations(X), prescaled_fit.coefs, atol=1e-6)


@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_fold_is_standardized_by_its_training_rows(container):
    X_heteroscedastic = X * np.geomspace(1, 30, 150)[:, None]
    search = sl.LogisticRegressionCV([0.05], KFold(3), standardize=True).fit(
        container(X_heteroscedastic), Y
    )
    coefficients = [*search.coefs_paths_[:, 0, 0, :, :-1], search.coef_]
    for coef, rows in zip(
        coefficients,
        [*(train_rows for train_rows, _ in KFold(3).split(X)), slice(None)],
        strict=True,
    ):
        scale = compute_standard_deviations(X_heteroscedastic[rows])
        prescaled_fit = sl.LogisticRegression(0.05).fit(X_heteroscedastic[rows] / scale, Y[rows])
        assert_allclose(coef * scale, prescaled_fit.coef_, atol=1e-6)
