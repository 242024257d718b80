"""Tests of the LAPACK wrappers against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from softlogit.kernels.linalg import lapack


@pytest.mark.parametrize(("N", "D"), [(1, 1), (9, 4), (4, 9), (150, 80)])
def test_qr_and_null_basis_match_numpy(N, D):
    X = np.random.default_rng(N).normal(size=(N, D))
    R = lapack.compute_r_factor(X)
    assert_allclose(abs(R), abs(np.linalg.qr(X, "r")), atol=1e-12)
    null_basis = lapack.orthonormalize_columns(lapack.compute_null_basis(X.T @ X, 1e-9))
    assert_allclose(null_basis @ null_basis.T, np.eye(D) - np.linalg.pinv(X) @ X, atol=1e-10)


@pytest.mark.parametrize("size", [2, 7, 90])
def test_solvers_return_none_only_for_ill_conditioned_matrices(size):
    rng = np.random.default_rng(size)
    X = rng.normal(size=(3 * size, size))
    b = rng.normal(size=size)
    scales = 10.0 ** rng.uniform(-9, 9, size)
    A = X.T @ X
    norm = np.linalg.norm(X.T @ X, 1)
    assert_allclose(lapack.compute_extreme_eigenvalues(A), np.linalg.eigvalsh(A)[[0, -1]])
    assert_allclose(lapack.solve_if_well_conditioned(A, b, norm, 1e6), np.linalg.solve(A, b))
    inverse = lapack.invert_if_well_conditioned(A * scales * scales[:, None], 1e6)
    assert_allclose(inverse * scales * scales[:, None], np.linalg.inv(A), atol=1e-12)
    assert_allclose(lapack.compute_cholesky(A, 1e-6), np.linalg.cholesky(A), atol=1e-12)

    X[:, 1] = X[:, 0] + 1e-5 * X[:, 1]
    A = X.T @ X
    assert lapack.solve_if_well_conditioned(A, b, norm, 1e6) is None
    assert lapack.invert_if_well_conditioned(A, 1e6) is None
    assert lapack.compute_cholesky(A, 1e-6) is None
    assert lapack.compute_cholesky(A) is not None
    assert np.isnan(lapack.compute_extreme_eigenvalues(A * np.inf)).all()
