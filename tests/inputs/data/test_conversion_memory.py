"""Copies of X for a prediction are subject to the memory limit."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import softlogit as sl
from softlogit.inputs.data import features

pytestmark = pytest.mark.filterwarnings("ignore:X has feature names")

X = np.random.default_rng(0).integers(5, size=(60_000, 40)).astype(float)
FEATURE_NAMES = [f"x{index}" for index in range(40)]
LIMIT_GIB = str(4 / 1024)
COPYING_CONVERTERS = {
    "uint32": lambda X: X.astype(np.uint32),
    "pandas": lambda X: pd.DataFrame(X, columns=FEATURE_NAMES).astype({"x0": int}),
    "polars": lambda X: pl.DataFrame(dict(zip(FEATURE_NAMES, X.T, strict=True))),
    "pyarrow": lambda X: pa.table(list(X.T.copy()), FEATURE_NAMES),
    "list": np.ndarray.tolist,
}


@pytest.fixture(scope="module")
def model():
    return sl.LogisticRegression().fit(X[:200], X[:200, 0] > 2)


@pytest.mark.parametrize("container", COPYING_CONVERTERS)
def test_predict_raises_if_copy_exceeds_limit(model, container, monkeypatch):
    X_converted = COPYING_CONVERTERS[container](X)
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", LIMIT_GIB)

    with pytest.raises(sl.MemoryLimitError):
        model.predict(X_converted)
    assert_array_equal(model.predict(X_converted[:5000]), model.predict(X[:5000]))


@pytest.mark.parametrize("convert", [pd.DataFrame, lambda X: pl.DataFrame(np.asfortranarray(X))])
def test_predict_accepts_large_frame_that_needs_no_copy(model, convert, monkeypatch):
    frame = convert(X)
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", LIMIT_GIB)
    assert_array_equal(model.predict(frame), model.predict(X))


@pytest.mark.parametrize("container", COPYING_CONVERTERS)
def test_one_row_prediction_creates_no_budget(model, container, monkeypatch):
    monkeypatch.delattr(features, "_convert_features_within_limit")
    assert_array_equal(model.predict(COPYING_CONVERTERS[container](X[:1])), model.predict(X[:1]))
