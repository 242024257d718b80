"""Test that a pickled table omits the training rows by default, and can reattach them."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import softlogit as sl

# The keys of the pickle format. To rename an attribute, map it in table_state.STORED_KEYS.
TABLE_KEYS = """_column_arguments _design_df _entry_df _features _formula _found _is_soft
    _profile_results _profiles_by_default _remarks _requires_named_offset _row_labels
    _vector_offset_index aic all_classes bic classes coef cov cov_type deviance df_method
    df_residual fit_intercept formula is_firth loglik n_clusters n_dropped n_observations
    n_parameters n_strata null_loglik odds_ratios pseudo_r2 reference se separation status
    store_data terms weight_type"""
ESTIMATE_KEYS = """W X aliases bread cells contrasts covariance drift frequencies has_offset
    indicators kinds loglik moments null_loglik offset outcomes sampling separation to_user
    unreplicated_direction weights"""
MOMENT_KEYS = "expected_fractions max_df to_coefficients variance_products whitening"
SAMPLING_KEYS = """clusters cov_type df_method has_counts has_soft_labels strata stratum_sizes
    weight_type weights"""


def make_frame(n_rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 2)), columns=["x", "shift"])
    frame.index = [f"user{index}@example.org" for index in range(n_rows)]
    return frame.assign(
        area=rng.choice(list("abc"), n_rows),
        y=1 * (frame.x + rng.logistic(size=n_rows) > 0),
        w=rng.uniform(1, 3, n_rows),
        unit=np.arange(n_rows) // 5,
    )


def fit_matrix(frame, **options):
    X = frame[["x", "area"]]
    model = sl.LogisticRegression(np.inf).fit(X, frame.y, frame.w)
    return sl.infer(model, X, frame.y, frame.w, **options)


def fit_survey(frame, **options):
    arguments = {"weights": "w", "clusters": "unit", "offset": "shift"}
    return sl.multinom("y ~ center(x) + area", frame, **arguments, **options)


def fit_firth(frame, **options):
    return sl.multinom("y ~ x + area", frame, firth=True, **options)


def get_arguments(fit, frame):
    return (frame[["x", "area"]], frame.y, frame.w) if fit is fit_matrix else (frame,)


def copy_by_pickling(table):
    return pickle.loads(pickle.dumps(table))


FITS = pytest.mark.parametrize("fit", [fit_matrix, fit_survey, fit_firth])


@FITS
def test_pickle_size_does_not_depend_on_row_count(fit):
    small_pickle, large_pickle = (pickle.dumps(fit(make_frame(n_rows))) for n_rows in (300, 900))
    assert abs(len(large_pickle) - len(small_pickle)) < 20
    assert b"example.org" not in large_pickle


@FITS
def test_restored_table_prints_tests_and_predicts(fit):
    frame = make_frame(100)
    table, new_rows = fit(frame), get_arguments(fit, frame)[0][:5]

    restored_table = copy_by_pickling(copy_by_pickling(table))

    assert restored_table.summary() == table.summary()
    pd.testing.assert_frame_equal(restored_table.to_frame(), table.to_frame())
    assert restored_table.wald_test("area") == table.wald_test("area")
    assert repr(restored_table.contrast({"intercept": 1})) == repr(table.contrast({"intercept": 1}))
    assert_allclose(restored_table.predict_intervals(new_rows), table.predict_intervals(new_rows))
    for call in (restored_table.margins, restored_table.marginal_effects):
        with pytest.raises(ValueError, match=r"attach_data.*store_data=True"):
            call()


@FITS
def test_rows_come_back_by_attach_data_store_data_or_copy(fit):
    frame = make_frame(100)
    table = fit(frame)
    shuffled_arguments = get_arguments(fit, frame.sample(frac=1, random_state=0))

    for other in (
        copy_by_pickling(table).attach_data(*shuffled_arguments),
        copy_by_pickling(fit(frame, store_data=True)),
        copy.copy(table),
        copy.deepcopy(table),
    ):
        assert_allclose(
            other.marginal_effects().conf_int(), table.marginal_effects().conf_int(), 1e-6
        )
        assert_allclose(other.anova(), table.anova(), rtol=1e-6)


@pytest.mark.parametrize(
    ("fit", "column"),
    [(fit_matrix, name) for name in ("x", "area", "y", "w")]
    + [(fit_survey, name) for name in ("x", "y", "shift", "unit")]
    + [(fit_firth, "y")],
)
def test_attach_data_rejects_other_data(fit, column):
    frame = make_frame(100)
    restored_table = copy_by_pickling(fit(frame))
    changed_frame = frame.assign(**{column: np.roll(frame[column], 1)})

    with pytest.raises(ValueError, match="requires the table's training data"):
        restored_table.attach_data(*get_arguments(fit, changed_frame))
    with pytest.raises(ValueError, match="attach_data"):
        restored_table.margins()


def test_stored_keys_of_table_are_unchanged():
    state = fit_survey(make_frame(100), store_data=True).__getstate__()
    estimate = state["_found"]
    stored_states = state, estimate, estimate["moments"], estimate["sampling"]
    expected = TABLE_KEYS, ESTIMATE_KEYS, MOMENT_KEYS, SAMPLING_KEYS
    assert [sorted(state) for state in stored_states] == [keys.split() for keys in expected]


def test_pickled_model_holds_positions_of_separated_rows_but_no_labels():
    frame = make_frame(100)
    positions = np.flatnonzero(frame.y)[:3]
    frame["rare"] = np.isin(np.arange(100), positions)
    with pytest.warns(sl.SeparationWarning):
        model = sl.LogisticRegression(np.inf).fit(frame[["x", "rare"]], frame.y)

    existence = copy_by_pickling(model).existence_

    assert b"example.org" not in pickle.dumps(model)
    assert model.existence_.rows.tolist() == frame.index[positions].tolist()
    assert (existence.rows, existence.row_indices.tolist()) == (None, positions.tolist())
    assert "row_indices" in repr(existence)
