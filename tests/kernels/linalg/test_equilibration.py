"""Tests of equilibration, whitening and row selection against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from softlogit.kernels.linalg.equilibration import (
    compute_cholesky_whitening,
    equilibrate_matrix,
    find_independent_rows,
)


@pytest.mark.parametrize(("N", "D"), [(1, 1), (6, 8), (51, 9), (200, 20)])
@pytest.mark.parametrize("intercept", [True, False])
def test_equilibrate_scales_columns_then_rows_then_columns(N, D, intercept):
    rng = np.random.default_rng(N)
    X = rng.standard_cauchy((N, D)) * 10.0 ** rng.uniform(-90, 90, D)
    X *= rng.random((N, D)) < rng.random(D)
    center = X[0] * (rng.random(D) < 0.3)
    column_max_abs = np.full(D, 3.0)
    A = np.column_stack([X - center, np.full(N, intercept)])
    magnitudes = [np.sort(abs(column[column != 0])) for column in A.T[:-1]]
    medians = [values[(len(values) - 1) // 2] if values.size else 3 for values in magnitudes]
    scale = 0.5 ** np.frexp([*medians, 1])[1]
    norms = np.linalg.norm(A * scale, axis=1, keepdims=True)
    A = A / np.where(norms, norms, 1)
    norms = np.linalg.norm(A * scale, axis=0)
    scale /= np.where(norms, norms, 1)

    X_equilibrated, actual_scale = equilibrate_matrix(X, center, column_max_abs, intercept)

    assert_allclose(X_equilibrated, A * scale)
    assert_allclose(actual_scale, scale)


@pytest.mark.parametrize("size", [5, 6])
def test_cholesky_whitening_gives_orthonormal_columns(size):
    X = np.random.default_rng(0).normal(size=(30, 6))
    transform, factor, condition_number = compute_cholesky_whitening(X.T @ X, size)
    assert_allclose((X @ transform).T @ X @ transform, np.eye(size), atol=1e-13)
    assert_allclose(factor.T @ transform, np.eye(size), atol=1e-13)
    assert_allclose(
        condition_number, np.linalg.cond(factor[:size].T / np.linalg.norm(X[:, :size], axis=0), 1)
    )
    assert not transform[size:].any()
    assert compute_cholesky_whitening(np.zeros((6, 6)), size) is None


def test_find_independent_rows_selects_earliest_rows():
    a, b, c = np.random.default_rng(0).normal(size=(3, 3))
    assert find_independent_rows(np.array([0 * a, a, 2 * a, b, a - b, c, a + c]), 1e-7) == [1, 3, 5]
