"""Test `infer` on Dask data against `infer` in memory."""

import copy
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import reference
from dask_cluster import interrupt_in_round, kill_worker_in_round, to_uneven_chunks
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import softlogit as sl
from softlogit import limits
from softlogit.inference import sharded_sample, unit_moments
from softlogit.inputs.distributed import group_table

N_ROWS = 300
ROWS = np.arange(N_ROWS)
# The first 200 rows form contiguous clusters, and the others are in clusters that span chunks.
CLUSTERS = np.where(ROWS < 200, ROWS // 7, 100 + ROWS % 13)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 3, N_ROWS) * (ROWS > 9)
DESIGNS = {
    "model": {},
    "frequency HC1": {
        "sample_weight": WEIGHTS.round(),
        "weight_type": "frequency",
        "cov_type": "HC1",
    },
    "cluster": {"clusters": CLUSTERS.astype(str)},
    "sampling weights": {"sample_weight": WEIGHTS},
    "strata": {"sample_weight": WEIGHTS, "strata": np.where(ROWS < 5, -1, ROWS % 3)},
    "clusters in strata": {
        "sample_weight": WEIGHTS,
        "clusters": CLUSTERS % 20,
        "strata": ROWS // 110,
        "df_method": "residual",
    },
}


pytestmark = pytest.mark.usefixtures("synchronous_scheduler")


def make_sorted_dataset(n_classes=3):
    """Return two numeric columns, two exclusive indicators and a third, sorted by class."""
    X, y = reference.make_dataset(N_ROWS, 4, n_classes)
    X = np.c_[X[:, 0] * 100 + 5000, X[:, 1], X[:, 2] < -0.5, X[:, 2] > 0.5, X[:, 3] > 0]
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


def infer_on_dask_and_in_memory(X, y, X_dask=None, sample_weight=None, offset=None, **options):
    model = sl.LogisticRegression(np.inf).fit(X, y, sample_weight, offset)
    X_dask = to_uneven_chunks(X) if X_dask is None else X_dask
    return [
        sl.infer(model, data, y, sample_weight, offset=offset, **options) for data in (X_dask, X)
    ]


def assert_same_estimates(actual, expected):
    assert_array_equal(actual.terms, expected.terms)
    assert_array_equal(actual.status, expected.status)
    assert_allclose(actual.coef, expected.coef, rtol=1e-6, atol=1e-9)
    assert_allclose(actual.se, expected.se, rtol=1e-6)
    assert_allclose(actual.df, expected.df, rtol=1e-5)


def assert_same_tables(actual, expected):
    assert_same_estimates(actual, expected)
    assert_allclose(actual.cov, expected.cov, rtol=1e-5, atol=1e-12)
    assert str(actual.summary()) == str(expected.summary())
    for name in ("n_observations", "loglik", "null_loglik", "deviance", "dispersion"):
        assert_allclose(getattr(actual, name), getattr(expected, name))
    assert_same_estimates(actual.marginal_effects(), expected.marginal_effects())


@pytest.mark.parametrize("design", DESIGNS)
def test_covariance_matches_the_table_in_memory(design):
    actual, expected = infer_on_dask_and_in_memory(*make_sorted_dataset(), **DESIGNS[design])
    assert_same_tables(actual, expected)
    assert_allclose(actual.wald_test([1, 2]).pvalue, expected.wald_test([1, 2]).pvalue, rtol=1e-5)
    assert_same_estimates(*(table.contrast({"x2": 1, "x3": -1}) for table in (actual, expected)))


def test_shared_groups_are_summed_in_batches(monkeypatch):
    monkeypatch.setattr(sharded_sample, "MAX_TOTALS_PER_ROUND", 150)
    monkeypatch.setattr(group_table, "MAX_TABLE_ENTRIES", 30)
    monkeypatch.setattr(unit_moments, "MIN_ROWS_FOR_GRAM_KERNEL", 5)
    monkeypatch.setattr(limits, "MAX_BLOCK_ENTRIES", 200)
    X, y = make_sorted_dataset(2)
    options = {"clusters": CLUSTERS, "strata": CLUSTERS % 5}
    assert_same_tables(*infer_on_dask_and_in_memory(X, y, da.from_array(X, (130, -1)), **options))


def test_sparse_chunks_with_aliased_columns_and_a_rare_class():
    X, y = reference.make_dataset(N_ROWS, 2, 2)
    is_rare = np.isin(CLUSTERS, [3, 101]) & (ROWS % 2 == 0)
    X = X * (abs(X) > 1.3)
    X = sparse.csr_array(np.c_[X, X.sum(axis=1), np.zeros(N_ROWS)])
    actual, expected = infer_on_dask_and_in_memory(X, np.where(is_rare, 2, y), clusters=CLUSTERS)
    assert "aliased" in actual.status
    assert_same_tables(actual, expected)


@pytest.mark.parametrize("kind", ["counts", "trials", "soft labels"])
def test_matrix_targets_match_the_table_in_memory(kind):
    X = make_sorted_dataset()[0][:, :2]
    counts = np.random.default_rng(0).poisson(2, (N_ROWS, 3)) + np.eye(3)[ROWS % 3]
    counts[:100] = np.eye(3)[ROWS[:100] % 3]
    totals = counts.sum(axis=1)
    y = counts if kind == "counts" else counts / totals[:, None]
    actual, expected = infer_on_dask_and_in_memory(
        X, y, sample_weight=totals if kind == "trials" else None
    )
    assert (actual.cov_type, actual.weight_type) == (expected.cov_type, expected.weight_type)
    assert_same_tables(actual, expected)


def test_offset_that_equals_a_column_changes_with_it():
    X, y = make_sorted_dataset(2)
    assert_same_tables(*infer_on_dask_and_in_memory(X, y, offset=X[:, 1], clusters=CLUSTERS))


def test_frame_with_factors_and_clusters_on_a_cluster(client):
    X, y = make_sorted_dataset()
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "customer": [f"c{c}" for c in CLUSTERS]})
    table["area"] = np.array(["north", "south", "west"])[(X[:, 2] + 2 * X[:, 3]).astype(int)]
    table["y"] = pd.Categorical.from_codes(y, ["z", "x", "y"])
    features = ["a", "b", "area"]
    model = sl.LogisticRegression(np.inf).fit(table[features], table["y"])
    actual, expected = (
        sl.infer(model, data[features], data["y"], clusters=data["customer"])
        for data in (dd.from_pandas(table, 3), table)
    )
    assert actual.reference == "z"
    assert_same_tables(actual, expected)
    margins = [result.margins({"area": ["north", "west"]}) for result in (actual, expected)]
    assert_same_estimates(*margins)
    assert_allclose(margins[0].cov, margins[1].cov, atol=1e-10)
    pd.testing.assert_frame_equal(actual.anova(), expected.anova())
    assert_same_estimates(copy.deepcopy(actual).margins(), expected.margins())
    assert_same_estimates(pickle.loads(pickle.dumps(actual)), expected)


def test_inference_recovers_from_a_killed_worker_and_stops_at_an_interrupt(client):
    X, y = make_sorted_dataset()
    X_dask = da.from_array(X, (75, -1))
    with interrupt_in_round(client, 6):
        infer_on_dask_and_in_memory(X, y, X_dask, clusters=CLUSTERS)
    with kill_worker_in_round(client, 6):
        assert_same_tables(*infer_on_dask_and_in_memory(X, y, X_dask, clusters=CLUSTERS))


def test_unsupported_calls_and_invalid_designs_raise(monkeypatch):
    X, y = make_sorted_dataset()
    X_dask = da.from_array(X, (150, -1))
    model = sl.LogisticRegression(np.inf).fit(X, y)
    table = sl.infer(model, X_dask, y)
    monkeypatch.setattr(sharded_sample, "MAX_TOTALS_PER_ROUND", 1)
    monkeypatch.setattr(sharded_sample, "MAX_ROUNDS_PER_SUM", 10)
    X_with_square = np.c_[X[:, 1], X[:, 1] ** 2]
    call_by_message = {
        "method='profile' does not support": lambda: table.conf_int(method="profile"),
        "anova with cov_type='model' does not": table.anova,
        "lr_test does not support": lambda: table.lr_test(table),
        "argument by does not support": lambda: table.margins(by="x2"),
        "store_data must be False": lambda: sl.infer(model, X_dask, y, store_data=True),
        "Dask data for a Firth": lambda: sl.infer(
            sl.FirthLogisticRegression().fit(X, y), X_dask, y
        ),
        "the model's training data": lambda: sl.infer(model, X_dask[1:], y[1:]),
        "at least 2 labels": lambda: sl.infer(model, X_dask, y, clusters=np.zeros(N_ROWS)),
        "got 1 in strata": lambda: sl.infer(model, X_dask, y, strata=ROWS.clip(max=1)),
        "got 11. Put the rows": lambda: sl.infer(model, X_dask, y, clusters=ROWS % 11),
        "power, product": lambda: infer_on_dask_and_in_memory(X_with_square, y)[
            0
        ].marginal_effects(),
    }
    for message, call in call_by_message.items():
        with pytest.raises(ValueError, match=message):
            call()
