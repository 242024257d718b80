"""`RegularizationPath.to_estimator`."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reference
from sklearn.base import clone

import softlogit as sl


def make_frame(n_classes):
    X, y = reference.make_dataset(120, 2, n_classes, signal=2)
    frame = pd.DataFrame({"age": X[:, 0], "area": list("abc") * 40, "debt": 10 * X[:, 1]})
    return frame, np.array(["no", "yes", "zero"])[y]


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"l1_ratio": 0, "class_weight": "balanced", "fit_intercept": False},
        {"l1_ratio": 0.5, "standardize": True, "lower_bounds": {"area": 0}},
        {"grouped": True, "penalty_factor": {"age": 0}, "label_smoothing": 0.1},
    ],
)
def test_estimator_matches_its_refit(options, n_classes):
    frame, y = make_frame(n_classes)
    path = sl.regularization_path(frame, y, [3, 0.1, 0.7], tol=1e-10, **options)

    model = pickle.loads(pickle.dumps(path)).to_estimator(0.7)

    expected = clone(model).fit(frame, y)
    assert {name: model.get_params()[name] for name in options} == options
    assert vars(model).keys() == vars(expected).keys()
    assert model.levels_ == expected.levels_
    np.testing.assert_array_equal(model.coef_names_, expected.coef_names_)
    np.testing.assert_allclose(model.predict_proba(frame), expected.predict_proba(frame), atol=1e-5)
    np.testing.assert_allclose(model.result_.ridge, expected.result_.ridge)
    assert model.result_.objective == pytest.approx(expected.result_.objective)
    for restored in (pickle.loads(pickle.dumps(model)), model.to_sklearn()):
        np.testing.assert_array_equal(restored.predict(frame), model.predict(frame))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["debt", "area", "age"]])


def test_estimator_requires_offset_and_owns_its_arrays():
    X, y = reference.make_dataset()
    path = sl.regularization_path(X, y, [1.0], offset=X[:, :3])
    rows = path.rows.copy()

    model = path.to_estimator(1)
    model.coef_[:] = model.intercept_[:] = model.result_.coef[:] = 0

    np.testing.assert_array_equal(path.rows, rows)
    with pytest.raises(ValueError, match="offset"):
        model.predict(X)


def test_unpenalized_estimator_supports_inference():
    X, y = reference.make_dataset()
    path = sl.regularization_path(X, y, [1, np.inf])

    table = sl.infer(path.to_estimator(np.inf), X, y)

    expected = sl.infer(sl.LogisticRegression(np.inf).fit(X, y), X, y)
    np.testing.assert_allclose(table.se, expected.se, rtol=1e-6)
    with pytest.raises(ValueError, match="feature selection"):
        sl.infer(path.to_estimator(1), X, y)


@pytest.mark.parametrize("C", [0.5, 0, np.nan, np.inf, "1", None])
def test_value_outside_path_raises(C):
    path = sl.regularization_path(*reference.make_dataset(), [0.1, 1])
    with pytest.raises(ValueError, match="C must be one of the path's Cs"):
        path.to_estimator(C)


def test_path_of_earlier_format_gives_numeric_model():
    frame, y = make_frame(2)
    frame = frame[["age", "debt"]]
    path = sl.regularization_path(frame, y, [1.0])

    with pytest.warns(UserWarning, match="earlier release"):
        model = replace(path, _estimator_state=None).to_estimator(1)

    expected = path.to_estimator(1)
    np.testing.assert_array_equal(model.predict_proba(frame), expected.predict_proba(frame))


def make_unsorted_counts(n_classes):
    frame, y = make_frame(n_classes)
    return frame, 2 * pd.get_dummies(y)[["yes", "zero", "no"] if n_classes == 3 else ["yes", "no"]]


@pytest.mark.parametrize(
    ("n_classes", "bounds"),
    [
        (2, {}),
        (2, {"lower_bounds": -0.1, "upper_bounds": 0.1}),
        (3, {"lower_bounds": {"age": {"yes": 1}}, "upper_bounds": 2}),
    ],
)
def test_estimator_sorts_columns_of_frame_y(n_classes, bounds):
    frame, counts = make_unsorted_counts(n_classes)
    path = sl.regularization_path(frame, counts, [1.0], l1_ratio=0, tol=1e-12, **bounds)

    model = path.to_estimator(1)

    expected = clone(model).fit(frame, counts)
    assert model.classes_.tolist() == sorted(counts.columns)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    np.testing.assert_allclose(model.result_.coef, expected.result_.coef, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(frame), expected.predict_proba(frame), atol=1e-5)


@pytest.mark.parametrize(("n_classes", "lower_bounds"), [(2, 0), (3, {"age": [1, 0, 0]})])
def test_path_rejects_bounds_that_depend_on_unsorted_columns(n_classes, lower_bounds):
    frame, counts = make_unsorted_counts(n_classes)
    with pytest.raises(ValueError, match="y must have sorted columns if lower_bounds"):
        sl.regularization_path(frame, counts, [1.0], lower_bounds=lower_bounds)


def test_estimator_rejects_offset_of_unsorted_columns():
    frame, counts = make_unsorted_counts(2)
    path = sl.regularization_path(frame, counts, [1.0], offset=frame.age.to_numpy())
    with pytest.raises(ValueError, match="requires sorted classes if the path has an offset"):
        path.to_estimator(1)
