"""The columns of X that a fit needs. After feature hashing, most columns are all zero."""

import numpy as np

from softlogit.array_types import IndexArray
from softlogit.fitting.compact_array import MIN_COMPACT_COLUMNS
from softlogit.objective.problem import Problem


def find_required_columns(problem: Problem) -> IndexArray | None:
    """Return the indices of the columns to fit, or None to fit all columns.

    A penalized all-zero column has an optimal coefficient of 0, unless bounds exclude it. Dropping
    such columns copies X, so it is done only if the cost model predicts a saving.
    """
    if problem.design.n_features < MIN_COMPACT_COLUMNS:
        return None
    is_required = problem.design.column_max_abs > 0
    is_required[problem.find_unpenalized_features()] = True
    if (bounds := problem.penalty.bounds) is not None:
        is_required |= (bounds.lower[:-1].max(axis=1) > 0) | (bounds.upper[:-1].min(axis=1) < 0)
    n_empty = len(is_required) - int(np.count_nonzero(is_required))
    if problem.costs.should_drop_empty_columns(n_empty) and is_required.any():
        return np.flatnonzero(is_required)
    return None
