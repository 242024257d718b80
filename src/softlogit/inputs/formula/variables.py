"""Summarize each variable of a fitted formula, and convert new values to its dtype."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from softlogit.fitting.existence_result import format_names
from softlogit.inputs.formula.columns import (
    convert_integer_valued_floats,
    factorize_column,
    normalize_dtype,
)
from softlogit.inputs.formula.factors import Factor, sort_levels
from softlogit.inputs.frames.spellings import check_unseen_spellings

# A text column is free text if its level count exceeds both this limit and half of its row count.
# The levels of free text are not stored.
MAX_FREE_TEXT_LEVELS = 20


class Variable(NamedTuple):
    """A summary of a training column, which holds no rows."""

    kind: str
    """One of "boolean", "integer", "float", "category", "ordered", "text" and "time"."""
    levels: list[Any] | None = None
    """The sorted values, if the variable is discrete. New values must be among them."""
    base_index: int = 0
    bounds: list[Any] | None = None
    """The minimum and maximum of a numeric or time variable."""
    is_indicator: bool = False
    """Whether the values are exactly 0 and 1."""


def summarize_variable(name: Any, column: Any, factors: list[Factor]) -> Variable:
    """Return the summary of the training `column`. `factors` are those that read only it."""
    column = normalize_dtype(column.dropna())
    kind_by_dtype_kind = {
        "b": "boolean",
        "i": "integer",
        "u": "integer",
        "f": "float",
        "m": "time",
        "M": "time",
    }
    kind = kind_by_dtype_kind.get(column.dtype.kind, "text")
    if column.dtype == "category":
        kind = "ordered" if column.cat.ordered else "category"
    variable = Variable(kind)
    if column.dtype.kind != "O":
        bounds = pd.Series([column.min(), column.max()]).tolist()
        is_indicator = kind != "time" and bounds == [0, 1] and column.nunique() == 2
        variable = Variable(kind, bounds=bounds, is_indicator=is_indicator)
    categorical_factors = [factor for factor in factors if factor.levels is not None]
    if variable.bounds is not None and not categorical_factors:
        return variable

    if column.dtype == "category":
        column = column.cat.remove_unused_categories()
    codes, levels = factorize_column(column, name)
    sorted_levels = levels if column.dtype == "category" else sort_levels(levels)
    for factor in categorical_factors:
        if len(factor.levels or ()) == len(levels) or factor.operation.code is None:
            frame = column.iloc[np.unique(codes, return_index=True)[1]].to_frame(name)
            base_index = _find_base_index(factor, frame.reset_index(drop=True), sorted_levels)
            return variable._replace(levels=sorted_levels, base_index=base_index)
    is_free_text = kind == "text" and len(levels) > max(MAX_FREE_TEXT_LEVELS, len(column) / 2)
    is_discrete = variable.bounds is None and not is_free_text
    return variable._replace(levels=sorted_levels) if is_discrete else variable


def _find_base_index(factor: Factor, distinct_rows: Any, sorted_levels: list[Any]) -> int:
    """Return the index in `sorted_levels` of the value that `factor` codes as all zeros, or 0."""
    is_base = factor.compute_values(distinct_rows) == factor.base_index
    return sorted_levels.index(distinct_rows.iloc[is_base.argmax(), 0]) if is_base.any() else 0


def convert_new_column(name: Any, column: Any, variable: Variable) -> Any:
    """Return a normalized column of new values in the dtype of the training column."""
    if column.dtype == "category":
        column = normalize_dtype(column.astype(object))
    levels = [False, True] if variable.kind == "boolean" else variable.levels
    if levels is not None:
        fitted_levels = set(levels)
        distinct_values = factorize_column(column.dropna(), name)[1]
        if unseen_levels := [value for value in distinct_values if value not in fitted_levels]:
            if variable.kind == "text":
                check_unseen_spellings(unseen_levels, levels, name)
            raise ValueError(
                "Values must be among the fitted levels "
                f"[{format_names(np.fromiter(levels, object))}]; got "
                f"{format_names(np.fromiter(unseen_levels, object))} in column {name!r}."
            )
    if variable.kind in ("category", "ordered"):
        return column.astype(pd.CategoricalDtype(levels, variable.kind == "ordered"))
    if variable.kind == "boolean":
        return normalize_dtype(column.astype("boolean"))
    if variable.kind == "time":
        return column.infer_objects()
    if variable.kind == "text":
        return column
    if column.isna().all():
        return pd.Series(np.nan, column.index)
    if column.dtype.kind not in "biuf":
        raise ValueError(
            f"Column {name!r} must hold numbers, as in the training data; got dtype {column.dtype}."
        )
    if variable.kind == "float" or column.dtype.kind == "b":
        column = column.astype(np.float64)
    return convert_integer_valued_floats(column) if variable.kind == "integer" else column
