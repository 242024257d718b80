"""The passes of a lasso over a sharded X, as sums over the shards.

The workers keep no residuals. The client stores the point of the last evaluation instead, and sends
it with each round, so a shard that is spilled or recomputed loses nothing.
"""
from dataclasses import replace
from functools import partial

import numpy as np

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from softlogit.kernels.runtime.allocation cimport get_double_pointer
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.base cimport (
    ColumnMoments,
    HessianBand,
    WorkingSetMatrix,
    find_class_index,
)

from softlogit.designs.targets import Targets
from softlogit.fitting.lasso.sharded_hessian import (
    compute_hessian_blocks,
    estimate_gram_costs,
    estimate_round_cycles,
)
from softlogit.objective.problem import PassCounter

cnp.import_array()

# A pass reads only the columns of the working set if that costs at most this fraction of a pass
# over all columns. Otherwise it reads all columns, and so the full gradient needs no other round.
cdef double MAX_RESTRICTED_PASS_FRACTION = 0.5
# The cost, in passes, of selecting the row sample of a Hessian.
cdef double SAMPLING_PASSES = 2
# A sample is enlarged by up to this factor, while it costs less than one pass.
cdef double MAX_SAMPLE_GROWTH = 8


cdef class ShardedWorkingSetMatrix(WorkingSetMatrix):
    """The X of a `ShardedProblem`. It supports stored Hessians, but not coordinate descent on X.

    `make_shard_matrix(block)` returns the `WorkingSetMatrix` of an in-memory problem. Passes run on
    `pass_problem`, which is `problem` or its restriction to the features of the working set.
    """
    cdef object problem, pass_problem, make_shard_matrix
    # The feature of each row of a W of `pass_problem`, or None if that is `problem`.
    cdef object pass_features
    # The feature, the class and the row in a W of `pass_problem` of each coefficient.
    cdef object coef_features, coef_classes, coef_rows
    # The features, classes and values of the nonzero coefficients at the last evaluation.
    cdef tuple last_point
    cdef object last_full_gradient  # The gradient of all features at `last_point`, or None.
    # The cost of a Hessian is fixed_cycles + n_sampled_rows * row_cycles. The index is
    # `couples_classes`.
    cdef double fixed_cycles[2]
    cdef double row_cycles[2]

    def __init__(self, problem, make_shard_matrix):
        design = problem.design
        WorkingSetMatrix.__init__(
            self, design.n_rows, design.n_features, problem.targets, problem.n_outputs,
            problem.intercept, problem.penalty.is_grouped, design.n_threads)
        # The solver counts its own passes.
        self.problem = replace(problem, pass_counter=PassCounter())
        self.make_shard_matrix = make_shard_matrix
        self.supports_row_sampling = True
        self.sweep_cycles = INFINITY
        self.full_gradient_cycles = estimate_round_cycles(problem)

    cdef int allocate_row_arrays(self, targets) except -1:
        return 0

    cdef int prepare_working_set(self) except -1:
        features = np.array(<int64_t[:self.n_working_features + 1]><int64_t *>self.features)
        indices = np.asarray(<int32_t[:self.n_coefficients]><int32_t *>self.working_set_indices)
        class_sizes = np.diff(<int64_t[:self.n_outputs + 1]><int64_t *>self.starts)
        self.coef_features = features[indices]
        self.coef_classes = np.arange(self.n_outputs).repeat(class_sizes)

        restricted_problem = self.problem.take_columns(
            features[:self.n_working_features], compact=True)
        self.pass_cycles = estimate_round_cycles(restricted_problem)
        if self.n_working_features and (
                self.pass_cycles <= MAX_RESTRICTED_PASS_FRACTION * self.full_gradient_cycles):
            self.pass_problem = restricted_problem
            self.pass_features = features
        else:
            self.pass_problem = self.problem
            self.pass_features = None
            self.pass_cycles = self.full_gradient_cycles
        self.coef_rows = (
            self.coef_features if self.pass_features is None else indices.astype(np.intp))
        for couples_classes in range(2):
            self.fixed_cycles[couples_classes], self.row_cycles[couples_classes] = (
                estimate_gram_costs(restricted_problem, class_sizes, couples_classes))
        return 0

    cdef make_last_W(self, bint has_all_features):
        """Return `last_point` as a W of `problem` if `has_all_features`, else of `pass_problem`."""
        features, classes, values = self.last_point
        if has_all_features or self.pass_features is None:
            W = np.zeros(self.problem.shape)
            W[features, classes] = values
        else:
            W = np.zeros(self.pass_problem.shape)
            W[self.pass_features.searchsorted(features), classes] = values
        return W

    cdef double evaluate(self, const double *W, double *gradient) except? -1:
        values = np.asarray(<double[:self.n_coefficients]><double *>W)
        support = np.flatnonzero(values)
        self.last_point = self.coef_features[support], self.coef_classes[support], values[support]
        loss, pass_gradient = self.pass_problem.compute_loss_and_gradient(self.make_last_W(False))
        self.last_full_gradient = pass_gradient if self.pass_features is None else None
        working_gradient = pass_gradient[self.coef_rows, self.coef_classes]
        memcpy(gradient, get_double_pointer(working_gradient), self.n_coefficients * sizeof(double))
        return loss

    cdef int start_full_gradient(self) except -1:
        cdef Index j
        if self.last_full_gradient is None:
            self.last_full_gradient = (
                self.problem.compute_loss_and_gradient(self.make_last_W(True))[1])
        cdef const double *gradient = get_double_pointer(self.last_full_gradient)
        for j in range(self.n_features):
            self.store_feature_gradient(j, gradient + j * self.n_outputs, 1)
        if self.needs_column_statistics:
            l1_norms, nonzero_counts, exponent_sums = self.problem.sum_over_blocks(
                partial(compute_column_statistics, self.make_shard_matrix))
            magnitudes = np.exp2(exponent_sums / nonzero_counts.clip(1)) * (nonzero_counts > 0)
            memcpy(self.column_l1_norms, get_double_pointer(l1_norms), l1_norms.nbytes)
            memcpy(self.typical_magnitudes, get_double_pointer(magnitudes), magnitudes.nbytes)
        return 0

    cdef int compute_hessian_weights(self, bint couples_classes) except -1:
        """Store only `couples_classes`. The workers compute the weights with the Hessian."""
        self.couples_classes = couples_classes and self.n_outputs > 1
        return 0

    cdef double estimate_hessian_cycles(self, bint couples_classes, double n_sampled_rows) noexcept:
        cdef double sample_size = self.choose_sample_size(couples_classes, n_sampled_rows)
        cdef double n_passes = SAMPLING_PASSES if sample_size < self.n_rows else 1
        return (n_passes * self.pass_cycles + self.fixed_cycles[couples_classes]
                + sample_size * self.row_cycles[couples_classes])

    cdef double choose_sample_size(self, bint couples_classes, double min_size) noexcept:
        """Return a row count of at least `min_size`, or `n_rows` if sampling would save nothing."""
        cdef double rows_per_pass = self.pass_cycles / self.row_cycles[couples_classes]
        if self.n_rows <= min_size + (SAMPLING_PASSES - 1) * rows_per_pass:
            return self.n_rows
        return max(min_size, min(MAX_SAMPLE_GROWTH * min_size, rows_per_pass))

    cdef int add_hessian_bands(
        self, const HessianBand *bands, Index n_bands, double n_sampled_rows
    ) except -1:
        cdef Index i, k
        class_features = [
            self.coef_rows[self.starts[k]:self.starts[k + 1] - 1] for k in range(self.n_outputs)]
        blocks = compute_hessian_blocks(
            self.pass_problem, self.make_last_W(False), class_features, self.couples_classes,
            self.choose_sample_size(self.couples_classes, n_sampled_rows))
        for k in range(self.n_outputs):
            self.curvature_sums[k] = blocks[k, k].item(-1)
        for i in range(n_bands):
            copy_blocks_to_band(self, blocks, bands + i)
        return 0

    cdef int prepare_sweeps(self, ColumnMoments moments, double max_entries) except -1:
        """Raise a ValueError. The solver requests sweeps only if no stored Hessian fits."""
        class_sizes = np.bincount(self.coef_classes)
        raise ValueError(
            "On Dask data, the Gram blocks of the working set must have at most "
            f"{<Index>(max_entries / 2):,} entries; got {class_sizes @ class_sizes:,}, for "
            f"{self.n_coefficients:,} coefficients of {self.n_working_features:,} features. "
            "Decrease C, use fewer features, or use l1_ratio=0 without bounds.")


cdef int copy_blocks_to_band(
    WorkingSetMatrix X, dict blocks, const HessianBand *band
) except -1:
    """Fill `band` from `blocks`, which maps each pair of classes k >= j to a block of the Hessian.

    Without an intercept, its rows and columns stay 0.
    """
    cdef Index row, k, j, n_columns
    cdef const double *block
    for row in range(band.first, band.last):
        k = find_class_index(X, row)
        if row == X.starts[k + 1] - 1 and not X.has_intercept:
            continue
        for j in range(0 if X.couples_classes else k, k + 1):
            block = get_double_pointer(blocks[k, j])
            n_columns = X.starts[j + 1] - X.starts[j]
            memcpy(band.matrix + (row - band.first) * band.stride + X.starts[j] - band.origin,
                   block + (row - X.starts[k]) * n_columns,
                   (n_columns if X.has_intercept else n_columns - 1) * sizeof(double))
    return 0


def compute_column_statistics(make_matrix, block):
    """Return three additive statistics of each column of the in-memory problem `block`.

    The rows are the L1 norm, the number of nonzero entries, and that number times the binary
    logarithm of the typical magnitude.
    """
    # The statistics are a by-product of the first full gradient, which is cheapest for one output.
    targets = Targets(2, weights=block.targets.weights)
    cdef WorkingSetMatrix X = make_matrix(replace(block, targets=targets, n_outputs=1))
    X.compute_full_gradient()
    nonzero_counts = np.asarray(<double[:X.n_features]>X.nonzero_counts)
    magnitudes = np.asarray(<double[:X.n_features]>X.typical_magnitudes)
    exponents = np.log2(np.where(magnitudes > 0, magnitudes, 1))
    return np.array(
        [<double[:X.n_features]>X.column_l1_norms, nonzero_counts, nonzero_counts * exponents])
