"""Test best-subset selection on Dask data."""

import dask.array as da
import numpy as np
import pytest
import reference
from dask_cluster import interrupt_in_round, kill_worker_in_round, to_uneven_chunks
from dask_layouts import LAYOUTS, make_layout
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold

import softlogit as sl

pytestmark = pytest.mark.filterwarnings("ignore:.*sizes")
RNG = np.random.default_rng(0)
X, Y = reference.make_dataset(300, 4, signal=2.0)
X_DASK = da.from_array(X, (200, 4))
COUNTS = RNG.multinomial(4, 0.6 * np.eye(3)[Y] + 0.4 / 3)
SAMPLING_WEIGHTS = RNG.exponential(size=300) * (RNG.random(300) < 0.9)
INTEGER_WEIGHTS = RNG.integers(4, size=300)


def assert_same_result(actual, expected):
    assert actual.status == expected.status == "converged"
    assert_array_equal(actual.support, expected.support)
    assert_allclose(actual.objective, expected.objective, rtol=1e-6)
    assert_allclose(actual.rows, expected.rows, atol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_selection_matches_memory_on_a_cluster(client, layout):
    X, X_dask, y = make_layout(layout)
    actual, expected = (sl.GroupSparseLogisticRegression(1).fit(data, y) for data in (X_dask, X))
    assert_same_result(actual.result_, expected.result_)
    assert_array_equal(actual.support_, expected.support_)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_size_path_matches_memory(local_shards, layout):
    X, X_dask, y = make_layout(layout)
    actual, expected = (sl.group_sparse_path(data, y, [0, 2, 5]) for data in (X_dask, X))
    for results in zip(actual.results, expected.results, strict=True):
        assert_same_result(*results)


@pytest.mark.parametrize(
    "options",
    [
        {"W0": np.eye(3, 4), "keep": [3]},
        {"feature_groups": [0, 0, 1, 2], "fit_intercept": False},
        {"C": np.inf, "standardize": True},
        {"sample_weight": INTEGER_WEIGHTS, "offset": RNG.standard_normal((300, 3))},
    ],
)
def test_sqr_takes_the_same_steps_as_in_memory(local_shards, options):
    actual, expected = (sl.sqr(data, Y, 1, **options) for data in (X_DASK, X))
    assert_same_result(actual, expected)
    assert_allclose(actual.history.objective[:3], expected.history.objective[:3], rtol=1e-9)
    assert_allclose(actual.tau, expected.tau, rtol=1e-4)


def test_screened_swap_search_matches_memory(local_shards):
    X, y = reference.make_dataset(400, 60, 2, signal=3.0)
    X = (X + X[:, :1]).astype(np.float32)
    actual, expected = (
        sl.GroupSparseLogisticRegression(3).fit(data, y).result_
        for data in (da.from_array(X, (250, 60)), X)
    )
    assert_same_result(actual, expected)
    assert actual.objective < sl.sqr(X, y, 3, standardize=True).objective - 0.1
    assert_allclose(actual.n_passes, expected.n_passes, rtol=0.2)


@pytest.mark.parametrize(
    ("y", "sample_weight", "options"),
    [
        (Y, None, {"criterion": "ebic"}),
        (Y, None, {"class_weight": "balanced"}),
        (Y, INTEGER_WEIGHTS, {"weight_type": "frequency"}),
        (Y, SAMPLING_WEIGHTS, {"class_weight": {0: 0, 1: 3}}),
        (COUNTS, SAMPLING_WEIGHTS, {"class_weight": "balanced", "targets": "counts"}),
        (COUNTS / 4, np.full(300, 4), {}),
    ],
)
def test_information_criteria_match_memory(local_shards, y, sample_weight, options):
    model = sl.GroupSparseLogisticRegressionCV([0, 4], **{"criterion": "bic", **options})
    expected_scores = model.fit(X, y, sample_weight).scores_
    expected_result = model.result_

    model.fit(X_DASK, y, sample_weight)

    assert_allclose(model.scores_, expected_scores, rtol=1e-6)
    assert_same_result(model.result_, expected_result)


def test_ambiguous_weights_and_splitters_are_rejected(local_shards):
    with pytest.raises(ValueError, match=r"weight_type is required.*maximum 3"):
        sl.GroupSparseLogisticRegressionCV(criterion="bic").fit(X_DASK, Y, INTEGER_WEIGHTS)
    with pytest.raises(ValueError, match="cv must be None or a number of folds"):
        sl.GroupSparseLogisticRegressionCV(cv=KFold()).fit(X_DASK, Y)


def test_cross_validation_matches_memory(client):
    groups = np.arange(300) % 2
    actual, expected = (
        sl.GroupSparseLogisticRegressionCV([0, 1], cv=2).fit(data, Y, groups=groups)
        for data in (to_uneven_chunks(X), X)
    )
    assert_same_result(actual.result_, expected.result_)
    assert_allclose(np.sort(actual.scores_, axis=0), np.sort(expected.scores_, axis=0), rtol=1e-5)
    assert_array_equal(actual.selection_frequency_, expected.selection_frequency_)


def test_search_recovers_from_a_killed_worker(client):
    with kill_worker_in_round(client, 7):
        result = sl.sqr(to_uneven_chunks(X), Y, 1)
    assert_same_result(result, sl.sqr(X, Y, 1))


def test_interrupted_search_leaves_no_task(client):
    with interrupt_in_round(client, 7):
        sl.GroupSparseLogisticRegression(2).fit(to_uneven_chunks(X), Y)
