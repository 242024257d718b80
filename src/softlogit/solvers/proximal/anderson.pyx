"""Anderson acceleration of proximal Newton steps."""
from libc.string cimport memcpy

from softlogit.kernels.linalg.blas1 cimport axpy, dot
from softlogit.kernels.working_set.range_loop cimport LoopBody, Reduction

# A new step must retain this fraction of its curvature after conjugation against older steps.
cdef double MIN_CURVATURE_FRACTION = 1e-3
cdef double CYCLES_PER_VECTOR_ELEMENT = 2

cdef struct Operands:
    # The arguments of a loop over the coefficients. `weights` has one value per history entry.
    Index history_length
    double **steps
    double **gradient_changes
    const ProximalIterate *old
    const ProximalIterate *new
    double *step_out
    double *gradient_out
    double *subgradient_change
    double weights[MAX_HISTORY_LENGTH]


cdef class AndersonAccelerator:
    """An accelerator that extrapolates W from a history of mutually conjugate steps.

    `steps` has the latest steps, newest first, and `gradient_changes` has the change of the loss
    gradient along each. `curvatures[i]` is the inner product of `steps[i]` and the change of the
    subgradient along it. Setting `history_length` to 0 clears the history.
    """

    cdef void reset(self, Index n_coefficients, double *memory) noexcept:
        """Clear the history. `memory` has N_HISTORY_VECTORS * `n_coefficients` elements."""
        cdef Index i
        self.n_coefficients = n_coefficients
        self.history_length = 0
        for i in range(MAX_HISTORY_LENGTH + 1):
            self.steps[i] = memory + 2 * i * n_coefficients
            self.gradient_changes[i] = self.steps[i] + n_coefficients

    cdef int append_step(self, const ProximalIterate *old, const ProximalIterate *new,
                         double *scratch) except -1:
        """Add the step from `old` to `new`. `scratch` has one element per coefficient."""
        cdef double *step = self.steps[MAX_HISTORY_LENGTH]
        cdef double *gradient_change = self.gradient_changes[MAX_HISTORY_LENGTH]
        cdef double projection, reduced_curvature
        cdef Index i
        cdef Operands operands
        operands.old, operands.new = old, new
        operands.step_out, operands.gradient_out = step, gradient_change
        operands.subgradient_change = scratch
        cdef Reduction products = run_loop(self, compute_differences, &operands)

        cdef double initial_curvature = products.sums[MAX_HISTORY_LENGTH]
        cdef double curvature = initial_curvature
        for i in range(self.history_length):
            projection = products.sums[i] / self.curvatures[i]
            reduced_curvature = curvature - projection * projection * self.curvatures[i]
            if not reduced_curvature > MIN_CURVATURE_FRACTION * initial_curvature:
                # The objective is too far from quadratic for the older steps to be valid.
                self.history_length = i
                break
            curvature = reduced_curvature
            operands.weights[i] = -projection
        run_loop(self, add_history, &operands)

        for i in range(MAX_HISTORY_LENGTH, 0, -1):
            self.steps[i] = self.steps[i - 1]
            self.gradient_changes[i] = self.gradient_changes[i - 1]
            self.curvatures[i] = self.curvatures[i - 1]
        self.steps[0] = step
        self.gradient_changes[0] = gradient_change
        self.curvatures[0] = curvature
        if curvature > 0:
            self.history_length = min(self.history_length + 1, MAX_HISTORY_LENGTH)
        else:
            self.history_length = 0
        return 0

    cdef int extrapolate(self, const ProximalIterate *current, double *W,
                         double *gradient) except -1:
        """Write the extrapolation of `current` to `W`, and its predicted loss gradient.

        The predicted subgradient at `W` is orthogonal to all steps in the history.
        """
        cdef Index i
        cdef Operands operands
        operands.new = current
        operands.step_out, operands.gradient_out = W, gradient
        cdef Reduction products = run_loop(self, copy_and_project, &operands)
        for i in range(self.history_length):
            operands.weights[i] = -products.sums[i] / self.curvatures[i]
        run_loop(self, add_history, &operands)
        return 0


cdef inline Reduction run_loop(AndersonAccelerator self, LoopBody body,
                               Operands *operands) except *:
    operands.history_length = self.history_length
    operands.steps = self.steps
    operands.gradient_changes = self.gradient_changes
    return self.loop.reduce(
        body, operands, self.n_coefficients,
        CYCLES_PER_VECTOR_ELEMENT * (2 * self.history_length + 4) * self.n_coefficients)


cdef inline void project_on_history(const Operands *operands, const double *vector, Index first,
                                    Index last, Reduction *out) noexcept nogil:
    cdef Index i
    for i in range(operands.history_length):
        out.sums[i] = dot(operands.steps[i] + first, vector + first, last - first)


cdef void compute_differences(void *context, Index first, Index last,
                              Reduction *out) noexcept nogil:
    """Write `new` - `old`, and sum the products of the subgradient's change with all steps."""
    cdef const Operands *operands = <Operands *>context
    cdef const ProximalIterate *old = operands.old
    cdef const ProximalIterate *new = operands.new
    cdef Index i
    for i in range(first, last):
        operands.step_out[i] = new.W[i] - old.W[i]
        operands.gradient_out[i] = new.gradient[i] - old.gradient[i]
        operands.subgradient_change[i] = new.subgradient[i] - old.subgradient[i]
    out.sums[MAX_HISTORY_LENGTH] = dot(
        operands.step_out + first, operands.subgradient_change + first, last - first)
    project_on_history(operands, operands.subgradient_change, first, last, out)


cdef void copy_and_project(void *context, Index first, Index last, Reduction *out) noexcept nogil:
    """Copy `new` to the outputs, and sum the products of its subgradient with the steps."""
    cdef const Operands *operands = <Operands *>context
    cdef size_t n_bytes = (last - first) * sizeof(double)
    memcpy(operands.step_out + first, operands.new.W + first, n_bytes)
    memcpy(operands.gradient_out + first, operands.new.gradient + first, n_bytes)
    project_on_history(operands, operands.new.subgradient, first, last, out)


cdef void add_history(void *context, Index first, Index last, Reduction *_) noexcept nogil:
    """Add the history, scaled by `weights`, to the outputs."""
    cdef const Operands *operands = <Operands *>context
    cdef Index i
    for i in range(operands.history_length):
        axpy(operands.step_out + first, operands.weights[i], operands.steps[i] + first,
             last - first)
        axpy(operands.gradient_out + first, operands.weights[i],
             operands.gradient_changes[i] + first, last - first)
