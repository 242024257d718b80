"""Supported containers for X, and the errors for invalid input."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import softlogit as sl

X, Y = reference.make_dataset()
X = np.round(3 * X) * (X > 0.6)
COLUMNS = dict(zip("abcdef", X.T, strict=True))


def copy_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_unsorted_csr_with_duplicates(X):
    """Return X as CSR, with each value split into two entries and descending column indices."""
    rows, columns = np.nonzero(X[:, ::-1])
    columns = X.shape[1] - 1 - columns
    starts = 2 * np.searchsorted(rows, np.arange(len(X) + 1))
    return sparse.csr_matrix((X[rows, columns].repeat(2) / 2, columns.repeat(2), starts), X.shape)


def make_unaligned_view(X):
    packed_records = np.zeros(len(X), [("tag", "u1"), ("x", "f8", X.shape[1])])
    packed_records["x"] = X
    return packed_records["x"]


def serialize_input(features):
    return features.to_csv() if isinstance(features, pd.DataFrame) else pickle.dumps(features)


CONVERTERS = {
    "read-only": copy_read_only,
    "list": np.ndarray.tolist,
    "uint8": lambda X: X.astype(np.uint8),
    "float16": lambda X: X.astype(np.float16),
    "unaligned": make_unaligned_view,
    "unmasked": np.ma.masked_array,
    "unsorted": make_unsorted_csr_with_duplicates,
    "sparse integers": lambda X: sparse.csr_array(X.astype(np.int16)),
    "sparse uint32": lambda X: sparse.csr_array(X.astype(np.uint32)),
    "pandas": lambda _: pd.DataFrame(COLUMNS).astype({"a": int, "b": "Int64", "c": "Float32"}),
    "pandas, NumPy dtypes": lambda _: pd.DataFrame(COLUMNS).astype(
        {"a": "u1", "b": "f4", "c": int}
    ),
    "pandas sparse": lambda _: pd.DataFrame(COLUMNS).astype(pd.SparseDtype(float, 0)),
    "pandas sparse, filled with 2": lambda _: pd.DataFrame(COLUMNS).astype(
        pd.SparseDtype(float, 2)
    ),
    "polars": lambda _: pl.DataFrame(COLUMNS).cast({"a": pl.Int32, "b": pl.Float32}),
    "pandas, one column sparse": lambda _: pd.DataFrame(COLUMNS).astype({"a": "Sparse[float]"}),
    "pandas on Arrow": lambda _: pd.DataFrame(COLUMNS).astype({"a": "int8[pyarrow]"}),
    "pandas objects": lambda _: pd.DataFrame(COLUMNS).astype({"a": object, "b": object}),
    "polars decimals": lambda _: pl.DataFrame(COLUMNS).cast({"a": pl.Decimal(9, 2)}),
    "polars, both signs": lambda _: pl.DataFrame(COLUMNS).cast(pl.Int64).cast({"a": pl.UInt64}),
    "polars column of arrays": lambda X: pl.Series(X.tolist(), dtype=pl.Array(pl.Float64, 6)),
    "pyarrow table": lambda _: pa.table(COLUMNS),
    "pyarrow batch": lambda _: pa.record_batch(COLUMNS),
    **{name: getattr(sparse, f"{name}_array") for name in ("csc", "coo", "lil", "dok", "bsr")},
}


@pytest.mark.parametrize("container_name", CONVERTERS)
def test_every_container_gives_same_model_and_is_not_modified(container_name):
    features = CONVERTERS[container_name](X)
    original_bytes = serialize_input(features)
    expected = sl.LogisticRegression().fit(X, Y)

    model = sl.LogisticRegression().fit(features, Y)

    assert_allclose(model.coef_, expected.coef_, atol=1e-10)
    assert_allclose(model.predict_proba(features), expected.predict_proba(X), atol=1e-10)
    assert serialize_input(features) == original_bytes


def test_fit_does_not_modify_arguments():
    timestamps = make_unsorted_csr_with_duplicates(
        np.c_[X, 1e9 + np.arange(200), np.zeros((200, 30))]
    )
    original_bytes = pickle.dumps(timestamps)
    T, weights, offset, factors = map(
        copy_read_only, (reference.to_target_matrix(Y) * 3, np.arange(200.0), X[:, :3], np.ones(37))
    )
    model = sl.LogisticRegression(penalty_factor=factors, class_weight="balanced")
    model.fit(timestamps, T, weights, offset)
    assert pickle.dumps(timestamps) == original_bytes


def test_memory_map_gives_same_model(tmp_path):
    np.save(tmp_path / "X.npy", X.astype(np.uint8))
    model = sl.LogisticRegression().fit(np.load(tmp_path / "X.npy", mmap_mode="r"), Y)
    assert_allclose(model.coef_, sl.LogisticRegression().fit(X, Y).coef_, atol=1e-10)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_feature_names_are_checked(frame):
    model = sl.LogisticRegression().fit(frame(COLUMNS), Y)
    assert model.feature_names_in_.tolist() == list("abcdef")
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame(dict(reversed(COLUMNS.items()))))


def replace_last_value(array, value):
    array = np.array(array, float if isinstance(value, float) else object)
    array.flat[-1] = value
    return array


INVALID_FEATURES = [
    (replace_last_value(X, np.nan), "NaN, in column 5"),
    (np.asfortranarray(replace_last_value(X, -np.inf), np.float32), "infinity, in column 5"),
    (sparse.csr_array(replace_last_value(X, np.nan)), "NaN"),
    (sparse.csc_array(replace_last_value(X, np.inf)), "infinity"),
    (replace_last_value(X, None), "NaN"),
    (pd.DataFrame(replace_last_value(X, np.nan)).astype("Int64"), "NaN"),
    (pl.DataFrame(replace_last_value(X, np.nan)).fill_nan(None), "NaN"),
    (np.ma.masked_equal(X, 0), "masked"),
    (X + 1j, "Complex"),
    (X.astype(str), "must hold numbers"),
    (X.astype("timedelta64[s]"), "must hold numbers"),
    (pd.DataFrame(COLUMNS).assign(f=pd.Timestamp(0)), "column 'f' has type datetime"),
    (X[:, 0], "2D array"),
    (X[:, :0], "0 feature"),
    (X[:0], "0 sample"),
]


@pytest.mark.parametrize(
    ("invalid", "cause"), INVALID_FEATURES, ids=[cause for _, cause in INVALID_FEATURES]
)
@pytest.mark.filterwarnings("ignore:X has feature names")
def test_fit_and_predict_raise_on_invalid_features(invalid, cause):
    with pytest.raises(ValueError, match=cause):
        sl.LogisticRegression().fit(invalid, Y)
    with pytest.raises(ValueError, match=cause):
        sl.LogisticRegression().fit(X, Y).predict(invalid)


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr"])
@pytest.mark.parametrize(
    ("attribute", "index", "value"),
    [("indices", 3, 10**6), ("indices", 3, -1), ("indptr", 2, 10**6), ("indptr", -1, 10**6)],
)
def test_fit_raises_on_malformed_sparse_indices(layout, attribute, index, value):
    invalid_matrix = sparse.csr_array(X).asformat(layout)
    getattr(invalid_matrix, attribute)[index] = value
    with pytest.raises(ValueError, match="malformed sparse"):
        sl.LogisticRegression().fit(invalid_matrix, Y)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"y": Y[:-1]}, "inconsistent numbers"),
        ({"y": Y * 0}, "only one class"),
        ({"y": Y + 0.5}, "continuous"),
        ({"y": replace_last_value(Y, np.nan)}, "NaN"),
        ({"y": replace_last_value(Y, None)}, "missing"),
        ({"y": replace_last_value(Y, "a")}, "mixes"),
        ({"y": [*Y[1:].astype(str), np.nan]}, "missing"),
        ({"y": pd.Series(replace_last_value(Y.astype(str), None), dtype="string")}, "missing"),
        ({"y": pd.Series(replace_last_value(Y, None), dtype="category")}, "NaN"),
        ({"y": -reference.to_target_matrix(Y)}, "y contains negative"),
        ({"y": replace_last_value(reference.to_target_matrix(Y), np.inf)}, "y contains infinity"),
        ({"y": np.ones((200, 2, 2))}, "labels or a matrix"),
        ({"sample_weight": replace_last_value(Y, -1.0)}, "sample_weight contains negative"),
        ({"sample_weight": replace_last_value(Y, np.nan)}, "sample_weight contains NaN"),
        ({"sample_weight": Y[:-1]}, "sample_weight needs one number for each row"),
        ({"sample_weight": Y * 0}, "weights are zero"),
        ({"offset": X[:, 0]}, "offset must have shape"),
        ({"offset": replace_last_value(X[:, :3], -np.inf)}, "offset contains infinity"),
    ],
)
def test_fit_raises_on_invalid_y_weights_or_offset(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        sl.LogisticRegression().fit(X, **{"y": Y, **arguments})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("C", 0),
        ("C", np.nan),
        ("C", "1"),
        ("tol", -1),
        ("max_iter", 1.5),
        ("l1_ratio", 2),
        ("label_smoothing", 1.1),
        ("targets", "soft"),
        ("solver", "adam"),
        ("fit_intercept", "no"),
        ("n_threads", 0),
        ("class_weight", "even"),
        ("class_weight", {0: -1}),
        ("class_weight", {"0": 2}),
        ("penalty_factor", [1, 2]),
        ("penalty_factor", -np.ones(6)),
    ],
)
def test_fit_raises_on_invalid_parameter(name, value):
    with pytest.raises(ValueError, match=name):
        sl.LogisticRegression(**{name: value}).fit(X, Y)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, lambda X: X.astype(np.uint8)])
@pytest.mark.parametrize(
    "options",
    [{}, {"C": np.inf}, {"l1_ratio": 0.5}, {"l1_ratio": 1, "grouped": True}, {"solver": "gd"}],
)
def test_infinite_penalty_factor_drops_feature(convert, options):
    features = convert(X)
    factors = [1, np.inf, 0, 2, np.inf, 1]
    original_bytes = serialize_input(features)
    model = sl.LogisticRegression(**options, tol=1e-11, warm_start=True).fit(features, Y)

    model.set_params(penalty_factor=factors).fit(features, Y)

    assert not model.coef_[:, [1, 4]].any()
    reduced_X = X[:, [0, 2, 3, 5]]
    expected = sl.LogisticRegression(**options, tol=1e-11, penalty_factor=[1, 0, 2, 1]).fit(
        reduced_X, Y
    )
    assert_allclose(model.predict_proba(X), expected.predict_proba(reduced_X), atol=1e-5)
    assert serialize_input(features) == original_bytes


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("n_rows", [5, 200])
def test_paths_and_gradient_descent_exclude_dropped_feature(l1_ratio, n_rows):
    X, y = reference.make_dataset(200, 60)
    X, y = X[:n_rows], y[:n_rows]
    factors = np.r_[np.inf, np.ones(59)]

    path = sl.regularization_path(X, y, 4, l1_ratio=l1_ratio, penalty_factor=factors)
    expected = sl.regularization_path(X[:, 1:], y, 4, l1_ratio=l1_ratio)

    assert not path.coefs[:, :, 0].any()
    assert_allclose(path.objectives, expected.objectives, rtol=2e-6)
    initial_coef = np.eye(len(set(y)), 60)
    assert (
        not sl.gradient_descent(X, y, C=0.1, penalty_factor=factors, W0=initial_coef)
        .coef[:, 0]
        .any()
    )


@pytest.mark.parametrize(
    "model",
    [
        sl.LogisticRegression(),
        sl.LogisticRegression(np.inf, fit_intercept=False),
        sl.LogisticRegression(l1_ratio=1),
        sl.FirthLogisticRegression(),
        sl.GroupSparseLogisticRegression(2),
    ],
    ids=repr,
)
@pytest.mark.parametrize("y", [Y, Y % 2], ids=["three classes", "two"])
def test_only_weighted_class_gets_probability_one(model, y):
    """This occurs when a bootstrap sample, passed as weights, omits a rare class."""
    for label in (0, 1):
        fitted_model = clone(model).fit(X, y, y == label)
        assert_allclose(
            fitted_model.predict_proba(X), np.eye(y.max() + 1)[[label] * 200], atol=1e-14
        )


def test_penalty_factors_are_matched_by_name():
    factors = pd.Series(np.arange(6), list("abcdef"))
    models = [
        sl.LogisticRegression(penalty_factor=penalty_factor).fit(pd.DataFrame(COLUMNS), Y)
        for penalty_factor in (factors.to_numpy(), factors[::-1], factors[::-1].to_dict())
    ]
    for model in models[1:]:
        assert_allclose(model.coef_, models[0].coef_)


@pytest.mark.parametrize("C", [1.0, np.inf])
def test_memory_map_is_not_copied(tmp_path, C):
    X, y = reference.make_dataset(200_000, 200)
    np.save(tmp_path / "X.npy", X.astype(np.float32 if C == 1 else np.float64))
    X_mapped = np.load(tmp_path / "X.npy", mmap_mode="r")

    tracemalloc.start()
    model = sl.LogisticRegression(C).fit(X_mapped, y)
    predictions = model.predict(X_mapped)
    max_allocated_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    # For C=inf, the separation test copies a sample of bounded size.
    assert max_allocated_bytes < X_mapped.nbytes / (10 if C == 1 else 3)
    assert (predictions == model.predict(np.array(X_mapped))).all()


@pytest.mark.parametrize("keyword", ["weights", "allow_dask"])
@pytest.mark.parametrize("function", [sl.regularization_path, sl.sqr, sl.group_sparse_path])
def test_error_names_unknown_keyword(function, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        function(X, Y, 2, **{keyword: True})


@pytest.mark.parametrize("dtype", [float, np.float32, np.uint8, bool])
@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_matrix])
def test_duplicate_sparse_entries_are_summed(container, dtype):
    rng = np.random.default_rng(0)
    tokens = rng.geometric(0.1, (150, 15)).clip(max=150) - 1
    X = container((np.ones(tokens.size, dtype), tokens.ravel(), 15 * np.arange(151)), (150, 150))
    counts = X.toarray().astype(float)
    y = (counts[:, :3] + rng.gumbel(size=(150, 3))).argmax(axis=1)

    model = sl.LogisticRegression().fit(X, y)

    assert reference.Objective(counts, y).compute_gap(model) < 1e-6
    assert_allclose(model.predict_proba(X), model.predict_proba(counts))
    assert X.nnz == tokens.size


@pytest.mark.parametrize("unit", ["M8[ns]", "m8[ns]", "M8[s]", "m8[s]"])
@pytest.mark.parametrize("convert", [np.asarray, pd.Series])
def test_temporal_labels_work_as_class_weight_keys_and_reference(unit, convert):
    times = convert((np.arange(3) * 10**9).astype(unit))
    codes = np.arange(len(X)) % 3
    labels = convert(np.asarray(times)[codes])

    weighted_model = sl.LogisticRegression(class_weight={times[1]: 3}).fit(X, labels)
    expected = sl.LogisticRegression().fit(X, codes, np.where(codes == 1, 3, 1))
    assert_allclose(weighted_model.coef_, expected.coef_, atol=1e-8)

    table = sl.infer(sl.LogisticRegression(np.inf).fit(X, labels), X, labels, reference=times[1])
    assert_array_equal(table.classes, np.asarray(times)[[0, 2]])
    assert table.reference == times[1]
