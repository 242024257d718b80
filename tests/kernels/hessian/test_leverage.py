"""Tests of the logit variances and the gradient of Jeffreys' penalty against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from softlogit.kernels.hessian.leverage import Leverages, compute_logit_variances

# The shapes cover the boundaries of a tile (96 rows), a band (8 columns) and wide bands (200
# columns).
SHAPES = [
    (1, 1, 2),
    (95, 7, 3),
    (97, 9, 2),
    (1000, 17, 5),
    (3000, 24, 2),
    (130, 205, 3),
    (9, 2, 11),
    (9, 2, 65),
]


@pytest.mark.parametrize(("N", "D", "K"), SHAPES)
@pytest.mark.parametrize("n_threads", [1, 3])
def test_logit_variances_match_definition(N, D, K, n_threads):
    rng = np.random.default_rng(N)
    X = rng.normal(size=(N, D))
    covariance_factor = rng.normal(size=(K, D, 6))
    P = softmax(3 * rng.normal(size=(N, 2, K)), axis=2)
    logits = np.einsum("ni,kir->nkr", X, covariance_factor)
    deviations = logits[:, None] - np.einsum("nsk,nkr->nsr", P, logits)[:, :, None]
    covariance = np.ascontiguousarray(
        np.einsum("kir,jmr->kijm", covariance_factor, covariance_factor)
    )
    variances = compute_logit_variances(np.asfortranarray(X), covariance, P, n_threads)
    assert_allclose(variances, (deviations**2).sum(axis=3), rtol=1e-9, atol=1e-11 * D)


@pytest.mark.parametrize(("N", "D", "K"), [(40, 3, 2), (300, 10, 4), (5000, 9, 3)])
@pytest.mark.parametrize("n_threads", [1, 3])
def test_gradient_matches_finite_difference_of_log_determinant(N, D, K, n_threads):
    rng = np.random.default_rng(N)
    X = rng.normal(size=(N, D))
    weights = rng.uniform(0.1, 3, N)
    W, V = 0.3 * rng.normal(size=(2, D, K))

    def compute_hessian(W):
        """Return the Hessian at `W`, with the last class as the reference."""
        P = softmax(X @ W, axis=1)[:, :-1]
        Q = P[:, :, None] * (np.eye(K - 1) - P[:, None])
        H = np.einsum("n,nkj,ni,nm->kijm", weights, Q, X, X, optimize=True)
        return H.reshape((K - 1) * D, -1)

    leverages = Leverages(X, softmax(X @ W, axis=1), weights, n_threads)
    gradient = np.zeros((D, K))
    leverages.add_gradient(np.linalg.inv(compute_hessian(W)), K - 1, gradient)
    backward_value, forward_value = (
        -np.linalg.slogdet(compute_hessian(W + step * V))[1] / 2 for step in (-1e-5, 1e-5)
    )
    assert_allclose(np.vdot(gradient, V), (forward_value - backward_value) / 2e-5, rtol=1e-6)
    assert_allclose(weights @ leverages.row_leverages, (K - 1) * D)
