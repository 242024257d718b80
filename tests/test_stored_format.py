"""Test the names in pickles, which must not change when code is moved or renamed."""

import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from results import make_public_results

import softlogit as sl
from softlogit import serialization

PUBLIC_CLASSES = {
    name: getattr(sl, name) for name in sl.__all__ if isinstance(getattr(sl, name), type)
}
ESTIMATES_KEYS = "_remarks classes coef df_residual se status terms"
FITTED_KEYS = """_encoding _format_version classes_ coef_ feature_names_in_ intercept_
    n_features_in_ n_iter_ requires_offset_ result_"""
# To rename an attribute, keep its key here and translate it in __getstate__ and __setstate__. To
# add a key, give it a default in __setstate__ and raise FORMAT_VERSION. An estimator also stores
# its constructor's parameters, whose names are public.
STATE_KEYS = {
    "Contrasts": f"{ESTIMATES_KEYS} _sections test",
    "Estimates": f"{ESTIMATES_KEYS} _averages",
    "Existence": """aliased cells classes direction evidence features fit_intercept kind n_cells
        rank row_indices rows""",
    "FirthLogisticRegression": FITTED_KEYS,
    "FitResult": """coef coef_names collinear existence fit_intercept gap grouped groups history
        intercept is_bounded lasso n_iter n_passes objective observed_rate predicted_rate ridge
        solver status step step_rule support tau""",
    "GroupSparseLogisticRegression": f"{FITTED_KEYS} support_",
    "GroupSparseLogisticRegressionCV": f"""{FITTED_KEYS} n_features_ scores_ selection_frequency_
        sizes_ support_""",
    "History": "gradient_norm objective residual support",
    "LogisticRegression": FITTED_KEYS,
    "LogisticRegressionCV": f"""{FITTED_KEYS} C_ Cs_ alpha_ alphas_ coefs_paths_ l1_ratio_
        l1_ratios_ scores_""",
    "MemoryLimitError": "",
    "MultilabelLogisticRegression": """_encoding _format_version _indicator_dtype classes_ coef_
        feature_names_in_ intercept_ n_features_in_ n_iter_ result_""",
    "MultilabelResult": "gap n_iter n_passes objective solver status",
    "Probabilities": f"{ESTIMATES_KEYS} _errors _odds _title",
    "RegularizationPath": """Cs classes feature_names fit_intercept gaps n_iter objectives rows
        statuses _estimator_state""",
    "SeparationWarning": "",
    "SizePath": "results sizes",
    "SpectralBounds": """condition_number fit_intercept hessian_lipschitz lambda_max lambda_min
        lipschitz method""",
    "Summary": "html",
}
# Named tuples are stored by position, so the order of their fields is part of the format.
TUPLE_FIELDS = {
    "ChiSquare": "statistic df pvalue",
    "FTest": "statistic df pvalue",
    "Interval": "low high",
    "Iterate": "iteration coef intercept objective gradient_norm support",
    "StepRange": "reachable low high",
}


@pytest.fixture(scope="module")
def instances():
    """Return an instance of each picklable public class, by class name."""
    X, y = reference.make_dataset(60, 1, 2, signal=2)
    frame = pd.DataFrame({"x": X[:, 0], "region": list("abc") * 20})
    estimators = [
        sl.FirthLogisticRegression(),
        sl.GroupSparseLogisticRegression(2),
        sl.GroupSparseLogisticRegressionCV([2]),
        sl.LogisticRegression(),
        sl.LogisticRegressionCV([1.0]),
    ]
    objects = [estimator.fit(frame, y) for estimator in estimators]
    multilabel_model = sl.MultilabelLogisticRegression().fit(frame, y)
    objects += [multilabel_model, multilabel_model.result_]
    objects += [sl.MemoryLimitError("message"), sl.SeparationWarning("message")]
    return {type(value).__name__: value for value in [*objects, *make_public_results().values()]}


def get_stored_state(instance):
    return serialization._reduce_instance(instance)[2]


def test_every_public_class_has_pinned_format():
    """CrossEntropy cannot be pickled, and test_table_storage.py checks the state of Inference."""
    pinned_names = STATE_KEYS.keys() | TUPLE_FIELDS.keys()
    assert PUBLIC_CLASSES.keys() - pinned_names == {"CrossEntropy", "Inference"}


@pytest.mark.parametrize("name", STATE_KEYS)
def test_stored_state_keys_are_unchanged(name, instances):
    instance = instances[name]
    parameter_names = instance.get_params() if hasattr(instance, "get_params") else ()
    assert set(get_stored_state(instance)) == {*STATE_KEYS[name].split(), *parameter_names}


@pytest.mark.parametrize("name", TUPLE_FIELDS)
def test_stored_tuple_fields_are_unchanged(name):
    assert " ".join(PUBLIC_CLASSES[name]._fields) == TUPLE_FIELDS[name]


def test_stored_encoding_is_unchanged(instances):
    stored_encoding = get_stored_state(instances["LogisticRegression"])["_encoding"]
    assert stored_encoding == (("x", "region"), {1: (("a", "b", "c"), None, False)})


def test_stored_keys_of_wide_model_are_unchanged():
    model = sl.LogisticRegression(l1_ratio=0.5).fit(*reference.make_dataset(20, 600, 2))

    state = get_stored_state(model)
    result_state = get_stored_state(state["result_"])

    assert {key for key in state if key.startswith("_")} == {"_format_version", "_is_coef_shared"}
    assert result_state["_packed"].keys() == {"coef", "lasso", "ridge"}
    unpacked_keys = result_state.keys() - {"_packed"} | result_state["_packed"].keys()
    assert unpacked_keys == set(STATE_KEYS["FitResult"].split())


@pytest.mark.parametrize("name", PUBLIC_CLASSES)
def test_module_path_of_public_class_is_recorded(name):
    """A class that is pickled as a value names this path, so later releases must resolve it."""
    assert name in serialization.STORED_MODULE_PATHS[PUBLIC_CLASSES[name].__module__]


@pytest.mark.parametrize("module_path", ["moved.estimates", "moved.removed.estimates", "moved.new"])
def test_stored_module_path_resolves_after_move(module_path, tmp_path, monkeypatch):
    """Each `module_path` is a removed module, one in a removed package, or now a package."""
    (tmp_path / "moved" / "new").mkdir(parents=True)
    (tmp_path / "moved" / "new" / "__init__.py").write_text("IS_REAL_PACKAGE = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(serialization, "STORED_MODULE_PATHS", {module_path: ("Estimates", "FTest")})

    try:
        serialization.register_public_objects([])
        classes = pickle.loads(f"(c{module_path}\nEstimates\nc{module_path}\nFTest\nt.".encode())
        from moved.new import IS_REAL_PACKAGE
    finally:
        for name in {"moved", "moved.new", module_path}:
            sys.modules.pop(name, None)

    assert classes == (sl.Estimates, sl.FTest)
    assert IS_REAL_PACKAGE


def test_unknown_class_raises_error_that_names_it(instances):
    pickle_bytes = pickle.dumps(instances["LogisticRegression"]).replace(b"FitResult", b"NewResult")
    with pytest.raises(ValueError, match=r"'NewResult'.*Upgrade softlogit"):
        pickle.loads(pickle_bytes)


def test_unpickling_fitting_and_pickling_work_with_global_lazy_imports():
    X, y = reference.make_dataset(60, 3, 3, signal=2)
    model = sl.LogisticRegressionCV([1.0], scoring=sl.neg_log_loss_scorer).fit(X, y)
    script = """
import pathlib, pickle, sys
model, X, y = pickle.load(sys.stdin.buffer)
classes = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
pickle.dump((model.fit(2 * X, y), classes), sys.stdout.buffer)
"""
    classes_path = Path(__file__).parent / "stored" / "classes_3.pickle"
    command = [sys.executable, "-X", "lazy_imports=all", "-c", script, classes_path]

    output = subprocess.check_output(command, input=pickle.dumps((model, X, y)))

    refitted_model, classes = pickle.loads(output)
    assert_allclose(refitted_model.coef_, model.fit(2 * X, y).coef_)
    assert classes["LogisticRegression"] is sl.LogisticRegression
