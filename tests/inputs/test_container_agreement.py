"""One random table gives the same predictions from every container and in every order.

Set SOFTLOGIT_TEST_TABLE_COUNT to try more tables.
"""

import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import metrics
from sklearn.base import clone
from sklearn.model_selection import PredefinedSplit

import softlogit as sl

TABLE_COUNT = int(os.environ.get("SOFTLOGIT_TEST_TABLE_COUNT", "2"))
ROW_COUNT = 180
FOLDS = PredefinedSplit(np.arange(ROW_COUNT) % 3)
ESTIMATORS = {
    "ridge": sl.LogisticRegression(tol=1e-12),
    "lasso": sl.LogisticRegression(l1_ratio=0.5, tol=1e-12),
    "cross_validation": sl.LogisticRegressionCV([0.1, 1.0], cv=FOLDS, tol=1e-12),
    "firth": sl.FirthLogisticRegression(tol=1e-12),
    "selection": sl.GroupSparseLogisticRegression(2, tol=1e-12),
    "size_selection": sl.GroupSparseLogisticRegressionCV(2, cv=FOLDS, tol=1e-12),
}
FACTOR_COLUMNS = ["area", "plan"]


def make_table(rng, class_count):
    """Return a frame of numbers and text, and labels that depend on `age` and `area`."""
    frame = pd.DataFrame(
        {
            "age": rng.normal(size=ROW_COUNT),
            "visits": rng.poisson(1, ROW_COUNT),
            "is_member": rng.random(ROW_COUNT) < 0.4,
            "area": rng.choice(["town", "city", "rural"], ROW_COUNT),
            "plan": rng.choice(["gold", "basic", "plus", "free"][: rng.integers(2, 5)], ROW_COUNT),
        }
    )
    signal = np.outer(frame.age + 1.5 * (frame.area == "city"), np.linspace(-1, 1, class_count))
    codes = (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
    return frame, rng.permutation(["yes", "no", "maybe", "never"])[codes]


def shuffle_categories(frame, rng):
    dtypes = {
        name: pd.CategoricalDtype(rng.permutation(frame[name].unique())) for name in FACTOR_COLUMNS
    }
    return frame.astype(dtypes)


def generate_frames(frame, rng):
    """Yield the frame in each library, as text and as categories in a random order."""
    for convert in (pd.DataFrame, pl.from_pandas, pa.table):
        yield convert(frame)
        yield convert(shuffle_categories(frame, rng))


def generate_matrices(frame, rng):
    """Yield the one-hot matrix of `frame` in each layout, with its columns shuffled.

    Each matrix is paired with the name of the source column in `frame` of each of its columns.
    """
    one_hot = pd.get_dummies(frame, prefix_sep="=", dtype=float)
    for convert in (np.ascontiguousarray, np.asfortranarray, sparse.csr_array, sparse.csc_matrix):
        names = rng.permutation(one_hot.columns)
        yield convert(one_hot[names].to_numpy(float)), [name.split("=")[0] for name in names]


def assert_agreement(model, X, labels, expected):
    exported_model = model.to_sklearn()
    assert_array_equal(model.classes_, np.unique(labels))
    assert_allclose(model.predict_proba(X), expected, atol=1e-4)
    # scikit-learn's ColumnTransformer cannot pass the columns of a pyarrow table through.
    X = X.to_pandas() if isinstance(X, pa.Table) else X
    assert_allclose(exported_model.predict_proba(X), model.predict_proba(X), atol=1e-12)
    assert_array_equal(exported_model.predict(X), model.predict(X))


@pytest.mark.filterwarnings("ignore:y is a 0/1 frame")
@pytest.mark.parametrize("seed", range(TABLE_COUNT))
@pytest.mark.parametrize("name", ESTIMATORS)
def test_containers_in_memory_agree(name, seed):
    rng = np.random.default_rng(seed)
    estimator = ESTIMATORS[name]
    frame, labels = make_table(rng, 2 + seed % 3)
    expected = clone(estimator).fit(frame, labels).predict_proba(frame)
    one_hot_y = pd.get_dummies(labels)
    targets = [labels, pd.Categorical(labels, rng.permutation(np.unique(labels))), pa.array(labels)]
    targets += [pl.Series(labels), one_hot_y[one_hot_y.columns[::-1]]]

    reordered_frame = frame[rng.permutation(frame.columns)]
    for index, X in enumerate(generate_frames(reordered_frame, rng)):
        model = clone(estimator).fit(X, targets[(index + seed) % len(targets)])
        assert_agreement(model, X, labels, expected)
    for X in generate_frames(reordered_frame, rng):
        assert_allclose(model.predict_proba(X), expected, atol=1e-4)
    for X, sources in generate_matrices(frame, rng):
        model = clone(estimator)
        if "feature_groups" in model.get_params():
            model.set_params(feature_groups=sources)
        assert_agreement(model.fit(X, labels), X, labels, expected)


@pytest.mark.filterwarnings("ignore:y is a 0/1 frame")
@pytest.mark.parametrize("seed", range(TABLE_COUNT))
@pytest.mark.parametrize("name", ESTIMATORS)
def test_sklearn_scorers_agree(name, seed):
    rng = np.random.default_rng(seed)
    frame, labels = make_table(rng, 2 + seed % 3)
    one_hot = pd.get_dummies(labels)
    model = clone(ESTIMATORS[name]).fit(frame, one_hot[one_hot.columns[::-1]])
    probabilities = clone(ESTIMATORS[name]).fit(frame, labels).predict_proba(frame)
    expected_scores = {
        "accuracy": model.score(frame, labels),
        "neg_log_loss": sl.neg_log_loss_scorer(model, frame, labels),
        "roc_auc_ovr": metrics.roc_auc_score(one_hot, probabilities),
    }
    for scoring, expected in expected_scores.items():
        for scored_model in (model, model.to_sklearn()):
            actual = metrics.get_scorer(scoring)(scored_model, frame, labels)
            assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", range(TABLE_COUNT))
def test_dask_partitions_in_any_order_agree(seed):
    rng = np.random.default_rng(seed)
    frame, labels = make_table(rng, 2 + seed % 3)
    expected = clone(ESTIMATORS["ridge"]).fit(frame, labels).predict_proba(frame)
    # Sorting by a factor gives each partition different levels.
    row_blocks = np.array_split(np.argsort(frame.area.to_numpy()), 3)
    row_blocks = [row_blocks[index] for index in rng.permutation(3)]
    rows = np.concatenate(row_blocks)
    names = rng.permutation(frame.columns).tolist()
    partitions = [
        shuffle_categories(frame.assign(y=labels).iloc[row_block], rng) for row_block in row_blocks
    ]
    meta = dd.utils.clear_known_categories(partitions[0][:0])
    categorical_frame = dd.from_delayed(list(map(dask.delayed, partitions)), meta)
    text_frame = dd.from_pandas(frame.assign(y=labels).iloc[rows].reset_index(drop=True), 3)
    matrix = da.from_array(pd.get_dummies(frame).to_numpy(float)[rows], (50, -1))

    with dask.config.set(scheduler="sync"):
        inputs = [
            (categorical_frame[names], categorical_frame.y),
            (matrix, labels[rows]),
            (text_frame[names], text_frame.y),
        ]
        for X, y in inputs:
            model = clone(ESTIMATORS["ridge"]).fit(X, y)
            assert_allclose(np.asarray(model.predict_proba(X).compute()), expected[rows], atol=1e-4)
        for estimator in ESTIMATORS.values():
            model = clone(estimator).fit(frame[names], labels)
            actual = np.asarray(model.predict_proba(categorical_frame[names]).compute())
            assert_allclose(actual, model.predict_proba(frame[names])[rows], atol=1e-12)
