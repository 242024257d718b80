"""Tests of the loss, gradient and Hessian of FisherInformation against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from softlogit.designs.targets import Targets
from softlogit.kernels.hessian.fisher_information import FisherInformation

# The shapes cover the boundaries of a tile (144 rows), a band (8 columns), a padded stride and the
# wide bands. The last three have class counts within and above the range for shared products.
SHAPES = [(5, 1, 2), (143, 7, 3), (145, 9, 2), (400, 64, 2), (450, 205, 2)]
SHAPES += [(30, 1, 6), (1000, 17, 5), (300, 2, 65)]


@pytest.mark.parametrize(("N", "D", "K"), SHAPES)
@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize("has_labels_only", [True, False])
def test_loss_and_derivatives_match_definitions(N, D, K, n_threads, has_labels_only):
    rng = np.random.default_rng(N)
    X = rng.normal(size=(N, D))
    W = np.zeros((D + 1, K))
    W[:-1] = rng.normal(size=(D, K)) / np.sqrt(D)
    reference = rng.integers(K)
    if has_labels_only:
        targets = Targets(K, labels=rng.integers(K, size=N))
    else:
        T = rng.dirichlet(np.ones(K), N)
        offset = rng.normal(size=(N, K))
        targets = Targets(K, probabilities=T, weights=rng.uniform(0.1, 3, N), offset=offset)
    weights = targets.get_row_weights(N)
    T = targets.to_matrix()
    log_probabilities = log_softmax(X @ W[:-1] + (0 if has_labels_only else targets.offset), axis=1)
    P = np.exp(log_probabilities)

    def compute_hessian(weights):
        non_reference_P = np.delete(P, reference, axis=1)
        Q = (
            weights[:, None, None]
            * non_reference_P[:, :, None]
            * (np.eye(K - 1) - non_reference_P[:, None])
        )
        return np.block([[X.T * column @ X for column in row] for row in Q.transpose(1, 2, 0)])

    information = FisherInformation(X, targets.get_view(X.dtype), reference, n_threads)
    loss, gradient = information.evaluate(W)
    assert_allclose(loss, -weights @ (T * log_probabilities).sum(axis=1))
    assert_allclose(gradient, np.vstack([X.T * weights @ (P - T), np.zeros(K)]), atol=1e-10)
    assert_allclose(information.probabilities, P)

    H = compute_hessian(weights)
    covariance, pivots, log_determinant = information.invert()
    assert_allclose(covariance @ H, np.eye(len(H)), atol=1e-9)
    assert_allclose(pivots, np.linalg.cholesky(H).diagonal() ** 2)
    assert_allclose(log_determinant, np.linalg.slogdet(H)[1])
    assert information.invert(pivots) is None

    step = information.solve(covariance, gradient.copy())[:-1]
    reference_step = np.delete(step - step[:, [reference]], reference, axis=1)
    assert_allclose(step.sum(axis=1), 0, atol=1e-10)
    assert_allclose(H @ reference_step.T.ravel(), np.delete(gradient[:-1].T, reference, 0).ravel())

    leverages = rng.random(N)
    information.reweight_rows(leverages)
    H = compute_hessian(weights * (1 + leverages / 2))
    assert_allclose(information.invert()[0] @ H, np.eye(len(H)), atol=1e-9)
