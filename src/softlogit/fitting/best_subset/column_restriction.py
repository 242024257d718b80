"""A subset search on the required columns of X, with results that refer to all columns."""

from dataclasses import dataclass, replace

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.fitting.best_subset.search import SelectionOptions
from softlogit.fitting.best_subset.size_selection import SizeSelection
from softlogit.fitting.preprocessing.result_builder import expand_to_all_columns
from softlogit.fitting.required_columns import find_required_columns
from softlogit.fitting.result import FitResult
from softlogit.objective.problem import Problem


@dataclass(frozen=True, kw_only=True)
class RestrictedSelection(SelectionOptions):
    """The options of a search without some all-zero columns, which the BIC still counts."""

    n_dropped_groups: int
    column_counts: IndexArray
    """For each column, 1 plus the number of dropped columns of its group that it represents."""

    @property
    def n_groups(self) -> int:
        return super().n_groups + self.n_dropped_groups

    def count_columns(self, supports: Mask) -> IndexArray:
        return np.asarray([self.column_counts[support].sum() for support in supports])


class ColumnRestriction:
    """A `problem` and a `selection` without all-zero columns, if dropping them saves work.

    The search can still select `max_size` groups. If that is None, no column is dropped.
    """

    def __init__(self, problem: Problem, selection: SelectionOptions, max_size: int | None) -> None:
        self.full_problem = self.problem = problem
        self.selection = selection
        self.columns: IndexArray | None = None
        if max_size is None or not problem.in_memory:
            return
        if (required_columns := find_required_columns(problem)) is None:
            return
        group_indices = selection.group_indices
        # The last entry is that of the columns with group index -1, which are always selected.
        is_required = np.zeros(selection.n_groups + 1, bool)
        is_retained = group_indices < 0
        is_retained[required_columns] = is_retained[list(selection.redundant_columns)] = True
        is_required[group_indices[is_retained]] = True
        if np.count_nonzero(is_required[:-1]) <= max_size:
            is_required[:] = True
        n_groups = int(np.count_nonzero(is_required[:-1]))
        # Groups are numbered in order of first column, so keeping that column preserves the order.
        members = np.flatnonzero(is_required[group_indices] & (group_indices >= 0))
        _, first_members, member_groups = np.unique(
            group_indices[members], return_index=True, return_inverse=True
        )
        first_columns = members[first_members]
        is_retained[first_columns] = True
        if is_retained.all():
            return
        self.columns = columns = np.flatnonzero(is_retained)
        # A dropped column of a required group is selected if the first column of the group is.
        is_dropped = ~is_retained[members]
        self.dropped_members = members[is_dropped]
        self.representatives = columns.searchsorted(first_columns)[member_groups[is_dropped]]
        new_group_indices = np.append(np.cumsum(is_required[:-1]) - 1, -1)
        self.problem = problem.take_columns(columns)
        self.selection = RestrictedSelection(
            new_group_indices[group_indices[columns]],
            selection.standardize,
            selection.exchange,
            tuple(columns.searchsorted(selection.redundant_columns).tolist()),
            n_dropped_groups=selection.n_groups - n_groups,
            column_counts=1 + np.bincount(self.representatives, minlength=len(columns)),
        )

    def _expand_support(self, support: IndexArray | None) -> IndexArray:
        """Return the columns of X in the groups that the columns `support` of `problem` select."""
        assert self.columns is not None
        assert support is not None
        dropped_columns = self.dropped_members[np.isin(self.representatives, support)]
        return np.sort(np.concatenate([self.columns[support], dropped_columns]))

    def expand_result(self, result: FitResult) -> FitResult:
        """Return `result`, a fit of `problem`, in terms of all columns."""
        if (columns := self.columns) is None:
            return result
        expanded = expand_to_all_columns(result, columns, self.full_problem)
        expanded.ridge[columns] = result.ridge  # The search may have standardized the ridge.
        supports = tuple(map(self._expand_support, result.history.support or ()))
        history = replace(result.history, support=supports)
        return replace(expanded, support=self._expand_support(result.support), history=history)

    def expand_size_selection(self, size_selection: SizeSelection) -> SizeSelection:
        """Return `size_selection`, which was computed on `problem`, in terms of all columns."""
        if self.columns is None:
            return size_selection
        frequencies: FloatArray = np.zeros(self.full_problem.design.n_features)
        frequencies[self.columns] = size_selection.frequencies
        frequencies[self.dropped_members] = size_selection.frequencies[self.representatives]
        result = self.expand_result(size_selection.result)
        return size_selection._replace(result=result, frequencies=frequencies)
