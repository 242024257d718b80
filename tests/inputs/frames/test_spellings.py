"""Variant spellings of levels and labels, and numbers saved as text."""

import io
from unittest import mock

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model

import softlogit as sl
from softlogit.inputs.frames import spellings

ROW_COUNT = 240
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"x": RNG.normal(size=ROW_COUNT), "venue": np.resize(["caf\u00e9 bar", "home"], ROW_COUNT)}
)
Y = FRAME.x.to_numpy() + RNG.logistic(size=ROW_COUNT) > 0
LABELS = np.where(Y, "caf\u00e9 bar", "home").astype(object)
VARIANT_SPELLINGS = [
    " caf\u00e9 bar",
    "caf\u00e9 bar\t",
    "caf\u00e9  bar",
    "caf\u00e9\u00a0bar",
    "cafe\u0301 bar",
    "\uff43af\u00e9 bar",
    "\ufeffcaf\u00e9 bar",
    "caf\u00e9 bar.",
    "caf\u00e9 bar\0",
]
CONVERTERS = [pd.DataFrame, pl.from_pandas, pa.table, lambda frame: dd.from_pandas(frame, 3)]
ESTIMATORS = [
    sl.LogisticRegression(),
    sl.LogisticRegressionCV([1.0], cv=2),
    sl.FirthLogisticRegression(),
    sl.GroupSparseLogisticRegression(2),
    sl.GroupSparseLogisticRegressionCV(cv=2),
]


def replace_last(values, value):
    return [*values[:-1], value]


def make_frame(levels):
    return FRAME.assign(venue=np.resize(np.array(levels, object), ROW_COUNT))


@pytest.mark.parametrize("variant", [*VARIANT_SPELLINGS, "CAF\u00c9 Bar"], ids=ascii)
def test_variant_spelling_of_level_is_rejected_unless_categorical(variant):
    frame = FRAME.assign(venue=replace_last(FRAME.venue, variant))
    model = sl.LogisticRegression().fit(FRAME, Y)

    for call in (lambda: sl.LogisticRegression().fit(frame, Y), lambda: model.predict(frame)):
        with pytest.raises(ValueError, match=r"' and '.*differ only.*column 'venue'.*category"):
            call()
    categorical_frame = frame.astype({"venue": "category"})
    assert len(sl.LogisticRegression().fit(categorical_frame, Y).levels_["venue"]) == 3
    unseen_logit = model.intercept_[0] + model.coef_[0, 0] * frame.x.iloc[-1]
    assert model.decision_function(categorical_frame)[-1] == pytest.approx(unseen_logit)


@pytest.mark.parametrize("convert", CONVERTERS)
def test_text_is_checked_in_every_frame_library(convert):
    misspelled_frame = convert(FRAME.assign(venue=replace_last(FRAME.venue, "Home")))
    with pytest.raises(ValueError, match="'Home'"):
        sl.LogisticRegression().fit(misspelled_frame, Y)
    with pytest.raises(ValueError, match="'Home' and 'home'"):
        np.asarray(sl.LogisticRegression().fit(FRAME, Y).predict(misspelled_frame))
    with pytest.raises(ValueError, match="numbers saved as text"):
        sl.LogisticRegression().fit(convert(make_frame(["1", "2", "?"])), Y)


@pytest.mark.parametrize("model", ESTIMATORS, ids=lambda model: type(model).__name__)
def test_every_estimator_checks_spellings(model):
    misspelled_frame = FRAME.assign(venue=replace_last(FRAME.venue, "home "))
    with pytest.raises(ValueError, match="differ only"):
        model.fit(misspelled_frame, Y)
    with pytest.raises(ValueError, match="differ only"):
        model.fit(FRAME, replace_last(LABELS, "home "))
    with pytest.raises(ValueError, match="differ only"):
        model.fit(FRAME, Y).predict(misspelled_frame)


def test_files_read_with_and_without_initial_spaces_do_not_match():
    text = FRAME.to_csv(index=False, header=False).replace(",", ", ")
    train, test = (
        pd.read_csv(io.StringIO(text), names=list(FRAME), skipinitialspace=skip_spaces)
        for skip_spaces in (False, True)
    )
    with pytest.raises(ValueError, match="column 'venue'"):
        sl.LogisticRegression().fit(train, Y).predict(test)


@pytest.mark.parametrize("variant", VARIANT_SPELLINGS, ids=ascii)
def test_variant_spelling_of_label_is_rejected_unless_categorical(variant):
    y = pd.Series(replace_last(LABELS, variant), name="outcome")
    model = sl.LogisticRegression().fit(FRAME, LABELS)
    probabilities = np.full((ROW_COUNT, 3), 1 / 3)
    calls = [
        lambda: sl.LogisticRegression().fit(FRAME, y),
        lambda: model.score(FRAME, y),
        lambda: model.score(FRAME[-1:], y[-1:]),
        lambda: sl.neg_log_loss_scorer(model, FRAME, y),
        lambda: sl.log_loss(y, probabilities),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"labels.*differ only.*column 'outcome'"):
            call()

    for categorical_y in (y.astype("category"), pl.Series(y.tolist(), dtype=pl.Categorical)):
        model = sl.LogisticRegression().fit(FRAME, categorical_y)
        assert len(model.classes_) == 3
        assert model.score(FRAME, y) == np.mean(model.predict(FRAME) == y)


def test_labels_in_different_dask_partitions_are_compared():
    frame = FRAME.assign(y=np.repeat(["a", "b", "a "], ROW_COUNT // 3))
    table = dd.from_pandas(frame, 3)
    with pytest.raises(ValueError, match="'a' and 'a '"):
        sl.LogisticRegression().fit(table[["x"]], table.y)
    assert len(sl.LogisticRegression().fit(table[["x"]], table.y.astype("category")).classes_) == 3


def test_single_characters_are_distinct_labels():
    labels = ["\n", " ", "A", "a"]
    model = sl.LogisticRegression().fit(FRAME, np.resize(labels, ROW_COUNT))
    assert model.classes_.tolist() == labels


@pytest.mark.parametrize(
    "template",
    [
        *["{}%", "{} %", "${}", "-${}", "{} \u20ac", "USD {}", "({})", "{}-", "\u2212{}", "'{}"],
        *["{},000", "{}.000,50", "{} 000", "{}'000", "{},00,000", "{}.5", "{},5", "{}e-3"],
        *["{} kg", "{}k", "{} km/h", "{}\u00b0C"],
    ],
    ids=ascii,
)
def test_formatted_numbers_are_rejected_unless_categorical(template):
    frame = make_frame([template.format(number) for number in (5, 18, 35, 180)])
    with pytest.raises(ValueError, match=r"numbers saved as text.*column 'venue'.*category"):
        sl.LogisticRegression().fit(frame, Y)
    assert sl.LogisticRegression().fit(frame.astype({"venue": "category"}), Y).coef_.shape == (1, 5)


@pytest.mark.parametrize(
    "marker", ["?", "-", ".", " ", "n.a.", " NA", "#DIV/0!", "venue", "None", "Unknown"]
)
@pytest.mark.parametrize("integers", [range(2), range(18, 80), range(1950, 2000)])
def test_missing_value_marker_among_integers_is_named(integers, marker):
    with pytest.raises(
        ValueError, match=r"column 'venue', and the non-numeric values"
    ) as error_info:
        sl.LogisticRegression().fit(make_frame([*map(str, integers), marker]), Y)
    assert repr(marker) in str(error_info.value)


@pytest.mark.parametrize("non_numbers", [[], ["refused"]])
def test_many_unformatted_integers_are_rejected(non_numbers):
    """A column keeps its text dtype after the rows with a missing-value marker are dropped."""
    with pytest.raises(ValueError, match="numbers saved as text"):
        sl.LogisticRegression().fit(make_frame([*map(str, range(18, 80)), *non_numbers]), Y)


@pytest.mark.parametrize(
    "levels",
    [
        list(map(str, range(20))),
        [f"{code:03}" for code in range(60)],
        [*map(str, range(94100, 94160)), "missing"],
        ["0", "1", "2", "3+"],
        ["1st", "2nd", "3rd", "4th", "5th", "6th"],
        ["18-24", "25-34", "35-44"],
        ["36 months", "60 months"],
        [f"{row}{seat}" for row in range(1, 11) for seat in "ABC"],
        ["1.0.2", "1.1.0", "2.0.0"],
        ["private", "state", "?"],
        ["2G", "3G", "4G", "5G"],
        ["2G", "3G", "4G", "unknown"],
        ["1X", "2X", "3X"],
        ["1M", "3M", "6M", "1Y"],
        [*(f"{row}{seat}" for row in range(1, 31) for seat in "AB"), "31A"],
        [*map(str, range(1, 23)), "X", "Y"],
        ["b'1'", "b'2'", "b'3'"],
        ["", ".", "a"],
    ],
    ids=lambda levels: levels[-1],
)
def test_codes_are_levels(levels):
    frame = make_frame(levels)
    design = pd.get_dummies(frame, dtype=float)
    expected = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(design, Y)
    assert_allclose(sl.LogisticRegression(tol=1e-12).fit(frame, Y).coef_, expected.coef_, atol=1e-4)


@pytest.mark.parametrize(
    "levels",
    [
        [*map(str, range(20, 60)), "05", "?"],
        [*map(str, range(60)), "05"],
        [f"'{number}'" for number in range(20, 60)],
        [f'"{number}"' for number in range(20, 60)],
        [f"b'{number}'" for number in range(20, 60)],
        ["b'1'", "b'2'", "b'?'"],
        ["5", "50", "500", "10,000+"],
        ["100+", "1,000+", "50,000+"],
        [*map(str, range(1, 11)), "missing"],
        [*map(str, range(1, 11)), "unknown"],
        [*map(str, range(18, 80)), "X"],
        [f"{number}K" for number in range(20, 60)],
    ],
    ids=lambda levels: levels[-1],
)
def test_quantities_that_resemble_codes_are_rejected(levels):
    with pytest.raises(ValueError, match=r"numbers saved as text.*column 'venue'"):
        sl.LogisticRegression().fit(make_frame(levels), Y)


@pytest.mark.parametrize(
    "levels",
    [
        [f"Store {index}" for index in range(6000)],
        [f"{index:05}" for index in range(6000)] + ["missing"],
        [f"{index}{letter}" for index in range(3000) for letter in "AB"],
        [f"{index}{letter}" for index in range(1000) for letter in "ABCDEF"],
    ],
    ids=lambda levels: levels[-1],
)
def test_text_checks_normalize_only_sample_of_many_levels(levels):
    with mock.patch.object(
        spellings, "normalize_spelling", wraps=spellings.normalize_spelling
    ) as normalize:
        spellings.check_not_numeric_text(levels, "code")
        spellings.check_level_spellings(levels, "code")

    assert normalize.call_count < 300


@pytest.mark.parametrize("template", ["{}", "${}", "{}K", "{} kg"])
def test_many_quantities_are_rejected_despite_sampling(template):
    levels = [*map(template.format, range(3100)), *(f"item{index}" for index in range(2900))]
    with pytest.raises(ValueError, match="numbers saved as text"):
        spellings.check_not_numeric_text(levels, "amount")


@pytest.mark.parametrize(
    "variant", ["a  b", " a b", "a b ", "a b.", "a\tb", "a b\0", "A b"], ids=ascii
)
def test_variant_spelling_of_ascii_level_is_rejected(variant):
    for levels in (["a b", variant], [variant, "a b"]):
        with pytest.raises(ValueError, match="differ only"):
            spellings.check_level_spellings(levels, "venue")
