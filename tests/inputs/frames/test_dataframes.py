"""All functions give the same names, checks and messages for pandas, polars and pyarrow input."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import DataConversionWarning

import softlogit as sl

X, Y = reference.make_dataset(120, 3)
COLUMNS = dict(zip(["age", "pay", "tax"], X.T.copy(), strict=True))
TEXT_LABELS = ["abc"[k] for k in Y]
W = np.arange(9).reshape(3, 3) / 10

# These functions convert a pyarrow table or array to each supported container.
FRAMES = {
    "pandas": lambda table: table.to_pandas(),
    "pandas on Arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "table": lambda table: pa.concat_tables([table[:50], table[50:]]),
    "batch": lambda table: table.to_batches()[0],
}
SERIES = {
    "pandas": lambda array: array.to_pandas(),
    "pandas on Arrow": lambda array: pd.Series(pd.arrays.ArrowExtensionArray(array)),
    "pandas array": pd.arrays.ArrowExtensionArray,
    "polars": pl.from_arrow,
    "array": lambda array: array,
    "chunks": lambda array: pa.chunked_array([array[:50], array[50:]]),
}
parametrize_frames = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
parametrize_series = pytest.mark.parametrize("to_series", SERIES.values(), ids=SERIES)

ESTIMATOR_FACTORIES = [
    lambda: sl.LogisticRegression(np.inf),
    lambda: sl.LogisticRegressionCV([0.1, 1.0], cv=2),
    lambda: sl.GroupSparseLogisticRegression(1),
    lambda: sl.GroupSparseLogisticRegressionCV([1, 2], cv=2),
    sl.FirthLogisticRegression,
]


def fit_model(X, y=Y, **fit_params):
    return sl.LogisticRegression(np.inf).fit(X, y, **fit_params)


def list_entry_points(model):
    """Return the functions that take (X, y, weights). `model` must be fitted to X's columns."""
    return [
        *(factory().fit for factory in ESTIMATOR_FACTORIES),
        model.score,
        sl.check_existence,
        sl.CrossEntropy,
        lambda X, y, weights: sl.infer(model, X, y, weights),
        lambda X, y, weights: sl.neg_log_loss_scorer(model, X, y, weights),
        lambda X, y, weights: sl.regularization_path(X, y, 2, sample_weight=weights),
        lambda X, y, weights: sl.group_sparse_path(X, y, 2, sample_weight=weights),
        lambda X, y, weights: sl.sqr(X, y, 2, sample_weight=weights),
        lambda X, y, weights: sl.gradient_descent(X, y, sample_weight=weights),
    ]


@parametrize_frames
def test_column_names_propagate_to_results(frame):
    container = frame(pa.table(COLUMNS))
    names = list(COLUMNS)
    for factory in ESTIMATOR_FACTORIES:
        model, array_model = factory().fit(container, Y), factory().fit(X, Y)
        assert model.feature_names_in_.tolist() == names
        assert_allclose(model.predict_proba(container), array_model.predict_proba(X), atol=1e-9)
    assert sl.infer(fit_model(container), container, Y).terms.tolist() == ["intercept", *names]
    assert sl.regularization_path(container, Y, 2).feature_names.tolist() == names

    selector = sl.GroupSparseLogisticRegression(0, keep="tax").fit(container, Y)
    assert_array_equal(selector.transform(container), X[:, 2:])

    collinear_frame = frame(pa.table({**COLUMNS, "twice": 2 * X[:, 0]}))
    assert sl.check_existence(collinear_frame, Y).aliased.tolist() == ["twice"]
    assert X[7, 0].tobytes() not in pickle.dumps(fit_model(collinear_frame))


@parametrize_frames
def test_cross_validation_scores_match_for_frame_and_array(frame):
    search = sl.LogisticRegressionCV([0.01, 1.0], scoring="accuracy")
    expected = search.fit(X, TEXT_LABELS).scores_
    assert_array_equal(
        search.fit(frame(pa.table(COLUMNS)), pa.array(TEXT_LABELS)).scores_, expected
    )


def test_refit_on_array_deletes_feature_names():
    assert not hasattr(fit_model(pd.DataFrame(COLUMNS)).fit(X, Y), "feature_names_in_")


def test_separated_rows_are_reported_by_index_label():
    frame = pd.DataFrame({"dose": [0, 1, 1, 2]}, ["Ann", "Bob", "Cyd", "Dee"])
    with pytest.warns(sl.SeparationWarning):
        model = fit_model(frame, [0, 0, 1, 1])
    assert model.existence_.rows.tolist() == ["Ann", "Dee"]
    assert b"Bob" not in pickle.dumps(model)


def skip_if_unsupported_by_polars(factory, array):
    has_non_text_categories = (
        isinstance(array, pa.DictionaryArray) and array.type.value_type != pa.string()
    )
    if factory is pl.from_arrow and has_non_text_categories:
        pytest.skip("polars supports only string categories")


INVALID_COLUMNS = {
    "times": (np.arange(120).astype("M8[ms]"), "column 'pay' has type datetime"),
    "dates": ([datetime.date(2020, 1, 1)] * 120, "column 'pay' has type date"),
    "durations": (np.arange(120).astype("m8[ms]"), "column 'pay' has type duration"),
    "times of day": ([datetime.time(9)] * 120, "column 'pay' has type time"),
    "ragged lists": ([[1.0], [1.0, 2.0]] * 60, "olumn 'pay'"),
    "NaN": ([*Y[1:], np.nan], "NaN, in column 'pay'"),
    "infinity": ([*Y[1:], np.inf], "infinity, in column 'pay'"),
    "null integer": ([*Y[1:], None], "NaN, in column 'pay'"),
    "null boolean": ([True] * 119 + [None], "NaN, in column 'pay'"),
    "null category": (pa.array([*Y[1:], None]).dictionary_encode(), "column 'pay'"),
    "null text": ([*TEXT_LABELS[1:], None], "column 'pay'"),
    "all null": ([None] * 120, "NaN, in column 'pay'"),
}


@parametrize_frames
@pytest.mark.parametrize(("column", "cause"), INVALID_COLUMNS.values(), ids=INVALID_COLUMNS)
def test_error_names_invalid_column(frame, column, cause):
    skip_if_unsupported_by_polars(frame, column)
    valid_frame, invalid_frame = (
        frame(pa.table({**COLUMNS, "pay": values})) for values in (X[:, 1], column)
    )
    model = fit_model(valid_frame)

    for call in [
        *list_entry_points(model),
        lambda X, *_: model.predict(X),
        lambda X, *_: sl.infer(model, valid_frame, Y).predict_intervals(X),
        lambda X, *_: sl.spectral_bounds(X, W),
        lambda X, *_: sl.bohning_bound(X),
        lambda X, *_: fit_model(valid_frame, offset=X),
        lambda X, *_: fit_model(valid_frame, X),
        lambda X, *_: sl.log_loss(Y, X),
    ]:
        with pytest.raises(ValueError, match=cause):
            call(invalid_frame, Y, None)


@parametrize_series
@pytest.mark.parametrize("encode", [lambda array: array, lambda array: array.dictionary_encode()])
@pytest.mark.parametrize("labels", [TEXT_LABELS, (3 * Y).tolist()], ids=["text", "numbers"])
def test_label_series_is_read_and_nulls_raise(to_series, encode, labels):
    skip_if_unsupported_by_polars(to_series, encode(pa.array(labels)))
    # The slice leaves an unused label in the dictionary.
    model = fit_model(X, to_series(encode(pa.array([labels[0] * 2 + max(labels), *labels]))[1:]))
    assert model.classes_.tolist() == sorted(set(labels))
    assert_array_equal(model.coef_, fit_model(X).coef_)

    y_with_nulls = to_series(encode(pa.array([*labels[1:], None])))
    for call in (fit_model, model.score, lambda X, y: sl.infer(model, X, labels, clusters=y)):
        with pytest.raises(ValueError, match="missing"):
            call(X, y_with_nulls)


def test_label_chunks_may_have_different_dictionaries():
    chunks = pa.chunked_array(
        [pa.array(labels).dictionary_encode() for labels in (TEXT_LABELS[:1], TEXT_LABELS[1:])]
    )
    for container in (chunks, pd.Series(pd.arrays.ArrowExtensionArray(chunks))):
        assert_array_equal(fit_model(X, container).coef_, fit_model(X).coef_)


@parametrize_frames
def test_frame_y_is_read_as_indicators_or_labels(frame):
    indicators = frame(pa.table({label: k == Y for k, label in [(2, "c"), (0, "a"), (1, "b")]}))
    with pytest.warns(UserWarning, match="unsorted columns"):
        assert fit_model(X, indicators).classes_.tolist() == ["a", "b", "c"]
    model = fit_model(X, TEXT_LABELS)
    assert model.score(X, indicators) == np.mean(model.predict(X) == TEXT_LABELS)
    with pytest.warns(DataConversionWarning):
        assert_array_equal(fit_model(X, frame(pa.table({"kind": TEXT_LABELS}))).coef_, model.coef_)

    y_with_nulls = frame(pa.table({"kind": pa.array([*TEXT_LABELS[1:], None]).dictionary_encode()}))
    with pytest.warns(DataConversionWarning), pytest.raises(ValueError, match="column 'kind'"):
        fit_model(X, y_with_nulls)


def test_sparse_indicator_y_equals_labels():
    indicators = pd.get_dummies(pd.Series(TEXT_LABELS), sparse=True)
    assert_allclose(fit_model(X, indicators).coef_, fit_model(X).coef_, atol=1e-9)


@parametrize_series
def test_sample_weight_series_is_read_and_validated(to_series):
    weights = np.arange(120) % 3
    model = fit_model(X, sample_weight=to_series(pa.array(weights)))
    assert_allclose(
        model.coef_, fit_model(X.repeat(weights, 0), Y.repeat(weights)).coef_, atol=1e-8
    )
    for invalid_weights, cause in [
        ([*Y[1:], None], "contains NaN"),
        (Y.astype("M8[ms]"), "must hold numbers"),
    ]:
        with pytest.raises(ValueError, match=f"sample_weight {cause}"):
            fit_model(X, sample_weight=to_series(pa.array(invalid_weights)))


@parametrize_series
def test_groups_series_is_read_and_validated(to_series):
    search = sl.LogisticRegressionCV([1.0], cv=2)
    groups = np.arange(120) % 7
    expected = search.fit(X, Y, groups=groups).scores_
    for labels in (groups / 2, groups.astype(str)):
        assert_array_equal(search.fit(X, Y, groups=to_series(pa.array(labels))).scores_, expected)
    with pytest.raises(ValueError, match="groups contains NaN or missing"):
        search.fit(X, Y, groups=to_series(pa.array([None, *TEXT_LABELS[1:]]).dictionary_encode()))


def test_lazy_frames_raise():
    lazy_frame = pl.LazyFrame(COLUMNS)
    for call in list_entry_points(fit_model(X)):
        for arguments in ((lazy_frame, Y, None), (X, lazy_frame, None), (X, Y, lazy_frame)):
            with pytest.raises(ValueError, match=r"lazy frame.*collect"):
                call(*arguments)


@pytest.mark.parametrize(
    ("container", "error", "cause"),
    [
        (pd.DataFrame(X, columns=["a", 7, "b"]), TypeError, "column 7"),
        (pd.DataFrame(X, columns=["a", "b", "a"]), ValueError, "(?s)unique column names.*'a'"),
        (pa.table(list(X.T.copy()), ["a", "b", "a"]), ValueError, "(?s)unique column names.*'a'"),
    ],
)
@pytest.mark.parametrize("factory", ESTIMATOR_FACTORIES)
def test_invalid_column_names_raise_before_y_is_read(factory, container, error, cause):
    with pytest.raises(error, match=cause):
        factory().fit(container, None)


def test_multiindex_column_names_are_supported():
    names = [("pay", "may"), ("pay", "june"), ("tax", "may")]
    frame = pd.DataFrame(X, columns=pd.MultiIndex.from_tuples(names))
    table = sl.infer(fit_model(frame), frame, Y)
    assert table.wald_test(names[1]) == table.wald_test([names[1]]) == table.wald_test(1)
    assert table.to_frame().index[1] == (1, names[0])
    assert table.marginal_effects().to_frame().index[0] == (0, names[0])
    assert sl.sqr(frame, Y, 0, keep=[names[2]]).support.tolist() == [2]
    factors = pd.Series([np.inf, 1, 1], frame.columns)[::-1]
    assert not sl.LogisticRegression(penalty_factor=factors).fit(frame, Y).coef_[:, 0].any()


INDEXES = {
    "numbers": pd.RangeIndex(120),
    "text": pd.Index([f"r{n}" for n in range(120)]),
    "repeats": pd.Index(np.arange(120) // 3),
    "dates": pd.date_range("2020", periods=120),
    "two levels": pd.MultiIndex.from_product([range(60), ["a", "b"]]),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_permuted_index_raises(index):
    frame, y = pd.DataFrame(COLUMNS, index), pd.Series(Y, index)
    model = fit_model(frame, y)
    reversed_y, reversed_offset = y[::-1], frame[::-1]
    invalid_calls = [(call, frame, reversed_y, None) for call in list_entry_points(model)]
    invalid_calls += [(call, frame, y, reversed_y) for call in list_entry_points(model)]
    invalid_calls += [
        (lambda: fit_model(frame, offset=reversed_offset),),
        (model.predict, frame, reversed_offset),
        (sl.spectral_bounds, frame, W, reversed_y),
        (sl.LogisticRegressionCV([1.0], scoring="accuracy").fit(frame, y).score, frame, reversed_y),
        (lambda: sl.hessian_extremes(frame, W, offset=reversed_offset),),
        (lambda: sl.infer(model, frame, y, clusters=reversed_y),),
        (lambda: sl.LogisticRegressionCV().fit(frame, y, groups=reversed_y),),
        (lambda: sl.GroupSparseLogisticRegressionCV().fit(frame, y, groups=reversed_y),),
        (sl.log_loss, reversed_y, pd.DataFrame(model.predict_proba(frame), index)),
    ]

    for call, *arguments in invalid_calls:
        with pytest.raises(ValueError, match=r"in another order.*\.loc\[.*by position"):
            call(*arguments)


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_unrelated_index_is_aligned_by_position(index):
    for y_index in [*INDEXES.values(), pd.RangeIndex(120, 0, -1), index[[119, *range(1, 120)]]]:
        model = fit_model(pd.DataFrame(COLUMNS, index), pd.Series(Y, y_index))
        assert_allclose(model.coef_, fit_model(X).coef_, atol=1e-9)
