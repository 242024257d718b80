from softlogit.kernels.runtime.primitives cimport Index
from softlogit.solvers.proximal.hessian_approximation cimport HessianApproximation, HessianBlock

cdef double SWEEP_TOLERANCE


cdef class ProximalSubproblem(HessianApproximation):
    cdef bint is_batched  # True if the sweeps are those of `batched_sweeps.pyx`.

    cdef double minimize(self) except -1


cdef void center_gradient(ProximalSubproblem model, HessianBlock *block, double sign) noexcept nogil
cdef void restore_intercept(ProximalSubproblem model, HessianBlock *block) noexcept nogil
cdef double update_at(ProximalSubproblem model, Index subproblem, Index group, double min_decrease,
                      double *scratch, double *cycles) noexcept nogil
