"""Coordinate descent on a sparse X with more threads than there are independent subproblems.

A sweep visits contiguous *batches* of groups in turn, and updates the groups of a batch
concurrently from the same logit update u. Each batch takes two phases. In the first, each thread
adds the previous batch to its slices of u, and multiplies them by the columns of this batch. In the
second, each thread sums those products for some groups, and updates the groups. No thread reads
another's slice, so u needs no copies.

The updates ignore the Hessian's terms between the groups of a batch. The resulting error of the
model's decrease is computed exactly. If it is too large, the sweeps are repeated with more batches,
and finally with one group at a time.
"""
import numpy as np

cimport numpy as cnp
from libc.string cimport memcpy, memset

from softlogit.kernels.runtime.allocation cimport allocate_owned_doubles, allocate_owned_zeros
from softlogit.kernels.runtime.parallel cimport get_partition_start, round_up
from softlogit.kernels.working_set.base cimport WorkingSetMatrix, has_threads_for_slices
from softlogit.kernels.working_set.range_loop cimport assign_partitions, find_balanced_start
from softlogit.objective.proximal cimport WorkingSetPenalty
from softlogit.solvers.proximal.hessian_approximation cimport IMPLICIT, HessianKind
from softlogit.solvers.proximal.subproblem cimport (
    SWEEP_TOLERANCE,
    center_gradient,
    restore_intercept,
    update_at,
)

from softlogit.kernels.runtime.parallel import limit_partition_count
from softlogit.kernels.runtime.tracing import record_work

cnp.import_array()

cdef object FLOAT32_DTYPE = np.dtype(np.float32)
cdef Index MIN_BATCHES = 8, MAX_BATCHES = 64, NO_BATCH = -1
# The cost of both phases of a batch, as a multiple of `X.sweep_cycles` / `n_batches`.
cdef double BATCH_COST_FACTOR = 4
# The minimum cost of a batch in cycles. A smaller batch saves less time than its two barriers take.
cdef double MIN_BATCH_CYCLES = 150000
# The maximum fraction of the predicted decrease that the ignored Hessian terms may cancel.
cdef double MAX_DECREASE_ERROR = 0.8
# The factor that scales the Hessian's diagonal in batched sweeps. The resulting shorter updates
# overshoot less on correlated columns, which allows far fewer batches.
cdef double CURVATURE_FACTOR = 1.5

cdef struct SweepTotals:
    double doubled_decrease  # About twice the predicted decrease of the model.
    double error  # The model's value minus its predicted value.

cdef struct IndexRange:
    Index first, last


cdef class BatchedSubproblem(ProximalSubproblem):
    """A `ProximalSubproblem` that sweeps in batches of groups if that can use more threads.

    During batched sweeps, `product` holds the terms of the partial derivatives that depend on u,
    `trial_update` the updates of the current batch, and `direction` the initial point.
    """

    cdef int build(self, HessianKind kind, double sample_size, const double *subgradient,
                   double damping_factor, double max_entries) except -1:
        cdef WorkingSetMatrix X = self.X
        self.n_batches = max(self.n_batches * 2 // 3, MIN_BATCHES)
        X.uses_slices = kind == IMPLICIT and has_threads_for_slices(X) and has_large_batches(self)
        ProximalSubproblem.build(self, kind, sample_size, subgradient, damping_factor, max_entries)
        self.is_batched = X.uses_slices
        if self.is_batched:
            plan_slices(self)
            scale_diagonal(self, CURVATURE_FACTOR)
        return 0

    cdef double minimize(self) except -1:
        cdef WorkingSetMatrix X = self.X
        cdef size_t n_bytes = X.n_coefficients * sizeof(double)
        cdef Index k, n_centered_blocks = self.n_blocks if self.is_centered else 0
        if not self.is_batched:
            return ProximalSubproblem.minimize(self)
        memcpy(self.direction, self.point, n_bytes)
        for k in range(n_centered_blocks):
            center_gradient(self, self.blocks + k, 1)
        while self.is_batched:
            if try_sweeps(self):
                for k in range(n_centered_blocks):
                    restore_intercept(self, self.blocks + k)
                return 2 * X.sweep_cycles
            record_work("rejected batched sweeps", 1)
            memcpy(self.point, self.direction, n_bytes)
            self.n_batches = self.n_batches * 3 // 2
            self.is_batched = has_large_batches(self)
        scale_diagonal(self, 1 / CURVATURE_FACTOR)
        for k in range(n_centered_blocks):
            center_gradient(self, self.blocks + k, -1)
        return ProximalSubproblem.minimize(self)

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index slice_index
        if not self.is_batched:
            ProximalSubproblem.run_partition(self, partition)
            return
        for slice_index in range(self.n_blocks * self.X.n_sweep_ranges):
            if self.slice_partitions[slice_index] == partition:
                process_slice(self, slice_index // self.X.n_sweep_ranges,
                              slice_index % self.X.n_sweep_ranges, get_totals(self, partition))

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index subproblem
        for subproblem in range(self.n_subproblems):
            update_groups(self, subproblem, find_groups(self, subproblem, partition), partition)


cdef void scale_diagonal(BatchedSubproblem model, double factor) noexcept:
    """Multiply `model.diagonal` by `factor`, except at the intercepts, which are decoupled."""
    cdef double *diagonal = model.diagonal
    cdef Index k, index
    for k in range(model.n_blocks):
        for index in range(model.X.starts[k], model.X.starts[k + 1] - 1):
            diagonal[index] *= factor


cdef inline double estimate_batch_cycles(BatchedSubproblem model) noexcept:
    return BATCH_COST_FACTOR * model.X.sweep_cycles / model.n_batches


cdef bint has_large_batches(BatchedSubproblem model) noexcept:
    return model.n_batches <= MAX_BATCHES and estimate_batch_cycles(model) >= MIN_BATCH_CYCLES


cdef int plan_slices(BatchedSubproblem model) except -1:
    """Assign each slice to a partition, and allocate the memory of the partitions."""
    cdef WorkingSetMatrix X = model.X
    cdef Index n_slices = X.n_outputs * X.n_sweep_ranges, slice_index, k
    cdef double *costs = allocate_owned_doubles(model.arrays, n_slices)
    for slice_index in range(n_slices):
        k = slice_index // X.n_sweep_ranges
        costs[slice_index] = (X.count_slice_terms(k, slice_index % X.n_sweep_ranges)
                              + 10 * model.blocks[k].size)
    # Each partition has its totals, a centering shift for each class, and scratch for one group.
    model.partition_stride = round_up(2 + X.n_outputs + 4 * model.penalty.max_group_size, 16)
    # Slices cannot be split, so small partitions are better than two slices in one partition.
    model.plan_partitions(FLOAT32_DTYPE, X.n_threads, 2 * estimate_batch_cycles(model), X.n_threads)
    model.n_sweep_partitions = limit_partition_count(
        model.n_partitions, 8.0 * model.partition_stride)
    model.partition_memory = allocate_owned_doubles(
        model.arrays, model.n_sweep_partitions * model.partition_stride)
    model.slice_dots = allocate_owned_doubles(model.arrays, X.n_sweep_ranges * X.n_coefficients)
    model.slice_partitions = <int *>allocate_owned_zeros(model.arrays, n_slices, sizeof(int))
    return assign_partitions(costs, n_slices, model.n_sweep_partitions, model.slice_partitions)


cdef inline SweepTotals *get_totals(BatchedSubproblem model, int partition) noexcept nogil:
    return <SweepTotals *>(model.partition_memory + partition * model.partition_stride)


cdef inline double *get_centering_shifts(BatchedSubproblem model, int partition) noexcept nogil:
    return <double *>(get_totals(model, partition) + 1)


cdef SweepTotals sum_totals(BatchedSubproblem model) noexcept:
    cdef SweepTotals totals = SweepTotals(0, 0)
    cdef int partition
    for partition in range(model.n_partitions):
        totals.doubled_decrease += get_totals(model, partition).doubled_decrease
        totals.error += get_totals(model, partition).error
    return totals


cdef bint try_sweeps(BatchedSubproblem model) except -1:
    """Run a forward and a backward sweep. Return True if they decreased the model as predicted."""
    cdef Index n_groups = model.X.n_coefficients // model.penalty.n_outputs_per_group, batch, k
    model.n_partitions = model.n_sweep_partitions
    model.keeps_gil = False
    memset(model.coef_update, 0, model.X.n_coefficients * sizeof(double))
    memset(model.partition_memory, 0, model.n_partitions * model.partition_stride * sizeof(double))
    model.batch = NO_BATCH
    model.min_decrease = 0
    for batch in range(model.n_batches):
        run_batch(model, batch)
    model.min_decrease = SWEEP_TOLERANCE * sum_totals(model).doubled_decrease / n_groups
    for batch in range(model.n_batches - 1, -1, -1):
        run_batch(model, batch)
    run_batch(model, NO_BATCH)
    record_work("batched sweeps", 2)
    cdef SweepTotals totals = sum_totals(model)
    for k in range(model.n_blocks):
        totals.error -= model.blocks[k].centering_shift * model.blocks[k].centering_shift / 2
    return totals.error <= MAX_DECREASE_ERROR * totals.doubled_decrease / 2


cdef int run_batch(BatchedSubproblem model, Index batch) except -1:
    """Add the previous batch's updates to the logit update u, and update the groups of `batch`.

    Passing NO_BATCH as `batch` ends the sweeps.
    """
    cdef Index k
    cdef int partition
    model.previous_batch, model.batch = model.batch, batch
    model.has_finish_phase = batch != NO_BATCH
    model.run()
    model.has_finish_phase = False
    for k in range(model.n_blocks):
        model.blocks[k].centering_shift = 0
        for partition in range(model.n_partitions):
            model.blocks[k].centering_shift += get_centering_shifts(model, partition)[k]
    return 0


cdef inline Index align_to_group(BatchedSubproblem model, Index index) noexcept nogil:
    """Return the start of the group of coefficient `index`, which may be one past the last."""
    if index < model.penalty.n_group_indices:
        return model.penalty.group_start_indices[index]
    return index


cdef IndexRange find_batch(BatchedSubproblem model, Index subproblem, Index batch) noexcept nogil:
    """Return the group indices of `batch`. All batches read about equally many entries of X."""
    cdef Index start = model.X.starts[subproblem], end = model.X.starts[subproblem + 1]
    return IndexRange(
        align_to_group(model, find_balanced_start(
            model.X.cumulative_costs, start, end, batch, model.n_batches)),
        align_to_group(model, find_balanced_start(
            model.X.cumulative_costs, start, end, batch + 1, model.n_batches)))


cdef IndexRange find_groups(BatchedSubproblem model, Index subproblem,
                            int partition) noexcept nogil:
    """Return the group indices of the current batch that `partition` updates."""
    cdef IndexRange groups = find_batch(model, subproblem, model.batch)
    cdef Index count = groups.last - groups.first
    return IndexRange(
        align_to_group(
            model, groups.first + get_partition_start(count, partition, model.n_partitions)),
        align_to_group(
            model, groups.first + get_partition_start(count, partition + 1, model.n_partitions)))


cdef void process_slice(BatchedSubproblem model, Index k, Index row_range,
                        SweepTotals *totals) noexcept nogil:
    """Process the slice of the logit update u for class `k` and the rows of `row_range`.

    Add the previous batch's updates to the slice, and compute the inner products of the slice with
    the columns of the current batch.
    """
    cdef Index subproblem = 0 if model.X.is_grouped else k
    cdef Index offset = model.X.starts[k] - model.X.starts[subproblem]
    cdef IndexRange groups
    if model.previous_batch == NO_BATCH:
        model.X.reset_slice(k, row_range)
    else:
        groups = find_batch(model, subproblem, model.previous_batch)
        model.X.add_slice_columns(
            k, row_range, offset + groups.first, offset + groups.last, model.trial_update)
    if model.batch != NO_BATCH:
        groups = find_batch(model, subproblem, model.batch)
        model.X.compute_slice_dots(
            k, row_range, offset + groups.first, offset + groups.last,
            model.slice_dots + row_range * model.X.n_coefficients)
    else:
        totals.error += model.X.compute_slice_curvature(k, row_range) / 2


cdef void update_groups(BatchedSubproblem model, Index subproblem, IndexRange groups,
                        int partition) noexcept nogil:
    """Update `groups`, and add to the totals and the centering shifts of `partition`."""
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef SweepTotals *totals = get_totals(model, partition)
    cdef double *shifts = get_centering_shifts(model, partition)
    cdef double *couplings = model.product
    cdef const double *dots
    cdef double update, shift, predicted_change = 0, doubled_decrease = 0, unused_cycles = 0
    cdef Index k, first, last, index, row_range
    for k in range(subproblem, subproblem + penalty.n_outputs_per_group):
        first = groups.first + (k - subproblem) * penalty.n_group_indices
        last = first + groups.last - groups.first
        shift = model.blocks[k].centering_shift
        for index in range(first, last):
            couplings[index] = -shift * model.swept_sums[index]
            model.trial_update[index] = 0
        for row_range in range(model.X.n_sweep_ranges):
            dots = model.slice_dots + row_range * model.X.n_coefficients
            for index in range(first, last):
                couplings[index] += dots[index]

    for index in range(groups.first, groups.last):
        if penalty.group_column_counts[index]:
            doubled_decrease += update_at(
                model, subproblem, index, model.min_decrease, shifts + model.n_blocks,
                &unused_cycles)

    for k in range(subproblem, subproblem + penalty.n_outputs_per_group):
        first = groups.first + (k - subproblem) * penalty.n_group_indices
        shift = 0
        for index in range(first, first + groups.last - groups.first):
            update = model.trial_update[index]
            if update != 0:
                shift += update * model.swept_sums[index]
                predicted_change += update * (
                    couplings[index] + update * (model.diagonal[index] - model.damping[index]) / 2)
        shifts[k] += shift
    totals.doubled_decrease += doubled_decrease
    totals.error -= predicted_change
