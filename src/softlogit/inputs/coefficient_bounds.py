"""Validate `lower_bounds` and `upper_bounds`, and add them to a problem's penalty."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.inputs.data.labels import find_label_indices
from softlogit.inputs.data.numeric_arrays import read_float_array
from softlogit.inputs.frames.dataframes import get_column_names
from softlogit.inputs.frames.name_alignment import align_to_features, find_sorting_order
from softlogit.inputs.messages import format_values
from softlogit.inputs.problem_builder import TrainingData, read_axis_labels
from softlogit.objective.coefficient_bounds import CoefficientBounds
from softlogit.objective.penalties import replace_bounds
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields


def read_bounds(
    X: Any, data: TrainingData, lower_bounds: Any, upper_bounds: Any, penalty_factor: Any
) -> CoefficientBounds | None:
    """Return the bounds on the coefficients of `data.problem`, or None if none is finite."""
    if lower_bounds is None and upper_bounds is None:
        return None
    lower = _read_bound(lower_bounds, "lower_bounds", -np.inf, X, data)
    upper = _read_bound(upper_bounds, "upper_bounds", np.inf, X, data)
    bounds = CoefficientBounds(lower, upper)
    max_lower, min_upper = lower.max(), upper.min()
    if not max_lower < np.inf:
        raise _make_value_error("lower_bounds", lower, -np.inf, X, data)
    if not min_upper > -np.inf:
        raise _make_value_error("upper_bounds", upper, np.inf, X, data)
    if max_lower == -np.inf and min_upper == np.inf:
        return None
    if max_lower > min_upper and (is_crossed := lower > upper).any():
        raise ValueError(
            "lower_bounds must not exceed upper_bounds; got "
            f"{_describe_first_bound(bounds, is_crossed, X, data)}."
        )
    if penalty_factor is not None:
        _check_dropped_features(bounds, penalty_factor, X, data)
    return bounds


def read_path_bounds(
    X: Any, data: TrainingData, lower_bounds: Any, upper_bounds: Any, penalty_factor: Any
) -> CoefficientBounds | None:
    """Return the result of `read_bounds`, or raise if an estimator would read other bounds.

    A path keeps the column order of a frame y, whereas an estimator sorts the columns.
    """
    bounds = read_bounds(X, data, lower_bounds, upper_bounds, penalty_factor)
    if bounds is None or (order := find_sorting_order(data.classes.tolist())) is None:
        return bounds
    if len(order) == 2:
        is_ambiguous = not np.array_equal(bounds.lower, -bounds.upper)
    else:
        sorted_data = data._replace(classes=data.classes[order])
        sorted_bounds = read_bounds(X, sorted_data, lower_bounds, upper_bounds, None)
        assert sorted_bounds is not None
        is_ambiguous = not np.array_equal(sorted_bounds, bounds.take_classes(np.array(order)))
    if is_ambiguous:
        raise ValueError(
            "y must have sorted columns if lower_bounds or upper_bounds depend on the order of the "
            "classes, because a path keeps that order and an estimator sorts it; got "
            f"{format_values(data.classes.tolist())}. Pass y[sorted(y.columns)]. With two classes, "
            "the bounds apply to the log odds of the second."
        )
    return bounds


def with_bounds(problem: Problem, bounds: CoefficientBounds | None) -> Problem:
    """Return `problem` with its coefficients restricted to `bounds`, unless that is None."""
    if bounds is None:
        return problem
    if problem.penalty.is_grouped:
        raise ValueError(
            "lower_bounds and upper_bounds are not supported with the group lasso; got "
            "grouped=True. Set grouped=False, or remove the bounds."
        )
    return replace_fields(problem, penalty=replace_bounds(problem.penalty, bounds))


def _read_bound(
    value: Any, parameter: str, default: float, X: Any, data: TrainingData
) -> FloatArray:
    """Return one bound, of shape (n_coefs + 1, n_outputs).

    The intercept, and each coefficient that `value` omits, get `default`.
    """
    if value is None:
        rows = np.full((1, 1), default)
    elif _is_keyed_by_name(value, X):
        rows = _read_named_bounds(value, parameter, default, X, data)
    else:
        rows = _read_positional_bounds(value, parameter, data)
    shape = data.problem.shape
    bound = np.empty((shape[0], rows.shape[1]))
    bound[:-1] = rows
    bound[-1] = default
    return bound if bound.shape == shape else np.broadcast_to(bound, shape)


def _make_value_error(
    parameter: str, bound: FloatArray, default: float, X: Any, data: TrainingData
) -> ValueError:
    is_invalid = ~np.isfinite(bound) & (bound != default)
    return ValueError(
        f"{parameter} must contain only finite numbers, or {default} for no bound; got "
        f"{bound[is_invalid][0]} for {_describe_first_coefficient(is_invalid, X, data)}."
    )


def _is_keyed_by_name(value: Any, X: Any) -> bool:
    """Return True for a dict, and for a Series or a frame whose labels are not positions."""
    if not hasattr(value, "keys"):
        return False
    keys = list(value.keys())
    if isinstance(value, Mapping) or keys != list(range(len(keys))):
        return True
    return not all(isinstance(name, str) for name in get_column_names(X, "X") or ())


def _read_positional_bounds(value: Any, parameter: str, data: TrainingData) -> FloatArray:
    """Return a number, a vector or a matrix like `coef_` with one row per coefficient, or one."""
    n_coefs = data.problem.design.n_features
    n_outputs = data.problem.n_outputs
    n_columns = n_coefs if data.encoding is None else len(data.encoding.names)
    if type(value) is np.ndarray and value.dtype == np.float64:
        array = value
    elif hasattr(value, "keys") or not (names := get_column_names(value, parameter)):
        array = read_float_array(value, parameter)
    else:
        raise ValueError(
            f"{parameter} must be a number, an array, a dict or a pandas object; got a "
            f"{type(value).__name__} with the columns {format_values(names)}. Convert it to a dict."
        )
    if array.ndim == 0:
        return array.reshape(1, 1)
    if array.shape[:-1] not in ((), (n_outputs,)) or array.shape[-1] not in (n_columns, n_coefs):
        shapes = dict.fromkeys(
            [(n_columns,), (n_coefs,), (n_outputs, n_columns), (n_outputs, n_coefs)]
        )
        raise ValueError(
            f"{parameter} must be a number, a dict, or an array with a value for each feature or "
            f"coefficient, of shape {' or '.join(map(str, shapes))}; got shape {array.shape}."
        )
    rows = array.reshape(-1, array.shape[-1]).T
    if data.encoding is None or len(rows) == n_coefs:
        return rows
    return np.asarray(data.encoding.expand_to_columns(rows))


def _read_named_bounds(
    value: Any, parameter: str, default: float, X: Any, data: TrainingData
) -> FloatArray:
    """Return bounds that are keyed by column or coefficient name, with one row per coefficient.

    The name of a level's coefficient takes precedence over the name of its column.
    """
    keys = list(value.keys())
    if (column_names := get_column_names(X, "X")) is None:
        raise ValueError(
            f"{parameter} must be positional when X is not a data frame; got the keys "
            f"{format_values(keys)}. Pass X as a data frame, or {parameter} as a list."
        )
    entries = dict(value.items())
    if len(entries) < len(keys):
        raise ValueError(f"{parameter} must name each column once; got {format_values(keys)}.")
    encoding = data.encoding
    starts = np.arange(len(column_names) + 1) if encoding is None else encoding.starts
    # The columns precede the levels, so that a level's bound overwrites that of its column.
    targets = [(name, slice(starts[j], starts[j + 1])) for j, name in enumerate(column_names)]
    if encoding is not None:
        names = enumerate(encoding.make_coef_names())
        is_level = np.isin(encoding.sources, [*encoding.categoricals, *encoding.vector_lengths])
        targets += [(name, slice(j, j + 1)) for j, name in names if is_level[j]]
    valid_names = dict(targets)
    if unmatched_keys := [key for key in entries if key not in valid_names]:
        raise ValueError(
            f"{parameter} must name columns of X or coefficients, which are "
            f"{format_values(list(valid_names))}; got {format_values(unmatched_keys)}."
        )
    rows = np.full((starts[-1], data.problem.n_outputs), default)
    for name, indices in targets:
        if name in entries:
            rows[indices] = _read_class_bounds(
                entries[name], f"{parameter}[{name!r}]", default, data
            )
    return rows


def _read_class_bounds(
    value: Any, parameter: str, default: float, data: TrainingData
) -> FloatArray:
    """Return the bound of one feature: a number, or a value for each row of `coef_`."""
    n_outputs = data.problem.n_outputs
    if not hasattr(value, "keys"):
        bounds = read_float_array(value, parameter)
        if bounds.shape not in ((), (n_outputs,)):
            raise ValueError(
                f"{parameter} must be a number, or have a value for each of the {n_outputs} "
                f"row(s) of coef_; got shape {bounds.shape}."
            )
        return bounds
    row_classes = data.classes[-n_outputs:]
    labels = list(value.keys())
    indices = find_label_indices(row_classes, np.fromiter(labels, object, len(labels)))
    if (indices < 0).any() or len(set(indices.tolist())) < len(labels):
        raise ValueError(
            f"{parameter} must be keyed by distinct classes that have a row in coef_, which are "
            f"{format_values(row_classes.tolist())}; got {format_values(labels)}."
        )
    bounds = np.full(n_outputs, default)
    bounds[indices] = read_float_array([bound for _, bound in value.items()], parameter)
    return bounds


def _check_dropped_features(
    bounds: CoefficientBounds, penalty_factor: Any, X: Any, data: TrainingData
) -> None:
    """Raise a ValueError if `bounds` exclude 0 for a feature whose `penalty_factor` is infinite."""
    is_invalid = bounds.clip(0.0) != 0
    if not is_invalid.any():
        return
    factors = read_float_array(
        align_to_features(penalty_factor, X, "penalty_factor", 1.0), "penalty_factor"
    )
    if factors.ndim and data.encoding is not None:
        factors = data.encoding.expand_to_columns(factors)
    is_invalid[:-1] &= np.isinf(factors).reshape(-1, 1)
    if is_invalid.any():
        raise ValueError(
            "lower_bounds and upper_bounds must include 0 for a feature that penalty_factor=inf "
            f"drops; got {_describe_first_bound(bounds, is_invalid, X, data)}."
        )


def _describe_first_bound(bounds: CoefficientBounds, mask: Any, X: Any, data: TrainingData) -> str:
    """Return the bounds and the name of the first coefficient in `mask`, for an error message."""
    j, k = np.argwhere(mask)[0].tolist()
    return (
        f"lower_bounds={bounds.lower[j, k]:g} and upper_bounds={bounds.upper[j, k]:g} for "
        f"{_describe_first_coefficient(mask, X, data)}"
    )


def _describe_first_coefficient(mask: Any, X: Any, data: TrainingData) -> str:
    """Return the first feature in `mask`, with its first class unless `mask` has all classes."""
    j, k = np.argwhere(mask)[0].tolist()
    names = read_axis_labels(X, data.classes, data.encoding).features
    description = f"feature {j if names is None else names[j]!r}"
    return description if mask[j].all() else f"{description} and class {data.classes.tolist()[k]!r}"
