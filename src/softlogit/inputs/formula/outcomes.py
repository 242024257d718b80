"""Convert the left-hand side of a formula to labels, counts or probabilities."""

from typing import Any

import numpy as np
import pandas as pd

from softlogit.array_types import Mask
from softlogit.inputs.formula.columns import convert_integer_valued_floats
from softlogit.inputs.formula.evaluation import EvaluationResult
from softlogit.inputs.formula.factors import Factor


def build_outcome(factors: list[Factor], values: list[EvaluationResult], frame: Any) -> Any:
    """Return a series of labels or proportions, or a frame with a column for each class."""
    if len(factors) == 1 and factors[0].expression.is_column:
        return values[0].data.reset_index(drop=True).rename(factors[0].expression.name)
    columns: dict[Any, Any] = {}
    for factor, value in zip(factors, values, strict=True):
        array = factor.fit_levels(value, frame)
        if factor.levels is not None:
            if len(factors) > 1:
                raise ValueError(
                    "formula must have one outcome: one column of labels, or a sum of one count "
                    f"column per class; got {len(factors)} terms, with labels in "
                    f"{factor.expression.name}."
                )
            labels = pd.Categorical.from_codes(array, factor.levels)
            non_base_levels = [
                level for i, level in enumerate(factor.levels) if i != factor.base_index
            ]
            return pd.Series(
                labels.reorder_categories([factor.levels[factor.base_index], *non_base_levels])
            )
        factor.fit_coding(is_reduced=False)
        columns |= zip(factor.codings[False][0], array.T, strict=True)
    table = pd.DataFrame(columns)
    return table if len(columns) > 1 else table.iloc[:, 0]


def find_zero_count_rows(y: Any) -> Mask:
    """Return a mask of the all-zero rows of a count matrix."""
    return np.asarray((y == 0).all(axis=1)) if _are_counts(y) else np.zeros(len(y), bool)


def convert_to_targets(y: Any) -> tuple[Any, str]:
    """Return the `y` and `targets` arguments of `read_problem`."""
    if y.ndim > 1:
        return y, "counts" if _are_counts(y) else "auto"
    if y.dtype.kind == "f" and y.between(0, 1).all() and (y != y.round()).any():
        return np.column_stack([1 - y, y]), "probabilities"
    return convert_integer_valued_floats(y), "auto"


def _are_counts(y: Any) -> bool:
    return y.ndim > 1 and bool((y == y.round()).all(axis=None) and y.sum(axis=1).max() > 1)
