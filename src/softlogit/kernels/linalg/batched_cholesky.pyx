"""Parallel Cholesky factorization of a batch of symmetric matrices.

Each thread factorizes complete matrices, except that a single large matrix is split among threads.
"""
from cython cimport floating
from libc.math cimport isfinite
from scipy.linalg.cython_blas cimport (
    blas_int,
    dgemm,
    dsyrk,
    dtrsm,
    dtrsv,
    sgemm,
    ssyrk,
    strsm,
    strsv,
)
from scipy.linalg.cython_lapack cimport dpotrf, spotrf

cimport numpy as cnp

from softlogit.kernels.runtime.allocation cimport allocate_vector
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start

cnp.import_array()

cdef int PANEL_WIDTH = 128


cdef class BatchJob(Job):
    """A job that factorizes `matrices` in place or, if `vectors` is set, solves with the factors.
    """
    cdef char *matrices
    cdef char *vectors
    cdef Index n_matrices, matrix_stride_bytes
    cdef blas_int size, stride
    cdef double jitter

    cdef int set_matrices(
        self, cnp.ndarray matrices, int n_threads, double cycles, Index max_partitions
    ) except -1:
        self.n_matrices = matrices.shape[0]
        self.size = matrices.shape[1]
        self.plan_partitions(matrices.descr, n_threads, self.n_matrices * cycles, max_partitions)
        self.matrices, self.matrix_stride_bytes = (
            <char *>cnp.PyArray_DATA(matrices), matrices.strides[0]
        )
        self.stride = max(self.size, matrices.strides[1] // self.itemsize)
        return 0

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index i
        cdef char *matrix
        for i in range(
            get_partition_start(self.n_matrices, partition, self.n_partitions),
            get_partition_start(self.n_matrices, partition + 1, self.n_partitions)
        ):
            if self.poll_cancellation():
                return
            matrix = self.matrices + i * self.matrix_stride_bytes
            if self.vectors and self.itemsize == 4:
                solve_system(self, <float *>matrix, <float *>self.vectors + i * self.size)
            elif self.vectors:
                solve_system(self, <double *>matrix, <double *>self.vectors + i * self.size)
            elif self.itemsize == 4:
                factorize_matrix(self, <float *>matrix, <float *>self.get_scratch(partition))
            else:
                factorize_matrix(self, <double *>matrix, <double *>self.get_scratch(partition))


cdef void save_diagonal(BatchJob job, floating *matrix, floating *diagonal) noexcept nogil:
    """Save the diagonal of `matrix` in `diagonal`, and add the initial jitter to `matrix`.

    An entry that is not positive and finite is replaced by 1.
    """
    cdef Index i
    for i in range(job.size):
        diagonal[i] = matrix[i * job.stride + i]
        if not (diagonal[i] > 0 and isfinite(diagonal[i])):
            diagonal[i] = 1
        matrix[i * job.stride + i] = diagonal[i] * (1 + job.jitter)


cdef double increase_jitter(
    BatchJob job, floating *matrix, floating *diagonal, double jitter
) noexcept nogil:
    """Restore `matrix` after a failed factorization, add a larger jitter, and return that jitter.
    """
    cdef Index stride = job.stride, i, j
    cdef double new_jitter = max(30 * jitter, 1e-15)
    # LAPACK has overwritten only the upper triangle in row-major order, so it is restored from the
    # lower triangle. If `jitter` is at least 1, the off-diagonal entries are set to 0 instead.
    for i in range(job.size):
        for j in range(i):
            matrix[j * stride + i] = matrix[i * stride + j] if jitter < 1 else 0
        matrix[i * stride + i] = diagonal[i] * (1 + new_jitter)
    return new_jitter


cdef bint try_factorize(floating *matrix, blas_int size, blas_int stride) noexcept nogil:
    """Factorize `matrix` in place, and return whether it is positive definite."""
    cdef blas_int info = 0
    if floating is float:
        spotrf("L", &size, matrix, &stride, &info)
    else:
        dpotrf("L", &size, matrix, &stride, &info)
    return info == 0


cdef void factorize_matrix(BatchJob job, floating *matrix, floating *diagonal) noexcept nogil:
    cdef double jitter = job.jitter
    save_diagonal(job, matrix, diagonal)
    while not try_factorize(matrix, job.size, job.stride):
        jitter = increase_jitter(job, matrix, diagonal, jitter)


cdef class PanelJob(BatchJob):
    """A job for one panel of a left-looking blocked Cholesky factorization.

    The panel is `width` columns from `first_column`. It is updated with the preceding columns, and
    then solved against its diagonal block.
    """

    cdef blas_int first_column, width
    cdef bint has_failed

    cdef void run_partition(self, int partition) noexcept nogil:
        if self.itemsize == 4:
            update_panel(self, <float *>self.matrices, partition)
        else:
            update_panel(self, <double *>self.matrices, partition)

    cdef void finish_partition(self, int partition) noexcept nogil:
        if self.itemsize == 4:
            solve_panel(self, <float *>self.matrices, partition)
        else:
            solve_panel(self, <double *>self.matrices, partition)

    cdef int get_first_row(self, int partition, int n_reserved_rows) noexcept nogil:
        """Return the first row of `partition` below the diagonal block.

        Partition 0 is assigned `n_reserved_rows` fewer rows than the others.
        """
        cdef blas_int start_row = self.first_column + self.width
        return start_row + max(
            0,
            get_partition_start(
                self.size - start_row + n_reserved_rows, partition, self.n_partitions
            )
            - n_reserved_rows
        )


cdef void update_panel(PanelJob job, floating *A, int partition) noexcept nogil:
    cdef blas_int start_row = job.get_first_row(partition, job.width), stride = job.stride
    cdef blas_int n_rows = job.get_first_row(partition + 1, job.width) - start_row
    cdef floating one = 1, minus_one = -1
    cdef floating *columns = A + <Index>job.first_column * stride
    if floating is float:
        gemm = sgemm
        syrk = ssyrk
    else:
        gemm = dgemm
        syrk = dsyrk
    if partition == 0:
        syrk(
            "L", "N", &job.width, &job.first_column, &minus_one, A + job.first_column, &stride,
            &one, columns + job.first_column, &stride
        )
        job.has_failed = not try_factorize(columns + job.first_column, job.width, stride)
    gemm(
        "N", "T", &n_rows, &job.width, &job.first_column, &minus_one, A + start_row, &stride,
        A + job.first_column, &stride, &one, columns + start_row, &stride
    )


cdef void solve_panel(PanelJob job, floating *A, int partition) noexcept nogil:
    cdef blas_int start_row = job.get_first_row(partition, 0), stride = job.stride
    cdef blas_int n_rows = job.get_first_row(partition + 1, 0) - start_row
    cdef floating one = 1
    cdef floating *columns = A + <Index>job.first_column * stride
    if floating is float:
        trsm = strsm
    else:
        trsm = dtrsm
    trsm(
        "R", "L", "T", "N", &n_rows, &job.width, &one, columns + job.first_column, &stride,
        columns + start_row, &stride
    )


cdef int factorize_by_panels(PanelJob job, floating *matrix, floating *diagonal) except -1:
    cdef double jitter = job.jitter
    save_diagonal(job, matrix, diagonal)
    job.has_finish_phase = True
    while job.first_column < job.size:
        job.width = min(PANEL_WIDTH, job.size - job.first_column)
        job.run()
        job.first_column += job.width
        if job.has_failed:
            job.first_column = 0
            jitter = increase_jitter(job, matrix, diagonal, jitter)
    return 0


cdef void solve_system(BatchJob job, floating *factor, floating *vector) noexcept nogil:
    cdef blas_int increment = 1
    if floating is float:
        strsv("L", "N", "N", &job.size, factor, &job.stride, vector, &increment)
        strsv("L", "T", "N", &job.size, factor, &job.stride, vector, &increment)
    else:
        dtrsv("L", "N", "N", &job.size, factor, &job.stride, vector, &increment)
        dtrsv("L", "T", "N", &job.size, factor, &job.stride, vector, &increment)


def factorize_batch(cnp.ndarray matrices, double jitter, int n_threads):
    """Overwrite each matrix A in `matrices` with the Cholesky factor of A + jitter diag(A).

    The jitter is increased for each matrix until that sum is positive definite.
    """
    cdef Index size = matrices.shape[1]
    cdef bint use_panels = len(matrices) == 1 and size > 3 * PANEL_WIDTH
    cdef BatchJob job = PanelJob.__new__(PanelJob) if use_panels else BatchJob.__new__(BatchJob)
    job.set_matrices(
        matrices, n_threads, size ** 3.0 / 32, size // 64 if use_panels else len(matrices)
    )
    job.jitter = jitter
    if not use_panels:
        job.reserve_scratch(size * job.itemsize)
        job.run()
        return
    diagonal = allocate_vector(size, cnp.PyArray_TYPE(matrices))
    if job.itemsize == 4:
        factorize_by_panels(
            <PanelJob>job, <float *>job.matrices, <float *>get_data_pointer(diagonal)
        )
    else:
        factorize_by_panels(
            <PanelJob>job, <double *>job.matrices, <double *>get_data_pointer(diagonal)
        )


def solve_batch(cnp.ndarray factors, vectors, int n_threads):
    """Overwrite vectors[i] with inv(L L') vectors[i], where L is factors[i]."""
    cdef BatchJob job = BatchJob.__new__(BatchJob)
    job.set_matrices(factors, n_threads, factors.shape[1] ** 2.0 / 4, len(factors))
    job.vectors = <char *>get_data_pointer(vectors, factors.descr)
    job.run()
