"""Test that feature selectors transform Dask data lazily."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.pipeline import make_pipeline

import softlogit as sl

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.standard_normal((200, 4)), np.arange(200) * 2, list("abcd"))
Y = (3 * FRAME.b - 3 * FRAME.d + RNG.logistic(size=200) > 0).to_numpy()
SELECTORS = [
    lambda: sl.GroupSparseLogisticRegression(2),
    lambda: sl.GroupSparseLogisticRegressionCV([2], criterion="bic"),
]


def forbid_compute():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("X was computed."))


@pytest.mark.parametrize("output_format", ["default", "pandas"])
@pytest.mark.parametrize("make_selector", SELECTORS)
def test_frame_is_transformed_lazily(make_selector, output_format):
    selector = make_selector().set_output(transform=output_format).fit(FRAME, Y)
    with forbid_compute():
        X_selected = selector.transform(dd.from_pandas(FRAME, 3))
        X_restored = selector.inverse_transform(X_selected[["d", "b"]])

    pd.testing.assert_frame_equal(X_selected.compute(), FRAME[["b", "d"]])
    pd.testing.assert_frame_equal(X_restored.compute(), FRAME.assign(a=0, c=0))


@pytest.mark.parametrize("convert_block", [np.asarray, sparse.csr_array, sparse.coo_matrix])
def test_array_is_transformed_lazily(convert_block):
    X = FRAME.to_numpy()
    selector = sl.GroupSparseLogisticRegression(2).fit(X, Y)
    blocks = da.from_array(X, ((0, 120, 80), (4,))).map_blocks(convert_block)
    with forbid_compute():
        X_selected = selector.transform(blocks)
        X_restored = selector.inverse_transform(X_selected)

    assert_array_equal(sparse.csr_array(X_selected.compute()).toarray(), X[:, [1, 3]])
    assert_array_equal(sparse.csr_array(X_restored.compute()).toarray(), X * [0, 1, 0, 1])


def test_set_output_converts_an_array_to_a_dask_frame():
    X = FRAME.to_numpy()
    selector = sl.GroupSparseLogisticRegression(2).set_output(transform="pandas").fit(X, Y)
    with forbid_compute():
        X_selected = selector.transform(da.from_array(X, (70, 3)))
    pd.testing.assert_frame_equal(
        X_selected.compute(), pd.DataFrame(X[:, [1, 3]], None, ["x1", "x3"])
    )


@pytest.mark.parametrize("has_categorical", [False, True])
@pytest.mark.parametrize("output_format", ["default", "pandas"])
def test_pipeline_predicts_lazily(output_format, has_categorical):
    X = FRAME.assign(b=np.where(FRAME.b > 0, "high", "low")) if has_categorical else FRAME
    pipeline = make_pipeline(sl.GroupSparseLogisticRegression(2), sl.LogisticRegression())
    pipeline.set_output(transform=output_format).fit(X, Y)
    with forbid_compute():
        predictions = pipeline.predict(dd.from_pandas(X, 3))

    expected = pd.Series(pipeline.predict(X), X.index, name="prediction")
    pd.testing.assert_series_equal(predictions.compute(), expected)
    assert pipeline.score(dd.from_pandas(X, 3), Y) == np.mean(expected == Y)


def test_invalid_dask_input_is_rejected():
    selector = sl.GroupSparseLogisticRegression(2).fit(FRAME, Y)
    X = dd.from_pandas(FRAME, 3)
    with pytest.raises(ValueError, match="feature names"):
        selector.transform(X[["a", "b", "c"]])
    with pytest.raises(ValueError, match="each of the 2 selected features"):
        selector.inverse_transform(X)
    with pytest.raises(ValueError, match="got 'polars'"):
        selector.set_output(transform="polars").transform(X)
