"""Tests of the kernels against NumPy.

test_instruction_sets.py repeats these tests on each instruction set.
"""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import softlogit as sl
from softlogit import limits
from softlogit.designs import sparse as sparse_module
from softlogit.inputs.problem_builder import read_problem
from softlogit.objective import problem as problem_module


def make_csr_with_index_dtype(X, dtype):
    X = sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(dtype), X.indptr.astype(dtype)
    return X


LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "csr32": lambda X: make_csr_with_index_dtype(X, np.int32),
    "csr64": lambda X: make_csr_with_index_dtype(X, np.int64),
    "csc": sparse.csc_matrix,
}
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 48, 65, 81, 130]


def assert_close(actual, expected, tolerance):
    assert_allclose(actual, expected, rtol=0, atol=tolerance * (np.abs(expected).max() + 1e-3))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(12))
def test_passes_match_numpy(layout, dtype, seed):
    rng = np.random.default_rng([seed, list(LAYOUTS).index(layout)])
    K = rng.choice(SIZES[1:])
    D = rng.choice([*SIZES, 300])
    N = K + rng.choice([0, 1, 13, 64, 257, 1500])
    X, y = reference.make_dataset(N, D, K, seed)
    X = (X * (rng.random(X.shape) < 0.6)).astype(dtype)
    y = rng.dirichlet(np.ones(K), N) if rng.random() < 0.5 else y
    weights = rng.random(N) if rng.random() < 0.6 else None
    offset = rng.standard_normal((N, K)) if rng.random() < 0.3 else None
    W, V = rng.standard_normal((2, K, D)) / np.sqrt(D)
    loss = sl.CrossEntropy(
        LAYOUTS[layout](X), y, weights, offset=offset, n_threads=rng.integers(1, 4)
    )

    X = X.astype(float)
    offset = 0.0 if offset is None else offset
    tolerance = 1e-13 if dtype == np.float64 else 1e-5
    value, gradient = reference.compute_loss_and_gradient(
        X, reference.to_target_matrix(y), W, weights, offset
    )
    assert loss.value(W) == pytest.approx(value, rel=tolerance)
    assert loss.value_and_gradient(W)[0] == loss.value(W)
    assert_close(loss.value_and_gradient(W)[1], gradient, tolerance)

    P = special.softmax(X @ W.T + offset, axis=1)
    U = X @ V.T
    row_weights = np.ones(N) if weights is None else weights
    product = (row_weights * (P * (U - (P * U).sum(axis=1, keepdims=True))).T) @ X
    assert_close(loss.hessian_product(W, V), product, tolerance)
    for k, j in [(0, 0), (K - 1, K - 1), (K - 1, 0)]:
        block = (X.T * (row_weights * P[:, k] * ((k == j) - P[:, j]))) @ X
        assert_close(loss.hessian_block(W, k, j), block, 1e-13)


@pytest.mark.parametrize("layout", ["C", "Fortran", "csr32"])
@pytest.mark.parametrize(
    ("N", "D", "K"), [(5, 1, 2), (700, 16, 9), (300, 7, 26), (900, 127, 3), (400, 330, 3)]
)
def test_hessian_matches_numpy(layout, N, D, K):
    X, y = reference.make_dataset(N, D, K)
    rng = np.random.default_rng(0)
    W = rng.standard_normal((K, D)) / np.sqrt(D)
    weights = rng.random(N)

    H = sl.CrossEntropy(LAYOUTS[layout](X), y, weights, n_threads=3).hessian(W)

    assert_close(H, reference.compute_hessian(X, W, weights), 1e-13)
    assert_array_equal(H, H.T)


def test_derivatives_match_finite_differences():
    X, y = reference.make_dataset()
    W, V = np.random.default_rng(0).standard_normal((2, 3, 6))
    loss = sl.CrossEntropy(X, y)
    step_size = 1e-5

    forward_value, forward_gradient = loss.value_and_gradient(W + step_size * V)
    backward_value, backward_gradient = loss.value_and_gradient(W - step_size * V)

    expected_slope = (forward_value - backward_value) / (2 * step_size)
    expected_product = (forward_gradient - backward_gradient) / (2 * step_size)
    assert np.vdot(loss.value_and_gradient(W)[1], V) == pytest.approx(expected_slope)
    assert_close(loss.hessian_product(W, V), expected_product, 1e-8)


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", ">f8", "g", "O"]
)
@pytest.mark.parametrize("order", "CF")
def test_gradient_matches_numpy_for_every_numeric_dtype(dtype, order):
    rng = np.random.default_rng(0)
    X = rng.integers(0 if dtype[0] in "?u" else -100, 200 if dtype[0] == "u" else 100, (150, 37))
    X = X.astype(dtype, order=order)
    y = np.arange(150) % 3
    W = rng.standard_normal((3, 37)) / 500
    _, gradient = reference.compute_loss_and_gradient(
        X.astype(float), reference.to_target_matrix(y), W
    )
    tolerance = 1e-5 if dtype == "f2" else 1e-13
    assert_close(sl.CrossEntropy(X, y).value_and_gradient(W)[1], gradient, tolerance)


@pytest.mark.parametrize(("dtype", "max_margin"), [(np.float64, 700), (np.float32, 80)])
def test_loss_has_full_relative_precision_at_large_margins(dtype, max_margin):
    loss = sl.CrossEntropy(np.ones((1, 1), dtype), [[1, 0, 0]])
    eps = np.finfo(dtype).eps
    for margin in np.geomspace(1e-3, max_margin, 60).astype(dtype).astype(float):
        value, gradient = loss.value_and_gradient([[margin], [0], [0]])
        other_class_exp_sum = 2 * np.exp(-margin)
        assert_allclose(value, np.log1p(other_class_exp_sum), rtol=4 * eps)
        assert_allclose(gradient[0], -other_class_exp_sum / (1 + other_class_exp_sum), rtol=4 * eps)


def test_float32_sums_do_not_accumulate_roundoff_error():
    X = np.full((1_000_000, 1), 0.1, np.float32)
    y = np.r_[1, np.zeros(999_999, int)]
    for layout in ("C", "csr32"):
        value, gradient = sl.CrossEntropy(LAYOUTS[layout](X), y).value_and_gradient([[0], [0]])
        assert value == pytest.approx(1e6 * np.log(2), rel=1e-6)
        assert gradient[1, 0] == pytest.approx(0.1 * 499_999, rel=1e-5)


@pytest.mark.parametrize("layout", ["C", "Fortran", "csr32"])
@pytest.mark.parametrize("K", [2, 5, 19])
def test_standardized_row_and_column_subset_matches_numpy(layout, K):
    rng = np.random.default_rng(K)
    X, y = reference.make_dataset(500, 40, K)
    X *= rng.random(X.shape) < 0.2
    rows = rng.choice(500, 333)
    columns = rng.choice(40, 21, replace=False)
    center = rng.random(40) * (np.arange(40) < 5)
    scale = 2.0 ** rng.integers(-3, 3, 40)
    _, problem = read_problem(LAYOUTS[layout](X), y, fit_intercept=True, n_threads=2)
    design = problem.design.center_and_scale(center, scale).take_columns(columns)
    subproblem = problem_module.Problem(
        design, problem.targets, problem.n_outputs, np.zeros(22), True
    )
    subproblem = subproblem.take_rows(rows)

    A = np.c_[((X - center) * scale)[rows][:, columns], np.ones(333)]
    W, V = rng.random((2, 22, problem.n_outputs))
    logits = A @ W if K > 2 else np.c_[np.zeros(333), A @ W]
    P = special.softmax(logits, axis=1)
    curvatures = (P * (1 - P))[:, -problem.n_outputs :]
    assert_close(subproblem.compute_row_outputs("probability", W), P, 1e-13)
    assert_close(subproblem.compute_row_outputs("leverage", W, V), curvatures * (A**2 @ V), 1e-13)
    assert_close(
        subproblem.compute_curvature_moments(W), [A.T @ curvatures, (A**2).T @ curvatures], 1e-13
    )
    grams = subproblem.design.compute_gram_matrices(
        curvatures[:, :1], group_starts=np.array([0, 100, 100, 333])
    )
    groups = slice(100), slice(0), slice(100, None)
    expected = [(A[group].T * curvatures[group, 0]) @ A[group] for group in groups]
    assert_close(grams, expected, 1e-13)


@pytest.mark.parametrize("layout", ["C", "csr32"])
def test_blockwise_computation_matches_numpy(layout, monkeypatch):
    X, y = reference.make_dataset(500, 8, 4)
    W = np.random.default_rng(0).standard_normal((4, 8))
    monkeypatch.setattr(limits, "MAX_BLOCK_ENTRIES", 100)
    monkeypatch.setattr(sparse_module.SparseDesign, "_should_scatter", lambda *_: False)
    loss = sl.CrossEntropy(LAYOUTS[layout](X), y)
    value, gradient = reference.compute_loss_and_gradient(X, reference.to_target_matrix(y), W)
    assert loss.value_and_gradient(W)[0] == pytest.approx(value, rel=1e-13)
    assert_close(loss.value_and_gradient(W)[1], gradient, 1e-13)
    assert_close(loss.hessian(W), reference.compute_hessian(X, W), 1e-13)


@pytest.mark.parametrize("layout", ["C", "csr32"])
@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_fit_is_bitwise_reproducible_and_optimal(layout, n_threads):
    X, y = reference.make_dataset(8000, 40, 4)
    X = LAYOUTS[layout](X * (X > 1))
    first_model, second_model = (
        sl.LogisticRegression(n_threads=n_threads).fit(X, y) for _ in range(2)
    )
    assert_array_equal(first_model.coef_, second_model.coef_)
    assert reference.compute_duality_gap(X, reference.to_target_matrix(y), 1.0, first_model) < 1e-6


def test_loss_raises_on_single_row_of_coefficients():
    with pytest.raises(ValueError, match="row for each class"):
        sl.CrossEntropy(*reference.make_dataset(n_classes=2)).value(np.zeros((1, 6)))


@pytest.mark.parametrize("should_scatter", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("K", [2, 3, 4, 5, 8, 9, 21])
def test_sparse_scatter_and_gather_match_numpy(K, dtype, should_scatter, monkeypatch):
    monkeypatch.setattr(sparse_module.SparseDesign, "_should_scatter", lambda *_: should_scatter)
    X, y = reference.make_dataset(9000, 11, K)
    X = X * (X > 1)
    tolerance = 9000 * np.finfo(dtype).eps
    _, problem = read_problem(sparse.csr_array(X), y, fit_intercept=True, n_threads=3)
    W = np.random.default_rng(0).standard_normal(problem.shape).astype(dtype)

    X = np.c_[X, np.ones(len(y))]
    logits = X @ W if K > 2 else np.c_[np.zeros(len(y)), X @ W]
    P = special.softmax(logits, axis=1)[:, -W.shape[1] :]
    T = np.eye(K)[y][:, -W.shape[1] :]
    assert_allclose(problem.evaluate(W).gradient, X.T @ (P - T), atol=tolerance)
    moments = [X.T @ (P * (1 - P)), X.T**2 @ (P * (1 - P))]
    assert_allclose(problem.compute_curvature_moments(W), moments, atol=tolerance)
