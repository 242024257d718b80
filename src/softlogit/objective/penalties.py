"""Ridge and elastic-net penalties, with or without bounds on the coefficients.

Each array of penalty weights has one value for each feature, followed by 0 for the intercept.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.kernels.data.column_statistics import (
    append_intercept_index,
    find_weakly_penalized_columns,
    rescale_penalty_factors,
)
from softlogit.objective.coefficient_bounds import CoefficientBounds


@dataclass(eq=False)
class RidgePenalty:
    """The penalty sum_j ridge_j |W_j|^2 / 2. An unpenalized problem has `ridge` = 0."""

    ridge: FloatArray
    is_smooth: ClassVar[bool] = True

    @property
    def lasso(self) -> FloatArray:
        return np.zeros(len(self.ridge))

    @property
    def has_lasso(self) -> bool:
        return not self.is_smooth

    @property
    def bounds(self) -> CoefficientBounds | None:
        return None

    @property
    def is_grouped(self) -> bool:
        return False

    @property
    def sums_to_zero(self) -> bool:
        """Whether the optimal coefficients of each feature sum to zero over the classes."""
        return True

    def find_group_starts(self) -> IndexArray | None:
        """Return the first column of each lasso group, or None if columns are not grouped."""
        return None

    def evaluate(self, W: FloatArray) -> float:
        return float(self.ridge @ np.einsum("jk,jk->j", W, W) / 2)

    def find_unpenalized_features(self) -> IndexArray:
        return find_weakly_penalized_columns(self.ridge)

    def find_weakly_penalized_features(
        self, column_max_abs: FloatArray, relative_threshold: float
    ) -> IndexArray:
        """Return the features with ridge < relative_threshold * column_max_abs^2.

        Features with a lasso penalty are excluded, because a rotation does not preserve it.
        """
        return find_weakly_penalized_columns(self.ridge, column_max_abs, relative_threshold)

    def divide_by(self, C: float) -> RidgePenalty:
        return RidgePenalty(self.ridge / C)

    def with_ridge(self, ridge: FloatArray) -> RidgePenalty:
        return RidgePenalty(ridge)

    def take(self, features: IndexArray) -> RidgePenalty:
        """Return the penalty on `features` and the intercept."""
        return RidgePenalty(self.ridge[append_intercept_index(features)])

    def rescale(self, column_scales: FloatArray, objective_scale: float) -> RidgePenalty:
        """Return the equivalent penalty for the rescaled problem.

        That problem multiplies X by `column_scales`, and divides the objective by
        `objective_scale`.
        """
        ridge = rescale_penalty_factors(self.ridge, column_scales, objective_scale, 2)
        return self if ridge is self.ridge else RidgePenalty(ridge)


@dataclass(eq=False)
class ElasticNetPenalty(RidgePenalty):
    """A ridge penalty, possibly 0, plus sum_j l1_weights_j |W_j|.

    The norm is the L2 norm if `grouped`, and the L1 norm otherwise. If `grouped`, adjacent columns
    with the same value in `groups` form one block W_j. They are the indicators of one categorical
    variable, so they are mutually exclusive and have equal weights.
    """

    l1_weights: FloatArray
    grouped: bool
    groups: IndexArray | None = None
    is_smooth = False

    @property
    def lasso(self) -> FloatArray:
        return self.l1_weights

    @property
    def is_grouped(self) -> bool:
        return self.grouped

    @property
    def sums_to_zero(self) -> bool:
        return self.grouped

    def find_group_starts(self) -> IndexArray | None:
        if self.groups is None or not self.grouped:
            return None
        return np.flatnonzero(np.diff(self.groups, prepend=-1) | (self.l1_weights == 0))

    def evaluate(self, W: FloatArray) -> float:
        l1_weights = self.l1_weights
        row_sums = (W**2 if self.grouped else abs(W)).sum(axis=1)
        group_starts = self.find_group_starts()
        if group_starts is not None:
            l1_weights = np.minimum.reduceat(l1_weights, group_starts)
            row_sums = np.add.reduceat(row_sums, group_starts)
        norms = np.sqrt(row_sums) if self.grouped else row_sums
        return super().evaluate(W) + float(l1_weights @ norms)

    def find_unpenalized_features(self) -> IndexArray:
        return find_weakly_penalized_columns(self.l1_weights)

    def find_weakly_penalized_features(
        self, column_max_abs: FloatArray, relative_threshold: float
    ) -> IndexArray:
        return self.find_unpenalized_features()

    def divide_by(self, C: float) -> RidgePenalty:
        return make_elastic_net_penalty(
            self.ridge / C, self.l1_weights / C, self.grouped, self.groups
        )

    def with_ridge(self, ridge: FloatArray) -> RidgePenalty:
        return ElasticNetPenalty(ridge, self.l1_weights, self.grouped, self.groups)

    def take(self, features: IndexArray) -> RidgePenalty:
        indices = append_intercept_index(features)
        groups = None if self.groups is None else self.groups[indices]
        return make_elastic_net_penalty(
            self.ridge[indices], self.l1_weights[indices], self.grouped, groups
        )

    def rescale(self, column_scales: FloatArray, objective_scale: float) -> RidgePenalty:
        ridge = rescale_penalty_factors(self.ridge, column_scales, objective_scale, 2)
        l1_weights = rescale_penalty_factors(self.l1_weights, column_scales, objective_scale, 1)
        if ridge is self.ridge and l1_weights is self.l1_weights:
            return self
        return ElasticNetPenalty(ridge, l1_weights, self.grouped, self.groups)


@dataclass(eq=False)
class BoundedPenalty(ElasticNetPenalty):
    """An ungrouped elastic net that is infinite outside `box`. Either weight may be all zeros."""

    box: CoefficientBounds = field(kw_only=True)

    @property
    def has_lasso(self) -> bool:
        return bool(np.count_nonzero(self.l1_weights))

    @property
    def bounds(self) -> CoefficientBounds:
        return self.box

    def find_unpenalized_features(self) -> IndexArray:
        return find_weakly_penalized_columns(np.maximum(self.ridge, self.l1_weights))

    def find_weakly_penalized_features(
        self, column_max_abs: FloatArray, relative_threshold: float
    ) -> IndexArray:
        """Return no features, because a combination of columns does not preserve the bounds."""
        return np.zeros(0, np.intp)

    def divide_by(self, C: float) -> RidgePenalty:
        return BoundedPenalty(self.ridge / C, self.l1_weights / C, False, box=self.box)

    def with_ridge(self, ridge: FloatArray) -> RidgePenalty:
        return BoundedPenalty(ridge, self.l1_weights, False, box=self.box)

    def take(self, features: IndexArray) -> RidgePenalty:
        indices = append_intercept_index(features)
        return BoundedPenalty(
            self.ridge[indices], self.l1_weights[indices], False, box=self.box.take(indices)
        )

    def rescale(self, column_scales: FloatArray, objective_scale: float) -> RidgePenalty:
        """Rescale the weights only: `standardize=True` leaves the bounds in the units of X."""
        if (penalty := super().rescale(column_scales, objective_scale)) is self:
            return self
        return BoundedPenalty(penalty.ridge, penalty.lasso, False, box=self.box)


def replace_bounds(penalty: RidgePenalty, bounds: CoefficientBounds) -> BoundedPenalty:
    """Return the ungrouped `penalty` with `bounds` in place of any that it has."""
    return BoundedPenalty(penalty.ridge, penalty.lasso, False, box=bounds)


def make_elastic_net_penalty(
    ridge: FloatArray, lasso: FloatArray, grouped: bool, groups: IndexArray | None = None
) -> RidgePenalty:
    """Return an `ElasticNetPenalty`, or a `RidgePenalty` if `lasso` is all zeros."""
    if np.count_nonzero(lasso):
        return ElasticNetPenalty(ridge, lasso, grouped, groups)
    return RidgePenalty(ridge)


def make_zero_penalty(n_features: int) -> RidgePenalty:
    return RidgePenalty(np.zeros(n_features + 1))
