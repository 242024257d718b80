from softlogit.kernels.linalg.cholesky_update cimport UpdatableCholesky
from softlogit.kernels.runtime.parallel cimport Job
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.working_set.base cimport WorkingSetMatrix
from softlogit.objective.proximal cimport WorkingSetPenalty

# The kinds are in order of increasing accuracy and cost.
cdef enum HessianKind:
    IMPLICIT, BLOCK_DIAGONAL, FULL, N_HESSIAN_KINDS

cdef enum:
    CYCLE_COUNTER_STRIDE = 16  # The stride in doubles between counters, to avoid false sharing.

cdef struct HessianBlock:
    # A symmetric matrix over `size` coefficients from index `start`, and the Cholesky factor of
    # its restriction to the support.
    Index start, size, stride
    double *matrix
    UpdatableCholesky cholesky_factor
    double centering_shift  # For an implicit block, the curvature-weighted sum of logit updates.
    double cycles_since_factorization


cdef class HessianApproximation(Job):
    cdef WorkingSetMatrix X
    cdef const WorkingSetPenalty *penalty
    cdef list arrays
    cdef HessianKind kind
    cdef bint is_centered, has_cholesky_factors, is_exact
    cdef HessianBlock *blocks
    cdef Index n_blocks, n_subproblems, float32_row_length
    cdef double *point
    cdef double *gradient
    cdef double *coef_update
    cdef double *diagonal
    cdef double *damping
    cdef double *means
    cdef double *swept_sums
    cdef double *direction
    cdef double *trial_update
    cdef double *product
    cdef float *gradient_changes
    cdef double *group_scratch
    cdef double *cycle_counters
    cdef double *subproblem_costs
    cdef int *subproblem_partitions
    cdef int n_assigned_partitions  # The partition count in `subproblem_partitions`, or 0.
    cdef char *is_factorized
    cdef char *is_active
    cdef Index n_group_entries_read

    cdef int build(self, HessianKind kind, double sample_size, const double *subgradient,
                   double damping_factor, double max_entries) except -1


cdef double RELATIVE_JITTER

cdef double count_matrix_entries(WorkingSetMatrix X, HessianKind kind) noexcept


cdef inline float *get_float32_rows(HessianApproximation model, Index column) noexcept nogil:
    """Return row `column` of all blocks. These rows are contiguous after conversion to float32."""
    return <float *>model.blocks[0].matrix + column * model.n_blocks * model.float32_row_length
