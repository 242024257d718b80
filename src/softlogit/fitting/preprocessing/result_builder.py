"""Construction of a `FitResult` in terms of the user's original problem."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.compact_array import CompactArray
from softlogit.fitting.preprocessing.class_mapping import restore_zero_weight_classes
from softlogit.fitting.result import FitResult, History
from softlogit.objective.problem import Problem


def get_penalty_fields(original_problem: Problem) -> dict[str, Any]:
    """Return the penalty fields of a `FitResult`, for coefficients with one row per class.

    A binary model's row w becomes (-w/2, w/2), so the same penalty needs twice the ridge.
    """
    penalty = original_problem.penalty
    n_classes = len(original_problem.targets.positive_weight_classes)
    fields = {
        "ridge": penalty.ridge[:-1] * (2.0 if n_classes == 2 else 1.0),
        "lasso": penalty.lasso[:-1] if penalty.has_lasso else None,
        "is_bounded": penalty.bounds is not None,
        "grouped": penalty.is_grouped and n_classes > 2,
    }
    if (group_starts := penalty.find_group_starts()) is None:
        return fields
    lasso = penalty.lasso[:-1] * (math.sqrt(2) if n_classes == 2 else 1.0)
    groups = np.repeat(np.arange(len(group_starts) - 1), np.diff(group_starts))
    return fields | {"lasso": lasso, "grouped": True, "groups": groups}


def build_fit_result(
    original_problem: Problem,
    model: FloatArray,
    objectives: FloatArray,
    gradient_norms: FloatArray,
    **fields: Any,
) -> FitResult:
    return build_result_from_history(
        original_problem, model, History(objectives, gradient_norms), **fields
    )


def build_result_from_history(
    original_problem: Problem, model: FloatArray, history: History, **fields: Any
) -> FitResult:
    """Return the `FitResult` of `model`, whose objective is the last entry of `history`.

    `model` has shape (n_classes, n_features + 1), with the intercept last.
    """
    return FitResult(
        coef=model[:, :-1],
        intercept=model[:, -1],
        fit_intercept=original_problem.intercept,
        objective=float(history.objective[-1]),
        n_iter=len(history.objective) - 1,
        history=history,
        **get_penalty_fields(original_problem),
        **fields,
    )


def fit_single_class(original: Problem) -> FitResult | None:
    """Return the constant model if only one class has weight, and None otherwise.

    This happens when a bootstrap sample contains no row of a rare class.
    """
    active_classes = original.targets.positive_weight_classes
    if len(active_classes) > 1:
        return None
    model = restore_zero_weight_classes(
        np.zeros((1, original.shape[0])),
        active_classes,
        original.targets.n_classes,
        original.penalty.bounds,
    )
    fields = {"status": "converged", "gap": 0.0, "solver": "none", "n_passes": 0}
    return build_fit_result(original, model, np.zeros(1), np.zeros(1), **fields)


def expand_to_all_columns(
    result: FitResult, columns: IndexArray, full_problem: Problem
) -> FitResult:
    """Expand `result`, fitted on `columns`, to all columns of `full_problem` with zeros."""
    n_features = full_problem.design.n_features
    if (existence := result.existence) is not None:
        direction = existence.direction
        if direction is not None:
            n_terms = n_features + direction.shape[1] - len(columns)
            terms = np.append(columns, np.arange(n_features, n_terms))
            direction = CompactArray(direction, terms, n_terms).to_dense()
        features = columns[existence.features]
        aliased_features = columns[existence.aliased]
        existence = replace(
            existence, direction=direction, features=features, aliased=aliased_features
        )
    collinear_columns = None if result.collinear is None else columns[result.collinear]
    rows = np.c_[result.coef[:, : len(columns)], result.intercept]
    model = CompactArray.from_models(rows, columns, n_features).to_dense()
    return replace(
        result,
        coef=model[:, :-1],
        intercept=model[:, -1],
        existence=existence,
        collinear=collinear_columns,
        **get_penalty_fields(full_problem),
    )
