"""Save the results of many calls, or compare them bit for bit with a saved file.

The comparison verifies that a refactoring changes no result. The script uses only the public API,
so it runs on both revisions. Rounding depends on the CPU and the libraries, so both runs must use
the same environment.
"""

import argparse
import hashlib
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from cases import generate_dataset
from policy_problems import PROBLEMS, TRANSFORMS, fit_problem
from sklearn.base import clone

import softlogit as sl

THREAD_COUNT = 2
RESULT_FIELDS = "coef", "intercept", "objective", "gap", "n_iter", "n_passes", "status"


def encode_value(value):
    """Return text that identifies `value` exactly: a scalar's repr, or a hash of an array."""
    if isinstance(value, tuple):
        return ", ".join(map(encode_value, value))
    array = np.asarray(value)
    if array.ndim == 0 or array.dtype.kind in "OTU":
        return repr(array.tolist())
    return f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"


def get_fields(result, *names):
    return {name: getattr(result, name) for name in names}


def run_policy_problem(name):
    return get_fields(fit_problem(name).result_, *RESULT_FIELDS)


def run_estimator(estimator, X, y, *attribute_names):
    model = clone(estimator).set_params(n_threads=THREAD_COUNT).fit(X, y)
    return (
        get_fields(model.result_, *RESULT_FIELDS)
        | get_fields(model, *attribute_names)
        | {"probabilities": model.predict_proba(X)}
    )


def run_path(X, y, **options):
    path = sl.regularization_path(X, y, 12, n_threads=THREAD_COUNT, **options)
    return get_fields(path, "Cs", "coefs", "intercepts", "objectives", "gaps", "statuses", "n_iter")


def run_size_path(X, y):
    path = sl.group_sparse_path(X, y, 6, n_threads=THREAD_COUNT)
    return {name: [getattr(result, name) for result in path.results] for name in RESULT_FIELDS}


def run_solver_function(function, X, y, **options):
    return get_fields(function(X, y, n_threads=THREAD_COUNT, **options), *RESULT_FIELDS)


def run_inference(estimator, X, y, interval_method="wald", **options):
    model = clone(estimator).set_params(n_threads=THREAD_COUNT).fit(X, y)
    inference = sl.infer(model, X, y, **options)
    return {
        "z": inference.z,
        "intervals": inference.conf_int(method=interval_method),
        "wald_test": inference.wald_test([0, 1]),
        "marginal_effects": inference.marginal_effects().z,
    }


def run_formula(frame, y):
    inference = sl.multinom("y ~ a * factor + I(b**2)", frame.assign(y=y))
    return {"z": inference.z, "intervals": inference.conf_int()}


def run_existence_check(X, y):
    existence = sl.check_existence(X, y, n_threads=THREAD_COUNT)
    return get_fields(existence, "kind", "rank", "direction", "rows")


def run_spectrum(X, y):
    model = sl.LogisticRegression(n_threads=THREAD_COUNT).fit(X, y)
    bounds = sl.spectral_bounds(X, model, n_threads=THREAD_COUNT)
    return {
        "extremes": sl.hessian_extremes(X, model, n_threads=THREAD_COUNT),
        "bohning_bound": sl.bohning_bound(X, n_threads=THREAD_COUNT),
    } | get_fields(bounds, "lambda_min", "lambda_max")


def list_calls():
    """Return a dict of named callables, each of which returns a dict of arrays and scalars."""
    small_dataset = generate_dataset(300, 4, 3)
    medium_dataset = generate_dataset(1500, 60, 5)
    text_dataset = generate_dataset(800, 900, 3, 0.02)
    frame = pd.DataFrame(small_dataset[0], columns=list("abcd"))
    frame["factor"] = pd.Categorical(np.arange(len(frame)) % 5)
    unpenalized_model = sl.LogisticRegression(np.inf)
    firth_model = sl.FirthLogisticRegression()
    group_lasso = sl.LogisticRegression(0.5, l1_ratio=1, grouped=True)
    ridge_cv = sl.LogisticRegressionCV(random_state=0)
    lasso_cv = sl.LogisticRegressionCV(l1_ratios=[0.5, 1], random_state=0)
    subset_cv = sl.GroupSparseLogisticRegressionCV(6, random_state=0)
    return {name: partial(run_policy_problem, name) for name in PROBLEMS} | {
        "CV, ridge": partial(run_estimator, ridge_cv, *medium_dataset, "C_"),
        "CV, lasso": partial(run_estimator, lasso_cv, *small_dataset, "C_"),
        "CV, subset": partial(run_estimator, subset_cv, *medium_dataset),
        "group lasso, factor": partial(run_estimator, group_lasso, frame, small_dataset[1]),
        "Firth, two classes": partial(run_estimator, firth_model, *generate_dataset(200, 8, 2)),
        "path, ridge": partial(run_path, *medium_dataset, l1_ratio=0),
        "path, lasso, text": partial(run_path, *text_dataset),
        "path, group lasso": partial(run_path, *medium_dataset, grouped=True),
        "path, subsets": partial(run_size_path, *medium_dataset),
        "sqr": partial(run_solver_function, sl.sqr, *medium_dataset, n_features=5),
        "descent, optimal step": partial(
            run_solver_function, sl.gradient_descent, *small_dataset, step="optimal"
        ),
        "descent, accelerated": partial(
            run_solver_function,
            sl.gradient_descent,
            *small_dataset,
            accelerate=True,
            precondition=True,
        ),
        "infer, profile": partial(run_inference, unpenalized_model, *small_dataset, "profile"),
        "infer, clusters": partial(
            run_inference, unpenalized_model, *small_dataset, clusters=np.arange(300) % 60
        ),
        "infer, Firth": partial(run_inference, firth_model, *small_dataset),
        "multinom": partial(run_formula, frame, small_dataset[1]),
        "existence, overlap": partial(run_existence_check, *medium_dataset),
        "existence, quasi-complete": partial(
            run_existence_check, *TRANSFORMS["flagged"](*small_dataset)
        ),
        "existence, complete": partial(
            run_existence_check, *TRANSFORMS["separable"](*small_dataset)
        ),
        "spectrum, small": partial(run_spectrum, *small_dataset),
        "spectrum, medium": partial(run_spectrum, *medium_dataset),
    }


def compute_fingerprint():
    """Return the encoded value of each field of each call, keyed by "call: field"."""
    return {
        f"{call_name}: {field_name}": encode_value(value)
        for call_name, call in list_calls().items()
        for field_name, value in call().items()
    }


def list_differences(expected, actual):
    """Return a line for each key that is missing from a fingerprint or differs between the two."""
    return [
        f"{key}: expected {expected.get(key)}, got {actual.get(key)}"
        for key in expected | actual
        if expected.get(key) != actual.get(key)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "compare"])
    parser.add_argument("path", type=Path, help="the JSON file of saved results")
    arguments = parser.parse_args()
    if arguments.action == "save":
        arguments.path.write_text(json.dumps(compute_fingerprint(), indent=2) + "\n")
        return 0
    expected = json.loads(arguments.path.read_text())
    differences = list_differences(expected, compute_fingerprint())
    print(*differences, f"{len(differences)} of {len(expected)} values differ.", sep="\n")
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
