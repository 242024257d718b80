"""Test pickling. The files in stored/ were written by released code, and must never change."""

import copy
import inspect
import io
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from results import make_clustered_table, make_formula_table, make_public_results
from sklearn.base import clone
from sklearn.datasets import load_iris

import softlogit as sl
from softlogit.inference.fit_state import Estimate


class PublicNamesUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.startswith("numpy") or (module == "softlogit" and name in sl.__all__)
        return super().find_class(module, name)


def test_pickle_contains_only_public_classes_and_no_training_data():
    X, y = reference.make_dataset(5000)
    model = sl.LogisticRegression().fit(X, y, X[:, 0] ** 2, X[:, :3])
    pickle_bytes = pickle.dumps(model)
    restored_model = PublicNamesUnpickler(io.BytesIO(pickle_bytes)).load()
    assert len(pickle_bytes) < 3000
    assert vars(restored_model).keys() == vars(model).keys()
    assert_array_equal(restored_model.predict_proba(X, X[:, :3]), model.predict_proba(X, X[:, :3]))


def test_scorer_and_exceptions_are_pickled_by_public_name():
    """A subprocess pickles the objects, because Dask overrides the pickling of exceptions."""
    code = """
import pickle, sys, softlogit as sl
model = sl.LogisticRegressionCV(scoring=sl.neg_log_loss_scorer)
errors = sl.MemoryLimitError("Over the limit."), sl.SeparationWarning("Separated.")
pickle.dump([model, *errors], sys.stdout.buffer)
"""
    pickle_bytes = subprocess.check_output([sys.executable, "-c", code])
    model, error, warning = PublicNamesUnpickler(io.BytesIO(pickle_bytes)).load()
    assert model.scoring is sl.neg_log_loss_scorer
    assert (type(error), str(error)) == (sl.MemoryLimitError, "Over the limit.")
    assert (type(warning), str(warning)) == (sl.SeparationWarning, "Separated.")


def test_classes_pickled_as_values_load():
    classes = pickle.loads((Path(__file__).parent / "stored" / "classes_3.pickle").read_bytes())
    assert "LogisticRegression" in classes
    assert classes == {name: getattr(sl, name) for name in classes}


def test_later_format_version_raises():
    state = sl.LogisticRegression().__getstate__()
    with pytest.raises(ValueError, match="Upgrade softlogit"):
        sl.LogisticRegression().__setstate__({**state, "_format_version": 999})


STORED_MODELS = {
    "logistic_regression_1": sl.LogisticRegression(C=2.0),
    "logistic_regression_2": sl.LogisticRegression(C=np.inf),
    "group_sparse_2": sl.GroupSparseLogisticRegression(2),
    "group_sparse_cv_2": sl.GroupSparseLogisticRegressionCV(3),
    "group_sparse_cv_3": sl.GroupSparseLogisticRegressionCV(3, random_state=0),
    "logistic_regression_cv_2": sl.LogisticRegressionCV(3, l1_ratios=1.0),
    "firth_2": sl.FirthLogisticRegression(),
}


@pytest.mark.filterwarnings("ignore::softlogit.SeparationWarning")
@pytest.mark.parametrize("name", STORED_MODELS)
def test_stored_model_matches_new_fit(name):
    iris = load_iris(as_frame=True)
    path = Path(__file__).parent / "stored" / f"{name}.pickle"
    stored_model = PublicNamesUnpickler(io.BytesIO(path.read_bytes())).load()
    expected = clone(STORED_MODELS[name])
    assert stored_model.get_params() == expected.get_params()
    if hasattr(stored_model, "C_"):
        # The adaptive search may evaluate a different grid in this release.
        expected.set_params(Cs=[stored_model.C_])
    expected.fit(iris.data, iris.target_names[iris.target])

    assert vars(stored_model).keys() == vars(expected).keys()
    assert all(hasattr(stored_model.result_, name) for name in vars(expected.result_))
    assert repr(stored_model.existence_) == repr(expected.existence_)
    assert stored_model.result_.objective == pytest.approx(expected.result_.objective)
    assert_array_equal(stored_model.predict(iris.data), expected.predict(iris.data))
    assert_allclose(
        stored_model.predict_proba(iris.data), expected.predict_proba(iris.data), atol=1e-9
    )


RESULTS = make_public_results()
# These attributes depend on the solver's iterates, which may change between releases.
SOLVER_DEPENDENT_ATTRIBUTES = {"n_iter", "n_passes", "gap", "gaps", "direction"}
# Earlier formats lack these attributes. `_variables` is a cache.
ADDED_IN_FORMAT_5 = {"deviance", "df_method", "row_indices", "_variables"}
# `_n_threads` is never stored.
ADDED_IN_FORMAT_6 = {"_averages", "_n_threads", "_row_labels"}


def to_user_coordinates(estimate):
    """Return the fields of `estimate` in user coordinates, since its internal basis may change."""
    from_user_matrix = np.linalg.pinv(estimate.to_user)
    to_user_matrix = np.kron(np.eye(estimate.W.shape[1] - 1), estimate.to_user)
    transformed_fields = {
        "X": estimate.X @ from_user_matrix,
        "W": estimate.to_user @ estimate.W,
        "covariance": to_user_matrix @ estimate.covariance @ to_user_matrix.T,
        "contrasts": estimate.contrasts @ np.linalg.pinv(to_user_matrix),
        "to_user": estimate.to_user @ from_user_matrix,
    }
    fields = {name: value for name, value in estimate.to_state(True).items() if name != "outcomes"}
    return tuple(value for _, value in sorted((fields | transformed_fields).items()))


def assert_equivalent(actual, expected):
    """Compare `actual` with `expected` recursively, ignoring the solver's intermediate iterates."""
    if isinstance(expected, sl.History):
        assert vars(actual).keys() == vars(expected).keys()
        assert_allclose(actual.objective[[0, -1]], expected.objective[[0, -1]])
    elif isinstance(expected, sl.Iterate):
        assert_equivalent(
            (actual.iteration, actual.support), (expected.iteration, expected.support)
        )
        assert actual.gradient_norm > 0
        X, y = load_iris(return_X_y=True)
        loss = reference.compute_loss_and_gradient(
            X, np.eye(3)[y], actual.coef, offset=actual.intercept
        )[0]
        assert actual.objective == pytest.approx(loss + (actual.coef**2).sum() / 2)
    elif isinstance(expected, Estimate):
        assert vars(actual).keys() == vars(expected).keys()
        assert_equivalent(to_user_coordinates(actual), to_user_coordinates(expected))
        if actual.rows.outcomes is not None:  # Format 4 added the outcomes.
            assert_array_equal(actual.rows.outcomes, expected.rows.outcomes)
    elif isinstance(expected, sl.Summary):  # Later releases print additional values.
        assert type(actual) is sl.Summary
        for stored_value, expected_value in ((actual, expected), (actual.html, expected.html)):
            assert (
                set()
                < set(re.findall(r"\d\.\d+", stored_value))
                <= set(re.findall(r"\d\.\d+", expected_value))
            )
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_equivalent(tuple(actual.values()), tuple(expected.values()))
    elif isinstance(expected, tuple):
        assert type(actual) is type(expected)
        for stored_value, expected_value in zip(actual, expected, strict=True):
            assert_equivalent(stored_value, expected_value)
    elif hasattr(expected, "__dict__"):
        assert type(actual) is type(expected)
        added_attributes = ADDED_IN_FORMAT_5 | ADDED_IN_FORMAT_6
        for name in vars(expected).keys() - SOLVER_DEPENDENT_ATTRIBUTES - added_attributes:
            assert_equivalent(getattr(actual, name), getattr(expected, name))
        if isinstance(expected, sl.Estimates):
            assert_equivalent((actual.z, actual.pvalues), (expected.z, expected.pvalues))
    elif np.asarray(expected).dtype.kind == "f":
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    else:
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", RESULTS)
def test_stored_result_matches_new_result(name):
    paths = list((Path(__file__).parent / "stored").glob(f"{name}_?.pickle"))
    assert paths
    for path in paths:
        stored = pickle.loads(path.read_bytes())
        if isinstance(stored, sl.RegularizationPath) and stored._estimator_state is None:
            # Format 6 added the state for `to_estimator`, which also works without it.
            with pytest.warns(UserWarning, match="earlier release"):
                assert_array_equal(stored.to_estimator(stored.Cs[0]).coef_, stored.coefs[0])
            vars(stored)["_estimator_state"] = RESULTS[name]._estimator_state
        assert_equivalent(stored, RESULTS[name])


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize("protocol", [2, 5])
def test_results_store_only_public_names(name, protocol):
    assert_equivalent(pickle.loads(pickle.dumps(RESULTS[name], protocol)), RESULTS[name])
    assert_equivalent(
        PublicNamesUnpickler(io.BytesIO(pickle.dumps(RESULTS[name]))).load(), RESULTS[name]
    )
    assert_equivalent(copy.deepcopy(RESULTS[name]), RESULTS[name])


def test_stored_inference_computes_effects_without_optional_dependencies():
    """The subprocess cannot import pandas or formulaic, which are optional dependencies."""
    path = Path(__file__).parent / "stored" / "inference_2.pickle"
    code = "import pickle, sys; sys.modules['pandas'] = sys.modules['formulaic'] = None; "
    code += f"print(pickle.load(open({str(path)!r}, 'rb')).marginal_effects())"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == str(RESULTS["estimates"]).strip()


@pytest.mark.parametrize("name", sorted(set(sl.__all__) - {"plot"}))
def test_getsource_finds_public_objects(name):
    assert re.search(rf"^(class|def) {name}\b", inspect.getsource(getattr(sl, name)), re.MULTILINE)


def test_stored_model_restores_categorical_encoding():
    frame = pd.DataFrame(
        {
            "age": [20, 30, 40, 50, 60, 70, 25, 35, 45, 55, 65, 75],
            "area": list("abc") * 4,
            "ward": pd.Categorical([2, 1] * 6, [2, 1]),
        }
    )
    path = Path(__file__).parent / "stored" / "factors_4.pickle"
    stored_model = PublicNamesUnpickler(io.BytesIO(path.read_bytes())).load()
    expected = clone(stored_model).fit(frame, [0, 1, 0, 1, 1, 0, 1, 0, 1, 0, 0, 1])

    assert stored_model.coef_names_.tolist() == ["age", "area[a]", "area[b]", "area[c]", "ward[1]"]
    assert_allclose(stored_model.predict_proba(frame), expected.predict_proba(frame), atol=1e-9)
    with pytest.raises(ValueError, match=r"column 'ward' .* unseen levels 3,"):
        stored_model.predict(frame.assign(ward=3))


def test_stored_wide_model_restores_packed_result():
    path = Path(__file__).parent / "stored" / "wide_4.pickle"
    stored_model = PublicNamesUnpickler(io.BytesIO(path.read_bytes())).load()
    expected = clone(stored_model).fit(np.cos(np.outer(range(20), range(500))), np.arange(20) % 2)
    assert (stored_model.alpha, stored_model.result_.coef.shape) == (0.5, (2, 500))
    assert_allclose(stored_model.result_.coef, expected.result_.coef, atol=1e-3)
    assert_array_equal(
        [stored_model.result_.ridge, 2 * stored_model.result_.lasso], np.full((2, 500), 0.5)
    )


def test_anova_raises_for_stored_inference_without_outcomes():
    table = pickle.loads((Path(__file__).parent / "stored" / "inference_3.pickle").read_bytes())
    assert str(table) == str(RESULTS["inference"])
    assert_allclose(table.margins().se, RESULTS["inference"].margins().se)
    with pytest.raises(ValueError, match="earlier release"):
        table.anova()


def test_stored_formula_inference_matches_new_fit():
    pickle_bytes = (Path(__file__).parent / "stored" / "formula_4.pickle").read_bytes()
    table, expected = PublicNamesUnpickler(io.BytesIO(pickle_bytes)).load(), make_formula_table()
    for render in (
        repr,
        lambda t: repr(t.marginal_effects()),
        lambda t: t.anova().round(6).to_csv(),
    ):
        assert render(table) == render(expected)


def test_stored_table_without_rows_matches_new_fit():
    pickle_bytes = (Path(__file__).parent / "stored" / "clustered_5.pickle").read_bytes()
    table = PublicNamesUnpickler(io.BytesIO(pickle_bytes)).load()
    expected, data = make_clustered_table()

    assert repr(table) == repr(expected)
    assert_allclose(table.predict(data).conf_int(), expected.predict(data).conf_int())
    assert repr(table.attach_data(data).marginal_effects()) == repr(expected.marginal_effects())


@pytest.mark.parametrize("name", ["inference_2", "inference_3", "inference_4", "formula_4"])
def test_stored_table_keeps_its_rows_when_pickled_again(name):
    table = pickle.loads((Path(__file__).parent / "stored" / f"{name}.pickle").read_bytes())
    repickled_table = pickle.loads(pickle.dumps(table))
    assert (repr(repickled_table), repr(repickled_table.margins())) == (
        repr(table),
        repr(table.margins()),
    )
