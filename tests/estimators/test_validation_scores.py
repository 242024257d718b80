"""Test class weights and ties in cross-validation scores, and options that have no effect."""

import warnings

import numpy as np
import pandas as pd
import pytest
import reference
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model, metrics
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit

import softlogit as sl

LogisticCV, GroupSparseCV = sl.LogisticRegressionCV, sl.GroupSparseLogisticRegressionCV


def make_binary_data(n_rows, n_features, intercept, slope=1.0):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_features))
    return X, (slope * X[:, 0] + intercept + rng.logistic(size=n_rows) > 0).astype(int)


def score_weighted_accuracy(model, X, y, sample_weight=None):
    return metrics.accuracy_score(y, model.predict(X), sample_weight=sample_weight)


def score_accuracy(model, X, y):
    return metrics.accuracy_score(y, model.predict(X))


@pytest.mark.parametrize("has_sample_weight", [False, True])
@pytest.mark.parametrize("class_weight", ["balanced", {1: 5.0}], ids=str)
@pytest.mark.parametrize("scoring", ["neg_log_loss", "f1", score_weighted_accuracy])
def test_class_weighted_scores_match_scikit_learn(scoring, class_weight, has_sample_weight):
    X, y = make_binary_data(200, 3, intercept=-2)
    weights = np.random.default_rng(1).uniform(0.5, 2, 200) if has_sample_weight else None
    options = {"alphas": [3.0], "cv": 3, "scoring": scoring, "class_weight": class_weight}
    expected = linear_model.LogisticRegressionCV(**options, solver="newton-cholesky", tol=1e-10)

    model = LogisticCV(**options).fit(X, y, weights)

    assert_allclose(model.scores_, expected.fit(X, y, weights).scores_, rtol=1e-5)


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize("target_kind", ["labels", "probabilities", "counts"])
def test_class_weights_scale_each_class_of_held_out_rows(target_kind, as_frame):
    X, labels = reference.make_dataset(90, 2, 3, signal=2)
    rng = np.random.default_rng(0)
    one_hot_targets, weights = np.eye(3)[labels], rng.uniform(0.5, 2, 90)
    T = {
        "labels": one_hot_targets,
        "probabilities": 0.6 * one_hot_targets + 0.4 * rng.dirichlet(np.ones(3), 90),
        "counts": 3 * one_hot_targets + rng.poisson(1, (90, 3)),
    }[target_kind]
    y = labels if target_kind == "labels" else T
    if as_frame and y.ndim == 2:
        y = pd.DataFrame(T)[[2, 0, 1]]
    class_weight, expected = {0: 4.0, 2: 0.5}, []
    for train_rows, test_rows in KFold(3).split(X):
        fold_model = sl.LogisticRegression(class_weight=class_weight)
        fold_model.fit(X[train_rows], T[train_rows], weights[train_rows])
        cell_weights = weights[test_rows, None] * T[test_rows] * [4.0, 1.0, 0.5]
        expected.append(
            np.average(fold_model.predict_log_proba(X[test_rows]), weights=cell_weights)
        )

    for model in (
        LogisticCV([1.0]),
        LogisticCV([1.0], scoring=sl.neg_log_loss_scorer),
        GroupSparseCV([2], standardize=False),
    ):
        model.set_params(cv=KFold(3), class_weight=class_weight).fit(X, y, weights)
        assert_allclose(model.scores_.ravel(), expected, rtol=1e-5)


def test_routing_passes_class_weights_unless_scorer_declines():
    X, y = make_binary_data(200, 3, intercept=-2)
    model = LogisticCV([1.0], scoring="accuracy", class_weight="balanced")
    weighted_scores = model.fit(X, y).scores_
    model.set_params(scoring=lambda model, X, y, **_: score_accuracy(model, X, y))
    unweighted_scores = model.fit(X, y).scores_
    assert not np.allclose(weighted_scores, unweighted_scores)

    with sklearn.config_context(enable_metadata_routing=True):
        for is_requested, expected in ((True, weighted_scores), (False, unweighted_scores)):
            scorer = metrics.get_scorer("accuracy").set_score_request(sample_weight=is_requested)
            assert_array_equal(model.set_params(scoring=scorer).fit(X, y).scores_, expected)
        with pytest.warns(UserWarning, match="receives no sample_weight"):
            model.set_params(scoring=score_weighted_accuracy).fit(X, y)


@pytest.mark.parametrize(
    "scoring", [score_accuracy, metrics.make_scorer(lambda y, y_pred: np.mean(y == y_pred))]
)
def test_scorer_without_sample_weight_never_drops_weights_silently(scoring):
    X, y = make_binary_data(100, 2, intercept=-1)
    model, unequal_weights = LogisticCV([1.0], scoring=scoring), np.arange(100.0)
    expected = LogisticCV([1.0], scoring="accuracy").fit(X, y)

    assert_allclose(model.fit(X, y, np.ones(100)).scores_, expected.scores_)
    assert model.score(X, y, np.full(100, 2.0)) == expected.score(X, y)
    for method in (model.score, model.fit):
        with pytest.raises(ValueError, match="scoring must accept sample_weight"):
            method(X, y, unequal_weights)
    with pytest.warns(UserWarning, match="class_weight='balanced' has no effect on the validation"):
        model.set_params(class_weight="balanced").fit(X, y)


def score_with_forwarded_keywords(model, X, y, **keywords):
    return score_accuracy(model, X, y, **keywords)


@pytest.mark.parametrize("enable_routing", [False, True])
@pytest.mark.parametrize(
    "scoring", ["roc_auc_ovo", "roc_auc_ovo_weighted", score_with_forwarded_keywords]
)
def test_scorer_that_rejects_class_weights_warns_and_scores_without_them(scoring, enable_routing):
    X, y = load_iris(return_X_y=True)
    X, y = X[20:, :2], y[20:]
    search = GridSearchCV(
        linear_model.LogisticRegression(
            class_weight="balanced", solver="newton-cholesky", tol=1e-9
        ),
        {"alpha": [1.0]},
        scoring=scoring,
    )
    expected = search.fit(X, y).cv_results_["mean_test_score"]
    model = LogisticCV([1.0], scoring=scoring, class_weight="balanced")

    with (
        sklearn.config_context(enable_metadata_routing=enable_routing),
        pytest.warns(UserWarning, match="class_weight='balanced' has no effect on the validation"),
    ):
        model.fit(X, y)

    assert_allclose(model.scores_.mean(axis=0).ravel(), expected)


def test_one_vs_one_auc_does_not_warn_for_equal_class_weights():
    X, y = load_iris(return_X_y=True)
    expected = LogisticCV([1.0], scoring="roc_auc_ovo").fit(X, y)
    model = LogisticCV([1.0], scoring="roc_auc_ovo", class_weight="balanced").fit(X, y)
    assert_allclose(model.scores_, expected.scores_)


def test_one_vs_one_auc_does_not_drop_sample_weights():
    X, y = load_iris(return_X_y=True)
    model = LogisticCV([1.0], scoring="roc_auc_ovo", class_weight="balanced")
    with pytest.raises(ValueError, match="'sample_weight' must be None"):
        model.fit(X, y, np.arange(1.0, 151))


@pytest.mark.parametrize(
    "options",
    [{}, {"one_standard_error": True}, {"refit": False}, {"l1_ratios": [0, 0.5, 1]}],
    ids=str,
)
@pytest.mark.parametrize("Cs", [10, [10, 1e-4, 0.1, 0.01, 1e-3]], ids=str)
def test_constant_score_selects_as_log_loss_does(Cs, options):
    X, y = make_binary_data(200, 10, intercept=0)
    expected = LogisticCV(Cs, **options).fit(X, y)

    model = LogisticCV(Cs, scoring=lambda *_: 0.5, **options).fit(X, y)

    assert_allclose([model.C_, model.l1_ratio_], [expected.C_, expected.l1_ratio_])


@pytest.mark.parametrize("one_standard_error", [False, True])
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize(("scoring", "intercept"), [("roc_auc", 0), ("f1", -4)])
def test_tied_scores_do_not_select_null_model(scoring, intercept, l1_ratio, one_standard_error):
    """With one feature, the AUC is the same at every C. The F1 of a rare class is always 0."""
    X, y = make_binary_data(2000, 1, intercept)
    unpenalized_slope = linear_model.LogisticRegression(alpha=0).fit(X, y).coef_.item()
    model = LogisticCV(
        cv=3, scoring=scoring, l1_ratios=l1_ratio, one_standard_error=one_standard_error
    )

    model.fit(X, y)

    assert model.coef_.item() > (0.4 if one_standard_error else 0.8) * unpenalized_slope


def test_log_loss_does_not_override_better_score():
    X, y = make_binary_data(200, 2, intercept=0)
    model = LogisticCV([0.01, 0.1, 1], scoring=lambda model, *_: float(model.C < 0.5)).fit(X, y)
    assert model.C_ == 0.1


@pytest.mark.parametrize(
    ("model", "option"),
    [
        (sl.LogisticRegression(grouped=True), "grouped=True"),
        (sl.LogisticRegression(grouped=True, penalty="l2"), "grouped=True"),
        (sl.LogisticRegression(penalty="elasticnet"), "penalty='elasticnet'"),
        (sl.LogisticRegression(np.inf, l1_ratio=1), "l1_ratio=1"),
        (sl.LogisticRegression(penalty=None, l1_ratio=0.5), "l1_ratio=0.5"),
        (LogisticCV(grouped=True), "grouped=True"),
        (LogisticCV(penalty="elasticnet"), "penalty='elasticnet'"),
        (LogisticCV([1.0], eps=0.1), "eps=0.1"),
        (LogisticCV([1.0], one_standard_error=True), "one_standard_error=True"),
        (
            LogisticCV(cv=ShuffleSplit(1, random_state=0), one_standard_error=True),
            "one_standard_error=True",
        ),
    ],
    ids=str,
)
def test_option_without_effect_warns(model, option):
    with pytest.warns(UserWarning, match=f"{option} has no effect") as warning_records:
        model.fit(*make_binary_data(100, 2, intercept=0))
    assert [warning.filename for warning in warning_records] == [__file__]


@pytest.mark.parametrize("options", [{"grouped": True}, {"eps": 0.5}], ids=str)
def test_path_option_without_effect_warns(options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))}=.* has no effect"):
        sl.regularization_path(*make_binary_data(100, 2, intercept=0), 3, l1_ratio=0, **options)


def test_grid_may_combine_grouped_with_ridge():
    X, y = reference.make_dataset(100, 3, 3, signal=2)
    search = GridSearchCV(sl.LogisticRegression(grouped=True), {"l1_ratio": [0, 1]}, cv=2)
    with pytest.warns(UserWarning, match="grouped=True has no effect"):
        search.fit(X, y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    with warnings.catch_warnings(action="error"):
        LogisticCV(3, l1_ratios=[0, 1], grouped=True, penalty="elasticnet").fit(X, y)
