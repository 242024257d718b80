"""Test paths and cross-validation on Dask data against the same calls in memory."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import reference
from dask_cluster import interrupt_in_round, kill_worker_in_round, record_rounds, to_uneven_chunks
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold

import softlogit as sl
from softlogit.inputs.cv.splitters import read_folds
from softlogit.inputs.distributed import group_table
from softlogit.inputs.problem_builder import read_problem

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")


def make_sorted_dataset(n_classes=3):
    X, y = reference.make_dataset(240, 4, n_classes)
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


def make_table():
    X, y = make_sorted_dataset()
    return pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(
        area=np.array(["north", "south", "west"])[np.digitize(X[:, 2], [-0.5, 0.5])],
        y=np.array(["x", "y", "z"])[y],
        customer=[f"c{index % 23}" for index in range(len(y))],
    )


def assert_same_search(actual, expected):
    assert_allclose(actual.Cs_, expected.Cs_)
    assert_allclose(actual.scores_, expected.scores_, atol=1e-4)
    assert pytest.approx(expected.C_) == actual.C_
    assert actual.result_.status == "converged"
    assert actual.result_.objective == pytest.approx(expected.result_.objective, rel=1e-6)


def get_test_folds(X, y, groups=None, sample_weight=None, **options):
    """Return the index of the fold that holds out each row, by the row number in column 0."""
    row_labels = {"groups": groups}
    problem = read_problem(X, y, sample_weight, allow_dask=True, row_labels=row_labels)[1]
    model = sl.LogisticRegressionCV(**options)
    fold_indices = {}
    for index, fold in enumerate(read_folds(model, problem, X, y, sample_weight, row_labels)):
        train, test = (
            problem.take_rows(rows).sum_over_shards(
                lambda shard: shard.design.to_array()[:, 0].tolist()
            )
            for rows in (fold.train, fold.test)
        )
        assert len(set(train + test)) == len(train + test) == len(fold.train) + len(fold.test)
        fold_indices |= dict.fromkeys(test, index)
    return np.array([fold_indices[row] for row in sorted(fold_indices)])


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_ridge_path_matches_in_memory_path(to_matrix):
    X, y = make_sorted_dataset()
    X = to_matrix(X * (X > 0.7))
    actual, expected = (
        sl.regularization_path(data, y, [10, 0.01, 0.3], l1_ratio=0, standardize=True)
        for data in (to_uneven_chunks(X), X)
    )
    assert actual.statuses.tolist() == ["converged"] * 3
    assert_allclose(actual.objectives, expected.objectives, rtol=1e-6)
    assert_allclose(actual.rows, expected.rows, atol=2e-3)


def test_adaptive_search_on_a_frame_with_factors_and_groups(client):
    table = make_table()
    frame, features = dd.from_pandas(table, 3), ["a", "b", "area"]
    actual, expected = (
        sl.LogisticRegressionCV(3, 3).fit(data[features], data["y"], groups=data["customer"])
        for data in (frame, table)
    )
    assert_same_search(actual, expected)
    assert actual.coef_names_.tolist() == expected.coef_names_.tolist()


@pytest.mark.filterwarnings("ignore:The search ended")
@pytest.mark.parametrize(
    ("to_matrix", "n_classes", "options"),
    [
        (np.asarray, 3, {"standardize": True, "label_smoothing": 0.1, "class_weight": "balanced"}),
        (sparse.csr_array, 2, {"scoring": "f1"}),
        (np.asarray, 3, {"scoring": "balanced_accuracy", "class_weight": {0: 2.0}}),
    ],
)
def test_weights_offsets_and_scorers_match_in_memory_search(to_matrix, n_classes, options):
    X, y = make_sorted_dataset(n_classes)
    X = to_matrix(X * (X > 0.7))
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 4, len(y)) * (np.arange(len(y)) > 0)
    offset = rng.normal(size=(len(y), n_classes)) / 3
    model = sl.LogisticRegressionCV([0.03, 1.0], 3, tol=1e-9, **options)
    actual = clone(model).fit(to_uneven_chunks(X), da.from_array(y, 100), weights, offset)
    assert_same_search(actual, model.fit(X, y, weights, offset))


@pytest.mark.parametrize("is_soft", [False, True])
def test_class_missing_from_a_training_fold_matches_in_memory_search(is_soft):
    X, y = make_sorted_dataset()
    groups = np.where(y == 2, 0, np.arange(len(y)) % 3)
    if is_soft:
        y = np.where((groups == 0)[:, None], 0.1 + 0.7 * np.eye(3)[y], np.eye(3)[y])
    models = []
    for data in (da.from_array(X, 100), X):
        with pytest.warns(UserWarning, match=r"no row of the classes \[?2"):
            models.append(sl.LogisticRegressionCV([1.0], 3).fit(data, y, groups=groups))
    assert_same_search(*models)


def test_counts_are_split_among_the_folds():
    X = reference.make_dataset(30, 2)[0]
    counts = np.random.default_rng(0).poisson(3, (30, 3))
    X_dask, row_labels = da.from_array(X, (12, 2)), {"groups": None}
    problem = read_problem(X_dask, counts, allow_dask=True, row_labels=row_labels)[1]
    folds = read_folds(sl.LogisticRegressionCV(cv=3), problem, X_dask, counts, None, row_labels)
    for fold in folds:
        test_totals = fold.test_targets.unsmoothed_class_totals
        training_totals = problem.take_rows(fold.train).targets.unsmoothed_class_totals
        assert_allclose(training_totals + test_totals, counts.sum(axis=0))
        assert_allclose(test_totals, counts.sum(axis=0) / 3, atol=3)
    assert_allclose(sum(fold.test_targets.total_weight for fold in folds), counts.sum())


@pytest.mark.parametrize(("n_groups", "seed"), [(0, None), (40, None), (40, 1), (600, 1)])
def test_folds_equal_the_in_memory_folds(n_groups, seed):
    rng = np.random.default_rng(0)
    X, y = np.arange(2000.0)[:, None], rng.choice(3, 2000, p=[0.1, 0.6, 0.3])
    groups = rng.integers(n_groups, size=2000) / 2 if n_groups else None
    weights = rng.integers(0, 3, 2000) * (X[:, 0] > 700)
    actual, expected = (
        get_test_folds(data, y, groups, weights, cv=3, random_state=seed)
        for data in (to_uneven_chunks(X), X)
    )
    assert_array_equal(actual, expected)


def test_shuffled_folds_are_stratified_and_reproducible():
    X, y = to_uneven_chunks(np.arange(600.0)[:, None]), np.repeat([0, 1, 2], [300, 293, 7])
    first, second, other = (get_test_folds(X, y, cv=3, random_state=seed) for seed in (0, 0, 1))
    assert_array_equal(first, second)
    assert 0.5 < np.mean(first != other) < 0.8
    assert np.ptp(pd.crosstab(y, first).to_numpy(), axis=1).max() <= 1


def test_hashed_groups_are_not_split_among_folds(monkeypatch):
    monkeypatch.setattr(group_table, "MAX_TABLE_ENTRIES", 100)
    groups = np.arange(3000) % 1000
    X = da.from_array(np.arange(3000.0)[:, None], 700)
    folds = get_test_folds(X, np.arange(3000) % 7, groups.astype(str), cv=3).reshape(3, -1)
    assert (folds == folds[0]).all()
    assert_allclose(np.bincount(folds[0]), 1000 / 3, rtol=0.15)


def test_folds_of_a_shuffled_frame_do_not_depend_on_its_row_order():
    table = pd.DataFrame({"row": np.arange(120.0), "y": np.arange(120) % 2, "key": 0})
    table.loc[1, "y"] = 0  # Neither class divides evenly between the folds.
    folds = []
    with dask.config.set({"dataframe.shuffle.method": "disk"}):
        for rows in (table, table[::-1], table.sample(frac=1, random_state=0)):
            frame = dd.from_pandas(rows, 2, sort=False).shuffle("key")
            folds.append(get_test_folds(frame[["row"]], frame["y"], cv=2))
    assert_array_equal(folds[1:], [folds[0]] * 2)
    assert np.count_nonzero(np.diff(folds[0])) > 30


def test_round_count_does_not_grow_with_the_fold_count():
    X, y = reference.make_dataset(240, 4)
    round_counts = []
    for n_folds in (2, 6):
        with record_rounds() as rounds:
            sl.LogisticRegressionCV([1.0], n_folds, scoring="accuracy").fit(da.from_array(X), y)
        round_counts.append(len(rounds))
    assert round_counts[1] <= round_counts[0] + 2


def test_search_recovers_from_a_killed_worker_and_stops_at_an_interrupt(client):
    X, y = make_sorted_dataset()
    X_dask = da.from_array(X, (60, 4)).persist()
    model = sl.LogisticRegressionCV([1.0], 3)
    with interrupt_in_round(client, 11):
        clone(model).fit(X_dask, y)
    assert_array_equal(X_dask.compute(), X)
    with kill_worker_in_round(client, 11):
        actual = clone(model).fit(X_dask, y)
    assert_same_search(actual, model.fit(X, y))


def test_unsupported_searches_raise():
    table = make_table()
    frame = dd.from_pandas(table, 2)
    X, y = frame[["a", "b"]], frame["y"]
    with pytest.raises(ValueError, match="cv must be None or a number of folds"):
        sl.LogisticRegressionCV(cv=KFold()).fit(X, y)
    with pytest.raises(ValueError, match=r"confusion matrix.*got 'roc_auc_ovr'"):
        sl.LogisticRegressionCV(scoring="roc_auc_ovr").fit(X, y)
    with pytest.raises(ValueError, match="only 3 groups"):
        sl.LogisticRegressionCV().fit(X, y, groups=frame["area"])
    with pytest.raises(ValueError, match="groups contains NaN"):
        sl.LogisticRegressionCV().fit(X, y, groups=frame["a"].where(frame["a"] > 0))
