"""Detect an offset that is also a predictor, which must change with it in margins and effects."""

from dataclasses import replace
from functools import partial

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.inference.fit_state import Estimate

# The sign is negative if the second class is the reference of `multinom`.
SIGNS = (1, -1)
# The derivative of each of two classes' offsets by the offset of the log odds.
CLASS_SLOPES = np.array([-0.5, 0.5])


def find_offset_slopes(
    estimate: Estimate, values: FloatArray, roundoff: float = 0.0
) -> FloatArray | None:
    """Return the derivative of each class's offset with respect to `values`.

    Return None unless `values` equals the vector offset up to sign. `values` has one entry per
    training row, with an absolute error of at most `roundoff`.
    """
    for sign in SIGNS:
        if _is_offset(estimate, sign * values, roundoff):
            return sign * CLASS_SLOPES
    return None


def absorb_offset_column(estimate: Estimate) -> Estimate:
    """Return the same model with no offset, if the offset equals one of the user's columns."""
    if not estimate.has_offset or estimate.W.shape[1] != 2:
        return estimate
    indices = np.flatnonzero(estimate.to_user[:-1].any(axis=1))
    n_mismatches = estimate.sum_over_rows(partial(_find_offset_mismatches, indices))
    for position, sign_index in np.argwhere(n_mismatches == 0)[:1].tolist():
        slopes = SIGNS[sign_index] * CLASS_SLOPES
        W = estimate.W + np.outer(estimate.compute_column_map()[:, indices[position]], slopes)
        rows = estimate.training_rows and replace(estimate.training_rows, offset=0.0)
        return replace(estimate, W=W, has_offset=False, training_rows=rows)
    return estimate


def _find_offset_mismatches(indices: IndexArray, estimate: Estimate) -> IndexArray:
    """Return 1 for each column at `indices` and each of `SIGNS` that differs from the offset."""
    columns, roundoffs = estimate.compute_columns(indices)
    mismatches = [
        [not _is_offset(estimate, sign * values, roundoff) for sign in SIGNS]
        for values, roundoff in zip(columns.T, roundoffs, strict=True)
    ]
    return np.array(mismatches, np.intp)


def _is_offset(estimate: Estimate, values: FloatArray, roundoff: float) -> bool:
    offset = estimate.rows.offset
    if not isinstance(offset, np.ndarray) or offset.shape[1] != 2:
        return False
    return np.allclose(offset[:, 1] - offset[:, 0], values, rtol=1e-12, atol=roundoff)
