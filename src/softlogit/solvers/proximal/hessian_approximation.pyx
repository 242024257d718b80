"""The matrix B of a quadratic model of the loss on a lasso's working set.

B is the Hessian of the loss (FULL) or its within-class blocks (BLOCK_DIAGONAL), plus diagonal
damping. For IMPLICIT blocks only the diagonal is stored, and products are computed from X.

If each class has its own block, the columns are centered to decouple them from the intercept.
"""
import numpy as np

cimport numpy as cnp
from libc.math cimport fabs, isfinite, sqrt
from libc.string cimport memcpy, memset

from softlogit.kernels.linalg.blas1 cimport axpy
from softlogit.kernels.runtime.allocation cimport allocate_owned_doubles, allocate_owned_zeros
from softlogit.kernels.runtime.parallel cimport round_up
from softlogit.kernels.working_set.base cimport ColumnMoments, HessianBand

from softlogit.kernels.runtime.parallel import raise_if_interrupted

cnp.import_array()

cdef object FLOAT32_DTYPE = np.dtype(np.float32)
# Adding this fraction of the diagonal keeps B positive definite when columns are collinear.
RELATIVE_JITTER = 1e-14
cdef double MIN_CURVATURE = 1e-200
# A band is a range of rows of a block, which one thread computes.
cdef Index MIN_BAND_ROWS = 24, MAX_BAND_ROWS = 192
cdef Index ROWS_PER_INTERRUPT_CHECK = 64


cdef double count_matrix_entries(WorkingSetMatrix X, HessianKind kind) noexcept:
    """Return the number of matrix entries that a Hessian approximation of `kind` stores."""
    cdef double n_entries = 0
    cdef Index k
    if kind == FULL:
        return <double>X.n_coefficients * X.n_coefficients
    if kind == BLOCK_DIAGONAL:
        for k in range(X.n_outputs):
            n_entries += <double>(X.starts[k + 1] - X.starts[k]) ** 2
    return n_entries


cdef inline bint can_omit_column(const WorkingSetPenalty *penalty, Index index,
                                 double subgradient) noexcept:
    """Return True if coefficient `index` has a ridge penalty only, and a `subgradient` of 0.

    Its bound is then active, and likely to remain so. If the coefficient does leave the bound,
    sweeps update it with the diagonal of B alone until the next build.
    """
    return (subgradient == 0) & (penalty.lasso[index] == 0) & (penalty.ridge[index] > 0)


cdef class HessianApproximation(Job):
    """An approximation B of the Hessian, with the work vectors to minimize its quadratic model.

    The model separates into `n_subproblems` independent subproblems: one per block, unless the
    penalty couples the classes.
    """

    cdef int build(self, HessianKind kind, double sample_size, const double *subgradient,
                   double damping_factor, double max_entries) except -1:
        """Build B at the point of the last evaluation, from about `sample_size` rows of X.

        The damping is proportional to `damping_factor` * |`subgradient`|. A factor of 1 limits
        the change of a typical logit by any one coefficient to about 1.
        """
        cdef WorkingSetMatrix X = self.X
        cdef Index index, feature, k
        self.kind = kind
        self.arrays = []
        self.plan_partitions(FLOAT32_DTYPE, X.n_threads, 0, 1)
        self.n_blocks = 1 if kind == FULL else X.n_outputs
        self.n_subproblems = 1 if X.is_grouped else self.n_blocks
        self.is_centered = X.has_intercept and self.n_blocks == X.n_outputs
        self.has_cholesky_factors = kind != IMPLICIT and self.n_subproblems == self.n_blocks
        self.is_exact = kind == FULL and sample_size >= X.n_rows
        allocate_work_arrays(self)

        for index in range(X.n_coefficients):
            feature = X.features[X.working_set_indices[index]]
            self.damping[index] = MIN_CURVATURE + (
                damping_factor * fabs(subgradient[index]) * X.typical_magnitudes[feature])
        if kind == IMPLICIT:
            # `trial_update` marks the columns to omit. It then holds the swept sums of squares
            # until `finalize_block` reads them.
            for index in range(X.n_coefficients if self.penalty.has_bounds else 0):
                self.trial_update[index] = can_omit_column(self.penalty, index, subgradient[index])
            X.prepare_sweeps(
                ColumnMoments(self.means, self.diagonal, self.swept_sums, self.trial_update),
                max_entries)
            for k in range(X.n_outputs):
                self.diagonal[X.starts[k + 1] - 1] = X.curvature_sums[k] * X.has_intercept
        else:
            compute_lower_triangles(self, sample_size)
        for index in range(X.n_coefficients):
            self.damping[index] += RELATIVE_JITTER * self.diagonal[index]
            self.diagonal[index] += self.damping[index]

        if kind == FULL and X.n_outputs > 1:
            constrain_reference_class(self)
        for k in range(self.n_blocks):
            finalize_block(self, self.blocks + k)
        if kind == BLOCK_DIAGONAL and not self.has_cholesky_factors:
            convert_to_float32(self)
        return 0


cdef int allocate_work_arrays(HessianApproximation model) except -1:
    """Allocate the zeroed vectors of `model`, and set the index range of each block."""
    cdef WorkingSetMatrix X = model.X
    cdef Index size = X.n_coefficients, k
    cdef Index counters_size = X.n_threads * CYCLE_COUNTER_STRIDE
    cdef double *memory = allocate_owned_doubles(
        model.arrays,
        10 * size + counters_size + 4 * model.penalty.max_group_size + 2 * model.n_subproblems)
    model.point = memory
    model.gradient = memory + size
    model.coef_update = memory + 2 * size
    model.diagonal = memory + 3 * size
    model.damping = memory + 4 * size
    model.means = memory + 5 * size
    model.direction = memory + 6 * size
    model.trial_update = memory + 7 * size
    model.product = memory + 8 * size
    model.swept_sums = memory + 9 * size
    model.cycle_counters = memory + 10 * size
    model.group_scratch = model.cycle_counters + counters_size
    model.subproblem_costs = model.group_scratch + 4 * model.penalty.max_group_size
    model.subproblem_partitions = <int *>(model.subproblem_costs + model.n_subproblems)
    model.n_assigned_partitions = 0

    # Each coefficient has a position in the factorization order and two one-byte flags.
    cdef Index *order = <Index *>allocate_owned_zeros(model.arrays, size, sizeof(Index) + 2)
    model.is_factorized = <char *>(order + size)
    model.is_active = model.is_factorized + size

    model.blocks = <HessianBlock *>allocate_owned_zeros(
        model.arrays, model.n_blocks, sizeof(HessianBlock))
    for k in range(model.n_blocks):
        model.blocks[k].start = X.starts[k]
        model.blocks[k].size = size if model.kind == FULL else X.starts[k + 1] - X.starts[k]
        model.blocks[k].cholesky_factor.order = order + X.starts[k]
    return 0


cdef int allocate_matrices(HessianApproximation model) except -1:
    """Allocate the matrix of each block and, if `model.has_cholesky_factors`, its factor."""
    cdef Index total_size = 0, k
    cdef HessianBlock *block
    for k in range(model.n_blocks):
        block = model.blocks + k
        block.stride = round_up(block.size + 7, 8) | 8  # Odd multiples of 8 avoid cache aliasing.
        total_size += block.size * block.stride
    cdef double *memory = allocate_owned_doubles(
        model.arrays, 2 * total_size if model.has_cholesky_factors else total_size)
    for k in range(model.n_blocks):
        block = model.blocks + k
        block.matrix = memory
        block.cholesky_factor.L = memory + total_size
        block.cholesky_factor.stride = block.stride
        if model.has_cholesky_factors:
            memory += block.size * block.stride
        else:
            # The blocks are interleaved, so that a sweep reads the rows of a group contiguously.
            memory += block.stride
            block.stride *= model.X.n_outputs
    return 0


cdef int compute_lower_triangles(HessianApproximation model, double sample_size) except -1:
    """Compute the lower triangle of each block from about `sample_size` rows.

    The diagonal is copied to `model.diagonal`, and the intercept's row, which holds the
    curvature-weighted column sums, to `model.means`.
    """
    cdef WorkingSetMatrix X = model.X
    cdef HessianBand *bands = <HessianBand *>allocate_owned_zeros(
        model.arrays, X.n_outputs + X.n_coefficients // 16 + 1, sizeof(HessianBand))
    cdef Index n_bands = 0, band_rows = MAX_BAND_ROWS, k, i, first_row
    cdef HessianBlock *block
    allocate_matrices(model)
    if X.n_threads > 1 and model.n_blocks < 2 * X.n_threads:
        # Two bands per thread balance the load.
        band_rows = round_up(X.n_coefficients // (2 * X.n_threads) + 1, 8)
        band_rows = min(MAX_BAND_ROWS, max(MIN_BAND_ROWS, band_rows))
    for k in range(model.n_blocks):
        block = model.blocks + k
        first_row = 0
        while first_row < block.size:
            bands[n_bands] = HessianBand(
                block.start, block.start + first_row,
                block.start + min(first_row + band_rows, block.size),
                block.stride, block.matrix + first_row * block.stride)
            first_row += band_rows
            n_bands += 1
    X.compute_hessian_weights(model.kind == FULL)
    X.add_hessian_bands(bands, n_bands, sample_size)
    for k in range(model.n_blocks):
        block = model.blocks + k
        for i in range(block.size):
            model.diagonal[block.start + i] = block.matrix[i * block.stride + i]
            model.means[block.start + i] = block.matrix[(block.size - 1) * block.stride + i]
    return 0


cdef void constrain_reference_class(HessianApproximation model) noexcept:
    """Double the diagonal of the unpenalized coefficients of the class with maximum curvature.

    The loss is invariant to a common shift of all classes, so the full Hessian is singular along
    such shifts. For coefficients without a penalty or a bound, nothing else determines the shift.
    """
    cdef WorkingSetMatrix X = model.X
    cdef const WorkingSetPenalty *penalty = model.penalty
    cdef Index reference_class = 0, k, index
    for k in range(X.n_outputs):
        if X.curvature_sums[k] > X.curvature_sums[reference_class]:
            reference_class = k
    # `is_active` is unused until the model is minimized. Here it marks the bounded columns.
    cdef char *is_bounded = model.is_active
    for index in range(X.n_coefficients if penalty.has_bounds else 0):
        if isfinite(penalty.lower[index]) or isfinite(penalty.upper[index]):
            is_bounded[X.working_set_indices[index]] = True
    for index in range(X.starts[reference_class], X.starts[reference_class + 1]):
        if penalty.lasso[index] == 0 and penalty.ridge[index] == 0 and (
                not is_bounded[X.working_set_indices[index]]):
            model.diagonal[index] *= 2


cdef int finalize_block(HessianApproximation model, HessianBlock *block) except -1:
    """Center `block`, and write the damped diagonal and the upper triangle of its matrix."""
    cdef double *means = model.means + block.start
    cdef double *diagonal = model.diagonal + block.start
    cdef Index intercept_index = block.size - 1, i, j
    cdef double *row
    cdef double swept_curvature
    for i in range(block.size):
        if model.is_centered and i < intercept_index:
            means[i] = means[i] / diagonal[intercept_index]
        else:
            means[i] = 0
        diagonal[i] = max(diagonal[i] - means[i] * means[i] * diagonal[intercept_index],
                          model.damping[block.start + i])

    if not block.matrix:
        # The rows of X that sweeps skip contribute to the diagonal only, as additional damping.
        for i in range(block.start, block.start + intercept_index):
            model.swept_sums[i] *= model.is_centered / sqrt(diagonal[intercept_index])
            swept_curvature = model.trial_update[i] - model.swept_sums[i] * model.swept_sums[i]
            model.damping[i] = max(model.damping[i], model.diagonal[i] - swept_curvature)
            model.diagonal[i] = max(swept_curvature, 0.0) + model.damping[i]
        return 0

    for i in range(block.size):
        if (i + 1) % ROWS_PER_INTERRUPT_CHECK == 0:
            raise_if_interrupted()
        row = block.matrix + i * block.stride
        if model.is_centered and i == intercept_index:
            memset(row, 0, intercept_index * sizeof(double))
        elif model.is_centered:
            axpy(row, -means[i] * diagonal[intercept_index], means, i)
        row[i] = diagonal[i]
        for j in range(i):
            block.matrix[j * block.stride + i] = row[j]
    return 0


cdef int convert_to_float32(HessianApproximation model) except -1:
    """Convert the blocks to float32 in place.

    A group lasso uses its blocks only in sweeps, whose speed is limited by memory bandwidth.
    """
    cdef Index n_columns = model.penalty.n_group_indices, i, j, k
    cdef Index row_length = round_up(n_columns, model.lanes)
    cdef float *row = <float *>allocate_owned_zeros(
        model.arrays, (model.n_blocks + 1) * row_length, sizeof(float))
    model.float32_row_length = row_length
    model.gradient_changes = row + row_length
    for i in range(n_columns):
        if (i + 1) % ROWS_PER_INTERRUPT_CHECK == 0:
            raise_if_interrupted()
        for k in range(model.n_blocks):
            for j in range(n_columns):
                row[j] = <float>model.blocks[k].matrix[i * model.blocks[k].stride + j]
            memcpy(get_float32_rows(model, i) + k * row_length, row, row_length * sizeof(float))
    return 0
