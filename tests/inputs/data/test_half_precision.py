"""float16 and bfloat16 are read in place, and give the results of their float32 values."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import softlogit as sl

X, Y = reference.make_dataset(300, 5, 3)
parametrize_dtype = pytest.mark.parametrize("dtype", [np.float16, bfloat16])


@parametrize_dtype
@pytest.mark.parametrize(
    "model",
    [
        sl.LogisticRegression(),
        sl.LogisticRegression(np.inf),
        sl.LogisticRegression(l1_ratio=1, standardize=True),
        sl.LogisticRegression(penalty_factor=[1, 1, 0, 1, np.inf]),
        sl.LogisticRegressionCV([0.1, 1.0], cv=2),
        sl.FirthLogisticRegression(),
        sl.GroupSparseLogisticRegression(2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_estimator_matches_float32(model, dtype):
    X_half = (X + np.arange(5)).astype(dtype)
    expected = clone(model).fit(X_half.astype(np.float32), Y)

    actual = clone(model).fit(X_half, Y)

    assert_allclose(actual.coef_, expected.coef_, atol=1e-4)
    assert_allclose(actual.predict_proba(X_half), actual.predict_proba(X_half.astype(float)))


@parametrize_dtype
def test_functions_match_float32(dtype):
    def compute_results(X):
        model = sl.LogisticRegression(np.inf).fit(X, Y)
        return [
            sl.infer(model, X, Y).marginal_effects().se,
            sl.regularization_path(X, Y, 3).rows,
            sl.CrossEntropy(X, Y).value_and_gradient(model.coef_)[1],
        ]

    X_half = X.astype(dtype)
    for actual, expected in zip(*map(compute_results, (X_half, X_half.astype("f4"))), strict=True):
        assert_allclose(actual, expected, atol=1e-4)


@parametrize_dtype
def test_memory_map_is_not_copied(dtype, tmp_path):
    X, y = reference.make_dataset(40_000, 128, 3)
    mapped = np.memmap(tmp_path / "X", dtype, "w+", shape=X.shape)
    mapped[:] = X.astype(dtype)

    tracemalloc.start()
    predictions = sl.LogisticRegression(n_threads=2).fit(mapped, y).predict(mapped)
    max_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert max_bytes < mapped.nbytes / 2
    assert np.mean(predictions == y) > 0.4


@pytest.mark.parametrize(
    ("dtype", "convert"),
    [
        (np.float16, pd.DataFrame),
        (bfloat16, pd.DataFrame),
        (np.float16, pl.DataFrame),
        (np.float16, lambda X: pa.table(list(X.T), list("abcde"))),
        (np.float16, lambda X: X.astype(">f2")),
        (float8_e4m3fn, np.asarray),
        (np.float16, lambda X: da.from_array(X, (150, 5))),
        (bfloat16, lambda X: da.from_array(X, (150, 5))),
    ],
)
def test_container_matches_float64(dtype, convert):
    X_small = X.astype(dtype)
    expected = sl.LogisticRegression(tol=1e-10).fit(X_small.astype(float), Y)

    model = sl.LogisticRegression(tol=1e-10).fit(convert(X_small), Y)

    assert_allclose(model.coef_, expected.coef_, atol=1e-4)
    assert_array_equal(model.predict(convert(X_small)), expected.predict(X_small))


@parametrize_dtype
def test_weights_and_soft_targets_match_float64(dtype):
    weights, targets = (1.0 + Y).astype(dtype), (np.eye(3)[Y] / 4 + 0.25).astype(dtype)
    expected = sl.LogisticRegression().fit(X, targets.astype(float), weights.astype(float))
    assert_array_equal(sl.LogisticRegression().fit(X, targets, weights).coef_, expected.coef_)


@parametrize_dtype
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_value_raises(dtype, value, cause):
    X_half = X.astype(dtype)
    model = sl.LogisticRegression().fit(X_half, Y)
    X_half[7, 3] = value
    for call in (model.predict, lambda X: model.fit(X, Y)):
        with pytest.raises(ValueError, match=f"contains {cause}, in column 3"):
            call(X_half)


def test_bfloat16_file_without_its_dtype_raises_with_hint(tmp_path):
    np.save(tmp_path / "X.npy", X.astype(bfloat16))
    with pytest.raises(ValueError, match=r"view\(ml_dtypes.bfloat16\)"):
        sl.LogisticRegression().fit(np.load(tmp_path / "X.npy"), Y)
