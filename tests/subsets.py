"""A brute-force reference for best subset selection, by batched Newton's method."""

from itertools import combinations

import numpy as np
import reference
from scipy import linalg, special

MAX_NEWTON_STEPS = 30


def compute_subset_objectives(X, y, size):
    """Return the minimum objective at C = 1 for each subset of `size` columns of `X`.

    The subsets are in the order of `itertools.combinations`. W is expressed in an orthonormal
    basis of class contrasts, which makes the Hessian nonsingular.
    """
    T = reference.to_target_matrix(y)
    n_rows, K = T.shape
    subsets = np.array([(*columns, -1) for columns in combinations(range(X.shape[1]), size)])
    n_subsets = len(subsets)
    designs = np.c_[X, np.ones(n_rows)].T[subsets]  # The shape is (n_subsets, size + 1, n_rows).
    column_products = (designs[:, :, None] * designs[:, None]).reshape(n_subsets, -1, n_rows)
    contrasts = linalg.helmert(K)
    contrast_products = (contrasts[:, None] * contrasts).reshape(-1, K)
    ridge = np.r_[np.full(size, 2.0 if K == 2 else 1.0), 0]

    W = np.zeros((n_subsets, K - 1, size + 1))
    for _ in range(MAX_NEWTON_STEPS):
        log_P = special.log_softmax(contrasts.T @ W @ designs, axis=1)
        P = np.exp(log_P)
        gradient = (contrasts @ (P - T.T) @ designs.mT + ridge * W).reshape(n_subsets, -1, 1)
        means = contrasts @ P
        mean_products = (means[:, None] * means[:, :, None]).reshape(n_subsets, -1, n_rows)
        covariances = contrast_products @ P - mean_products
        H = (covariances @ column_products.mT).reshape(n_subsets, K - 1, K - 1, size + 1, size + 1)
        H = H.swapaxes(2, 3).reshape(n_subsets, W[0].size, -1) + np.diag(np.tile(ridge, K - 1))
        step = np.linalg.solve(H, gradient)
        if (step * gradient).sum(axis=1).max() < 1e-8:
            return (ridge * W**2).sum(axis=(1, 2)) / 2 - (log_P * T.T).sum(axis=(1, 2))
        W -= step.reshape(W.shape)
    raise AssertionError(f"The reference solver did not converge in {MAX_NEWTON_STEPS} steps.")
