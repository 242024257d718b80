"""A check that a factor's value in one row does not depend on the other rows.

A statistic in the formula, such as `x.median()`, is stored with its training value. A rank, a
cumulative sum or a statistic inside the caller's function cannot be stored, so this module detects
those cases.
"""

from typing import Any

import numpy as np

from softlogit.array_types import Array, IndexArray
from softlogit.inputs.formula.factors import Factor

SHUFFLED_ROW_COUNT = 64
# Extremes are taken from at most this many columns of a factor's values.
MAX_PROBED_COLUMNS = 4


def format_row_dependence(factor_name: str) -> str:
    """Return the error message for a factor that is not a function of one row."""
    return (
        f"A formula term must be a row-wise function of data, but {factor_name} has a value in one "
        "row that depends on the others, on a column of another frame, or on an object that "
        "changed after the fit. Precompute it as a column of data, or use a stateful transform "
        "such as center(x) or scale(x)."
    )


def depends_on_other_rows(factor: Factor, frame: Any, values: Array) -> bool:
    """Return whether `factor` gives results other than `values` on subsets of `frame`.

    The subsets are single rows and one shuffled batch of rows.
    """
    if factor.expression.reads_other_frame:
        return True
    if factor.is_elementwise:
        return False
    frame = frame[list(factor.expression.variables)]
    shuffled_rows = np.random.default_rng(0).choice(
        len(frame), min(len(frame), SHUFFLED_ROW_COUNT), replace=False
    )
    single_rows = _select_probe_rows(frame, values)
    batches = [np.concatenate([single_rows[::-1], shuffled_rows]), *single_rows[:, None]]
    tolerance = 1e-12 * np.abs(values[np.isfinite(values)]).max(initial=0)
    for rows in batches:
        try:
            batch_values = factor.compute_values(frame.iloc[rows].reset_index(drop=True))
        except ValueError:
            return True
        if not np.allclose(batch_values, values[rows], 1e-9, tolerance, equal_nan=True):
            return True
    return False


def _select_probe_rows(frame: Any, values: Array) -> IndexArray:
    """Return the indices of the rows of `frame` that are most likely to reveal row dependence.

    These are the first, middle and last rows, and rows with extreme or missing values.
    """
    rows = [0, len(frame) // 2, len(frame) - 1]
    vectors = list(values.reshape(len(frame), -1).T[:MAX_PROBED_COLUMNS])
    for _, column in frame.items():
        rows.append(column.isna().to_numpy().argmax())
        if column.dtype.kind in "biuf":
            vectors.append(column.to_numpy(np.float64, na_value=np.nan))
        else:
            codes = column.factorize(use_na_sentinel=False)[0]
            vectors.append(np.bincount(codes)[codes])
    for vector in vectors:
        if not np.isnan(vector).all():
            rows += [int(np.nanargmin(vector)), int(np.nanargmax(vector))]
    return np.unique(rows)
