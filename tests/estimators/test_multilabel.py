"""Tests of the inputs, predictions and scikit-learn interface of `MultilabelLogisticRegression`."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import accuracy_score, get_scorer, log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import softlogit as sl

Model = sl.MultilabelLogisticRegression
RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4))
Y = (X @ RNG.normal(size=(4, 20)) + RNG.logistic(size=(120, 20)) > 1).astype(int)
NAMES = [f"tag{k}" for k in range(20)][::-1]
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(area=list("xyz") * 40)


@parametrize_with_checks([Model()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda Y: Y.astype(bool),
        lambda Y: Y.astype(np.float32),
        lambda Y: Y.astype(object),
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.lil_array,
        lambda Y: sparse.coo_array((Y.ravel(), np.indices(Y.shape).reshape(2, -1))),
        pd.DataFrame,
        lambda Y: pd.DataFrame(Y).astype("boolean"),
        lambda Y: pd.DataFrame(Y).astype(pd.SparseDtype(int, 0)),
        pl.DataFrame,
    ],
)
def test_containers_of_labels_give_the_same_model(convert):
    assert_array_equal(Model().fit(X, convert(Y)).coef_, Model().fit(X, Y).coef_)


@pytest.mark.parametrize("n_labels", [1, 2, 20])
@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_predictions_are_independent_sigmoids(n_labels, to_matrix):
    labels = Y[:, :n_labels].astype(np.int8)
    model = Model().fit(X, labels)
    logits = X @ model.coef_.T + model.intercept_

    for _ in range(2):
        if n_labels > 1:
            assert_allclose(model.decision_function(to_matrix(X)), logits, atol=1e-12, strict=True)
        assert_allclose(model.predict_proba(to_matrix(X)), expit(logits), strict=True)
        assert_allclose(model.predict_log_proba(to_matrix(X)), np.log(expit(logits)), strict=True)
        assert_array_equal(model.predict(to_matrix(X)), (logits > 0).astype(np.int8), strict=True)
        model.sparsify()


def test_few_rows_are_predicted_from_a_large_sparse_coef():
    X_wide = np.random.default_rng(0).normal(size=(30, 900))
    model = Model().fit(X_wide, Y[:30])
    expected = model.predict_proba(X_wide[:3])
    assert_allclose(model.sparsify().predict_proba(X_wide[:3]), expected)


def test_score_is_subset_accuracy_with_columns_matched_by_name():
    labels, weights = pd.DataFrame(Y[:, :3], columns=NAMES[:3]), X[:, 0] ** 2
    model = Model().fit(X, labels)
    expected = accuracy_score(labels, model.predict(X), sample_weight=weights)

    assert model.classes_.tolist() == NAMES[:3]
    for y in (labels, labels.iloc[:, [1, 2, 0]], sparse.csr_array(Y[:, :3])):
        assert model.score(X, y, weights) == pytest.approx(expected)
    with pytest.raises(ValueError, match="each of the 3 labels"):
        model.score(X, Y)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_constant_labels_have_constant_predictions(fit_intercept, class_weight):
    weights = np.where(np.arange(120) < 5, 0, 0.1 + X[:, 0] ** 2)
    labels = np.c_[np.zeros(120), np.ones(120), weights == 0, weights > 0, Y]

    model = Model(fit_intercept=fit_intercept, class_weight=class_weight).fit(X, labels, weights)

    assert model.result_.status.tolist() == ["constant"] * 4 + ["converged"] * 20
    assert_allclose(model.predict_proba(X)[:, :4], np.tile([0, 1, 0, 1], (120, 1)), atol=1e-14)


def test_sparse_labels_are_not_made_dense():
    n_rows, n_labels = 4000, 2000
    rng = np.random.default_rng(0)
    features = sparse.random_array((n_rows, 10), density=0.1, format="csr", rng=rng)
    labels = sparse.random_array((n_rows, n_labels), density=1e-3, rng=rng) > 0
    tracemalloc.start()
    Model(n_threads=1).fit(features, labels)
    max_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max_bytes < n_rows * n_labels


@pytest.mark.parametrize("value", [2, -1, 0.5, np.nan, np.inf])
@pytest.mark.parametrize("container", ["array", "sparse", "frame"])
def test_invalid_value_names_its_label_and_row(value, container):
    labels = Y.astype(float)
    labels[7, 3] = value
    convert = {"sparse": sparse.csr_array, "frame": lambda Y: pd.DataFrame(Y, columns=NAMES)}
    name = "'tag16'" if container == "frame" else "3"
    with pytest.raises(ValueError, match=f"only 0 and 1; got .* for the label {name}, in row 7"):
        Model().fit(X, convert.get(container, np.asarray)(labels))


@pytest.mark.parametrize(
    ("labels", "class_weight", "message"),
    [
        (Y[:-1], None, "Y must have 120 rows"),
        (Y[:, :0], None, "at least one label"),
        (Y[:, :, None], None, "got shape"),
        ([[1], [0, 2]] * 60, None, "MultiLabelBinarizer"),
        ([["a", "b"]] * 120, None, "MultiLabelBinarizer"),
        (
            pd.DataFrame({"a": Y[:, 0], "b": pd.array([1, None] * 60)}),
            None,
            "NaN for the label 'b'",
        ),
        (pd.DataFrame({"a": Y[:, 0], "b": ["x", "y"] * 60}), None, "'b'"),
        (sparse.coo_array(([1, 1], ([4, 4], [1, 1])), (120, 2)), None, "got 2 for the label 1"),
        (Y, [None], "each of the 20 labels"),
        (Y, {0: 1, 2: 3}, "keys of class_weight must be 0 and 1"),
        (Y, "equal", "'class_weight' parameter"),
        (Y[:, :2], [None, {1: -1}], "class_weight of the label 1 contains negative"),
        (Y[:, :2], [None, {0: 0, 1: 0}], "only zero weights for the label 1"),
    ],
)
def test_invalid_input_raises(labels, class_weight, message):
    with pytest.raises(ValueError, match=message):
        Model(class_weight=class_weight).fit(X, labels)


def test_reordered_frame_of_labels_raises():
    with pytest.raises(ValueError, match="index of Y"):
        Model().fit(FRAME, pd.DataFrame(Y).iloc[::-1])


def test_other_estimators_name_this_one():
    with pytest.raises(ValueError, match="MultilabelLogisticRegression"):
        sl.LogisticRegression().fit(X, Y)


@pytest.mark.parametrize("function", [sl.infer, lambda model, X, _: sl.hessian_extremes(X, model)])
def test_functions_of_a_softmax_reject_the_model(function):
    with pytest.raises(ValueError, match="MultilabelLogisticRegression"):
        function(Model(np.inf).fit(X, Y[:, :2]), X, Y[:, :2])


@pytest.mark.parametrize("n_classes", [2, 4])
def test_vector_of_classes_is_one_versus_rest(n_classes):
    y = np.array(list("dcba"))[X[:, :n_classes].argmax(axis=1)]
    expected = OneVsRestClassifier(sl.LogisticRegression(class_weight="balanced")).fit(X, y)

    model = Model(class_weight="balanced", tol=1e-12).fit(X, y)

    for fitted in (model, model.to_sklearn()):
        assert_array_equal(fitted.predict(X), expected.predict(X))
        assert_allclose(fitted.predict_proba(X), expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("features", [X, sparse.csr_array(X), FRAME.iloc[:, :4], FRAME])
def test_export_and_pickle_keep_predictions(features):
    model = Model().fit(features, pd.DataFrame(Y, columns=NAMES))
    exported_bytes = pickle.dumps(model.to_sklearn())
    restored = pickle.loads(pickle.dumps(model))

    assert b"softlogit" not in exported_bytes
    assert_array_equal(restored.result_.gap, model.result_.gap)
    for copy in (restored, pickle.loads(exported_bytes)):
        assert_array_equal(copy.classes_, NAMES)
        assert_array_equal(copy.predict(features), model.predict(features))
        assert_allclose(copy.predict_proba(features), model.predict_proba(features))


@pytest.mark.parametrize(
    ("scoring", "n_labels"), [(None, 2), ("f1_micro", 5), ("average_precision", 2), ("roc_auc", 5)]
)
def test_grid_search_scores_match_one_versus_rest(scoring, n_labels):
    def search(estimator, parameter):
        pipeline = make_pipeline(StandardScaler(), estimator)
        grid = {f"{pipeline.steps[1][0]}__{parameter}": [0.1, 10]}
        grid_search = GridSearchCV(pipeline, grid, scoring=scoring, cv=2, error_score="raise")
        return grid_search.fit(X, Y[:, :n_labels]).cv_results_["mean_test_score"]

    expected = search(OneVsRestClassifier(sl.LogisticRegression()), "estimator__C")
    assert_allclose(search(Model(tol=1e-12), "C"), expected)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pl.DataFrame])
def test_log_loss_scorer_averages_two_class_losses(convert):
    labels, weights = convert(Y[:, :3]), np.arange(120) % 4
    pipeline = make_pipeline(StandardScaler(), Model())
    search = GridSearchCV(pipeline, {}, cv=2).fit(X, Y[:, :3])
    columns = list(zip(Y[:, :3].T, search.predict_proba(X).T, strict=True))
    expected = -np.mean([log_loss(y, p, sample_weight=weights) for y, p in columns])

    pipeline.fit(X, labels)

    assert sl.neg_log_loss_scorer(pipeline, X, labels, weights) == pytest.approx(expected)
    assert sl.neg_log_loss_scorer(search, X, Y[:, :3], weights) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("labels", "scoring"),
    [(Y[:, :1], "roc_auc"), (pd.DataFrame(Y[:, :2], columns=[1, 2]), "average_precision")],
)
def test_labels_that_would_invert_ranking_scorers_raise(labels, scoring):
    model = Model().fit(X, labels)
    assert model.predict_proba(X).shape == model.predict(X).shape == labels.shape
    with pytest.raises(AttributeError) as error_info:
        model.decision_function(X)
    assert "Pass one label as a vector" in str(error_info.value.__cause__)
    with pytest.raises(ValueError, match=r"shape|dimension|array"):
        get_scorer(scoring)(model, X, labels)

    array = np.asarray(labels).squeeze()
    assert get_scorer(scoring)(Model().fit(X, array), X, array) > 0.5


def test_top_k_classes_follow_logits_where_sigmoids_round_to_one():
    model = Model().fit(X, Y[:, :4] @ [1, 2, 0, 4])
    features = np.r_[X, 1000 * X]
    order = np.argsort(-model.decision_function(features), axis=1)[:, :3]

    classes, probabilities = model.predict_top_k(features, 3)

    assert_array_equal(classes, model.classes_[order])
    assert_allclose(probabilities, np.take_along_axis(model.predict_proba(features), order, 1))


@pytest.mark.parametrize("convert", [pd.Series, pl.Series, lambda tags: list(map(set, tags))])
def test_error_for_a_column_of_tag_lists_names_the_binarizer(convert):
    with pytest.raises(ValueError, match="MultiLabelBinarizer"):
        Model().fit(X, convert([["a"], ["a", "b"]] * 60))


def test_spectral_functions_reject_a_multilabel_model():
    with pytest.raises(ValueError, match="one model for each label"):
        sl.hessian_extremes(X, Model().fit(X, Y[:, :3]))


def test_progress_bar_counts_labels(capsys):
    Model(verbose=1).fit(X, Y)
    assert "20/20" in capsys.readouterr().err
