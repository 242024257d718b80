"""Fits to the public data in SOFTLOGIT_DATA. `bench/run.py accuracy` runs the slow cases."""

import numpy as np
import pytest
import reference
from cases import FIT_CASES, get_data_directory, load_dataset

import softlogit as sl

pytestmark = pytest.mark.skipif(get_data_directory() is None, reason="SOFTLOGIT_DATA is not set")


@pytest.mark.parametrize("name", FIT_CASES)
def test_benchmark_fit_converges_to_optimum(name):
    preparation, C = FIT_CASES[name]
    X, y = load_dataset(name, preparation)
    model = sl.LogisticRegression(C).fit(X, y)
    # The reference duality gap is not tight enough at the default tol, so it certifies a fit at a
    # smaller tol, and that fit's objective bounds the default one.
    precise_model = sl.LogisticRegression(C, tol=1e-16).fit(X, y)
    assert reference.compute_duality_gap(X, reference.to_target_matrix(y), C, precise_model) < 1e-8
    assert model.result_.objective <= precise_model.result_.objective * (1 + 1e-6)


@pytest.mark.parametrize("C", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize("preparation", ["raw", "standardized"])
@pytest.mark.parametrize("name", ["shuttle", "pendigits", "dna"])
def test_narrow_fit_matches_numpy_newton(name, preparation, C):
    X, y = load_dataset(name, preparation)
    assert reference.Objective(X, y, C).compute_gap(sl.LogisticRegression(C).fit(X, y)) < 1e-6


@pytest.mark.parametrize("C", [1e-4, 1.0, 100.0])
@pytest.mark.parametrize("name", ["khan", "glioma", "lymphoma", "ldl_emotion6", "r8"])
def test_wide_and_soft_label_fits_have_small_duality_gap(name, C):
    X, y = load_dataset(name, soft=name.startswith("ldl"))
    T = reference.to_target_matrix(y)
    model = sl.LogisticRegression(C, tol=1e-12 if y.ndim == 2 else 1e-6).fit(X, y)
    assert reference.compute_duality_gap(X, T / T.sum(axis=1, keepdims=True), C, model) < 1e-6


@pytest.mark.parametrize("name", ["letter", "shuttle"])
def test_unpenalized_fit_converges_when_estimate_exists(name):
    model = sl.LogisticRegression(np.inf).fit(*load_dataset(name))
    assert (model.existence_.exists, model.result_.status) == (True, "converged")


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("name", "preparation", "C"),
    [
        ("khan", "raw", 10),
        ("tox171", "raw", 1),
        ("shuttle", "raw", 1),
        ("r8", "tf-idf", 1),
        ("lymphoma", "raw", 1),
    ],
)
def test_lasso_has_small_duality_gap(name, preparation, C, grouped):
    X, y = load_dataset(name, preparation)
    result = sl.LogisticRegression(C, l1_ratio=1, grouped=grouped).fit(X, y).result_
    primal_objective, dual_objective = reference.compute_lasso_primal_and_dual(
        X, reference.to_target_matrix(y), C, grouped, result.coef, result.intercept
    )
    assert result.objective == pytest.approx(primal_objective)
    assert primal_objective - dual_objective < 1e-6 * primal_objective
