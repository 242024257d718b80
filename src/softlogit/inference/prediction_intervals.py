"""Each class's log odds against all other classes in new rows, with delta-method errors.

Intervals on that scale map to probabilities between 0 and 1.
"""

from typing import NamedTuple

import numpy as np

from softlogit import limits
from softlogit.array_types import Array, FloatArray
from softlogit.designs.column_blocks import ColumnBlock, find_moved_rows
from softlogit.designs.protocol import InMemoryDesign
from softlogit.inference.fit_state import Estimate
from softlogit.kernels.hessian.leverage import compute_logit_variances
from softlogit.objective.class_bases import get_class_basis, unflatten_covariance
from softlogit.objective.prediction import allocate_row_outputs

STATUSES = np.array(["finite", "separated", "aliased"], object)


class LogOdds(NamedTuple):
    """Predicted log odds, with their standard errors, degrees of freedom and row statuses.

    `values`, `errors` and `df` have shape (n_rows, n_classes), and are NaN unless the row's
    `status` is "finite".
    """

    values: FloatArray
    errors: FloatArray
    df: FloatArray | None
    """None unless the covariance is a sandwich with known moments."""
    status: Array


def predict_log_odds(
    estimate: Estimate, design: InMemoryDesign, offset: FloatArray | None
) -> LogOdds:
    """Return the log odds for the rows of `design`. `offset` has a column for each class."""
    n_rows, n_classes, moments = design.n_rows, estimate.W.shape[1], estimate.moments
    n_outputs = 2 if moments is None else 3
    outputs = allocate_row_outputs(n_outputs * n_rows, n_classes).reshape(
        n_outputs, n_rows, n_classes
    )
    row_size = n_classes**2 + len(estimate.to_user)
    if moments is not None:
        row_size += 4 * n_classes * len(estimate.covariance)
    step = max(1, limits.get_max_block_entries() // row_size)
    covariance = unflatten_covariance(estimate.covariance, n_classes)
    status_codes = np.zeros(n_rows, np.int8)

    for start in range(0, n_rows, step):
        rows = slice(start, start + step)
        user_rows = design.take_rows(rows).to_array()
        user_rows = np.column_stack([user_rows, np.ones(len(user_rows))])
        X = user_rows @ estimate.to_user
        logits = X @ estimate.W + (0 if offset is None else offset[rows])
        outputs[0, rows], other_probabilities = _compare_with_other_classes(logits)
        variances = compute_logit_variances(X, covariance, other_probabilities, design.n_threads)
        outputs[1, rows] = np.sqrt(variances.diagonal(axis1=1, axis2=2).clip(0))
        if moments is not None:
            df = moments.compute_df(_compute_gradients(X, other_probabilities))
            outputs[2, rows] = df.reshape(-1, n_classes)
        for code, directions in enumerate([estimate.drift, estimate.aliases], 1):
            if directions is not None and directions.size:
                blocks = [ColumnBlock(user_rows, np.arange(user_rows.shape[1]))]
                status_codes[rows][find_moved_rows(blocks, directions, len(X))] = code
    outputs[:, status_codes > 0] = np.nan
    df_by_row = None if moments is None else outputs[2]
    return LogOdds(outputs[0], outputs[1], df_by_row, STATUSES[status_codes])


def _compare_with_other_classes(logits: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each class's log odds, and for each row and class the softmax of the other classes."""
    other_softmax = np.where(np.eye(logits.shape[1], dtype=bool), -np.inf, logits[:, None])
    second_max_logit, max_logit = np.partition(logits, -2, axis=1)[:, -2:].T[:, :, None]
    max_other_logit = np.where(logits == max_logit, second_max_logit, max_logit)
    other_softmax -= max_other_logit[:, :, None]
    totals = np.einsum("nkj->nk", np.exp(other_softmax, out=other_softmax))
    other_softmax /= totals[:, :, None]
    return logits - max_other_logit - np.log(totals), other_softmax


def _compute_gradients(X: FloatArray, other_probabilities: FloatArray) -> FloatArray:
    """Return the gradient of the log odds by the flattened W, with a row for each row and class."""
    basis = get_class_basis("orthonormal", other_probabilities.shape[1])
    class_contrasts = basis - other_probabilities @ basis
    gradients = class_contrasts[:, :, :, None] * X[:, None, None, :]
    return np.asarray(gradients.reshape(len(X) * len(basis), -1))
