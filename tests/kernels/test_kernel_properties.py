"""Property tests: any shape, strides and index dtype match NumPy, and malformed indices raise.

SOFTLOGIT_EXAMPLES sets the number of examples per test. .ci/sanitizers also runs this file.
"""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import reference
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import softlogit as sl

# A generated y may have almost as many classes as rows.
pytestmark = pytest.mark.filterwarnings("ignore:The number of unique classes")

deterministic_settings = settings(
    max_examples=int(os.environ.get("SOFTLOGIT_EXAMPLES", 100)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


def sample_from(*values):
    return st.sampled_from(values)


def sample_near(*boundaries):
    return sample_from(*(boundary + step for boundary in boundaries for step in (-1, 0, 1)))


# Vectors have 2 to 16 lanes, a tile has at most 256 rows, and a sparse row is summed in blocks of
# 512 entries.
ROW_COUNTS = st.integers(1, 9) | sample_near(16, 32, 64, 128, 256, 512, 1024)
COLUMN_COUNTS = st.integers(1, 9) | sample_near(16, 32, 48, 64, 128, 256, 512)
CLASS_COUNTS = st.integers(2, 5) | st.integers(2, 70)
DTYPES = sample_from("f8", "f4") | sample_from(
    "f2", "g", "?", "i1", "u1", "i2", "u2", "i4", "u4", "i8"
)
INDEX_DTYPES = sample_from(np.int32, np.int64)
GENERATORS = st.integers(0, 2**16).map(np.random.default_rng)
THREAD_COUNTS = st.integers(1, 3)


@st.composite
def strided_copies(draw, values):
    """Draw a strided copy of `values` with no trailing padding, so a sanitizer detects overruns."""
    dtype = values.dtype.newbyteorder(draw(sample_from("=", "=", "=", "swap")))
    strides = [0] * values.ndim
    span_bytes = dtype.itemsize
    for axis in draw(st.permutations(range(values.ndim))):
        strides[axis] = span_bytes + draw(sample_from(0, 0, 0, 1, dtype.itemsize, span_bytes))
        span_bytes += strides[axis] * max(values.shape[axis] - 1, 0)
    start = draw(sample_from(0, 0, 1))
    # The bytes between elements read as NaN.
    byte_buffer = np.full(start + span_bytes, 255, np.uint8)
    array = np.ndarray(values.shape, dtype, byte_buffer, start, strides)
    array = array[tuple(slice(None, None, draw(sample_from(1, 1, -1))) for _ in strides)]
    array[...] = values
    array.flags.writeable = draw(st.booleans())
    return array


@st.composite
def dense_matrices(draw, values):
    """Draw a matrix from `values`. If its entries overlap in memory, it has only some of them."""
    overlap_kind = draw(sample_from(None, None, None, None, None, "rows", "columns", "diagonals"))
    if overlap_kind is None:
        return draw(strided_copies(values))
    if overlap_kind == "diagonals":
        buffer = draw(strided_copies(np.r_[values[0], values[1:, -1]]))
        return sliding_window_view(buffer, values.shape[1])
    subarray = values[:1] if overlap_kind == "rows" else values[:, :1]
    return np.broadcast_to(draw(strided_copies(subarray)), values.shape)


@st.composite
def sparse_matrices(draw, values, formats=("csr", "csr", "csc", "coo", "bsr", "lil")):
    rng = draw(GENERATORS)
    layout = draw(sample_from(*formats))
    rows, columns = np.nonzero(values)
    data = values[rows, columns].astype("f4" if values.dtype == "f2" else values.dtype)
    if draw(st.booleans()):  # Split each entry into duplicates, some of which are explicit zeros.
        half_values = (data // 2).astype(data.dtype)
        data = np.r_[half_values, (data.astype(float) - half_values).astype(data.dtype)]
        rows, columns = np.tile(rows, 2), np.tile(columns, 2)
    outer_indices, inner_indices = (columns, rows) if layout == "csc" else (rows, columns)
    order = np.lexsort((draw(sample_from(inner_indices, rng.random(len(data)))), outer_indices))
    kind = draw(sample_from("array", "matrix"))
    if layout in ("csr", "csc"):
        outer_size = values.shape[1] if layout == "csc" else values.shape[0]
        indptr = np.searchsorted(outer_indices[order], np.arange(outer_size + 1))
        components = data[order], inner_indices[order], indptr
        X = getattr(sparse, f"{layout}_{kind}")(components, shape=values.shape)
    else:
        order = rng.permutation(order) if draw(st.booleans()) else order
        components = data[order], (rows[order], columns[order])
        X = getattr(sparse, f"coo_{kind}")(components, shape=values.shape).asformat(layout)
    # The index dtypes are set afterward, because the constructors would override them.
    if layout == "coo":
        X.coords = tuple(axis.astype(draw(INDEX_DTYPES)) for axis in X.coords)
    elif layout != "lil":
        X.indices, X.indptr = (
            X.indices.astype(draw(INDEX_DTYPES)),
            X.indptr.astype(draw(INDEX_DTYPES)),
        )
    return X


@st.composite
def feature_matrices(draw, n_rows, n_columns):
    rng = draw(GENERATORS)
    dtype = np.dtype(draw(DTYPES))
    # Multiples of 1/8 and their sums are exact in every floating-point dtype.
    values = np.round(8 * rng.standard_normal((n_rows, n_columns))) / 8
    values *= rng.random(values.shape) < draw(sample_from(1, 0.2, 0.02))
    values *= rng.random((n_rows, 1)) < draw(sample_from(1, 0.5))
    values = (abs(values) if dtype.kind == "u" else values).astype(dtype)
    return draw(dense_matrices(values) | sparse_matrices(values))


@st.composite
def problems(draw, rows=ROW_COUNTS, columns=COLUMN_COUNTS):
    """Draw X and y in arbitrary formats, with their dense float equivalents A and T."""
    rng = draw(GENERATORS)
    N, D, K = draw(rows), draw(columns), draw(CLASS_COUNTS)
    X = draw(feature_matrices(N, D))
    if N >= K and draw(st.booleans()):
        y = rng.permutation(np.arange(N) % K).astype(draw(sample_from("i8", "i4", "u1", "f8")))
    else:
        y = rng.dirichlet(np.ones(K), N)
    A = reference.to_dense(X)
    T = reference.to_target_matrix(y)
    return SimpleNamespace(
        X=X, y=draw(strided_copies(y)), A=A, T=T, rng=rng, n_threads=draw(THREAD_COUNTS)
    )


@st.composite
def losses(draw, columns=COLUMN_COUNTS):
    case = draw(problems(columns=columns))
    rng = case.rng
    N, K = case.T.shape
    D = case.A.shape[1]
    weights = draw(st.none() | strided_copies(rng.uniform(0.5, 2, N)))
    offset = draw(st.none() | strided_copies(rng.standard_normal((N, K))))
    case.loss = sl.CrossEntropy(case.X, case.y, weights, offset=offset, n_threads=case.n_threads)
    case.weights = np.ones(N) if weights is None else weights.astype(float)
    case.offset = 0.0 if offset is None else offset
    case.W, case.V = (draw(dense_matrices(rng.uniform(-1, 1, (K, D)) / D)) for _ in range(2))
    case.P = special.softmax(case.A @ case.W.T + case.offset, axis=1)
    return case


def assert_sums_close(actual, expected, magnitudes, tolerance):
    """Compare sums relative to the `magnitudes` of their terms, because the terms may cancel."""
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.max(magnitudes))


@deterministic_settings
@given(losses())
def test_value_gradient_and_hessian_product_match_numpy(case):
    A, P, W, V, weights = case.A, case.P, case.W, case.V, case.weights
    tolerance = 1e-5 if case.X.dtype in ("f2", ">f2", "f4") else 1e-13
    value, gradient = reference.compute_loss_and_gradient(A, case.T, W, weights, case.offset)
    magnitudes = weights @ abs(A)
    assert case.loss.value(W) == pytest.approx(value, rel=tolerance)
    assert case.loss.value_and_gradient(W)[0] == case.loss.value(W)
    assert_sums_close(case.loss.value_and_gradient(W)[1], gradient, magnitudes, tolerance)

    U = A @ V.T
    product = (weights * (P * (U - (P * U).sum(axis=1, keepdims=True))).T) @ A
    assert_sums_close(case.loss.hessian_product(W, V), product, magnitudes, tolerance)


@deterministic_settings
@given(losses(), st.data())
def test_hessian_block_matches_numpy(case, data):
    A, P = case.A, case.P
    k, j = (data.draw(st.integers(0, P.shape[1] - 1)) for _ in range(2))
    block = (A.T * (case.weights * P[:, k] * ((k == j) - P[:, j]))) @ A
    assert_sums_close(case.loss.hessian_block(case.W, k, j), block, abs(block), 1e-13)


@deterministic_settings
@given(losses(columns=st.integers(1, 9) | sample_near(16)))
def test_hessian_matches_numpy_and_is_symmetric(case):
    H = case.loss.hessian(case.W)
    expected = reference.compute_hessian(case.A, case.W, case.weights, case.offset)
    assert_sums_close(H, expected, abs(expected), 1e-13)
    assert_array_equal(H, H.T)


@deterministic_settings
@given(ROW_COUNTS, COLUMN_COUNTS, CLASS_COUNTS, GENERATORS, THREAD_COUNTS, st.data())
def test_predictions_match_scipy_softmax(N, D, K, rng, n_threads, data):
    X = data.draw(feature_matrices(N, D))
    model = sl.LogisticRegression(n_threads=n_threads)
    model.classes_ = np.arange(K)
    n_outputs = K if K > 2 else 1
    model.coef_ = data.draw(strided_copies(rng.standard_normal((n_outputs, D)) / np.sqrt(D)))
    model.intercept_ = rng.standard_normal(n_outputs)
    W, b = reference.get_class_coefficients(model)
    log_P = special.log_softmax(reference.to_dense(X) @ W.T + b, axis=1)

    assert_allclose(model.predict_proba(X), np.exp(log_P), rtol=1e-13)
    assert_allclose(model.predict_log_proba(X), log_P, rtol=0, atol=1e-13)
    assert_array_equal(model.predict(X), log_P.argmax(axis=1))


SMALL_PROBLEMS = problems(
    st.integers(1, 9) | sample_near(16, 64, 256), st.integers(1, 9) | sample_near(16, 32, 64)
)


@deterministic_settings
@given(SMALL_PROBLEMS, sample_from("auto", "quasi-newton"))
def test_ridge_fit_has_negligible_duality_gap(case, solver):
    model = sl.LogisticRegression(0.1, solver=solver, tol=1e-12, n_threads=case.n_threads)
    assert reference.compute_duality_gap(case.A, case.T, 0.1, model.fit(case.X, case.y)) < 1e-9


@deterministic_settings
@given(SMALL_PROBLEMS, st.booleans())
def test_lasso_fit_has_negligible_duality_gap(case, grouped):
    model = sl.LogisticRegression(l1_ratio=1, grouped=grouped, tol=1e-10, n_threads=case.n_threads)
    W, b = reference.get_class_coefficients(model.fit(case.X, case.y))
    # With two classes, each group has a single coefficient.
    value, dual = reference.compute_lasso_primal_and_dual(
        case.A, case.T, 1.0, grouped and len(W) > 2, W, b
    )
    assert model.result_.objective == pytest.approx(value, rel=1e-9)
    assert abs(value - dual) < 1e-5 * value


@deterministic_settings
@given(SMALL_PROBLEMS, st.integers(1, 5), st.booleans())
def test_selection_is_optimal_on_its_support(case, size, standardize):
    model = sl.GroupSparseLogisticRegression(
        size, C=0.1, standardize=standardize, tol=1e-12, n_threads=case.n_threads
    )
    support = model.fit(case.X, case.y).support_
    assert support.sum() <= size
    assert not model.coef_[:, ~support].any()
    A = case.A[:, support]
    scales = np.where(standardize & (A.std(axis=0) > 0), A.std(axis=0), 1)
    refit = SimpleNamespace(coef_=model.coef_[:, support] * scales, intercept_=model.intercept_)
    assert reference.compute_duality_gap(A / scales, case.T, 0.1, refit) < 1e-9


@st.composite
def malformed_matrices(draw, shape):
    """Draw a sparse matrix that is corrupted after SciPy has validated it."""
    X = draw(sparse_matrices(np.ones(shape), ("csr", "csc", "coo", "bsr")))
    names = ("row", "col") if X.format == "coo" else ("indices", "indptr")
    name = draw(sample_from(*names, "data"))
    array = getattr(X, name).copy()
    corruption = draw(
        sample_from("short", "long") if name == "data" else sample_from("short", "long", *range(4))
    )
    if corruption in ("short", "long"):
        array = array[:-1] if corruption == "short" else np.concatenate([array, array[-1:]])
    else:
        limits = np.iinfo(array.dtype)
        # 2**32 would be truncated to the valid index 0 in 32 bits.
        invalid_indices = -1, array.max() + 1, limits.min, min(2**32, limits.max)
        array[draw(st.integers(0, len(array) - 1))] = invalid_indices[corruption]
    if name in ("row", "col"):
        X.coords = (array, X.col) if name == "row" else (X.row, array)
    else:
        setattr(X, name, array)
    return X


CALLS_WITH_X = {
    "loss": lambda X, T: sl.CrossEntropy(X, T),
    "ridge": lambda X, T: sl.LogisticRegression().fit(X, T),
    "lasso": lambda X, T: sl.LogisticRegression(l1_ratio=1).fit(X, T),
    "selection": lambda X, T: sl.GroupSparseLogisticRegression(1).fit(X, T),
    "prediction": lambda X, T: sl.LogisticRegression().fit(np.ones(X.shape), T).predict_proba(X),
}


@deterministic_settings
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 9)).flatmap(malformed_matrices),
    sample_from(*CALLS_WITH_X),
)
def test_malformed_sparse_features_raise(X, call_name):
    with pytest.raises(ValueError, match="malformed sparse"):
        CALLS_WITH_X[call_name](X, np.full((X.shape[0], 2), 0.5))


CALLS_BY_ARGUMENT = {
    "y": lambda M: sl.LogisticRegression().fit(np.eye(3), M),
    "offset": lambda M: sl.LogisticRegression().fit(np.eye(3), range(3), offset=M),
    "W": lambda M: sl.CrossEntropy(np.eye(3), range(3)).value(M),
}


@deterministic_settings
@given(malformed_matrices((3, 3)), sample_from(*CALLS_BY_ARGUMENT))
def test_malformed_sparse_targets_offsets_and_coefficients_raise(matrix, call_name):
    with pytest.raises(ValueError, match="malformed sparse"):
        CALLS_BY_ARGUMENT[call_name](matrix)


@pytest.mark.parametrize(
    ("layout", "attribute"), [("lil", "rows"), ("lil", "data"), ("dia", "offsets")]
)
def test_malformed_lil_and_dia_matrices_raise(layout, attribute):
    X = sparse.csr_array(np.ones((3, 3))).asformat(layout)
    setattr(X, attribute, getattr(X, attribute)[:1])
    with pytest.raises(ValueError, match="malformed sparse"):
        sl.CrossEntropy(X, range(3))
