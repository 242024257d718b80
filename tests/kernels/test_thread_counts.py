"""Tests of the parallel kernels against NumPy, at thread counts that give different partitions."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import softlogit as sl
from softlogit.designs.dense import DenseDesign
from softlogit.designs.sparse import SparseDesign
from softlogit.inputs.problem_builder import read_problem
from softlogit.kernels.linalg.batched_cholesky import factorize_batch
from softlogit.kernels.linalg.inverse_factors import invert_factors, multiply_by_inverses
from softlogit.kernels.linalg.matrix_product import multiply_matrices
from softlogit.kernels.linalg.vector_ops import cast_array
from softlogit.kernels.runtime.blas_threads import single_threaded_blas

parametrize_thread_count = pytest.mark.parametrize("n_threads", [1, 3, 7, 64])
parametrize_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True)
def limit_blas_threads():
    with single_threaded_blas():
        yield


def assert_close(actual, expected, dtype):
    tolerance = 200 * np.finfo(dtype).eps * np.abs(expected).max()
    assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_passes_match_numpy(X, n_classes, dtype, n_threads):
    rng = np.random.default_rng(0)
    y = np.arange(X.shape[0]) % n_classes
    _, problem = read_problem(X, y, fit_intercept=True, n_threads=n_threads)
    W, V = (rng.standard_normal((2, *problem.shape)) / X.shape[1] ** 0.5).astype(dtype)
    A = np.c_[reference.to_dense(X), np.ones(len(y))]
    output_slice = slice(-problem.n_outputs, None)
    logits, logit_changes = np.zeros((2, len(y), n_classes))
    logits[:, output_slice], logit_changes[:, output_slice] = A @ W, A @ V
    P = special.softmax(logits, axis=1)
    curvatures = (P * (1 - P))[:, output_slice]
    products = P * (logit_changes - (P * logit_changes).sum(axis=1, keepdims=True))

    gradient = problem.compute_loss_and_gradient(W)[1]
    assert_close(gradient, A.T @ (P - np.eye(n_classes)[y])[:, output_slice], dtype)
    assert_array_equal(problem.compute_loss_and_gradient(W)[1], gradient)
    assert_close(
        problem.compute_loss_hessian_product(W, V)[0], A.T @ products[:, output_slice], dtype
    )
    sums, sums_of_squares = problem.compute_curvature_moments(W)
    assert_close(sums, A.T @ curvatures, dtype)
    assert_close(sums_of_squares, A.T**2 @ curvatures, dtype)


@pytest.mark.parametrize(
    ("shape", "n_classes", "order", "dtype", "n_threads"),
    [
        ((50, 9001), 30, "C", np.float64, 1),
        ((50, 9001), 40, "F", np.float64, 3),
        ((113, 9001), 21, "C", np.float32, 7),
        ((300, 9001), 2, "C", np.float64, 64),
        ((520, 301), 501, "F", np.float32, 64),
    ],
)
def test_dense_pass_with_large_sums_matches_numpy(shape, n_classes, order, dtype, n_threads):
    X = np.asarray(np.random.default_rng(0).standard_normal(shape), order=order)
    assert_passes_match_numpy(X, n_classes, dtype, n_threads)


@parametrize_thread_count
@pytest.mark.parametrize(("n_classes", "dtype"), [(2, np.float64), (5, np.float32)])
def test_sparse_pass_matches_numpy(n_classes, dtype, n_threads):
    X = sparse.random_array((1500, 900), density=0.05, format="csr", rng=0)
    assert_passes_match_numpy(X, n_classes, dtype, n_threads)


def test_dense_pass_scratch_memory_is_bounded_per_thread():
    X = np.random.default_rng(0).standard_normal((256, 12_000))
    _, problem = read_problem(X, np.arange(256) % 20, fit_intercept=True, n_threads=16)
    W = np.zeros(problem.shape)
    tracemalloc.start()
    try:
        problem.compute_loss_and_gradient(W)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16 * 2**20


@parametrize_thread_count
@pytest.mark.parametrize("seed", range(8))
def test_gram_matrices_match_numpy(seed, n_threads):
    rng = np.random.default_rng([seed, n_threads])
    n_rows, n_features = [(9000, 3), (2000, 40), (500, 127), (30, 400)][seed % 4]
    dtype = [np.float32, np.float64][rng.integers(2)]
    X = rng.standard_normal((n_rows, n_features))
    weights = rng.random((n_rows, 3)).astype(dtype)
    group_starts = np.sort([0, 7, 7, *rng.integers(n_rows, size=3), n_rows]) if seed < 4 else None
    use_column_pairs = bool(rng.integers(2))

    grams = DenseDesign(X, n_threads).compute_gram_matrices(
        weights, use_column_pairs=use_column_pairs, group_starts=group_starts
    )

    A = np.c_[X, np.ones(n_rows)]
    columns = weights[:, [1, 2, 2]] * weights[:, [0, 0, 1]] if use_column_pairs else weights
    groups = [
        slice(*bounds) for bounds in pairwise([0, n_rows] if group_starts is None else group_starts)
    ]
    expected = [(A[rows].T * column[rows]) @ A[rows] for rows in groups for column in columns.T]
    assert_close(grams, expected, dtype)
    assert_array_equal(grams, grams.transpose(0, 2, 1))


@parametrize_thread_count
def test_sparse_scans_match_scipy(n_threads):
    X = sparse.random_array((4000, 300), density=0.2, format="csr", rng=0)
    X.data -= 0.6
    design = SparseDesign(X, n_threads)
    columns, expected = design.get_csc_view(X.dtype), X.tocsc()
    assert_array_equal(design.column_max_abs, abs(X).max(axis=0).toarray())
    assert_array_equal(columns.starts, expected.indptr)
    assert_array_equal(columns.indices, expected.indices)
    assert_array_equal(columns.values, expected.data)
    assert not design.has_duplicate_entries()
    X.indices[-1] = X.indices[-2]
    assert SparseDesign(X, n_threads).has_duplicate_entries()


@parametrize_thread_count
@parametrize_dtype
def test_cast_array_matches_numpy(dtype, n_threads):
    array = np.random.default_rng(0).standard_normal((7, 9001)).T
    for source_array in array, array.astype(np.float32):
        assert_array_equal(
            cast_array(source_array, dtype, n_threads), source_array.astype(dtype), strict=True
        )
        centered_array = cast_array(source_array, dtype, n_threads, should_center=True)
        assert_close(
            centered_array,
            source_array - source_array.mean(axis=1, keepdims=True, dtype=float),
            dtype,
        )


@parametrize_dtype
@pytest.mark.parametrize(("n_rows", "n_threads"), [(33, 2), (70, 7), (200, 7), (601, 24)])
def test_passes_with_few_rows_per_thread_match_numpy(n_rows, n_threads, dtype):
    """The tiles then have a row count that is not a multiple of the products' block size."""
    X = np.random.default_rng(0).normal(size=(n_rows, 1100)).astype(dtype)
    assert_passes_match_numpy(X, 11, dtype, n_threads)


def test_cast_array_raises_on_integers():
    with pytest.raises(TypeError, match="float32 or float64"):
        cast_array(np.arange(3), np.float32, 1)


@parametrize_thread_count
@pytest.mark.parametrize("is_sparse", [False, True])
def test_ridge_fit_is_reproducible_and_optimal(is_sparse, n_threads):
    X, y = reference.make_dataset(600, 3000 if is_sparse else 150, 6)
    X = sparse.csr_array(X * (X > 2)) if is_sparse else X
    first_model, second_model = (
        sl.LogisticRegression(0.1, n_threads=n_threads).fit(X, y) for _ in range(2)
    )
    assert_array_equal(first_model.coef_, second_model.coef_)
    assert reference.compute_duality_gap(X, reference.to_target_matrix(y), 0.1, first_model) < 1e-5


@parametrize_thread_count
@pytest.mark.parametrize(("n_matrices", "size"), [(1, 300), (5, 201), (70, 33), (2, 1)])
@parametrize_dtype
def test_inverse_factors_match_numpy(n_matrices, size, dtype, n_threads):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((n_matrices, size, size)) / (5 * size**0.5)
    matrices = 2 * np.eye(size) + noise + noise.transpose(0, 2, 1)
    vectors = rng.standard_normal((n_matrices, size, 1))
    factors = matrices.astype(dtype)
    solutions, probes = vectors.astype(dtype), vectors.astype(dtype)

    factorize_batch(factors, 0.0, n_threads)
    invert_factors(factors, n_threads)
    multiply_by_inverses(factors, solutions, n_threads)
    multiply_by_inverses(factors, probes, n_threads, is_square_root=True)

    assert_close(matrices @ solutions, vectors, dtype)
    assert_close(np.linalg.cholesky(matrices, upper=True) @ probes, vectors, dtype)


@parametrize_thread_count
@pytest.mark.parametrize("shape", [(3001, 40, 9), (9, 40, 3001), (1, 2000, 600), (1100, 1, 1000)])
def test_multiply_matrices_matches_numpy(shape, n_threads):
    rng = np.random.default_rng(0)
    A, B = rng.standard_normal(shape[:2]), rng.standard_normal(shape[1:])
    operands = [
        (A, np.asfortranarray(B)),
        (np.asfortranarray(A, np.float32), B.astype(np.float32)),
        (A.astype(np.float32), B[::-1]),
    ]
    for left_matrix, right_matrix in operands:
        product = multiply_matrices(left_matrix, right_matrix, n_threads)
        expected = left_matrix @ right_matrix
        assert product.dtype == expected.dtype
        assert_close(product, expected, expected.dtype)


def test_multiply_matrices_raises_on_mismatched_shapes():
    with pytest.raises(ValueError, match=r"got \(2, 3\) and \(2, 3\)"):
        multiply_matrices(np.ones((2, 3)), np.ones((2, 3)), 1)
