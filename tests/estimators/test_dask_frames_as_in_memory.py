"""Calls on Dask frames with factors and zero weights give the same results as in memory."""

import pickle

import numpy as np
import pytest

import softlogit as sl

pd = pytest.importorskip("pandas")
dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")

FEATURES = ["x", "area"]


pytestmark = pytest.mark.usefixtures("synchronous_scheduler")


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=120)
    logits = np.outer(x, [-1, 0, 1]) + rng.gumbel(size=(120, 3))
    return pd.DataFrame(
        {
            "x": x,
            "area": rng.choice(list("abcd"), 120),
            "y": np.array(["low", "mid", "top"])[logits.argmax(axis=1)],
            "weight": rng.random(120),
            "cluster": rng.integers(0, 20, 120),
        }
    )


def make_both_frames(frame):
    return frame, dd.from_pandas(frame, npartitions=2)


@pytest.mark.parametrize("level", ["a", "c"], ids=["base level", "other level"])
def test_an_unpenalized_level_without_weight_is_unseen(frame, level):
    frame.loc[frame.area == level, "weight"] = 0
    tables = []
    for data in make_both_frames(frame):
        arguments = data[FEATURES], data.y, data.weight
        model = sl.LogisticRegression(C=np.inf).fit(*arguments)
        assert level not in model.levels_["area"]
        tables.append(sl.infer(model, *arguments))
    expected, actual = tables
    assert actual.terms.tolist() == expected.terms.tolist()
    np.testing.assert_allclose(actual.coef, expected.coef, atol=1e-6)
    np.testing.assert_allclose(actual.se, expected.se, rtol=1e-5)


@pytest.mark.parametrize("scoring", ["f1_macro", "matthews_corrcoef", sl.neg_log_loss_scorer])
def test_score_supports_the_scorers_of_fit(frame, scoring):
    model = sl.LogisticRegressionCV(Cs=[1.0], cv=2, scoring=scoring).fit(frame[FEATURES], frame.y)
    if isinstance(scoring, str):
        frame.loc[100, "y"] = "unseen"
    expected, actual = (
        model.score(data[FEATURES], data.y, data.weight) for data in make_both_frames(frame)
    )
    assert actual == pytest.approx(expected, rel=1e-12)


def test_cross_validation_supports_the_log_loss_scorer(frame):
    model = sl.LogisticRegressionCV(Cs=[1.0], cv=2, scoring=sl.neg_log_loss_scorer, tol=1e-10)
    expected, actual = (
        model.fit(data[["x"]], data.y, data.weight).scores_ for data in make_both_frames(frame)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_an_unpickled_table_attaches_dask_data(frame):
    X, y = frame[FEATURES], frame.y
    table = sl.infer(sl.LogisticRegression(C=np.inf).fit(X, y), X, y, clusters=frame.cluster)
    data = dd.from_pandas(frame, npartitions=2)
    restored_table = pickle.loads(pickle.dumps(table))
    restored_table.attach_data(data[FEATURES], data.y, clusters=data.cluster)
    pd.testing.assert_frame_equal(
        restored_table.marginal_effects().to_frame(), table.marginal_effects().to_frame(), rtol=1e-4
    )
    with pytest.raises(ValueError, match="X must be in memory for predictions with intervals"):
        table.predict(data[FEATURES])


def test_infer_supports_an_offset_column(frame):
    frame["y"] = frame.y == "top"
    tables = []
    for data in make_both_frames(frame):
        model = sl.LogisticRegression(C=np.inf).fit(data[["x"]], data.y, offset=data.weight)
        tables.append(sl.infer(model, data[["x"]], data.y, offset=data.weight))
    expected, actual = tables
    np.testing.assert_allclose(actual.coef, expected.coef, atol=1e-6)
    np.testing.assert_allclose(actual.se, expected.se, rtol=1e-5)


def test_the_separation_error_names_the_label(frame):
    data = dd.from_pandas(frame.assign(first=frame.y == "mid", second=frame.x > 0), npartitions=2)
    with pytest.raises(ValueError, match="separates the label 'second'"):
        sl.MultilabelLogisticRegression(C=np.inf).fit(data[["x"]], data[["first", "second"]])


@pytest.mark.parametrize("targets", ["labels", "counts", "multilabel"])
def test_log_loss_scorer_predicts_one_partition_at_a_time(frame, targets, monkeypatch):
    frame[["u", "v", "w"]] = np.random.default_rng(1).poisson(1.5, (120, 3)) + np.eye(3)[0]
    frame.loc[:59, "weight"] *= 10
    y_columns, model = ["u", "v", "w"], sl.LogisticRegression(targets="counts")
    if targets == "labels":
        y_columns, model = "y", sl.LogisticRegression()
    elif targets == "multilabel":
        frame[y_columns] = frame[y_columns] > 1
        model = sl.MultilabelLogisticRegression()
    model.fit(frame[FEATURES], frame[y_columns])
    row_counts, original_predict = [], type(model)._predict

    def record_row_count(self, X, *arguments):
        row_counts.append(X.shape[0])
        return original_predict(self, X, *arguments)

    expected = sl.neg_log_loss_scorer(model, frame[FEATURES], frame[y_columns], frame.weight)
    monkeypatch.setattr(type(model), "_predict", record_row_count)
    monkeypatch.setattr("softlogit.estimators.base.predict_lazily", None)
    data = dd.from_pandas(frame, npartitions=2)

    actual = sl.neg_log_loss_scorer(model, data[FEATURES], data[y_columns], data.weight)

    assert actual == pytest.approx(expected, rel=1e-12)
    assert row_counts == [60, 60]
