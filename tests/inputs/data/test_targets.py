"""Validation and interpretation of y as labels, probabilities or counts."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import metrics
from sklearn.exceptions import DataConversionWarning

import softlogit as sl

X, Y = reference.make_dataset()
COUNTS = np.random.default_rng(0).poisson(0.5 + 2 * reference.to_target_matrix(Y))
PROBABILITIES = (COUNTS + 1) / (COUNTS + 1).sum(axis=1, keepdims=True)
CLASS_NAMES = ["oak", "ash", "elm"]


def fit_model(y, **options):
    return sl.LogisticRegression(**options).fit(X, y)


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["a", "b", "c"]),
        np.array(["a", "b", "c"], object),
        np.array(["a" * 20, "b" * 300, "c"], np.dtypes.StringDType()),
        np.array([b"a", b"b", b"c"]),
        np.array([-5, 0, 10**12]),
        np.array([1, 7, 255], np.uint8),
        np.array([1.0, 2.0, 4.0]),
        np.array([1, 2, 4], object),
        np.array(["2020-01-01", "2021-01-01", "2022-01-01"], "datetime64[D]"),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_label_dtypes_give_same_predictions(classes):
    labels = np.array([classes[k] for k in Y], classes.dtype)

    model = fit_model(labels)
    reference_model = fit_model(Y)
    assert model.classes_.tolist() == classes.tolist()
    assert_array_equal(model.predict(X), model.classes_[reference_model.predict(X)])
    assert model.score(X, labels) == reference_model.score(X, Y)


@pytest.mark.parametrize(
    "container",
    [
        list,
        pd.Series,
        pd.Categorical,
        lambda labels: pd.Series(labels, dtype="string"),
        lambda labels: pd.Series(
            labels, dtype=pd.CategoricalDtype(["unused", *sorted(set(labels))[::-1]])
        ),
        pl.Series,
        lambda labels: pl.Series(labels, dtype=pl.Categorical),
    ],
)
def test_label_containers_give_same_model(container):
    model = fit_model(container(["abc"[k] for k in Y]))
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert_array_equal(model.coef_, fit_model(Y).coef_)


def test_boolean_labels_give_boolean_predictions():
    assert fit_model(Y == 0).predict(X).dtype == bool


def test_single_column_frame_is_read_as_labels():
    with pytest.warns(DataConversionWarning):
        assert_array_equal(fit_model(pd.DataFrame({"kind": Y})).coef_, fit_model(Y).coef_)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, lambda T: T.astype(bool)])
def test_one_hot_rows_equal_labels(container):
    assert_allclose(
        fit_model(container(reference.to_target_matrix(Y))).coef_, fit_model(Y).coef_, atol=1e-10
    )


@pytest.mark.parametrize(
    "options", [{}, {"class_weight": "balanced"}, {"class_weight": {1: 4}, "label_smoothing": 0.1}]
)
def test_counts_equal_expanded_rows(options):
    rows, labels = (index.ravel().repeat(COUNTS.ravel()) for index in np.indices(COUNTS.shape))

    model = fit_model(COUNTS, **options)
    expanded_model = sl.LogisticRegression(**options).fit(X[rows], labels)

    assert_allclose(model.coef_, expanded_model.coef_, atol=1e-9)
    assert model.score(X, COUNTS) == pytest.approx(expanded_model.score(X[rows], labels))
    expected = metrics.log_loss(labels, expanded_model.predict_proba(X[rows]))
    assert sl.log_loss(COUNTS, model.predict_proba(X)) == pytest.approx(expected)
    assert sl.neg_log_loss_scorer(model, X, COUNTS) == pytest.approx(-expected)


def test_probabilities_are_renormalized():
    expected = fit_model(PROBABILITIES).coef_
    assert_allclose(fit_model(PROBABILITIES * 1.0009).coef_, expected, atol=1e-10)
    assert_allclose(
        fit_model(PROBABILITIES * 100, targets="probabilities").coef_, expected, atol=1e-10
    )
    assert_allclose(
        fit_model(PROBABILITIES * 2.5, targets="counts").coef_,
        fit_model(PROBABILITIES, C=2.5).coef_,
        atol=1e-10,
    )


@pytest.mark.parametrize(
    ("T", "cause"),
    [
        (COUNTS > 0, "multilabel"),
        (np.tile([20, 30, 50], (200, 1)), "sums to 100"),
        (PROBABILITIES * 100, "sums to 100"),
        (PROBABILITIES * 1.01, "not integers"),
    ],
)
def test_fit_raises_on_ambiguous_target_matrix(T, cause):
    with pytest.raises(ValueError, match=f'{cause}.*targets="probabilities".*targets="counts"'):
        fit_model(T)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_columns_are_matched_by_name(frame):
    T = frame(dict(zip(CLASS_NAMES, PROBABILITIES.T, strict=True)))
    T_shuffled = T[["elm", "oak", "ash"]]
    probabilities = PROBABILITIES[:, np.argsort(CLASS_NAMES)]

    model = fit_model(T)

    assert model.classes_.tolist() == sorted(CLASS_NAMES)
    assert_array_equal(model.predict(X), np.array(CLASS_NAMES)[fit_model(PROBABILITIES).predict(X)])
    assert model.score(X, T_shuffled) == pytest.approx(model.score(X, probabilities))
    P = model.predict_proba(X)
    expected = sl.log_loss(probabilities, P)
    assert sl.neg_log_loss_scorer(model, X, T_shuffled) == pytest.approx(-expected)
    assert sl.log_loss(T_shuffled, P, labels=model.classes_) == pytest.approx(expected)
    assert sl.log_loss(T_shuffled, pd.DataFrame(P, columns=sorted(CLASS_NAMES))) == pytest.approx(
        expected
    )
    with pytest.raises(ValueError, match="y has the columns"):
        model.score(X, frame(dict(zip("xyz", PROBABILITIES.T, strict=True))))


RNG = np.random.default_rng(1)
SECOND_LABELS = RNG.integers(0, 4, 200)
NON_COUNT_COLUMNS = {
    "row numbers": (np.arange(200), Y % 2),
    "some shuffled IDs": (10**6 + RNG.permutation(900)[:200], Y),
    "widely spaced IDs": (RNG.integers(10**8, 10**9, 200), Y + 1),
    "repeated IDs": (np.arange(200) // 4, Y % 2),
    "IDs and indicators": (np.arange(200), *np.eye(3)[Y].T),
    "IDs and a rare outcome": (RNG.integers(10**8, 10**9, 200), np.arange(200) < 5),
    "an outcome and its parity": (Y, Y % 2),
    "two outcomes": (SECOND_LABELS, Y),
    "three outcomes": (SECOND_LABELS + 1, Y % 2, Y + 1),
}


@pytest.mark.parametrize("name", NON_COUNT_COLUMNS)
def test_id_and_label_columns_are_not_read_as_counts(name):
    y = pd.DataFrame(
        dict(zip(["first", "second", "c", "d"], NON_COUNT_COLUMNS[name], strict=False))
    )
    with pytest.raises(ValueError, match=r"'first'.*targets=\"counts\""):
        fit_model(y)
    with pytest.raises(ValueError, match='targets="counts"'):
        sl.log_loss(y.to_numpy(), np.full(y.shape, 1 / y.shape[1]))
    assert fit_model(y, targets="counts").result_.status == "converged"


@pytest.mark.parametrize("n_rows", [6, 20, 60, 500, 5000])
def test_typical_count_matrices_are_read_as_counts(n_rows):
    rng = np.random.default_rng(n_rows)
    for K in (2, 3, 6):
        probabilities = rng.dirichlet(np.full(K, 3), n_rows)
        sizes = [3, 40, rng.integers(1, 4, n_rows), rng.integers(5, 50, n_rows)]
        sizes += [rng.poisson(mean, n_rows) + 2 * (np.arange(n_rows) == 0) for mean in (2, 8, 1e4)]
        tables = [rng.multinomial(size, probabilities) for size in sizes]
        populations = rng.integers(10**3, 10**5, n_rows)
        tables += [
            np.c_[populations, rng.poisson(populations / 10**4)],
            np.c_[:n_rows, n_rows:0:-1],
        ]

        for T in filter(lambda T: T.max() > 4 or np.ptp(T.sum(axis=1)) == 0, tables):
            uniform_probabilities = np.full(T.shape, 1 / T.shape[1])
            expected = T.sum() * np.log(T.shape[1])
            assert sl.log_loss(T, uniform_probabilities, normalize=False) == pytest.approx(expected)


def test_fit_warns_on_regression_target():
    with pytest.warns(UserWarning, match="unique classes is greater than 50%"):
        sl.LogisticRegression().fit(X[:30], 1000 + np.arange(30) % 16)
    sl.LogisticRegression().fit(X[:30], 1000 + np.arange(30) % 15)


def test_all_zero_target_column_is_zero_weight_class():
    model = fit_model(np.c_[PROBABILITIES, np.zeros(200)])
    assert_allclose(
        model.predict_proba(X)[:, :3], fit_model(PROBABILITIES).predict_proba(X), atol=1e-10
    )


def test_log_loss_of_labels_matches_scikit_learn():
    weights = np.arange(200)
    options = {"labels": [0, 1, 2], "normalize": False}
    expected = metrics.log_loss(Y % 2, PROBABILITIES, sample_weight=weights, **options)
    assert sl.log_loss(Y % 2, PROBABILITIES, sample_weight=weights, **options) == pytest.approx(
        expected
    )
    assert sl.log_loss(Y % 2, PROBABILITIES[:, 0]) == pytest.approx(
        metrics.log_loss(Y % 2, PROBABILITIES[:, 0])
    )
    with pytest.raises(ValueError, match="`labels`"):
        sl.log_loss(Y % 2, PROBABILITIES)
    with pytest.raises(ValueError, match="sum to 1"):
        sl.log_loss(Y, 2 * PROBABILITIES)


def test_unseen_labels_count_as_misclassified():
    model = fit_model(Y)
    assert model.score(X, np.where(Y == 0, 7, Y)) == np.mean((model.predict(X) == Y) & (Y != 0))
    with pytest.raises(ValueError, match="no predicted probability"):
        sl.neg_log_loss_scorer(model, X, Y + 1)


def test_large_fit_ignores_zero_weight_rows():
    X, y = reference.make_dataset(100_000, 4)
    weights = np.arange(len(y)) % 3
    has_weight = weights > 0
    model = sl.LogisticRegression().fit(X, y, weights)
    assert (
        reference.Objective(X[has_weight], y[has_weight], weights=weights[has_weight]).compute_gap(
            model
        )
        < 1e-6
    )


@pytest.mark.parametrize("dtype", [object, "string[python]", "string"])
def test_labels_that_differ_after_nul_character_are_distinct(dtype):
    X, y = reference.make_dataset()
    names = ["a\0b", "a\0c", "a\0d"]
    labels = pd.Series([names[k] for k in y], dtype=dtype)
    assert sl.LogisticRegression().fit(X, labels).classes_.tolist() == names


@pytest.mark.parametrize("kind", ["long", "repeated"])
@pytest.mark.parametrize("labels", [[2, 4], [0] * 30 + [1], range(3, 9)])
def test_fit_raises_on_id_column_with_label_column(kind, labels):
    rng = np.random.default_rng(0)
    ids = 10**5 + rng.choice(10**6, 600, replace=False) if kind == "long" else np.arange(600) // 3
    with pytest.raises(ValueError, match="IDs"):
        sl.LogisticRegression().fit(rng.random((600, 2)), np.c_[ids, rng.choice(labels, 600)])


@pytest.mark.parametrize("n_rows", [30, 100, 1000])
def test_rare_events_among_many_trials_are_counts(n_rows):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        trials = rng.integers(100, 5000, n_rows)
        events = rng.binomial(trials, 1e-4) + (np.arange(n_rows) == 0)
        model = sl.LogisticRegression(1e-9).fit(
            rng.random((n_rows, 1)), np.c_[events, trials - events]
        )
        assert model.predict_proba([[0.5]])[0, 0] == pytest.approx(events.sum() / trials.sum())


def test_labels_beyond_int64_are_preserved():
    labels = [10**30 * (label + 1) for label in Y.tolist()]
    model = sl.LogisticRegression().fit(X, labels)
    assert model.classes_.tolist() == [10**30, 2 * 10**30, 3 * 10**30]
    assert_array_equal(model.coef_, sl.LogisticRegression().fit(X, Y).coef_)


def test_scores_accept_small_batches_of_fitted_counts():
    counts = np.random.default_rng(0).poisson(1.2, (200, 3))
    model = fit_model(counts)

    for rows in np.split(np.arange(200), 10):
        batch, total = counts[rows], counts[rows].sum()
        log_likelihood = (batch * np.log(model.predict_proba(X[rows]))).sum() / total
        accuracy = batch[np.arange(20), model.predict(X[rows])].sum() / total
        assert sl.neg_log_loss_scorer(model, X[rows], batch) == pytest.approx(log_likelihood)
        assert model.score(X[rows], batch) == pytest.approx(accuracy)
        assert model.score(da.from_array(X[rows]), batch) == pytest.approx(accuracy)
