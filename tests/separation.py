"""Nearly separated test problems, and a reference linear program that detects separation."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog


def find_separated_cells(X, T):
    """Return the mask of the zero cells of T whose probability can be driven to 0.

    The linear program maximizes the number of zero cells whose logit is at least 1 below the
    logits of the positive cells in the same row.
    """
    N, D = X.shape
    K = T.shape[1]
    reference_classes = (T > 0).argmax(axis=1)

    def build_margin_matrix(cells):
        rows, classes = np.nonzero(cells)
        row_indices = np.repeat(np.arange(len(rows)), D)
        columns = np.arange(D)
        reference_logits, cell_logits = (
            sparse.csr_array(
                (X[rows].ravel(), (row_indices, (k[:, None] * D + columns).ravel())),
                (len(rows), K * D),
            )
            for k in (reference_classes[rows], classes)
        )
        return reference_logits - cell_logits

    is_zero = T == 0
    is_tied = (T > 0) & (np.arange(K) != reference_classes[:, None])
    n_zero, n_tied = is_zero.sum(), is_tied.sum()
    solution = linprog(
        np.r_[np.zeros(K * D), -np.ones(n_zero)],
        A_ub=sparse.hstack([-build_margin_matrix(is_zero), sparse.eye_array(n_zero)]),
        b_ub=np.zeros(n_zero),
        A_eq=sparse.hstack([build_margin_matrix(is_tied), sparse.csr_array((n_tied, n_zero))]),
        b_eq=np.zeros(n_tied),
        bounds=[(None, None)] * (K * D) + [(0, 1)] * n_zero,
    )
    assert solution.success
    cells = np.zeros((N, K), bool)
    cells[is_zero] = solution.x[K * D :] > 0.5
    return cells


def make_random_problem(seed, max_rows=60):
    """Return X, T and fit_intercept. X may be discrete or collinear, and T may be soft."""
    rng = np.random.default_rng(seed)
    N, D, K = rng.integers(max_rows // 10, max_rows), rng.integers(1, 7), rng.integers(2, 6)
    X = rng.standard_normal((N, D))
    X = [X, np.round(X), 1.0 * (X > 0.5), np.round(4 * X) / 4][rng.integers(4)]
    logits = X @ rng.standard_normal((D, K)) + rng.standard_normal(K) * rng.integers(2)
    noise = rng.choice([0, 0.1, 1, 10]) * rng.gumbel(size=(N, K))
    T = np.eye(K)[(logits + noise).argmax(axis=1)]
    if rng.random() < 0.3:
        T += (rng.random((N, K)) < rng.choice([1 / N, 0.1])) * rng.random((N, K))
    if rng.random() < 0.25:
        X = np.c_[X, np.isin(np.arange(N), rng.integers(N, size=rng.integers(1, 5)))]
    if rng.random() < 0.25:
        X = np.c_[X, X[:, 0] - 2 * X[:, -1], np.ones(N)]
    return X, T / T.sum(axis=1, keepdims=True), bool(rng.random() < 0.7)


def add_intercept_column(X, intercept=True):
    return np.c_[X, np.ones(len(X))] if intercept else X
