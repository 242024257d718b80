"""Build the folds for an integer `cv`: stratified by class, with intact groups and split counts."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from softlogit.array_types import FloatArray, IndexArray
from softlogit.inputs.data.labels import read_labels
from softlogit.inputs.frames.dataframes import get_shape, squeeze_single_column

# The greedy assignment loops over groups in Python. With more groups than this, round-robin
# assignment is faster and gives sufficiently balanced folds.
MAX_GREEDY_GROUP_COUNT = 500
# NumPy's hypergeometric sampler requires fewer than 1e9 items.
MAX_HYPERGEOMETRIC_POPULATION = 10**9 - 1


def read_random_state(random_state: Any) -> np.random.RandomState | None:
    """Return `random_state` as a RandomState, or None if the rows are not to be shuffled."""
    if isinstance(random_state, np.random.Generator):
        return np.random.RandomState(random_state.bit_generator)
    return None if random_state is None else check_random_state(random_state)


def split_rows(
    n_folds: int, labels: IndexArray, groups: Any, random_state: np.random.RandomState | None
) -> Iterable[tuple[IndexArray, IndexArray]]:
    """Return the training and test row indices of each fold, stratified by `labels`."""
    if groups is not None:
        group_indices = _read_groups(groups, len(labels))
        fold_indices = assign_groups(n_folds, labels, group_indices, random_state)[group_indices]
    else:
        check_fold_count(n_folds, len(labels), "rows")
        # Stratification requires at least one class with n_folds or more rows.
        if max(np.bincount(labels).tolist()) >= n_folds:
            fold_indices = _assign_stratified_folds(n_folds, labels, random_state)
        else:
            fold_indices = assign_groups(n_folds, labels, np.arange(len(labels)), random_state)
    return [
        ((fold_indices != fold).nonzero()[0], (fold_indices == fold).nonzero()[0])
        for fold in range(n_folds)
    ]


def check_fold_count(n_folds: int, n_items: int, item_name: str) -> None:
    if n_items < n_folds:
        raise ValueError(
            f"cv must be at most the number of {item_name}; got {n_folds} folds for only "
            f"{n_items} {item_name}."
        )


def _assign_stratified_folds(
    n_folds: int, labels: IndexArray, random_state: np.random.RandomState | None
) -> IndexArray:
    """Return the fold index of each row, as StratifiedKFold does but without its overhead.

    Round-robin assignment, with classes in order of first appearance, determines how many rows of
    a class each fold gets. The rows of the class are then assigned in contiguous blocks.
    """
    rows_by_class = list_class_rows(labels)
    class_sizes = list(map(len, rows_by_class))
    class_starts = accumulate(class_sizes[:-1], initial=0)
    fold_sizes = map(partial(count_fold_rows, n_folds), class_starts, class_sizes, strict=True)
    return spread_class_rows(rows_by_class, list(fold_sizes), random_state)


def list_class_rows(labels: IndexArray) -> list[IndexArray]:
    """Return the row indices of each class in `labels`, in order of first appearance."""
    sorted_rows = labels.argsort(kind="stable")
    boundaries = [0, *accumulate(np.bincount(labels).tolist())]
    rows_by_class = [sorted_rows[start:end] for start, end in pairwise(boundaries) if start < end]
    return sorted(rows_by_class, key=lambda rows: int(rows[0]))


def count_fold_rows(n_folds: int, start: int, n_rows: int) -> IndexArray:
    """Return how many of `n_rows` rows each fold gets in round-robin order from fold `start`."""
    return (n_rows + (np.arange(start - 1, start - 1 - n_folds, -1) % n_folds)) // n_folds


def spread_class_rows(
    rows_by_class: list[IndexArray],
    fold_sizes: list[IndexArray],
    random_state: np.random.RandomState | None,
) -> IndexArray:
    """Return the fold index of each row, given how many rows of each class each fold gets."""
    fold_indices = np.empty(sum(map(len, rows_by_class)), np.intp)
    folds = np.arange(len(fold_sizes[0]))
    for rows, class_fold_sizes in zip(rows_by_class, fold_sizes, strict=True):
        class_folds = folds.repeat(class_fold_sizes)
        if random_state is not None:
            random_state.shuffle(class_folds)
        fold_indices[rows] = class_folds
    return fold_indices


def _read_groups(groups: Any, n_rows: int) -> IndexArray:
    """Return the group index of each row, from the labels in `groups`."""
    groups = squeeze_single_column(groups, "groups")
    if (shape := get_shape(groups, "groups")) not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"groups must have one label for each of {n_rows} rows; got shape {shape}."
        )
    column = groups if len(shape) == 1 else np.ravel(groups)
    return read_labels(column, "groups", allow_fractions=True)[1].astype(np.intp)


def assign_groups(
    n_folds: int,
    labels: IndexArray,
    group_indices: IndexArray,
    random_state: np.random.RandomState | None,
    row_counts: IndexArray | None = None,
) -> IndexArray:
    """Return the fold index of each group, so that the folds have similar class totals.

    Each entry of `labels` and `group_indices` stands for `row_counts` rows, or by default for one.
    """
    n_groups = int(group_indices.max()) + 1
    check_fold_count(n_folds, n_groups, "groups")
    class_sizes = np.bincount(labels, row_counts)
    is_greedy = n_groups <= MAX_GREEDY_GROUP_COUNT and class_sizes.max() >= n_folds
    positions = np.arange(n_groups) if random_state is None else random_state.permutation(n_groups)
    if is_greedy:
        counts = np.zeros((n_groups, len(class_sizes)))
        np.add.at(counts, (group_indices, labels), 1 if row_counts is None else row_counts)
        group_folds = np.empty(n_groups, np.intp)
        group_folds[positions] = _assign_greedily(n_folds, counts[positions][:, class_sizes > 0])
        return group_folds
    # Assign the groups round-robin, by their rarest class and their size.
    group_indices = positions[group_indices]
    class_ranks = np.argsort(np.argsort(class_sizes, kind="stable"))
    min_class_ranks = np.full(n_groups, len(class_ranks))
    np.minimum.at(min_class_ranks, group_indices, class_ranks[labels])
    group_order = np.lexsort((-np.bincount(group_indices, row_counts), min_class_ranks))
    return np.asarray(np.argsort(group_order)[positions] % n_folds)


def _assign_greedily(n_folds: int, counts: FloatArray) -> IndexArray:
    """Return the folds of StratifiedGroupKFold, from the row `counts` by group and class.

    Starting with the most uneven group, each goes to the fold that keeps the classes most evenly
    spread. A tie goes to the fold with fewer rows.
    """
    counts = np.ascontiguousarray(counts)
    class_sizes = counts.sum(axis=0)
    fold_counts = np.zeros((n_folds, len(class_sizes)))
    group_folds = np.empty(len(counts), np.intp)
    is_candidate = np.eye(n_folds)[:, :, None]
    for group in np.argsort(-counts.std(axis=1), kind="stable").tolist():
        spreads = [
            float(((fold_counts + mask * counts[group]) / class_sizes).std(axis=0).mean())
            for mask in is_candidate
        ]
        fold_sizes = fold_counts.sum(axis=1).tolist()
        best = 0
        for fold in range(1, n_folds):
            is_tied = abs(spreads[fold] - spreads[best]) <= 1e-8 + 1e-5 * spreads[best]
            if spreads[fold] < spreads[best] or (is_tied and fold_sizes[fold] < fold_sizes[best]):
                best = fold
        fold_counts[best] += counts[group]
        group_folds[group] = best
    return group_folds


def split_counts(
    n_folds: int, counts: FloatArray, random_state: np.random.RandomState | None
) -> Iterator[FloatArray]:
    """Yield, for each fold, the fraction of each entry of `counts` that is in its test set.

    Each class is divided evenly among the folds by random sampling, with a fixed seed if
    `random_state` is None. Equal fractions would put the same noise in the training and test sets,
    and so favor the weakest penalty.
    """
    rng = np.random.default_rng(0 if random_state is None else random_state.randint(2**31))
    # Each count is divided into items of equal weight, which is 1 unless the count is fractional
    # or exceeds the sampler's limit.
    max_item_count = MAX_HYPERGEOMETRIC_POPULATION // len(counts)
    item_counts = np.ceil(counts * (1 - 1e-12)).clip(max=max_item_count).astype(np.int64)
    remaining_counts = item_counts.copy()
    class_ends = np.cumsum(item_counts.sum(axis=0))
    for fold in range(n_folds):
        # These sizes result from sorting the items by class and assigning them round-robin.
        sample_sizes = np.diff((class_ends + fold) // n_folds, prepend=0)
        draws = map(rng.multivariate_hypergeometric, remaining_counts.T, sample_sizes, strict=False)
        test_counts = np.column_stack(list(draws))
        remaining_counts -= test_counts
        yield test_counts / item_counts.clip(1)
