"""Validate the `keep`, `feature_groups` and `sizes` parameters of best-subset selection."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from softlogit import limits
from softlogit.array_types import IndexArray
from softlogit.fitting.best_subset.search import SelectionOptions
from softlogit.inputs import options
from softlogit.inputs.frames.dataframes import get_column_names
from softlogit.inputs.frames.name_alignment import align_to_features
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.inputs.problem_builder import TrainingData
from softlogit.solvers.best_subset.swap_search import MAX_SWAP_CANDIDATES


def read_selection(
    X: Any, data: TrainingData, standardize: Any, keep: Any, feature_groups: Any, exchange: Any
) -> SelectionOptions:
    """Return the validated selection options. Features in `keep` get the group index -1.

    `keep` and `feature_groups` refer to the columns of X before encoding, so the indicators of a
    categorical column are selected together.
    """
    encoding = data.encoding
    n_features = data.problem.design.n_features if encoding is None else len(encoding.names)
    group_indices: IndexArray = np.arange(n_features)
    if feature_groups is not None:
        group_labels = align_to_features(feature_groups, X, "feature_groups")
        group_indices = _read_groups(group_labels, n_features)
    if keep is not None:
        names = get_column_names(X, "X") or []
        if isinstance(keep, Mapping) or (hasattr(keep, "keys") and _is_mask(list(keep))):
            keep = align_to_features(keep, X, "keep", False)
            if not _is_mask(list(keep)):
                raise ValueError(
                    f"The values of the dict keep must be True or False; got {keep!r:.80}."
                )
        forced_columns = read_columns(keep, names, n_features, "keep")
        is_forced = np.isin(group_indices, group_indices[forced_columns])
        group_indices[~is_forced] = np.unique(group_indices[~is_forced], return_inverse=True)[1]
        group_indices[is_forced] = -1
    standardize = options.read_flag("standardize", standardize)
    exchange = options.read_flag("exchange", exchange)
    if encoding is None:
        return SelectionOptions(group_indices, standardize, exchange)

    _check_level_counts(encoding, data.problem.n_outputs)
    fully_coded_indices = [
        index for index, column in encoding.categoricals.items() if column.base is None
    ]
    first_indicators = tuple(encoding.starts[fully_coded_indices].tolist())
    return SelectionOptions(
        encoding.expand_to_columns(group_indices), standardize, exchange, first_indicators
    )


def _check_level_counts(encoding: Encoding, n_outputs: int) -> None:
    """Raise a ValueError if the dense Hessians of the swap candidates would be too large."""
    level_counts = {
        encoding.names[index]: len(column.levels) for index, column in encoding.categoricals.items()
    }
    n_candidate_levels = sum(sorted(level_counts.values())[-MAX_SWAP_CANDIDATES:])
    if n_outputs * n_candidate_levels**2 > limits.MAX_SUBSET_SEARCH_ENTRIES:
        name = max(level_counts, key=level_counts.__getitem__)
        max_level_count = math.isqrt(limits.MAX_SUBSET_SEARCH_ENTRIES // n_outputs)
        raise ValueError(
            f"X must have at most {max_level_count:,} levels in total for best-subset selection "
            f"with {n_outputs} output(s); got {level_counts[name]:,} in column {name!r}. Merge "
            "its rare levels, or use the group lasso: LogisticRegression(l1_ratio=1, grouped=True)."
        )


def _read_groups(feature_groups: Any, n_features: int) -> IndexArray:
    """Return the group index of each feature, numbering groups in order of first appearance."""
    labels = np.asarray(feature_groups, object)
    is_flat = labels.shape == (n_features,) and all(map(np.isscalar, labels))
    if not is_flat or any(label != label for label in labels):
        raise ValueError(
            "feature_groups must have one label, a number or a string, for each of the "
            f"{n_features} features; got {feature_groups!r:.80}."
        )
    index_by_label: dict[Any, int] = {}
    return np.array([index_by_label.setdefault(label, len(index_by_label)) for label in labels])


def _is_mask(entries: list[Any]) -> bool:
    return bool(entries) and all(isinstance(entry, bool | np.bool_) for entry in entries)


def read_columns(selector: Any, names: list[Any], n_features: int, parameter: str) -> IndexArray:
    """Return the column indices that `selector` specifies by index, name or boolean mask."""
    is_scalar = np.isscalar(selector) or (isinstance(selector, tuple) and selector in names)
    entries = [selector] if is_scalar else list(selector)
    if _is_mask(entries):
        if len(entries) != n_features:
            raise ValueError(
                f"{parameter} must have {n_features} entries if it is a boolean mask; "
                f"got {len(entries)}."
            )
        return np.flatnonzero(np.array(entries))
    index_by_name = {name: index for index, name in enumerate(names)}
    indices = []
    for entry in entries:
        is_index = isinstance(entry, int | np.integer) and -n_features <= entry < n_features
        if is_index and index_by_name.get(entry, entry) != entry:
            raise ValueError(
                f"{parameter} must identify columns unambiguously; got {entry!r}, which is the "
                "name of one column and the index of another. Pass a boolean mask."
            )
        if not (is_index or (isinstance(entry, Hashable) and entry in index_by_name)):
            raise ValueError(
                f"{parameter} must contain only column names of X or column indices in "
                f"[{-n_features}, {n_features}); got {entry!r}."
            )
        indices.append(entry if is_index else index_by_name[entry])
    return np.array(indices, np.intp)


def read_sizes(sizes: Any, selection: SelectionOptions, min_size: int = 1) -> IndexArray:
    """Return `sizes` sorted, unique and capped at the number of groups.

    A scalar specifies every size from `min_size` up to that value.
    """
    n_groups = selection.n_groups
    if np.ndim(sizes) == 0:
        sizes = range(min_size, min(options.read_count("sizes", sizes), max(n_groups, 1)) + 1)
    counts = [min(options.read_count("sizes", size), n_groups) for size in sizes]
    if not counts:
        raise ValueError(f"sizes must have at least one size; got {sizes!r}.")
    return np.array(sorted(set(counts)))
