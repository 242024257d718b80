"""Check that a fitted model admits inference, and read the data that it was fitted on."""

from typing import Any

import numpy as np

from softlogit.fitting.result import FitResult
from softlogit.inputs.frames.feature_names import check_columns, check_fitted
from softlogit.inputs.frames.name_alignment import align_class_columns
from softlogit.inputs.problem_builder import read_problem
from softlogit.objective.problem import Problem

SUPPORTED_MODELS = "LogisticRegression(C=np.inf) or FirthLogisticRegression"


def check_offset_presence(offset: Any, is_required: bool) -> None:
    """Raise ValueError unless `offset` is passed exactly when `is_required` is True."""
    if is_required and offset is None:
        raise ValueError("offset is required, because the model was fitted with one; got None.")
    if not is_required and offset is not None:
        raise ValueError(
            "offset must be None, because the model was fitted without one; got "
            f"{type(offset).__name__}."
        )


def read_training_problem(
    model: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    row_labels: dict[str, Any] | None = None,
) -> Problem:
    """Return the problem for the arguments of `infer`, read with the options of `model`.

    A Dask X requires `row_labels`, the clusters and strata by name, which its shards keep.
    """
    if not hasattr(type(model), "existence_") or hasattr(type(model), "multilabel_"):
        raise ValueError(
            f"model must be a fitted softlogit model, {SUPPORTED_MODELS}; got "
            f"{type(model).__name__}."
        )
    check_fitted(model, "result_")
    if reason := _find_source_of_bias(model, model.result_):
        raise ValueError(
            f"model must be an unpenalized or Firth fit for valid standard errors; got {reason}"
        )
    check_offset_presence(offset, model.requires_offset_)
    model_options = {"targets": model.targets, "fit_intercept": model.result_.fit_intercept}
    classes, problem = read_problem(
        X,
        align_class_columns(y, model.classes_),
        sample_weight,
        offset,
        n_threads=model._resolve_n_threads(),
        encoding=model._encoding,
        allow_dask=row_labels is not None,
        row_labels=row_labels,
        **model_options,
    )
    check_columns(model, X, None if model._encoding else problem.design.n_features)
    if classes.tolist() != model.classes_.tolist():
        raise ValueError(
            f"y must be the model's training data, with classes {model.classes_.tolist()}; got "
            f"classes {classes.tolist()}."
        )
    return problem


def _find_source_of_bias(model: Any, result: FitResult) -> str | None:
    """Return why the coefficients of `model` are biased, or None if they are not."""
    if result.is_bounded:
        return (
            "a fit with lower_bounds or upper_bounds, whose estimates are not normally distributed "
            f"at or near a bound. Fit {SUPPORTED_MODELS} without bounds."
        )
    if result.support is not None or result.lasso is not None:
        return (
            "a fit with feature selection, which biases the coefficients away from 0. Select the "
            f"features on one subset of the rows, and fit {SUPPORTED_MODELS} to the rest."
        )
    if np.count_nonzero(result.ridge):
        return (
            f"a ridge penalty of up to {np.max(result.ridge):g}, which shrinks the coefficients. "
            f"Fit {SUPPORTED_MODELS}."
        )
    if getattr(model, "label_smoothing", 0):
        return (
            f"label_smoothing={model.label_smoothing!r}, which shrinks the coefficients. Fit "
            f"{SUPPORTED_MODELS} without it."
        )
    if getattr(model, "class_weight", None) is not None:
        return (
            f"class_weight={model.class_weight!r}, and class weights are not observation counts. "
            f"Fit {SUPPORTED_MODELS} without them."
        )
    return None
