"""Test that levels and classes are found across all partitions of a Dask frame."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from test_dask_frames import FEATURES, make_dask_collection, make_table

import softlogit as sl

TABLE = make_table().assign(
    area=np.resize(["north", "south", "west"], 240), size=np.resize(["large", "small"], 240)
)


def split_in_two(values):
    return make_dask_collection(values.iloc[:100], values.iloc[100:])


def assert_matches_one_hot_fit(X_dask, X):
    """Compare a fit on `X_dask` with a fit on the indicators that pandas makes for X."""
    indicators = pd.get_dummies(X)
    expected = sl.LogisticRegression(tol=1e-10).fit(indicators, TABLE.label)
    actual = sl.LogisticRegression(tol=1e-10).fit(X_dask, TABLE.label)
    probabilities = actual.predict_proba(X_dask).compute()
    assert_allclose(probabilities, expected.predict_proba(indicators), atol=1e-4)


def test_object_column_of_text_is_categorical():
    X = TABLE[["a", "b", "area"]]
    assert_matches_one_hot_fit(split_in_two(X.astype({"b": object, "area": object})), X)


def test_categorical_columns_are_matched_by_name():
    X = TABLE[["area", "size"]]
    assert_matches_one_hot_fit(make_dask_collection(X[:100], X.iloc[100:, ::-1]), X)


def test_categories_of_different_partitions_are_merged():
    X = TABLE[["a", "area"]].assign(area=TABLE.area.where(TABLE.id < 200, "east"))
    partitions = (rows.astype({"area": "category"}) for rows in (X[:100], X[100:200]))
    assert_matches_one_hot_fit(make_dask_collection(*partitions, X[200:]), X)


@pytest.mark.parametrize(
    ("column", "second_spelling"), [("area", "North"), ("area", "north "), ("label", "x ")]
)
def test_second_spelling_in_another_partition_is_rejected(column, second_spelling):
    model = sl.LogisticRegression().fit(TABLE[["a", "area"]], TABLE.label)
    frame = split_in_two(
        TABLE.assign(**{column: TABLE[column].mask(TABLE.id >= 100, second_spelling)})
    )
    for method in (sl.LogisticRegression().fit, model.score):
        with pytest.raises(ValueError, match=repr(second_spelling)):
            method(frame[["a", "area"]], frame.label)


def test_categorical_labels_are_scored_as_spelled():
    model = sl.LogisticRegression().fit(TABLE[FEATURES], TABLE.label)
    y = TABLE.label.mask(TABLE.id >= 100, "x ").astype("category")
    expected = np.mean(model.predict(TABLE[FEATURES]) == y)
    assert model.score(split_in_two(TABLE[FEATURES]), split_in_two(y)) == pytest.approx(expected)


def test_numbers_saved_as_text_are_rejected():
    ages = (TABLE.id % 50).astype(str).mask(TABLE.id == 200, "?")
    with pytest.raises(ValueError, match="'age'"):
        sl.LogisticRegression().fit(split_in_two(ages.to_frame("age")), TABLE.label)


@pytest.mark.parametrize("labels", [TABLE.label, TABLE.label == "x"])
def test_columns_of_a_frame_y_are_sorted(labels):
    y = pd.get_dummies(labels).iloc[:, ::-1]
    expected = sl.LogisticRegression(tol=1e-10).fit(TABLE[FEATURES], labels)
    actual = sl.LogisticRegression(tol=1e-10).fit(split_in_two(TABLE[FEATURES]), split_in_two(y))
    assert actual.classes_.tolist() == sorted(set(labels))
    assert_allclose(actual.coef_, expected.coef_, atol=1e-4)


def test_class_column_that_only_one_partition_has_is_rejected():
    y = pd.get_dummies(TABLE.label)
    with pytest.raises(ValueError, match=r"adds the columns \['z'\]"):
        sl.LogisticRegression().fit(
            split_in_two(TABLE[FEATURES]), make_dask_collection(y[["y", "x"]][:100], y[100:])
        )


def test_logits_for_integer_classes_serve_as_an_offset():
    model = sl.LogisticRegression().fit(TABLE[FEATURES], TABLE.key * 5)
    X = dd.from_pandas(TABLE[FEATURES], 2)
    offset = model.decision_function(X).iloc[:, ::-1]
    expected = 2 * (TABLE[FEATURES] @ model.coef_.T + model.intercept_)
    assert_allclose(model.decision_function(X, offset).compute(), expected)


def test_categories_that_are_numbers_in_one_partition_and_text_in_another_are_rejected():
    X = TABLE[["key"]]
    partitions = (rows.astype("category") for rows in (X[:100], X[100:].astype(str)))
    with pytest.raises(ValueError, match=r"mixes text .* column 'key'"):
        sl.LogisticRegression().fit(make_dask_collection(*partitions), TABLE.label)
