"""Validate the arguments that define a Hessian: X, weights, ridge and coefficients, but no y."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from softlogit.analysis.spectrum.intervals import Interval
from softlogit.array_types import Array, FloatArray
from softlogit.designs.targets import Targets
from softlogit.fitting.preprocessing.class_mapping import to_class_rows
from softlogit.fitting.result import FitResult
from softlogit.inputs import options
from softlogit.inputs.coefficients import read_coefficients, to_feature_major
from softlogit.inputs.data.features import check_finite_features
from softlogit.inputs.data.numeric_arrays import (
    read_finite_array,
    read_float_array,
    read_non_negative_vector,
)
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.data.targets import (
    check_nonzero_weights,
    check_required_offset,
    read_offset,
    read_weights,
)
from softlogit.inputs.distributed.shards import ParseOptions, read_shards
from softlogit.inputs.frames.categorical_detection import check_no_categoricals
from softlogit.inputs.frames.dataframes import is_dask
from softlogit.inputs.frames.feature_names import check_columns
from softlogit.inputs.frames.one_hot_encoding import Encoding, read_design
from softlogit.inputs.messages import format_value
from softlogit.objective.penalties import make_zero_penalty
from softlogit.objective.problem import Problem
from softlogit.objective.sharded_problem import ShardedProblem

# The square of a value below this limit is finite in float64.
MAX_MAGNITUDE = 1e150


def read_unlabeled_problem(
    X: Any,
    classes: Array,
    sample_weight: Any,
    offset: Any,
    intercept: bool,
    n_threads: Any,
    encoding: Encoding | None = None,
) -> Problem:
    """Return a problem without y, on the rows with positive weight, with one output per class."""
    design: Any
    targets: Targets
    if is_dask(X):
        parse_options = ParseOptions(classes, encoding=encoding)
        _, design, targets = read_shards(X, None, sample_weight, offset, parse_options, n_threads)
    else:
        design = read_design(X, encoding, options.read_thread_count(n_threads))
        check_finite_features(design, X)
        check_row_order(X, sample_weight=sample_weight, offset=offset)
        targets = Targets(len(classes), weights=read_weights(sample_weight, design.n_rows))
        check_nonzero_weights(targets)
        targets = replace(targets, offset=read_offset(offset, design.n_rows, classes))
    if not design.column_max_abs.max() < MAX_MAGNITUDE:
        raise ValueError(
            f"The absolute values of X must be less than {MAX_MAGNITUDE:g}, or the Hessian "
            f"overflows; got {design.column_max_abs.max():g}. Rescale X."
        )
    n_outputs = len(classes) if len(classes) > 2 else 1
    penalty = make_zero_penalty(design.n_features)
    problem_type: type[Problem] = ShardedProblem if is_dask(X) else Problem
    problem = problem_type(design, targets, n_outputs, penalty, intercept)
    return problem.with_all_classes().drop_zero_weight_rows()


def apply_ridge_argument(problem: Problem, ridge: Any) -> Problem:
    if ridge is None:
        return problem
    strengths = read_non_negative_vector(ridge, problem.design.n_features, "ridge", "feature")
    return problem.with_ridge(np.append(strengths, 0.0))


def read_hessian_arguments(
    X: Any, W: Any, sample_weight: Any, intercept: Any, ridge: Any, offset: Any, n_threads: Any
) -> tuple[Problem, FloatArray]:
    """Return the problem on the rows with positive weight, and the feature-major coefficients.

    W is a fitted model, a FitResult, or an array of shape (n_classes, n_features).
    """
    classes = getattr(W, "classes_", None)
    encoding = getattr(W, "_encoding", None)
    if not isinstance(W, BaseEstimator):
        check_no_categoricals(X)
    if isinstance(W, BaseEstimator | FitResult):
        if intercept is not None or ridge is not None:
            raise ValueError(
                "intercept and ridge must be None when W is a fitted model or a FitResult, which "
                f"has its own intercept and ridge; got intercept={format_value(intercept)}, "
                f"ridge={format_value(ridge)}."
            )
        result = W if isinstance(W, FitResult) else _read_model_result(W, X, offset)
        W, intercept_values = result.coef, result.intercept
        ridge, has_intercept = result.ridge, result.fit_intercept
    else:
        W = read_float_array(W, "W")
        has_intercept = intercept is not None
        if W.ndim != 2 or len(W) < 2:
            raise ValueError(
                f"W must be 2D, with a row for each of 2 or more classes; got shape {W.shape}. "
                "For two classes and one row w, pass [-w/2, w/2], or the fitted model."
            )
        intercept_values = read_finite_array(
            np.zeros(len(W)) if intercept is None else intercept, "intercept"
        )
        if intercept_values.shape != (len(W),):
            raise ValueError(
                f"intercept must have shape {(len(W),)}, with one value per class; got shape "
                f"{intercept_values.shape}."
            )
    classes = np.arange(len(W)) if classes is None else classes
    problem = read_unlabeled_problem(
        X, classes, sample_weight, offset, has_intercept, n_threads, encoding
    )
    coef = read_coefficients(W, problem, np.float64)
    coef[-1] = intercept_values
    coef_max_abs = abs(coef).max(axis=1).clip(max=MAX_MAGNITUDE)
    logit_bound = np.append(problem.design.column_max_abs, 1.0) @ coef_max_abs
    if not logit_bound < MAX_MAGNITUDE:
        raise ValueError(
            f"The bound on the logits of X and W must be less than {MAX_MAGNITUDE:g}, or the "
            f"logits overflow; got {logit_bound:g}. Rescale X or W."
        )
    return apply_ridge_argument(problem, ridge), coef


def _read_model_result(model: Any, X: Any, offset: Any) -> FitResult:
    """Validate `model` against X and `offset`, and return its result with the current `coef_`."""
    check_is_fitted(model, "coef_")
    if hasattr(model, "multilabel_"):
        raise ValueError(
            f"W must be a single multinomial model; got {type(model).__name__}, which has one "
            "model for each label. Fit LogisticRegression to one label."
        )
    if not isinstance(getattr(model, "result_", None), FitResult):
        raise ValueError(
            f"W must be a softlogit model; got {type(model).__name__}. For any other model, pass "
            "its coef_ as W, with intercept and ridge."
        )
    check_columns(model, X)
    check_required_offset(model, offset)
    if getattr(model, "class_weight", None) is not None:
        raise ValueError(
            "W must be a model without class weights, which depend on y; got "
            f"class_weight={format_value(model.class_weight)}. Pass its result_ as W, and the "
            "product of each row's sample and class weights as sample_weight."
        )
    W = to_class_rows(to_feature_major(model.coef_, model.intercept_).T)
    result: FitResult = replace(model.result_, coef=W[:, :-1], intercept=W[:, -1])
    return result


def read_interval(value: Any, name: str) -> Interval:
    """Return the parameter `name`, a non-negative number or a (low, high) pair, as an Interval."""
    endpoints = read_finite_array(value, name, non_negative=True)
    if endpoints.shape not in ((), (2,)) or endpoints.min() < endpoints.flat[0]:
        raise ValueError(
            f"{name} must be a number or an interval (low, high) with low <= high; got {value!r}."
        )
    return Interval(float(endpoints.min()), float(endpoints.max()))
