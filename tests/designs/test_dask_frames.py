"""Test that Dask frames are read by column name, and that predictions stay with their rows."""

import datetime
from contextlib import nullcontext
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import reference
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

import softlogit as sl

FEATURES = ["a", "b", "c"]
CLASSES = ["x", "y", "z"]
N_ROWS = 240


def make_table():
    """Return features, labels, IDs, a shuffle key, and an offset column for each class."""
    X, codes = reference.make_dataset(N_ROWS, 3, 3, signal=3)
    offset = np.random.default_rng(0).standard_normal((N_ROWS, 3))
    return pd.DataFrame(np.c_[X, offset], columns=FEATURES + CLASSES).assign(
        label=np.array(CLASSES)[codes], id=np.arange(N_ROWS), key=np.arange(N_ROWS) % 7
    )


def make_dask_collection(*partitions):
    """Return a Dask frame or series that takes its metadata from the first partition."""
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(
            partitions.__getitem__,
            range(len(partitions)),
            meta=partitions[0].iloc[:0],
            enforce_metadata=False,
        )


def reverse_second_partition_columns(frame):
    return make_dask_collection(frame.iloc[:100], frame.iloc[100:, ::-1])


def compute_logits(model, table, offset=0):
    return table[FEATURES].to_numpy() @ model.coef_.T + model.intercept_ + np.asarray(offset)


@pytest.fixture(scope="module")
def table():
    return make_table()


@pytest.fixture(scope="module")
def model(table):
    return sl.LogisticRegression(tol=1e-10).fit(table[FEATURES], table.label)


def test_csv_files_with_different_column_orders_are_aligned_by_name(table, model, tmp_path):
    table[[*FEATURES, "label"]][:100].to_csv(tmp_path / "0.csv", index=False)
    table[["c", "label", "a", "b"]][100:].to_csv(tmp_path / "1.csv", index=False)
    frame = dd.read_csv(tmp_path / "*.csv")
    X = frame.drop(columns="label")

    assert_allclose(sl.LogisticRegression().fit(X, frame.label).coef_, model.coef_, atol=1e-2)
    assert_allclose(model.decision_function(X).compute(), compute_logits(model, table))
    assert model.score(X, frame.label) == model.score(table[FEATURES], table.label)


def test_columns_of_y_and_offset_are_matched_by_name(table):
    counts = 2 * pd.get_dummies(table.label, dtype=int)
    X, y, offset = map(reverse_second_partition_columns, (table[FEATURES], counts, table[CLASSES]))
    expected = sl.LogisticRegression(tol=1e-10).fit(table[FEATURES], counts, None, table[CLASSES])
    logits = compute_logits(expected, table, table[CLASSES])

    actual = sl.LogisticRegression(tol=1e-10).fit(X, y, None, offset)

    assert_allclose(actual.coef_, expected.coef_, atol=1e-4)
    assert_allclose(expected.decision_function(X, offset).compute(), logits)
    accuracy = np.mean(np.array(CLASSES)[logits.argmax(axis=1)] == table.label)
    assert expected.score(X, y, offset=offset) == pytest.approx(accuracy)


def test_offset_from_the_same_frame_is_matched_by_name(table, model):
    frame = dd.from_pandas(table, 2)
    offset = frame.map_partitions(
        lambda partition: partition[CLASSES[::-1] if partition.index[0] else CLASSES],
        meta=table[CLASSES],
        enforce_metadata=False,
    )
    actual = model.decision_function(frame[FEATURES], offset).compute()
    assert_allclose(actual, compute_logits(model, table, table[CLASSES]))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda X: X.drop(columns="b"), r"lacks the columns \['b'\]"),
        (lambda X: X.assign(d=1.0), r"adds the columns \['d'\]"),
        (lambda X: X.rename(columns={"b": "B"}), r"\['b'\] and adds the columns \['B'\]"),
        (lambda X: X[["a", "b", "c", "b"]], r"repeats the columns \['b'\]"),
        (lambda X: X.assign(b="text"), "column 'b'"),
    ],
)
def test_partition_with_different_schema_is_rejected(table, model, transform, message):
    X = make_dask_collection(table[FEATURES][:100], transform(table[FEATURES][100:]))
    with pytest.raises(ValueError, match=message):
        sl.LogisticRegression().fit(X, table.label)
    with pytest.raises(ValueError, match=message):
        model.predict(X).compute()
    with pytest.raises(ValueError, match=message):
        model.score(X, table.label)


def test_fit_accepts_partitions_with_different_numeric_dtypes(table):
    first_partition = table[FEATURES][:100].round().astype(np.int8)
    second_partition = table[FEATURES][100:170].astype(np.float32)
    third_partition = table[FEATURES][170:].astype("Float64")
    X = np.concatenate(
        [
            partition.to_numpy(float)
            for partition in (first_partition, second_partition, third_partition)
        ]
    )
    codes = pd.factorize(table.label, sort=True)[0]
    model = sl.LogisticRegression().fit(
        make_dask_collection(first_partition, second_partition, third_partition), codes
    )
    assert reference.Objective(X, codes).compute_gap(model) < 1e-6


@pytest.mark.parametrize(
    ("first_partition", "second_partition"),
    [
        (pd.Series([0, 1], dtype="int8"), pd.Series([1, 300])),
        (pd.Series([False, True]), pd.Series([1, 2])),
        (pd.Series(["b", "a"], dtype="category"), pd.Series(["c", "b"], dtype="category")),
        (pd.Series([0, 1], dtype="M8[s]"), pd.Series([10**9, 5], dtype="M8[ns]")),
    ],
)
def test_labels_with_different_dtypes_in_one_block_are_promoted(
    table, first_partition, second_partition
):
    y = make_dask_collection(first_partition.repeat(60), second_partition.repeat(60))
    labels = np.concatenate([first_partition.to_numpy(), second_partition.to_numpy()]).repeat(60)
    classes, codes = np.unique(labels, return_inverse=True)
    X = table[FEATURES].to_numpy()

    model = sl.LogisticRegression().fit(da.from_array(X), y)

    assert_array_equal(model.classes_, classes)
    assert reference.Objective(X, codes).compute_gap(model) < 1e-6


def test_labels_that_are_numbers_in_one_partition_and_text_in_another_are_rejected(table):
    y = make_dask_collection(pd.Series([0, 1] * 60), pd.Series(["0", "1"] * 60))
    with pytest.raises(ValueError, match="mixes labels"):
        sl.LogisticRegression().fit(da.from_array(table[FEATURES].to_numpy()), y)


@pytest.mark.parametrize(
    ("operation", "has_client"),
    [("shuffle", False), ("set_index", False), ("sort_values", False), ("set_index", True)],
)
def test_predictions_match_rows_after_a_shuffle(table, model, operation, has_client):
    options = {
        "n_workers": 1,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with (
        Client(processes=False, **options) if has_client else nullcontext(),
        dask.config.set({"dataframe.shuffle.method": "p2p" if has_client else "disk"}),
    ):
        frame = getattr(dd.from_pandas(table, 6), operation)("key")
        logits = model.decision_function(frame[FEATURES], frame[CLASSES])
        frame_with_logits = frame.assign(logit=logits["z"])[["id", "logit"]].compute()
        computed_logits, ids = dask.compute(logits, frame.id)
        score = sl.neg_log_loss_scorer(model, frame[FEATURES], frame.label)

    expected = compute_logits(model, table, table[CLASSES])
    assert_allclose(frame_with_logits.logit, expected[frame_with_logits.id, 2])
    assert_allclose(computed_logits, expected[ids])
    assert score == pytest.approx(sl.neg_log_loss_scorer(model, table[FEATURES], table.label))


@pytest.mark.parametrize("offset_type", ["none", "columns", "numpy", "pandas", "array", "frame"])
def test_predictions_are_assigned_to_a_filtered_frame(table, model, offset_type, tmp_path):
    """The frame has a non-unique index, unknown divisions and, once filtered, empty partitions."""
    dd.from_pandas(table, 6).to_parquet(tmp_path, write_index=False)
    frame, rows = (
        source[(source.a > 0) & (source.id % 120 >= 40)]
        for source in (dd.read_parquet(tmp_path), table)
    )
    values = rows[CLASSES].to_numpy()
    reversed_columns = rows[CLASSES[::-1]].reset_index(drop=True)
    offset = {
        "none": None,
        "columns": frame[CLASSES[::-1]],
        "numpy": values,
        "pandas": reversed_columns,
        "array": da.from_array(values, 17),
        "frame": dd.from_pandas(reversed_columns, 2),
    }[offset_type]

    probability = model.predict_proba(frame[FEATURES], offset)["y"]
    actual = frame.assign(probability=probability)[["id", "probability"]].compute()

    logits = compute_logits(model, rows, 0 if offset is None else values)
    assert_array_equal(actual.id, rows.id)
    assert_allclose(actual.probability, softmax(logits, axis=1)[:, 1])


def test_predictions_are_lazy_and_keep_the_index_and_divisions(table, model):
    indexed_table = table.set_index(table.id * 3)
    X = dd.from_pandas(indexed_table[FEATURES], 3)
    logits = compute_logits(model, table)
    expected_by_method = {
        "decision_function": logits,
        "predict_proba": softmax(logits, axis=1),
        "predict_log_proba": log_softmax(logits, axis=1),
    }
    for method, expected in expected_by_method.items():
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("X was computed.")):
            actual = getattr(model, method)(X)
        assert actual.divisions == X.divisions
        pd.testing.assert_frame_equal(
            actual.compute(), pd.DataFrame(expected, indexed_table.index, CLASSES)
        )


def test_binary_log_odds_are_a_series(table):
    model = sl.LogisticRegression().fit(table[FEATURES], table.a > table.b, offset=table.x)
    frame = dd.from_pandas(table, 3)
    expected = compute_logits(model, table)[:, 0] + table.x.rename("log_odds")
    for offset in (frame.x, table.x):
        actual = model.decision_function(frame[FEATURES], offset)
        pd.testing.assert_series_equal(actual.compute(), expected)


def test_offset_with_other_rows_is_rejected(table, model):
    frame = dd.from_pandas(table, 3)
    with pytest.raises(ValueError, match="a partition of offset must have"):
        model.predict(frame[FEATURES], frame[frame.a > 0][CLASSES]).compute()
    with pytest.raises(ValueError, match="index of offset"):
        model.predict(frame[FEATURES], frame[CLASSES].sample(frac=1, random_state=0)).compute()
    shuffled_frame = frame.shuffle("key", shuffle_method="disk")
    with pytest.raises(ValueError, match="the same shuffle"):
        model.predict(shuffled_frame[FEATURES], shuffled_frame[CLASSES].repartition(npartitions=2))


@pytest.mark.parametrize(
    "classes",
    [
        [False, True],
        [2, 10],
        [1.0, 2.0],
        ["no", "yes"],
        [b"no", b"yes"],
        [Decimal(1), Decimal(2)],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        pd.date_range("2020", periods=2, unit="ns"),
        pd.date_range("2020", periods=2, tz="UTC"),
        pd.to_timedelta([1, 2], "D"),
    ],
    ids=lambda classes: repr(classes[0]),
)
def test_predictions_are_written_to_parquet_with_ids(table, classes, tmp_path):
    y = pd.Series(classes).take((table.a > 0).astype(int))
    model = sl.LogisticRegression().fit(table[FEATURES], y.set_axis(table.index))
    frame = dd.from_pandas(table, 2)
    X = frame[FEATURES]

    model.predict_proba(X).assign(id=frame.id, label=model.predict(X)).to_parquet(tmp_path)

    actual = pd.read_parquet(tmp_path).sort_values("id")
    is_positive = compute_logits(model, table)[:, 0] > 0
    assert actual.label.tolist() == [classes[int(value)] for value in is_positive]
    assert_allclose(actual.iloc[:, :2], model.predict_proba(table[FEATURES]))


def test_cv_estimator_scores_a_frame_by_log_loss(table):
    model = sl.LogisticRegressionCV([1.0], scoring="neg_log_loss").fit(table[FEATURES], table.label)
    frame = dd.from_pandas(table, 3)
    log_probabilities = log_softmax(compute_logits(model, table), axis=1)
    expected = log_probabilities[pd.get_dummies(table.label).to_numpy()].mean()
    assert model.score(frame[FEATURES], frame.label) == pytest.approx(expected)


def test_fit_accepts_delayed_partitions_with_unverified_metadata(table, model):
    partitions = [dask.delayed(table[:100]), dask.delayed(table[100:])]
    frame = dd.from_delayed(partitions, table[:0], verify_meta=False)
    actual = sl.LogisticRegression(tol=1e-10).fit(frame[FEATURES], frame.label)
    assert_allclose(actual.coef_, model.coef_, atol=1e-4)


def test_cv_log_loss_score_on_dask_frame_applies_offset():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=60), "shift": rng.normal(size=60), "y": [0, 1] * 30})
    model = sl.LogisticRegressionCV([1.0], scoring="neg_log_loss")
    model.fit(table[["x"]], table.y, offset=table["shift"])
    probabilities = model.predict_proba(table[["x"]], table["shift"])
    frame = dd.from_pandas(table, 3)

    score = model.score(frame[["x"]], frame.y, offset=frame["shift"])

    assert score == pytest.approx(np.log(probabilities[np.arange(60), table.y]).mean())
