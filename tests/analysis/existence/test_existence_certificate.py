"""Tests of the existence certificate against the reference linear program."""

import numpy as np
import pytest
import reference
from separation import add_intercept_column, find_separated_cells, make_random_problem

import softlogit as sl
from softlogit.analysis.existence.existence_certificate import (
    certify_existence,
    minimize_for_certificate,
)
from softlogit.inputs.problem_builder import read_problem
from softlogit.kernels.runtime.blas_threads import single_threaded_blas


def test_certificate_requires_minimum_and_full_rank():
    n_with_minimum = 0
    n_without_minimum = 0
    n_certified = 0
    for seed in range(150):
        X, T, intercept = make_random_problem(seed, 200)
        rng = np.random.default_rng(seed)
        X_augmented = add_intercept_column(X, intercept)
        has_unique_minimum = np.linalg.matrix_rank(X_augmented) == X_augmented.shape[1]
        has_unique_minimum = has_unique_minimum and not find_separated_cells(X_augmented, T).any()
        X_scaled = X * 10 ** rng.uniform(-6, 6, X.shape[1])
        weights = rng.lognormal(size=len(X))
        problem = read_problem(X_scaled, T, weights, C=np.inf, fit_intercept=intercept)[1]

        with single_threaded_blas():
            W = minimize_for_certificate(problem, np.zeros(problem.shape)).W
            # Far along a separating direction the gradient vanishes, as it does at a minimum.
            certificates = [
                certify_existence(problem, problem.evaluate(multiplier * W))
                for multiplier in (1, 0, 0.3, 3, 100)
            ]

        assert has_unique_minimum or not any(certificates), f"seed {seed}"
        if has_unique_minimum:
            n_with_minimum += 1
        else:
            n_without_minimum += 1
        if certificates[0] is not None:
            n_certified += 1

    assert min(n_with_minimum, n_without_minimum) > 30
    assert n_certified > 0.9 * n_with_minimum


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("intercept", [True, False])
def test_certified_fit_reports_same_existence_as_check_existence(n_classes, intercept):
    X, y = reference.make_dataset(300, 5, n_classes)
    expected = repr(sl.check_existence(X, y, fit_intercept=intercept))
    model = sl.LogisticRegression(np.inf, fit_intercept=intercept).fit(X, y)
    descent_result = sl.gradient_descent(X, y, fit_intercept=intercept)
    assert repr(model.existence_) == repr(descent_result.existence) == expected
