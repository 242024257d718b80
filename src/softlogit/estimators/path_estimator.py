"""The conversion of one point of a `RegularizationPath` to a fitted `LogisticRegression`."""

import warnings
from copy import deepcopy
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.estimators.logistic import LogisticRegression
from softlogit.fitting.compact_array import map_leading_axes, to_dense
from softlogit.fitting.compact_result import MIN_PACKED_COEF_COUNT, expand_penalty, pack_result
from softlogit.fitting.preprocessing.class_mapping import to_stored_rows
from softlogit.fitting.regularization_path import RegularizationPath
from softlogit.fitting.result import FitResult, History
from softlogit.inputs.coefficients import to_feature_major
from softlogit.inputs.frames.name_alignment import find_sorting_order
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.inputs.messages import format_values


def build_path_estimator(path: RegularizationPath, index: int) -> LogisticRegression:
    """Return the model at `path.Cs[index]`, which shares no array with `path`."""
    state = deepcopy(path._estimator_state) or _make_default_state(path)
    model = LogisticRegression(float(path.Cs[index]), **state["parameters"])
    class_order = _find_class_order(path, state["requires_offset"])
    model.classes_ = path.classes[class_order]
    model.requires_offset_ = state["requires_offset"]
    model.n_iter_ = np.array([path.n_iter[index]], np.int32)
    rows = to_stored_rows(_copy_model(path, index, class_order))
    model.n_features_in_ = rows.shape[1] - 1
    if state["encoding"] is not None:
        model._encoding = Encoding.from_state(state["encoding"])
        model.n_features_in_ = len(model._encoding.names)
    if state["feature_names"] is not None:
        model.feature_names_in_ = np.array(state["feature_names"], object)
    model._set_coefficients(to_feature_major(rows[:, :-1], rows[:, -1]))
    if (penalty_fields := state["penalty_fields"]) is not None:
        coef_names = None if model._encoding is None else model.coef_names_
        fields = penalty_fields | {"coef_names": coef_names}
        model.result_ = _build_result(path, index, class_order, fields)
        if model.result_.coef.size >= MIN_PACKED_COEF_COUNT:
            model.result_ = pack_result(model.result_, model.coef_)
    return model


def _find_class_order(path: RegularizationPath, requires_offset: bool) -> list[int]:
    """Return the indices that sort `path.classes`, which follow the columns of a frame y."""
    labels = path.classes.tolist()
    order = find_sorting_order(labels)
    if order is not None and requires_offset:
        raise ValueError(
            "to_estimator requires sorted classes if the path has an offset, because the model's "
            f"classes_ are sorted and its offset follows them; got {format_values(labels)}. Sort "
            "the columns of y, pass offset in that order, and compute the path again."
        )
    return order or list(range(len(labels)))


def _copy_model(path: RegularizationPath, index: int, class_order: list[int]) -> FloatArray:
    """Return a copy of `path.rows[index, class_order]`, without expanding a whole compact path."""
    return to_dense(map_leading_axes(lambda models: models[index, class_order], vars(path)["rows"]))


def _build_result(
    path: RegularizationPath, index: int, class_order: list[int], fields: dict[str, Any]
) -> FitResult:
    """Return the result at `index`. `fields` has the penalty of C = 1."""
    C = path.Cs[index]
    fields["ridge"] = expand_penalty(fields["ridge"]) / C
    if fields["lasso"] is not None:
        fields["lasso"] = expand_penalty(fields["lasso"]) / C if np.isfinite(C) else None
    objective = float(path.objectives[index])
    rows = _copy_model(path, index, class_order)
    return FitResult(
        coef=rows[:, :-1],
        intercept=rows[:, -1],
        fit_intercept=path.fit_intercept,
        status=path.statuses[index].item(),
        objective=objective,
        gap=float(path.gaps[index]),
        solver="path",
        n_iter=int(path.n_iter[index]),
        n_passes=0,
        history=History(np.array([objective]), np.array([np.nan])),
        **fields,
    )


def _make_default_state(path: RegularizationPath) -> dict[str, Any]:
    """Return the estimator state of a path that was pickled without one, and warn."""
    warnings.warn(
        "This path was stored by an earlier release, without its parameters and the levels of its "
        "categorical columns. The model has default parameters and no result_, takes one numeric "
        "column for each coefficient, and does not check whether an offset is required. Compute "
        "the path again for a complete model.",
        stacklevel=4,
    )
    names = path.feature_names
    has_names = names is not None and all(isinstance(name, str) for name in names)
    return {
        "parameters": {"fit_intercept": path.fit_intercept},
        "requires_offset": False,
        "encoding": None,
        "feature_names": names if has_names else None,
        "penalty_fields": None,
    }
