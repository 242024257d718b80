"""The cost of predicting one row does not grow with the size of the model."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from timing import measure_max_allocated_bytes

import softlogit as sl

LEVEL_COUNT = 20_000
LEVELS = [f"level_{index:05}" for index in range(LEVEL_COUNT)]


def measure_second_call_bytes(function):
    """Return the peak allocation of a second call of `function`, in bytes.

    The peak increases if the call builds a list of all levels.
    """
    function()
    return measure_max_allocated_bytes(function)


@pytest.fixture(scope="module")
def model():
    y = np.random.default_rng(0).integers(3, size=2 * LEVEL_COUNT)
    return sl.LogisticRegression().fit(pd.DataFrame({"factor": LEVELS * 2}), y)


ROW_MAKERS = {
    "text": lambda: pd.DataFrame({"factor": LEVELS[-2:-1]}),
    "category": lambda: pd.DataFrame({"factor": pd.Categorical(LEVELS)})[-2:-1],
    "dictionary": lambda: pa.table({"factor": pa.array(LEVELS).dictionary_encode()})[-2:-1],
    "polars": lambda: pl.DataFrame({"factor": pl.Series(LEVELS, dtype=pl.Categorical)})[-2:-1],
}


@pytest.mark.parametrize("kind", ROW_MAKERS)
def test_one_row_does_not_list_all_levels(model, kind):
    row = ROW_MAKERS[kind]()
    assert model.decision_function(row)[0] == pytest.approx(model.coef_[:, -2] + model.intercept_)
    assert measure_second_call_bytes(lambda: model.predict(row)) < 4 * LEVEL_COUNT


def test_unseen_level_does_not_list_all_levels(model):
    row = pd.DataFrame({"factor": ["unseen"]})
    assert model.decision_function(row)[0] == pytest.approx(model.intercept_)
    assert measure_second_call_bytes(lambda: model.predict(row)) < 4 * LEVEL_COUNT


def test_export_does_not_copy_coefficients_for_sparse_row(model):
    X = sparse.random_array((60, LEVEL_COUNT), density=0.001, format="csr", rng=0)
    exported_model = sl.LogisticRegression().fit(X, np.arange(60) % 3).to_sklearn()
    assert measure_second_call_bytes(lambda: exported_model.predict_proba(X[:1])) < 4 * LEVEL_COUNT
    assert model.to_sklearn()[-1].coef_.flags.f_contiguous
