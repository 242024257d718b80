"""Infer whether a matrix y holds probabilities or counts, for `targets="auto"`."""

from typing import Any

import numpy as np

from softlogit.array_types import Array, FloatArray
from softlogit.inputs.messages import format_values
from softlogit.kernels.data.dense_scan import select_evenly_spaced_rows

# A row of probabilities must sum to 1 within this tolerance.
ROW_SUM_TOLERANCE = 1e-3
# A sample of this size is sufficient to distinguish counts from IDs and labels.
MAX_INSPECTED_ROWS = 4096
# The minimum row count for the check. In fewer rows, counts can be consecutive by chance.
MIN_INSPECTED_ROWS = 8
# The minimum number of distinct IDs. Fewer values can be the counts of a frequent class.
MIN_DISTINCT_IDS = 20
# Counts of this magnitude are rarely uniformly distributed, whereas IDs often are.
MIN_LARGE_ID = 1e5
# The minimum expected number of ties at which an all-distinct column is classified as IDs. At this
# limit, counts are all distinct with probability exp(-10).
MIN_EXPECTED_TIES = 10
# A 0/1 column can hold counts of a rare event if its expected number of twos is below this limit.
MAX_EXPECTED_TWOS = 3
# The largest count is rare, whereas the largest label usually has at least this many rows, and at
# least this fraction of the mean number of rows per label.
MIN_LAST_LABEL_ROWS = 5
MIN_LAST_LABEL_FRACTION = 0.25
# The maximum number of consecutive integers that can be labels regardless of their frequencies.
MAX_CONSECUTIVE_LABELS = 5


def infer_target_kind(
    T: FloatArray, totals: FloatArray, names: Array | None, detect_labels: bool
) -> str:
    """Return "probabilities" or "counts" for the matrix T, or raise a ValueError if ambiguous.

    `totals` holds the row sums of T, and `names` its column names or None. If `detect_labels` is
    True, integer columns that resemble labels or IDs raise a ValueError too.
    """
    if (abs(totals - 1) <= ROW_SUM_TOLERANCE + 1e-12).all():
        return "probabilities"
    if (abs(totals - 100) <= 0.1).all():
        ambiguity = (
            'Every row of y sums to 100, so targets="auto" cannot distinguish percentages from '
            "counts."
        )
    elif (np.round(T) != T).any():
        ambiguity = (
            'With targets="auto", y must be integer-valued or have rows that sum to 1; got values '
            f"that are not integers, with row sums in [{totals.min():.6g}, {totals.max():.6g}]."
        )
    elif T.max() <= 1:
        ambiguity = (
            f"A binary matrix y must be one-hot; got row sums in [{totals.min():.6g}, "
            f"{totals.max():.6g}]. For multilabel targets, use MultilabelLogisticRegression."
        )
    elif (
        detect_labels
        and totals.min() < totals.max()
        and (reason := _describe_non_counts(T, totals, names))
    ):
        raise ValueError(
            f'With targets="auto", an integer matrix y must hold class counts, but {reason}. Pass '
            'one column of labels as y or, if these are class counts, pass targets="counts".'
        )
    else:
        return "counts"
    raise ValueError(
        f'{ambiguity} Pass targets="probabilities" to scale each row to sum to 1, or '
        'targets="counts" to weight each row by its total too.'
    )


def _describe_non_counts(T: FloatArray, totals: FloatArray, names: Array | None) -> str | None:
    """Return why the integer matrix T appears to hold IDs or labels, or None if it does not."""
    if len(T) < MIN_INSPECTED_ROWS:
        return None
    sample = T
    if len(T) > MAX_INSPECTED_ROWS:
        sample = T[select_evenly_spaced_rows(len(T), MAX_INSPECTED_ROWS)]
    n_rows, n_columns = sample.shape
    columns = np.sort(sample.T)
    column_names: list[Any] = list(range(n_columns)) if names is None else names.tolist()
    n_distinct = 1 + (columns[:, 1:] != columns[:, :-1]).sum(axis=1)
    minima, maxima = columns[:, 0], columns[:, -1]
    span = maxima - minima + 1
    are_consecutive = (n_distinct == span) & (n_distinct > 1)

    n_at_maximum = (columns == maxima[:, None]).sum(axis=1)
    has_no_tail = n_at_maximum >= np.maximum(
        MIN_LAST_LABEL_ROWS, MIN_LAST_LABEL_FRACTION * n_rows / n_distinct
    )
    are_labels = (minima <= 1) & are_consecutive & has_no_tail
    # A few consecutive integers can be labels with a rare last class, or small counts.
    may_be_labels = are_labels | (are_consecutive & (n_distinct <= MAX_CONSECUTIVE_LABELS))

    are_distinct = n_distinct == n_rows
    are_ids = are_distinct & ((span == n_rows) | (n_rows**2 / 2 >= MIN_EXPECTED_TIES * span))
    # If all other columns have few values, large uniform IDs and repeated IDs are detected too.
    has_few_values = n_distinct <= min(MIN_DISTINCT_IDS, n_rows / 4)
    if has_few_values.sum() == n_columns - 1 and n_rows >= MIN_DISTINCT_IDS:
        is_uniform = abs((columns[:, n_rows // 2] - minima) / span - 0.5) < 0.25
        has_many_values = n_distinct >= max(2 * MIN_DISTINCT_IDS, n_rows / 10)
        are_ids |= are_distinct & is_uniform & (maxima >= MIN_LARGE_ID)
        are_ids |= are_consecutive & has_many_values & is_uniform
    # Poisson counts with n_ones ones have about n_ones^2 / (2 n_rows) twos.
    may_be_events = (maxima == 1) & (n_at_maximum**2 / (2 * n_rows) < MAX_EXPECTED_TWOS)
    if (are_labels & ~may_be_events).sum() == n_columns - 1:
        are_ids |= ~are_labels & (n_distinct >= max(MIN_DISTINCT_IDS, n_rows / 10))
    if are_ids.any():
        return f"its column {column_names[are_ids.argmax()]!r} looks like IDs"

    # Counts from a few trials are consecutive too, but each column attains the maximum row sum.
    if may_be_labels.all() and maxima.min() < totals.max():
        return (
            f"each of its columns [{format_values(column_names)}] has consecutive integers, as "
            "class labels do"
        )
    return None
