"""Sums over the fitted rows, their sampling units and their strata, in memory or on Dask."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.designs.dense import DenseDesign
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.objective.problem import Problem

type GroupKind = Literal["unit", "stratum"]


class SampledRows(NamedTuple):
    """Some or all of the rows with positive weight, in the memory of one process."""

    problem: Problem
    """The problem on the whitened columns."""
    sampling: SamplingDesign
    indicators: dict[int, Mask]
    """As in `TrainingRows`."""

    @property
    def X(self) -> FloatArray:
        X: FloatArray = self.problem.design.to_stored_matrix()
        return X

    def take_rows(self, rows: IndexArray) -> SampledRows:
        """Return a copy of `rows`, whose clusters are renumbered in the same order."""
        problem = self.problem
        design = DenseDesign(self.X[rows], problem.n_threads)
        targets = problem.targets.take_rows(rows)
        return SampledRows(
            Problem(design, targets, problem.n_outputs, problem.penalty, problem.intercept),
            self.sampling.take_rows(rows),
            {column: is_one[rows] for column, is_one in self.indicators.items()},
        )


class Groups(NamedTuple):
    """The properties of some sampling units, or of some strata."""

    strata: IndexArray | None
    """The index of each group's stratum, or None unless cov_type is "design"."""
    weights: FloatArray
    """Each group's weight in a sum of squares. A row with frequency w represents w units that each
    have 1 / w of its variance, so its weight is 1 / w. Any other group has a weight of 1."""


def find_groups(rows: SampledRows, kind: GroupKind) -> tuple[IndexArray, Groups]:
    """Return the index of each row's group among the groups of `rows`, and those groups."""
    sampling = rows.sampling
    codes: IndexArray
    if kind == "stratum":
        assert sampling.strata is not None
        strata, codes = np.unique(sampling.strata, return_inverse=True)
        return codes, Groups(strata, np.ones(len(strata)))
    codes = sampling.get_units(rows.problem.design.n_rows)
    if sampling.clusters is None and sampling.frequencies is not None:
        return codes, Groups(sampling.strata, 1 / sampling.frequencies.clip(1))
    return codes, Groups(sampling.get_unit_strata(), np.ones(codes.max() + 1))


class GroupSum[State, Sum](NamedTuple):
    """A sum over groups of a function of each group's totals, which are sums over its rows."""

    kind: GroupKind
    compute_totals: Callable[[State, IndexArray], FloatArray]
    """Maps some rows, and the index of each row's group, to an array with a row for each group."""
    sum_groups: Callable[[FloatArray, Groups], Sum]
    """Maps the complete totals of some groups to their term of the sum."""
    n_totals: int
    """The number of totals of one group."""
    sum_directly: Callable[[State, IndexArray, Groups], Sum] | None = None
    """An equivalent of the two functions, for complete groups, that does not store all totals."""

    def sum_complete_groups(self, state: State, codes: IndexArray, groups: Groups) -> Sum:
        if self.sum_directly is not None:
            return self.sum_directly(state, codes, groups)
        return self.sum_groups(self.compute_totals(state, codes), groups)


class Sample[State](Protocol):
    """The fitted rows. Each function that is summed receives a `State` of some of the rows."""

    sampling: SamplingDesign
    """The design of all rows. For a Dask X, it has `totals` and no value for each row."""
    n_rows: int

    def with_state[NewState](
        self, create_state: Callable[[SampledRows], NewState]
    ) -> Sample[NewState]:
        """Return the same rows with another state."""

    def sum_over_rows[Sum](self, compute_term: Callable[[State], Sum]) -> Sum:
        """Return the sum of `compute_term` over a partition of the rows."""

    def sum_over_groups[Sum](self, group_sum: GroupSum[State, Sum]) -> Sum:
        """Return the value of `group_sum` on all rows."""


def get_rows(rows: SampledRows) -> SampledRows:
    return rows


class InMemorySample[State]:
    """A `Sample` with one state, of all rows."""

    def __init__(self, rows: SampledRows, create_state: Callable[[SampledRows], Any] = get_rows):
        self.rows = rows
        self.sampling = rows.sampling
        self.n_rows: int = rows.problem.design.n_rows
        self.state: State = create_state(rows)

    def with_state[NewState](
        self, create_state: Callable[[SampledRows], NewState]
    ) -> Sample[NewState]:
        return InMemorySample(self.rows, create_state)

    def sum_over_rows[Sum](self, compute_term: Callable[[State], Sum]) -> Sum:
        return compute_term(self.state)

    def sum_over_groups[Sum](self, group_sum: GroupSum[State, Sum]) -> Sum:
        codes, groups = (
            self._units if group_sum.kind == "unit" else find_groups(self.rows, "stratum")
        )
        return group_sum.sum_complete_groups(self.state, codes, groups)

    @cached_property
    def _units(self) -> tuple[IndexArray, Groups]:
        return find_groups(self.rows, "unit")
