"""A column of equal-length vectors gives the same results as a matrix of their entries."""

import pickle
import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import softlogit as sl

X, Y = reference.make_dataset(240, 5, 3)
X = X.astype(np.float16).astype(np.float32)
VECTORS = X[:, 1:].copy()
AREAS = np.array(list("abc"))[np.random.default_rng(0).integers(3, size=240)]
FRAME = pd.DataFrame({"age": X[:, 0], "vector": list(VECTORS), "area": AREAS})
ENTRY_NAMES = [f"vector[{entry}]" for entry in range(4)]
FLAT_FRAME = pd.DataFrame(X, columns=["age", *ENTRY_NAMES]).assign(area=AREAS)
LIBRARIES = {
    "pandas": lambda frame: frame,
    "pandas_arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": pa.table,
}


def to_fixed_size_list(matrix):
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


def make_sliced_chunks(matrix, arrow_type):
    """Return three chunks, one empty, that start at nonzero offsets of a longer array."""
    array = pa.array([None, *matrix.tolist(), None], arrow_type)
    return pa.chunked_array([array[1:100], array[:0], array[100:-1]])


ARROW_COLUMNS = {
    "fixed_size": to_fixed_size_list,
    "float16": lambda matrix: to_fixed_size_list(matrix.astype(np.float16)),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray,
    "sliced_list": lambda matrix: make_sliced_chunks(matrix, pa.list_(pa.float32())),
    "sliced_fixed_size": lambda matrix: make_sliced_chunks(matrix, pa.list_(pa.float64(), 4)),
    "large_list": lambda matrix: pa.array(matrix.tolist(), pa.large_list(pa.float32())),
    "list_view": lambda matrix: pa.array(matrix.tolist(), pa.list_view(pa.float32())),
}
FRAMES = {
    **{
        f"arrow_{name}": lambda matrix, convert=convert: pa.table({"vector": convert(matrix)})
        for name, convert in ARROW_COLUMNS.items()
    },
    "pandas_arrays": lambda matrix: pd.DataFrame({"vector": list(matrix)}),
    "pandas_lists": lambda matrix: pd.DataFrame({"vector": matrix.tolist()}),
    "pandas_arrow": lambda matrix: pd.DataFrame(
        {"vector": pd.arrays.ArrowExtensionArray(to_fixed_size_list(matrix))}
    ),
    "polars_array": lambda matrix: pl.DataFrame({"vector": matrix}),
    "polars_float16": lambda matrix: pl.DataFrame({"vector": matrix.astype(np.float16)}),
    "polars_sliced_list": lambda matrix: pl.DataFrame({"vector": [[0.0], *matrix.tolist()]})[1:],
    "polars_chunks": lambda matrix: pl.concat(
        [pl.DataFrame({"vector": block}) for block in np.split(matrix, [100])], rechunk=False
    ),
}


@pytest.mark.parametrize("container", FRAMES)
def test_frame_and_series_match_matrix(container):
    frame = FRAMES[container](VECTORS)
    expected = sl.LogisticRegression().fit(VECTORS, Y)

    for features in (frame["vector"], frame):
        model = sl.LogisticRegression().fit(features, Y)
        assert_allclose(model.coef_, expected.coef_, atol=1e-5)
        assert_allclose(model.predict_proba(features), expected.predict_proba(VECTORS), atol=1e-5)

    assert (model.n_features_in_, model.feature_names_in_.tolist()) == (1, ["vector"])
    assert model.coef_names_.tolist() == ENTRY_NAMES
    assert_allclose(model.to_sklearn().predict_proba(frame), model.predict_proba(frame), atol=1e-6)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("n_levels", [3, 40], ids=["dense", "sparse"])
def test_mixed_frame_matches_flat_frame(library, n_levels):
    areas = [f"area_{row % n_levels}" for row in range(240)]
    frame, flat_frame = LIBRARIES[library](FRAME.assign(area=areas)), FLAT_FRAME.assign(area=areas)
    expected = sl.LogisticRegression(tol=1e-10).fit(flat_frame, Y)

    model = pickle.loads(pickle.dumps(sl.LogisticRegression(tol=1e-10).fit(frame, Y)))

    assert_array_equal(model.coef_names_, expected.coef_names_)
    assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    for predictor in (model, model.to_sklearn()):
        assert_allclose(
            predictor.predict_proba(frame), expected.predict_proba(flat_frame), atol=1e-5
        )


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, bfloat16])
@pytest.mark.parametrize("age_dtype", [np.float16, np.int32, pd.SparseDtype(float, 0)])
def test_mixed_dtypes_keep_their_exact_values(dtype, age_dtype):
    vectors = (VECTORS > 0).astype(dtype)
    ages = np.arange(240) * (1 if age_dtype == np.float16 else 1_000_001)
    frame = pd.DataFrame({"a": list(vectors), "age": ages, "b": list(vectors[:, :2])})
    model = sl.LogisticRegression().fit(frame := frame.astype({"age": age_dtype}), Y)
    matrix = np.c_[vectors.astype(float), ages, vectors[:, :2].astype(float)]
    assert_allclose(model.decision_function(frame), matrix @ model.coef_.T + model.intercept_)


@pytest.mark.parametrize(
    "model",
    [
        sl.LogisticRegression(np.inf),
        sl.LogisticRegression(l1_ratio=1, standardize=True),
        sl.LogisticRegressionCV([0.1, 1.0], cv=2, scoring="accuracy", random_state=0),
        sl.FirthLogisticRegression(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_estimator_matches_flat_frame(model):
    expected = clone(model).fit(FLAT_FRAME, Y)
    assert_allclose(clone(model).fit(pa.table(FRAME), Y).coef_, expected.coef_, atol=1e-4)


def test_options_refer_to_the_entire_column():
    dropped = sl.LogisticRegression(penalty_factor={"vector": np.inf}).fit(FRAME, Y)
    assert (dropped.coef_norms_ > 0).tolist() == [True, False, True]

    selector = sl.GroupSparseLogisticRegression(1).fit(FRAME, Y)
    assert selector.coef_.any(axis=0).tolist() == [False, *[True] * 4, *[False] * 3]
    assert selector.transform(FRAME).columns.tolist() == ["vector"]

    bounds = {"vector": 0, "vector[1]": 2}
    bounded = sl.LogisticRegression(lower_bounds=bounds).fit(FRAME, Y == 0)
    assert (bounded.coef_[0, 1:5] >= [0, 2, 0, 0]).all()


def test_inference_matches_flat_frame():
    table, expected = (
        sl.infer(sl.LogisticRegression(np.inf).fit(frame, Y), frame, Y)
        for frame in (FRAME, FLAT_FRAME)
    )
    assert_allclose(table.se, expected.se, rtol=1e-5)
    assert_allclose(table.marginal_effects().coef, expected.marginal_effects().coef, atol=1e-6)
    assert_allclose(table.predict(FRAME).se, expected.predict(FLAT_FRAME).se, rtol=1e-5)
    with pytest.raises(ValueError, match=r"at\['vector'\] must have 4 entries"):
        table.margins(at={"vector": 1.0})


@pytest.mark.parametrize(
    "read",
    [
        pq.read_table,
        pl.read_parquet,
        pd.read_parquet,
        lambda path: dd.read_parquet(path, split_row_groups=True),
        lambda path: dd.read_parquet(path, split_row_groups=True, dtype_backend="pyarrow"),
    ],
)
def test_parquet_round_trip(read, tmp_path):
    table = pa.table({"age": X[:, 0], "vector": to_fixed_size_list(VECTORS), "area": AREAS, "y": Y})
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=120)
    expected = sl.LogisticRegression(tol=1e-10).fit(FLAT_FRAME, Y)
    data = read(tmp_path / "data.parquet")
    features = data.drop("y") if isinstance(data, pa.Table) else data[["age", "vector", "area"]]

    model = sl.LogisticRegression(tol=1e-10).fit(features, data["y"])

    assert_allclose(model.coef_, expected.coef_, atol=1e-4)
    assert_array_equal(np.asarray(model.predict(features)), model.predict(FRAME))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "'vector' .* a missing value in row 7"),
        ([1.0, 2.0], "'vector' .* length 4 in row 0 and length 2 in row 7"),
        ([1.0, None, 1.0, 1.0], "NaN, in column 'vector'"),
        ([1.0, 1.0, 1.0, np.inf], "infinity, in column 'vector'"),
    ],
)
def test_invalid_row_raises_error_that_names_column(library, value, message):
    vectors = VECTORS.tolist()
    vectors[7] = value
    for names in (["vector"], ["age", "vector", "area"]):
        model = sl.LogisticRegression().fit(FRAME[names], Y)
        frame = LIBRARIES[library](FRAME[names].assign(vector=vectors))
        for call in (model.predict, lambda X: sl.LogisticRegression().fit(X, Y)):
            with pytest.raises(ValueError, match=message):
                call(frame)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("value", [["a"] * 4, [[1.0]] * 4, [1.0] * 3, 1.0, "text"])
def test_column_of_other_type_or_length_raises_at_prediction(library, value):
    model = sl.LogisticRegression().fit(FRAME, Y)
    with pytest.raises(ValueError, match=r"Column 'vector' of X .* all of length 4; got"):
        model.predict(LIBRARIES[library](FRAME.assign(vector=[value] * 240)))


@pytest.mark.parametrize("value", [[], np.array(1.0), np.ma.masked_equal([1, 2], 2), [1j]])
def test_invalid_pandas_objects_raise(value):
    with pytest.raises(ValueError, match="Column 'vector' of X must hold a vector of numbers"):
        sl.LogisticRegression().fit(FRAME.assign(vector=[value] * 240), Y)


def test_function_without_encoding_takes_only_the_series():
    with pytest.raises(ValueError, match="column 'vector' holds vectors"):
        sl.CrossEntropy(FRAME, Y)
    W = np.ones((3, 1)) * np.eye(3, 4)
    assert sl.CrossEntropy(FRAME["vector"], Y).value(W) == sl.CrossEntropy(VECTORS, Y).value(W)


@pytest.mark.parametrize("container", ["arrow_fixed_size", "polars_array"])
def test_single_column_is_not_copied(container):
    matrix = np.tile(VECTORS, (50, 32))
    frame = FRAMES[container](matrix)
    model = sl.LogisticRegression().fit(frame[:240], Y)
    tracemalloc.start()
    model.predict(frame)
    max_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max_bytes < matrix.nbytes / 4


def test_pandas_column_of_tensors_with_a_permutation():
    vectors, labels = np.random.default_rng(0).normal(size=(30, 3)), np.arange(30) % 3
    table = pa.table({"embedding": pa.FixedShapeTensorArray.from_numpy_ndarray(vectors)})
    model = sl.LogisticRegression().fit(table.to_pandas(types_mapper=pd.ArrowDtype), labels)
    assert_allclose(model.coef_, sl.LogisticRegression().fit(vectors, labels).coef_)


def test_error_for_a_vector_column_in_a_formula_names_the_vectors():
    frame = pd.DataFrame({"embedding": list(np.eye(6)), "topic": [0, 1] * 3})
    with pytest.raises(ValueError, match=r"'embedding' .* got vectors"):
        sl.multinom("topic ~ embedding", frame)
