"""Labeled arguments are matched by name, and the columns of a frame y are sorted."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.base import clone

import softlogit as sl

ARRAY, Y = reference.make_dataset(150, 3, 3)
X = pd.DataFrame(ARRAY, columns=list("abc"))
CLASSES = np.array(["ash", "elm", "oak"], object)
UNSORTED_CLASSES = ["oak", "ash", "elm"]
ONE_HOT = pd.DataFrame(np.eye(3)[Y], columns=CLASSES)
OFFSET = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 3)), columns=CLASSES)


@pytest.mark.parametrize("container", [dict, pd.Series])
def test_penalty_factor_is_matched_by_name_and_defaults_to_one(container):
    model = sl.LogisticRegression(penalty_factor=container({"c": 0, "a": 50})).fit(X, Y)
    assert_array_equal(
        model.coef_, sl.LogisticRegression(penalty_factor=[50, 1, 0]).fit(X, Y).coef_
    )


def test_series_with_default_index_is_matched_by_position():
    model = sl.LogisticRegression(penalty_factor=pd.Series([50, 1, 0])).fit(X, Y)
    assert_array_equal(
        model.coef_, sl.LogisticRegression(penalty_factor=[50, 1, 0]).fit(X, Y).coef_
    )


@pytest.mark.parametrize("container", [dict, pd.Series])
@pytest.mark.parametrize(
    ("estimator", "parameter", "values"),
    [
        (sl.LogisticRegression(), "penalty_factor", [0, 1, 2]),
        (sl.GroupSparseLogisticRegression(1), "feature_groups", [0, 0, 1]),
        (sl.GroupSparseLogisticRegression(1), "keep", [True, False, False]),
    ],
)
def test_unmatched_feature_names_are_rejected(estimator, parameter, values, container):
    values_by_name = container(dict(zip("cbA", values, strict=True)))
    model = clone(estimator).set_params(**{parameter: values_by_name})
    with pytest.raises(ValueError, match=f"{parameter} must name columns of X, .*; got 'A'"):
        model.fit(X, Y)
    with pytest.raises(ValueError, match="X is not a data frame"):
        model.fit(ARRAY, Y)


def test_feature_groups_must_name_every_column():
    with pytest.raises(ValueError, match="omits 'c'"):
        sl.GroupSparseLogisticRegression(1, feature_groups={"a": 0, "b": 0}).fit(X, Y)


@pytest.mark.parametrize("keep", [{"c": True}, pd.Series({"c": True}), pd.Series(["c"], [7])])
def test_keep_takes_partial_mask_or_series_of_names(keep):
    model = sl.GroupSparseLogisticRegression(0, keep=keep).fit(X, Y)
    assert model.support_.tolist() == [False, False, True]


@pytest.mark.parametrize("names", [["oak", "ash", "elk"], ["Oak", "Ash", "Elm"]])
def test_columns_that_partly_name_classes_are_rejected(names):
    frame = OFFSET.set_axis(names, axis=1)
    with pytest.raises(ValueError, match="offset has the columns"):
        sl.LogisticRegression().fit(X, CLASSES[Y], offset=frame)
    with pytest.raises(ValueError, match="y_proba has the columns"):
        sl.log_loss(CLASSES[Y], ONE_HOT.set_axis(names, axis=1))


def test_integer_classes_are_matched_to_their_strings():
    model = sl.LogisticRegression().fit(X, Y)
    one_hot = ONE_HOT[UNSORTED_CLASSES].set_axis(list("201"), axis=1)
    probabilities = pd.DataFrame(model.predict_proba(X), columns=list("012"))
    assert model.score(X, one_hot) == pytest.approx(model.score(X, Y))
    actual = sl.log_loss(Y, probabilities[list("201")])
    assert actual == pytest.approx(metrics.log_loss(Y, probabilities))


@pytest.mark.parametrize(
    "estimator",
    [
        sl.LogisticRegression(),
        sl.LogisticRegressionCV([0.1, 1.0], cv=2),
        sl.FirthLogisticRegression(),
        sl.GroupSparseLogisticRegression(2),
        sl.GroupSparseLogisticRegressionCV(cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_frame_y_gives_sorted_classes(estimator, convert):
    expected = clone(estimator).fit(X, ONE_HOT.to_numpy(), offset=OFFSET.to_numpy())
    with pytest.warns(
        UserWarning, match=r"Pass labels as y, or y\[sorted\(y.columns\)\]"
    ) as record:
        model = clone(estimator).fit(
            X, convert(ONE_HOT[UNSORTED_CLASSES]), offset=OFFSET[UNSORTED_CLASSES[::-1]]
        )
    assert [warning.filename for warning in record] == [__file__]
    assert_array_equal(model.classes_, CLASSES)
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)


def test_dask_frame_y_gives_sorted_classes():
    table = dd.from_pandas(X.join(ONE_HOT), 3)
    model = sl.LogisticRegression(tol=1e-12).fit(table[list(X)], table[UNSORTED_CLASSES])
    assert_array_equal(model.classes_, CLASSES)
    assert_allclose(model.coef_, sl.LogisticRegression(tol=1e-12).fit(X, Y).coef_, atol=1e-4)


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss"])
def test_sklearn_scorers_agree_for_unsorted_target_columns(scoring):
    labels, scorer = np.where(Y == 0, "yes", "no"), metrics.get_scorer(scoring)
    expected = scorer(sl.LogisticRegression().fit(X, labels), X, labels)
    model = sl.LogisticRegression().fit(X, pd.DataFrame({"yes": Y == 0, "no": Y != 0}))
    assert scorer(model, X, labels) == pytest.approx(expected)
    assert scorer(model.to_sklearn(), X, labels) == pytest.approx(expected)


def test_positional_columns_beside_unsorted_frame_are_rejected():
    with pytest.raises(ValueError, match=r"offset must have columns named .* ambiguous"):
        sl.LogisticRegression().fit(X, ONE_HOT[UNSORTED_CLASSES], offset=OFFSET.to_numpy())
    with pytest.raises(ValueError, match=r"offset must have columns named .* ambiguous"):
        sl.LogisticRegression().fit(X, pd.DataFrame({"yes": Y == 0, "no": Y != 0}), offset=X.a)
    with pytest.raises(ValueError, match=r"labels=model\.classes_"):
        sl.log_loss(ONE_HOT[UNSORTED_CLASSES], np.full((150, 3), 1 / 3))


def test_probability_frame_is_matched_by_name_when_labels_are_passed():
    probabilities = pd.DataFrame(
        sl.LogisticRegression().fit(X, Y).predict_proba(X), columns=CLASSES
    )
    actual = sl.log_loss(CLASSES[Y], probabilities[UNSORTED_CLASSES], labels=CLASSES)
    assert actual == pytest.approx(metrics.log_loss(Y, probabilities))


@pytest.mark.parametrize("classes", [["yes", "no"], UNSORTED_CLASSES])
def test_export_sorts_classes_of_model_stored_with_unsorted_classes(classes):
    codes = Y % len(classes)
    frame = X.assign(group=np.resize(["p", "q"], len(X)))
    for features in (X, frame):
        model = sl.LogisticRegression().fit(features, codes)
        model.classes_ = np.array(classes, object)

        exported_model = model.to_sklearn()

        assert exported_model.classes_.tolist() == sorted(classes)
        assert_array_equal(exported_model.predict(features), model.predict(features))
        expected = model.predict_proba(features)[:, np.argsort(classes)]
        assert_allclose(exported_model.predict_proba(features), expected)


@pytest.mark.parametrize("seed", range(10))
def test_label_columns_with_rare_last_classes_are_not_counts(seed):
    rng = np.random.default_rng(seed)
    severity = rng.choice(3, 150, p=[0.6, 0.36, 0.04])
    outcome = seed % 2 + rng.choice(4, 150, p=[0.4, 0.3, 0.28, 0.02])
    y = pd.DataFrame({"outcome": outcome, "severity": severity})
    with pytest.raises(ValueError, match=r"'outcome', 'severity'.*targets=\"counts\""):
        sl.LogisticRegression().fit(X, y)
    model = sl.LogisticRegression(targets="counts").fit(X, y)
    expected_fraction = severity.sum() / y.to_numpy().sum()
    actual_fraction = np.average(model.predict_proba(X)[:, 1], weights=y.sum(axis=1))
    assert actual_fraction == pytest.approx(expected_fraction, abs=1e-3)


def test_series_with_default_index_is_matched_to_integer_column_names():
    model = sl.LogisticRegression(penalty_factor=pd.Series({0: 0.5}))
    expected = sl.LogisticRegression(penalty_factor=[1, 0.5, 1]).fit(X, Y)

    model.fit(X.set_axis([2, 0, 1], axis=1), Y)

    assert_array_equal(model.coef_, expected.coef_)


def test_series_with_default_index_raises_on_other_integer_column_names():
    model = sl.LogisticRegression(penalty_factor=pd.Series({0: 1, 1: np.inf, 2: 1}))
    with pytest.raises(ValueError, match=r"penalty_factor must name columns of X, .*; got 0"):
        model.fit(X.set_axis([1, 2, 3], axis=1), Y)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_unsorted_dummies_warn_and_sorted_dummies_score_correctly(is_sparse):
    y = pd.get_dummies(pd.Categorical(CLASSES[Y], UNSORTED_CLASSES), sparse=is_sparse)
    with pytest.warns(UserWarning, match="unsorted columns 'oak', 'ash', 'elm'"):
        sl.LogisticRegression().fit(X, y)

    sorted_y = y[sorted(y.columns)]
    model = sl.LogisticRegression().fit(X, sorted_y)

    scorer = metrics.get_scorer("roc_auc_ovr")
    assert scorer(model, X, sorted_y.to_numpy(bool)) == pytest.approx(scorer(model, X, CLASSES[Y]))


@pytest.mark.filterwarnings("error")
def test_unsorted_counts_and_functions_do_not_warn():
    model = sl.LogisticRegression().fit(X, 2 * ONE_HOT[UNSORTED_CLASSES])
    path = sl.regularization_path(X, ONE_HOT[UNSORTED_CLASSES], [1.0])

    assert_array_equal(model.classes_, CLASSES)
    assert path.classes.tolist() == UNSORTED_CLASSES
