"""Test how cross-validation splits the rows, and which arguments its scorers receive."""

import pickle

import numpy as np
import pandas as pd
import pytest
import reference
import sklearn
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn import metrics
from sklearn.base import clone
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    StratifiedGroupKFold,
    StratifiedKFold,
    cross_val_score,
    cross_validate,
)

import softlogit as sl
from softlogit.inputs.cv import stratified_folds

LogisticCV, GroupSparseCV = sl.LogisticRegressionCV, sl.GroupSparseLogisticRegressionCV


@pytest.fixture
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize("labels", [[1, 2], [-1, 0], ["no", "yes"]])
@pytest.mark.parametrize("scoring", ["f1", "recall", "average_precision", "neg_brier_score"])
def test_second_class_is_default_pos_label(scoring, labels):
    X, y = reference.make_dataset(150, 4, 2, signal=2)
    labeled_y = np.array(labels)[y]
    model = LogisticCV([1.0], scoring=scoring).fit(X, labeled_y)
    reference_model = sl.LogisticRegression()
    assert_allclose(model.scores_.ravel(), cross_val_score(reference_model, X, y, scoring=scoring))
    assert model.score(X, labeled_y) == pytest.approx(
        metrics.get_scorer(scoring)(reference_model.fit(X, y), X, y)
    )


def test_explicit_pos_label_takes_precedence():
    X, y = reference.make_dataset(150, 4, 2, signal=2)
    scorer = metrics.make_scorer(metrics.f1_score, pos_label=0)
    expected = cross_val_score(sl.LogisticRegression(), X, y, scoring=scorer)
    assert_allclose(LogisticCV([1.0], scoring=scorer).fit(X, y).scores_.ravel(), expected)
    assert scorer._kwargs == {"pos_label": 0}


def make_splits_with_absent_class():
    X, y = reference.make_dataset(90, 4, 3, signal=2)
    y[:30] %= 2
    return X, y, list(KFold(3).split(X))


def test_metric_receives_labels_absent_from_fold():
    X, y, splits = make_splits_with_absent_class()
    train_rows, test_rows = splits[0]
    P = sl.LogisticRegression().fit(X[train_rows], y[train_rows]).predict_proba(X[test_rows])
    model = LogisticCV([1.0], splits, scoring="neg_brier_score").fit(X, y)
    assert model.scores_[0, 0, 0] == pytest.approx(-((P - np.eye(3)[y[test_rows]]) ** 2).sum() / 30)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize("Cs", [6, [0.01, 1, 100]])
@pytest.mark.parametrize("raises", [False, True])
def test_unscorable_fold_is_excluded(raises, Cs):
    X, y, splits = make_splits_with_absent_class()

    def score_or_raise(model, X, y):
        if 2 not in y:
            raise ValueError("class 2 is absent")
        return metrics.roc_auc_score(y, model.predict_proba(X), multi_class="ovr")

    options = {"scoring": score_or_raise if raises else "roc_auc_ovr", "l1_ratios": [0, 1]}
    reason_pattern = "class 2 is absent" if raises else "returned nan, .* lack the classes.*2"

    with pytest.warns(UserWarning, match=f"cannot be scored.*from 0: 0.*{reason_pattern}"):
        model = LogisticCV(Cs, splits, **options).fit(X, y)

    remaining_folds_model = LogisticCV(model.Cs_, splits[1:], **options).fit(X, y)
    assert_allclose(
        model.scores_, [remaining_folds_model.scores_.mean(axis=0), *remaining_folds_model.scores_]
    )
    assert (model.C_, model.l1_ratio_) == (
        remaining_folds_model.C_,
        remaining_folds_model.l1_ratio_,
    )


def test_fit_raises_if_no_fold_can_be_scored():
    with pytest.raises(ValueError, match=r"No fold can be scored.*returned nan"):
        LogisticCV(scoring=lambda *_: np.nan).fit(*reference.make_dataset())


@pytest.mark.parametrize("estimator_class", [LogisticCV, GroupSparseCV])
def test_fold_with_zero_test_weight_is_excluded(estimator_class):
    X, y = reference.make_dataset(90, 3, signal=2)
    with pytest.warns(UserWarning, match="from 0: 2.*no row that has weight"):
        model = estimator_class(cv=KFold(3)).fit(X, y, 1.0 * (np.arange(90) < 60))
    assert_allclose(model.scores_[2], model.scores_[:2].mean(axis=0))


def test_scorer_receives_fold_model():
    X, y = reference.make_dataset(90, 4, signal=2)
    fold_models = []
    model = LogisticCV(
        [0.3, 30], 2, l1_ratios=[0, 1], scoring=lambda model, *_: fold_models.append(model) or 0
    )
    model.fit(X, y)
    assert len(fold_models) == 8
    for fold_model in fold_models:
        path_coefs = model.coefs_paths_[
            :, int(fold_model.l1_ratio), [0.3, 30].index(fold_model.C), :, :-1
        ]
        assert (path_coefs == fold_model.coef_).all(axis=(1, 2)).any()


def test_score_uses_scoring_parameter():
    X, y = reference.make_dataset(120, 4, signal=2)
    rng = np.random.default_rng(0)
    weights, offset = rng.uniform(size=120), rng.standard_normal((120, 3))
    for scoring in (None, "neg_log_loss", sl.neg_log_loss_scorer, sl.LogisticRegression.score):
        model = LogisticCV([1.0], scoring=scoring).fit(X, y, weights, offset)
        P = model.predict_proba(X, offset)
        expected = np.average(P.argmax(axis=1) == y, weights=weights)
        if scoring in ("neg_log_loss", sl.neg_log_loss_scorer):
            expected = -metrics.log_loss(y, P, sample_weight=weights)
        assert model.score(X, y, weights, offset) == pytest.approx(expected)


@pytest.mark.usefixtures("metadata_routing")
def test_requested_metadata_is_routed_to_scorer():
    X, y = reference.make_dataset(120, 4, signal=2)
    weights, costs = np.random.default_rng(0).uniform(size=(2, 120))
    default_scores = (
        LogisticCV([1.0], KFold(3), scoring="accuracy").fit(X, y, weights).scores_.ravel()
    )
    with (
        sklearn.config_context(enable_metadata_auto_requests=False),
        pytest.raises(UnsetMetadataPassedError),
    ):
        LogisticCV([1.0], scoring="accuracy").fit(X, y, weights)

    scorer = metrics.get_scorer("accuracy").set_score_request(sample_weight="costs")
    model = LogisticCV([1.0], KFold(3), scoring=scorer).fit(X, y, weights, costs=pd.Series(costs))

    for fold, (train_rows, test_rows) in enumerate(KFold(3).split(X)):
        fold_model = sl.LogisticRegression().fit(X[train_rows], y[train_rows], weights[train_rows])
        assert model.scores_[fold] == pytest.approx(
            fold_model.score(X[test_rows], y[test_rows], costs[test_rows])
        )
        assert default_scores[fold] == pytest.approx(
            fold_model.score(X[test_rows], y[test_rows], weights[test_rows])
        )
    assert model.score(X, y, costs=costs) == pytest.approx(
        np.average(model.predict(X) == y, weights=costs)
    )


@pytest.mark.usefixtures("metadata_routing")
@pytest.mark.parametrize("estimator_class", [LogisticCV, GroupSparseCV])
def test_requested_metadata_is_routed_to_splitter(estimator_class):
    X, y = reference.make_dataset(120, 3, signal=2)
    groups = np.arange(120) % 8
    splits = list(GroupKFold(3).split(X, y, groups))
    model = estimator_class(cv=GroupKFold(3).set_split_request(groups="sites")).fit(
        X, y, sites=groups
    )
    assert_array_equal(model.scores_, estimator_class(cv=splits).fit(X, y).scores_)

    nested_cv_results = cross_validate(
        estimator_class(cv=GroupKFold(3)),
        X,
        y,
        cv=GroupKFold(3),
        params={"groups": groups},
        return_estimator=True,
    )
    train_rows = splits[0][0]
    inner_model = estimator_class(cv=GroupKFold(3)).fit(
        X[train_rows], y[train_rows], groups=groups[train_rows]
    )
    assert_array_equal(nested_cv_results["estimator"][0].scores_, inner_model.scores_)


def test_extra_keywords_raise_without_routing():
    with pytest.raises(TypeError, match=r"sample_weights.*enable_metadata_routing"):
        LogisticCV().fit(*reference.make_dataset(), sample_weights=1)


@pytest.mark.parametrize("enable_routing", [False, True])
def test_log_loss_scorer_receives_weights_in_multimetric_search(enable_routing):
    X, y = reference.make_dataset(120, 4, signal=2)
    model, sklearn_scorer = sl.LogisticRegression(), metrics.get_scorer("neg_log_loss")
    with sklearn.config_context(enable_metadata_routing=enable_routing):
        if enable_routing:
            model.set_fit_request(sample_weight=True)
            sklearn_scorer.set_score_request(sample_weight=True)
        scoring = {
            "softlogit": pickle.loads(pickle.dumps(sl.neg_log_loss_scorer)),
            "sklearn": sklearn_scorer,
        }
        search = GridSearchCV(model, {"C": [1]}, scoring=scoring, refit=False)
        results = search.fit(X, y, sample_weight=np.arange(120.0) % 7).cv_results_

    assert_allclose(results["mean_test_softlogit"], results["mean_test_sklearn"])


@pytest.mark.parametrize("estimator_class", [LogisticCV, GroupSparseCV])
def test_random_state_shuffles_default_folds(estimator_class):
    X, y = reference.make_dataset(120, 3, signal=2)
    shuffled_model = estimator_class(cv=StratifiedKFold(shuffle=True, random_state=3)).fit(X, y)
    assert_array_equal(estimator_class(random_state=3).fit(X, y).scores_, shuffled_model.scores_)
    assert_array_equal(
        estimator_class().fit(X, y).scores_, estimator_class(cv=StratifiedKFold()).fit(X, y).scores_
    )
    first_model, second_model = (
        estimator_class(random_state=np.random.default_rng(1)).fit(X, y) for _ in range(2)
    )
    assert_array_equal(first_model.scores_, second_model.scores_)


@pytest.mark.parametrize("n_classes", [3, 16])
def test_counts_are_split_as_if_they_were_rows(n_classes):
    rng = np.random.default_rng(0)
    X, counts = rng.standard_normal((6, 2)), rng.poisson(4, (6, n_classes))
    weights, test_counts = rng.uniform(1, 2, 6), []

    def record_and_score(model, X_test, y_test, sample_weight):
        test_counts.append((X[:, :1] == X_test[:, 0]) @ y_test)
        return sl.neg_log_loss_scorer(model, X_test, y_test, sample_weight)

    LogisticCV([1.0], scoring=record_and_score).fit(X, counts, weights)
    options = {"class_weight": {0: 3.0}, "label_smoothing": 0.1}
    scorer_model = LogisticCV([1.0], scoring=sl.neg_log_loss_scorer, **options).fit(
        X, counts, weights
    )
    model = LogisticCV([1.0], **options).fit(X, counts, weights)
    size_model = GroupSparseCV([2], standardize=False, **options).fit(X, counts, weights)

    assert_array_equal(np.sum(test_counts, axis=0), counts)
    assert np.ptp(np.sum(test_counts, axis=1), axis=0).max() <= 1
    for fold, fold_counts in enumerate(test_counts):
        fold_model = sl.LogisticRegression(**options).fit(X, counts - fold_counts, weights)
        cell_weights = weights[:, None] * fold_counts * np.r_[3.0, np.ones(n_classes - 1)]
        expected = (cell_weights * fold_model.predict_log_proba(X)).sum() / cell_weights.sum()
        for estimator in (scorer_model, model, size_model):
            assert estimator.scores_[fold].item() == pytest.approx(expected)


def test_split_counts_do_not_select_overfitted_model():
    counts = np.random.default_rng(0).multinomial(200, [0.3, 0.7], 60)
    P = LogisticCV().fit(np.eye(60), counts).predict_proba(np.eye(60))
    assert P[:, 0].std() < 0.5 * (counts[:, 0] / 200).std()


@pytest.mark.parametrize("scale", [0.37, 1e12])
def test_fold_fractions_sum_to_one_for_fractional_and_large_counts(scale):
    counts = scale * np.random.default_rng(0).poisson(3, (7, 3))
    assert_allclose(sum(stratified_folds.split_counts(4, counts, None)), counts > 0)


def test_count_rows_are_not_split_with_groups():
    X, _ = reference.make_dataset(12, 2)
    counts, scored_rows = np.random.default_rng(0).poisson(5, (12, 2)), []
    model = LogisticCV([1.0], 3, scoring=lambda _, X, y: scored_rows.extend(y.tolist()) or 0)
    model.fit(X, counts, groups=np.arange(12))
    assert sorted(scored_rows) == sorted(counts.tolist())


@pytest.mark.parametrize("seed", [None, 0])
def test_many_groups_are_assigned_to_disjoint_stratified_folds(seed, monkeypatch):
    # The greedy assignment loops over the groups in Python, so it must not be used here.
    monkeypatch.delattr(stratified_folds, "_assign_greedily")
    rng = np.random.default_rng(0)
    groups, y = rng.integers(20_000, size=50_000), rng.choice(3, 50_000, p=[0.8, 0.199, 0.001])
    splits = stratified_folds.split_rows(
        5, y, groups.astype(str), stratified_folds.read_random_state(seed)
    )

    assert_array_equal(
        np.sort(np.concatenate([test_rows for _, test_rows in splits])), np.arange(50_000)
    )
    for train_rows, test_rows in splits:
        assert len(train_rows) + len(test_rows) == 50_000
        assert not np.isin(groups[test_rows], groups[train_rows]).any()
        assert_allclose(np.bincount(y[test_rows]), np.bincount(y) / 5, rtol=0.03, atol=1)


def test_soft_labels_allow_fewer_rows_per_class_than_folds():
    T = 0.1 + 0.7 * np.eye(3)[np.arange(9) % 3]
    assert LogisticCV([1.0]).fit(np.arange(9.0)[:, None], T).scores_.shape == (5, 1, 1)


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [(1, None, "at least 2"), (5, np.arange(30) % 3, "only 3 groups"), (5, [1, 2], "each of 30")],
)
def test_invalid_cv_or_groups_raises(cv, groups, message):
    with pytest.raises(ValueError, match=message):
        LogisticCV(cv=cv).fit(*reference.make_dataset(30), groups=groups)


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_scorer_supports_polars_and_arrow_tables(library):
    module = pytest.importorskip(library)
    X, y = reference.make_dataset(90, 2, 2, signal=2)
    make_table = module.DataFrame if library == "polars" else module.table
    table = make_table({"a": X[:, 0], "b": X[:, 1], "y": y})
    model = LogisticCV([1.0], scoring="f1").fit(table.select(["a", "b"]), table["y"])
    reference_model = LogisticCV([1.0], scoring="f1").fit(X, y)
    assert_allclose(model.scores_, reference_model.scores_)
    assert model.score(table.select(["a", "b"]), table["y"]) == reference_model.score(X, y)


def test_score_with_scorer_raises_on_reordered_rows():
    X, y = reference.make_dataset(90, 2, 2, signal=2)
    X, y = pd.DataFrame(X), pd.Series(y)
    with pytest.raises(ValueError, match="in another order"):
        LogisticCV([1.0], scoring="f1").fit(X, y).score(X, y[::-1])


@pytest.mark.parametrize("dtype", [np.dtypes.StringDType(), object])
def test_scorer_supports_string_and_object_label_dtypes(dtype):
    X, y = reference.make_dataset()
    model = sl.LogisticRegressionCV([1.0], scoring="accuracy")
    assert (model.fit(X, y.astype(dtype)).scores_ == clone(model).fit(X, y).scores_).all()


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("seed", range(40))
def test_default_folds_match_stratified_kfold(seed):
    rng = np.random.default_rng(seed)
    n_folds, shuffle = int(rng.integers(2, 7)), bool(seed % 2)
    labels = rng.choice([0, 1, 3, 4], rng.integers(25, 90), p=rng.dirichlet(np.ones(4)))
    splits = stratified_folds.split_rows(
        n_folds, labels, None, np.random.RandomState(1) if shuffle else None
    )
    sklearn_splitter = StratifiedKFold(
        n_folds, shuffle=shuffle, random_state=1 if shuffle else None
    )
    assert_equal(list(splits), list(sklearn_splitter.split(labels, labels)))


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("seed", range(20))
def test_group_folds_match_stratified_group_kfold(seed):
    rng = np.random.default_rng(seed)
    n_folds, shuffle = int(rng.integers(2, 7)), bool(seed % 2)
    labels = rng.choice([0, 1, 3, 4], 120, p=rng.dirichlet(np.ones(4)))
    groups = rng.integers(rng.integers(8, 60), size=120)
    splits = stratified_folds.split_rows(
        n_folds, labels, groups, np.random.RandomState(1) if shuffle else None
    )
    sklearn_splitter = StratifiedGroupKFold(
        n_folds, shuffle=shuffle, random_state=1 if shuffle else None
    )
    assert_equal(list(splits), list(sklearn_splitter.split(labels, labels, groups)))
