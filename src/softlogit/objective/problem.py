"""The objective of a fit: the loss L(W) plus a penalty, for any layout of X."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import iadd
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from softlogit import limits
from softlogit.array_types import FloatArray, IndexArray, Mask, RowIndexer
from softlogit.cost_model import CostModel
from softlogit.designs.dense import take_columns_or_zeros
from softlogit.designs.protocol import InMemoryDesign, PassRequest
from softlogit.designs.sparse import create_design
from softlogit.designs.targets import Targets
from softlogit.kernels.data.dense_scan import select_evenly_spaced_rows
from softlogit.kernels.runtime.blas_threads import is_below_blas_threshold, single_threaded_blas
from softlogit.objective.evaluation import ProblemPasses
from softlogit.objective.penalties import RidgePenalty
from softlogit.records import replace_fields

# X and the targets of some rows, in a form that can be pickled and sent between machines.
type RowData = tuple[Any, Targets]
# A function that returns the mask of the eligible rows of a row block.
type RowFilter = Callable[[Problem], Mask]

# A logit whose probability is exactly 0 in both float32 and float64.
MASKED_LOGIT = -1e30
# The stride of a subsample is prime, so that it rarely coincides with a period of the row order.
SUBSAMPLE_STRIDE = 13


def compute_logits(
    design: InMemoryDesign, W: FloatArray, dtype: type[np.floating] = np.float64
) -> FloatArray:
    """Return the logits [X 1] W of `design`, without offsets. `W` may have any column count."""
    logits = np.empty((design.n_rows, W.shape[1]), dtype)
    request = PassRequest("logit", np.ascontiguousarray(W, dtype), row_outputs=logits)
    design.run_pass(request, Targets(max(2, W.shape[1])))
    return logits


def _split_binary_offset(targets: Targets) -> Targets:
    """Return `targets` with each binary offset z replaced by the pair (-z/2, z/2)."""
    if targets.offset is None:
        return targets
    return replace(targets, offset=targets.offset * [-0.5, 0.5])


@dataclass
class PassCounter:
    """The number of passes over the rows, shared by a problem and those derived from it."""

    n_passes: int = 0


@dataclass(eq=False)
class Problem(ProblemPasses):
    """The data and the penalty of a fit.

    The coefficient matrix W has shape (n_features + 1, n_outputs), with the intercept in the last
    row, which stays 0 if `intercept` is False. `n_outputs` is the number of classes, or 1 for a
    binary problem whose first class has logit 0. Each method computes in the dtype of its W.
    `evaluate` includes the ridge penalty but not the lasso penalty.

    Unless `in_memory`, this is a `ShardedProblem`, whose `design` implements only `Design`. Code
    that supports both uses the other methods only on the problems that `sum_over_shards` and
    `sum_over_blocks` pass to it.

    Treat instances as immutable. The class is not frozen only because that would slow down
    `__init__`.
    """

    design: InMemoryDesign
    targets: Targets
    n_outputs: int
    penalty: RidgePenalty
    intercept: bool
    pass_counter: PassCounter = field(default_factory=PassCounter)
    in_memory: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of W."""
        return self.design.n_features + 1, self.n_outputs

    @property
    def n_threads(self) -> int:
        return self.design.n_threads

    @property
    def ridge(self) -> FloatArray:
        return self.penalty.ridge

    @cached_property
    def costs(self) -> CostModel:
        return CostModel(self.design.get_size(), self.targets.n_classes, self.n_outputs)

    @cached_property
    def subsample(self) -> tuple[Problem, int]:
        """The in-memory problem on a systematic sample of the rows, and the sample's stride."""
        return self.subsample_rows(SUBSAMPLE_STRIDE)

    def make_scaled_subsample(self) -> Problem:
        """Return `subsample` with the penalty scaled so that its optimum estimates this one's."""
        subsample, stride = self.subsample
        return subsample.with_penalty_divided(stride)

    def limit_blas_threads(self) -> single_threaded_blas:
        """Return the context manager in which all computation on this problem must run."""
        n_terms, n_outputs = self.shape
        return single_threaded_blas(is_below_blas_threshold(self.design.n_rows, n_terms, n_outputs))

    def with_ridge(self, ridge: FloatArray) -> Problem:
        return replace_fields(self, penalty=self.penalty.with_ridge(ridge))

    def with_all_classes(self) -> Problem:
        """Return the equivalent problem with one output per class.

        The coefficients w of a binary problem correspond to the two columns (-w/2, w/2).
        """
        if self.n_outputs > 1:
            return self
        targets = self.targets.apply_transform(_split_binary_offset)
        return replace_fields(
            self, targets=targets, n_outputs=2, penalty=self.penalty.with_ridge(2 * self.ridge)
        )

    def find_unpenalized_features(self) -> IndexArray:
        return self.penalty.find_unpenalized_features()

    def with_penalty_divided(self, C: float) -> Problem:
        return replace_fields(self, penalty=self.penalty.divide_by(C))

    def take_rows(self, rows: RowIndexer) -> Problem:
        """Return the problem on `rows`, with a new pass counter."""
        design = self.design.take_rows(rows)
        targets = self.targets.take_rows(rows)
        return type(self)(design, targets, self.n_outputs, self.penalty, self.intercept)

    def drop_zero_weight_rows(self) -> Problem:
        weights = self.targets.weights
        return self if weights is None or weights.all() else self.take_rows(np.flatnonzero(weights))

    def subsample_rows(self, min_stride: int) -> tuple[Problem, int]:
        """Return an in-memory systematic sample and its stride, which is at least `min_stride`."""
        sample = self.take_rows(slice(None, None, min_stride))
        return replace(sample, design=sample.design.to_compact()), min_stride

    def take_columns(self, features: IndexArray, compact: bool = False) -> Problem:
        """Return the problem on `features`.

        With `compact`, the result is laid out for repeated passes and shares this pass counter.
        """
        design = take_columns_or_zeros(self.design, features)
        if compact:
            design = design.to_compact()
        pass_counter = self.pass_counter if compact else PassCounter()
        penalty = self._take_penalty(features)
        return Problem(design, self.targets, self.n_outputs, penalty, self.intercept, pass_counter)

    def _take_penalty(self, features: IndexArray) -> RidgePenalty:
        # If `features` is empty, a ridge keeps the coefficient of the placeholder column at 0.
        return self.penalty.take(features) if features.size else RidgePenalty(np.array([1.0, 0.0]))

    def with_masked_logits(self, is_masked: Mask) -> Problem:
        """Return the problem whose softmax omits the (row, class) pairs in `is_masked`.

        The result has one output per class.
        """
        problem = self.with_all_classes()
        offset = 0.0 if problem.targets.offset is None else problem.targets.offset
        targets = replace(problem.targets, offset=np.where(is_masked, MASKED_LOGIT, offset))
        return replace(problem, targets=targets)

    def compute_logits(self, W: FloatArray) -> FloatArray:
        return compute_logits(self.design, W)

    def iter_row_blocks(self, values_per_row: int = 0) -> Iterator[tuple[slice, Problem]]:
        """Yield consecutive slices of the rows, each with the problem on those rows.

        A block is small enough to store max(`values_per_row`, n_classes) values for each row.
        """
        n_rows = self.design.n_rows
        n_values = max(values_per_row, self.targets.n_classes)
        if n_rows <= 1 or limits.is_within_one_block(n_rows * n_values):
            yield slice(0, n_rows), self
            return
        block_size = max(1, limits.get_max_block_entries() // n_values)
        for start in range(0, n_rows, block_size):
            rows = slice(start, start + block_size)
            yield rows, self.take_rows(rows)

    def sum_over_shards[Sum](self, compute_term: Callable[[Problem], Sum]) -> Sum:
        """Return the sum of `compute_term` over the shards. An in-memory problem is one shard."""
        return compute_term(self)

    def sum_over_blocks[Sum](
        self, compute_term: Callable[[Problem], Sum], values_per_row: int = 0
    ) -> Sum:
        """Return the sum of `compute_term` over `iter_row_blocks(values_per_row)` of each shard."""
        n_entries = self.design.n_rows * max(values_per_row, self.targets.n_classes)
        if limits.is_within_one_block(n_entries):
            return compute_term(self)
        terms = (compute_term(block) for _, block in self.iter_row_blocks(values_per_row))
        total: Sum = reduce(iadd, terms)
        return total

    def sample_rows(self, row_filter: RowFilter | None, max_rows: int) -> list[RowData]:
        """Return up to about `max_rows` evenly spaced rows among those that pass `row_filter`."""
        fraction = max_rows / self.design.n_rows

        def sample_shard(shard: Problem) -> list[RowData]:
            sample_size = math.ceil(fraction * shard.design.n_rows)
            if row_filter is None:
                rows = select_evenly_spaced_rows(shard.design.n_rows, sample_size)
            else:
                masks = [row_filter(block) for _, block in shard.iter_row_blocks()]
                eligible_rows = np.flatnonzero(np.concatenate(masks))
                rows = eligible_rows[select_evenly_spaced_rows(len(eligible_rows), sample_size)]
            return [shard.take_rows(rows).to_row_data()] if rows.size else []

        return self.sum_over_shards(sample_shard)

    def sample_dense_rows(self, row_filter: RowFilter | None, max_rows: int) -> FloatArray:
        """Return [X 1] on the rows of `sample_rows`. The last column is 0 without an intercept."""
        if self.in_memory and row_filter is None:
            rows = select_evenly_spaced_rows(self.design.n_rows, max_rows)
            blocks = [self.design.take_rows(rows).to_array()]
        else:
            samples = self.sample_rows(row_filter, max_rows)
            blocks = [create_design(X, 1).to_array() for X, _ in samples]
        X = np.empty((sum(map(len, blocks)), self.shape[0]))
        X[:, -1] = self.intercept
        if blocks:
            np.concatenate(blocks, out=X[:, :-1])
        return X

    def to_row_data(self) -> RowData:
        # `replace` drops the cached kernel views, which cannot be pickled.
        return self.design.to_stored_matrix(), replace(self.targets)

    def with_row_data(self, row_blocks: list[RowData]) -> Problem:
        """Return the in-memory problem on the concatenation of `row_blocks`."""
        X_blocks, target_blocks = zip(*row_blocks, strict=True)
        if any(map(issparse, X_blocks)):
            X: Any = csr_array(vstack(list(map(csr_array, X_blocks))))
        else:
            X = np.vstack(X_blocks)
        design = create_design(X, self.n_threads)
        targets = Targets.concatenate(target_blocks)
        return Problem(design, targets, self.n_outputs, self.penalty, self.intercept)
