"""Parallel vector operations on coefficient matrices whose columns are independent models.

They correspond to those of `vector_ops.pyx`, with one scalar for each column. An array of scalars
for several terms has shape (n_terms, n_columns). All matrices are C-contiguous.
"""
cimport numpy as cnp
from cython cimport floating
from libc.string cimport memset

from softlogit.kernels.runtime.allocation cimport (
    allocate_like,
    allocate_matrix,
    allocate_vector,
    get_double_pointer,
    get_index_pointer,
)
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start
from softlogit.kernels.runtime.primitives cimport ColumnOperands, Index

cnp.import_array()

cdef enum:
    MAX_TERMS = 32
    # The primitives process this many vectors at a time, if a period has that many.
    UNROLLED_VECTORS = 4
    # The maximum length to which a period is extended, so that its scalars stay in the L1 cache.
    MAX_EXTENDED_PERIOD = 512
    # The number of values that are summed in float32 before their sum is added to a float64 total.
    MAX_PARTIAL_SUM_TERMS = 256


cdef class RowRangeJob(Job):
    """A job whose partitions are ranges of the rows of a matrix.

    If `totals` is set, it receives the sum over the partitions of their first `n_totals` doubles of
    scratch memory.
    """
    cdef Index n_rows, n_columns, n_totals
    cdef double *totals

    cdef int plan_rows(self, cnp.ndarray matrix, int n_threads) except -1:
        if matrix.ndim != 2 or cnp.PyArray_TYPE(matrix) not in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE):
            raise TypeError(
                f"matrix must be a 2-D float32 or float64 array; got ndim={matrix.ndim} and "
                f"dtype={matrix.dtype}."
            )
        self.n_rows = matrix.shape[0]
        self.n_columns = matrix.shape[1]
        return self.plan_coefficient_partitions(matrix, n_threads)

    cdef void request_totals(self, double *totals, Index n_totals) noexcept:
        """Set `totals`. This must be the first reservation of scratch memory."""
        self.totals = totals
        self.n_totals = n_totals
        self.has_finish_phase = True
        self.reserve_scratch(8 * n_totals)

    cdef void process_rows(self, char *scratch, Index first_row, Index end_row) noexcept nogil:
        pass

    cdef void run_partition(self, int partition) noexcept nogil:
        if self.totals:
            memset(self.get_scratch(partition), 0, 8 * self.n_totals)
        self.process_rows(
            self.get_scratch(partition),
            get_partition_start(self.n_rows, partition, self.n_partitions),
            get_partition_start(self.n_rows, partition + 1, self.n_partitions),
        )

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index first = get_partition_start(self.n_totals, partition, self.n_partitions), i
        cdef Index end = get_partition_start(self.n_totals, partition + 1, self.n_partitions)
        cdef const double *values
        cdef int source
        memset(self.totals + first, 0, 8 * (end - first))
        for source in range(self.n_partitions):
            values = <double *>self.get_scratch(source)
            for i in range(first, end):
                self.totals[i] += values[i]


cdef void *get_matching_pointer(cnp.ndarray matrix, cnp.ndarray reference) except NULL:
    """Return the data pointer of `matrix`, which must have the shape and dtype of `reference`."""
    if not cnp.PyArray_SAMESHAPE(matrix, reference):
        raise TypeError(
            f"matrix must have shape {(<object>reference).shape}; got {(<object>matrix).shape}."
        )
    return get_data_pointer(matrix, reference.descr)


cdef class TermsJob(RowRangeJob):
    """A job that writes a combination of terms if `coefficients` is set, and else dot products."""
    cdef const void *terms[MAX_TERMS]
    cdef void *vector
    cdef const double *coefficients
    cdef Index n_terms, period_rows, scalars_offset

    cdef int set_operands(self, list terms, vector, int n_threads) except -1:
        self.plan_rows(vector, n_threads)
        self.n_terms = len(terms)
        if self.n_terms > MAX_TERMS:
            raise TypeError(f"terms must have at most {MAX_TERMS} arrays; got {self.n_terms}.")
        for i in range(self.n_terms):
            self.terms[i] = get_matching_pointer(terms[i], vector)
        self.vector = get_data_pointer(vector)
        self.period_rows = 1
        while (self.period_rows * self.n_columns % (UNROLLED_VECTORS * self.lanes)
               and 2 * self.period_rows * self.n_columns <= MAX_EXTENDED_PERIOD
               and 2 * self.period_rows <= self.n_rows):
            self.period_rows *= 2
        self.scalars_offset = self.reserve_scratch(
            self.n_terms * self.period_rows * self.n_columns * self.itemsize
        )
        return 0

    cdef void process_rows(self, char *scratch, Index first_row, Index end_row) noexcept nogil:
        cdef ColumnOperands operands = ColumnOperands(
            first_row * self.n_columns, (end_row - first_row) * self.n_columns,
            self.period_rows * self.n_columns, self.n_terms, &self.terms[0], self.vector,
            scratch + self.scalars_offset,
        )
        if self.coefficients and self.itemsize == 4:
            combine_rows(self, operands, <float *>operands.scalars)
        elif self.coefficients:
            combine_rows(self, operands, <double *>operands.scalars)
        elif self.itemsize == 4:
            dot_rows(self, operands, <float *>operands.scalars, <double *>scratch)
        else:
            dot_rows(self, operands, <double *>operands.scalars, <double *>scratch)


cdef void combine_rows(TermsJob job, ColumnOperands operands, floating *scalars) noexcept nogil:
    cdef Index n_columns = job.n_columns, row, k
    cdef const double *coefficients
    for row in range(job.n_terms * job.period_rows):
        coefficients = job.coefficients + row // job.period_rows * n_columns
        for k in range(n_columns):
            scalars[row * n_columns + k] = <floating>coefficients[k]
    job.simd.combine_columns(&operands)


cdef void dot_rows(TermsJob job, ColumnOperands operands, floating *scalars,
                   double *totals) noexcept nogil:
    cdef Index n_columns = job.n_columns, end = operands.first + operands.count, row, k
    cdef double *term_totals
    while operands.first < end:
        operands.count = min(MAX_PARTIAL_SUM_TERMS * operands.period, end - operands.first)
        memset(scalars, 0, job.n_terms * operands.period * sizeof(floating))
        job.simd.dot_columns(&operands)
        for row in range(job.n_terms * job.period_rows):
            term_totals = totals + row // job.period_rows * n_columns
            for k in range(n_columns):
                term_totals[k] += scalars[row * n_columns + k]
        operands.first += operands.count


cdef int compute_column_dot_products(double *out, list terms, vector, int n_threads) except -1:
    """Store the dot product of terms[i][:, k] with vector[:, k] in out[i, k]."""
    cdef TermsJob job = TermsJob.__new__(TermsJob)
    if not terms:
        return 0
    job.request_totals(out, len(terms) * vector.shape[1])
    job.set_operands(terms, vector, n_threads)
    return job.run()


cdef int write_column_combination(
    out, const double *coefficients, list terms, int n_threads
) except -1:
    """Write sum_i coefficients[i] * terms[i] to `out`, which may be one of `terms`."""
    cdef TermsJob job = TermsJob.__new__(TermsJob)
    job.set_operands(terms, out, n_threads)
    job.coefficients = coefficients
    return job.run()


def compute_column_products(first, second, int n_threads):
    """Return the dot product of each column of `first` with that of `second`, in float64."""
    out = allocate_vector(second.shape[1], cnp.NPY_DOUBLE)
    compute_column_dot_products(get_double_pointer(out), [first], second, n_threads)
    return out


def combine_columns(coefficients, list terms, int n_threads):
    """Return sum_i coefficients[i] * terms[i], where coefficients[i] has one value per column."""
    out = allocate_like(terms[0])
    if coefficients.shape != (len(terms), out.shape[1]):
        raise TypeError(
            f"coefficients must have shape {(len(terms), out.shape[1])}; got {coefficients.shape}."
        )
    write_column_combination(out, get_double_pointer(coefficients), terms, n_threads)
    return out


cdef class ColumnRidgeJob(RowRangeJob):
    """A job over the features that adds the ridge if `W` is set, and else bounds the gap."""
    cdef const double *strengths
    cdef void *W
    cdef void *gradient
    cdef void *means
    cdef Index sums_offset

    cdef cnp.ndarray compute_totals(self, strengths, gradient, int n_threads):
        self.plan_rows(gradient, n_threads)
        if len(strengths) != self.n_rows:
            raise TypeError(f"strengths must have length {self.n_rows}; got {len(strengths)}.")
        totals = allocate_vector(self.n_columns, cnp.NPY_DOUBLE)
        self.n_rows -= 1
        self.request_totals(get_double_pointer(totals), self.n_columns)
        self.sums_offset = self.reserve_scratch(self.n_columns * self.itemsize)
        self.strengths = get_double_pointer(strengths)
        self.gradient = get_data_pointer(gradient)
        self.run()
        return totals

    cdef void process_rows(self, char *scratch, Index first_row, Index end_row) noexcept nogil:
        cdef char *sums = scratch + self.sums_offset
        cdef Index next_row
        while first_row < end_row:
            next_row = min(first_row + MAX_PARTIAL_SUM_TERMS, end_row)
            if self.itemsize == 4:
                sum_ridge_terms(self, first_row, next_row, <float *>sums, <double *>scratch)
            else:
                sum_ridge_terms(self, first_row, next_row, <double *>sums, <double *>scratch)
            first_row = next_row


cdef void sum_ridge_terms(ColumnRidgeJob job, Index first_row, Index end_row, floating *sums,
                          double *totals) noexcept nogil:
    cdef Index n_columns = job.n_columns, j, k
    cdef const floating *intercept_gradient = <floating *>job.gradient + job.n_rows * n_columns
    cdef const floating *row
    cdef floating *gradient
    cdef floating factor, term
    memset(sums, 0, n_columns * sizeof(floating))
    for j in range(first_row, end_row):
        gradient = <floating *>job.gradient + j * n_columns
        if job.W:
            row = <floating *>job.W + j * n_columns
            factor = <floating>job.strengths[j]
            for k in range(n_columns):
                term = factor * row[k]
                sums[k] += term * row[k]
                gradient[k] += term
        else:
            row = <floating *>job.means + j * n_columns
            factor = <floating>(1 / job.strengths[j])
            for k in range(n_columns):
                term = gradient[k] - row[k] * intercept_gradient[k]
                sums[k] += factor * term * term
    for k in range(n_columns):
        totals[k] += 0.5 * sums[k]


def add_column_ridge(strengths, W, gradient, int n_threads):
    """Add strengths[j] * W[j] to gradient[j] in place, and return the penalty of each column.

    The last row is the intercept, which has no penalty.
    """
    cdef ColumnRidgeJob job = ColumnRidgeJob.__new__(ColumnRidgeJob)
    job.W = get_matching_pointer(W, gradient)
    return job.compute_totals(strengths, gradient, n_threads)


def compute_column_ridge_bounds(strengths, gradient, means, int n_threads):
    """Return sum_j (g_j - means_j g_0)^2 / (2 strengths_j) for each column g of `gradient`.

    g_0 is the intercept's entry, which is last. The sum is over the other rows.
    """
    cdef ColumnRidgeJob job = ColumnRidgeJob.__new__(ColumnRidgeJob)
    job.means = get_matching_pointer(means, gradient)
    return job.compute_totals(strengths, gradient, n_threads)


cdef class ColumnCopyJob(RowRangeJob):
    """A job that copies between the matrix `selection` and the `columns` of `full_matrix`."""
    cdef char *selection
    cdef char *full_matrix
    cdef const Index *columns
    cdef Index n_full_columns
    cdef bint writes_full_matrix

    cdef int copy(self, selection, cnp.ndarray full_matrix, columns, int n_threads) except -1:
        cdef Index k
        self.plan_rows(selection, n_threads)
        self.selection = <char *>get_data_pointer(selection)
        self.full_matrix = <char *>get_data_pointer(full_matrix, selection.dtype)
        self.columns = get_index_pointer(columns)
        self.n_full_columns = full_matrix.shape[1]
        shape = len(full_matrix), len(columns)
        if selection.shape != shape:
            raise TypeError(f"matrix must have shape {shape}; got {selection.shape}.")
        for k in range(self.n_columns):
            if not 0 <= self.columns[k] < self.n_full_columns:
                raise IndexError(
                    f"columns must be in [0, {self.n_full_columns}); got {self.columns[k]}."
                )
        return self.run()

    cdef void process_rows(self, char *scratch, Index first_row, Index end_row) noexcept nogil:
        if self.itemsize == 4:
            copy_selected_entries(self, <float *>self.selection, first_row, end_row)
        else:
            copy_selected_entries(self, <double *>self.selection, first_row, end_row)


cdef void copy_selected_entries(ColumnCopyJob job, floating *selection, Index first_row,
                                Index end_row) noexcept nogil:
    cdef const Index *columns = job.columns
    cdef Index n_columns = job.n_columns, j, k
    cdef floating *row
    for j in range(first_row, end_row):
        row = <floating *>job.full_matrix + j * job.n_full_columns
        if job.writes_full_matrix:
            for k in range(n_columns):
                row[columns[k]] = selection[j * n_columns + k]
        else:
            for k in range(n_columns):
                selection[j * n_columns + k] = row[columns[k]]


def take_columns(cnp.ndarray matrix, columns, int n_threads):
    """Return a C-contiguous copy of matrix[:, columns]."""
    cdef ColumnCopyJob job = ColumnCopyJob.__new__(ColumnCopyJob)
    out = allocate_matrix(len(matrix), len(columns), cnp.PyArray_TYPE(matrix))
    job.copy(out, matrix, columns, n_threads)
    return out


def put_columns(out, columns, matrix, int n_threads):
    """Assign `matrix` to out[:, columns]."""
    cdef ColumnCopyJob job = ColumnCopyJob.__new__(ColumnCopyJob)
    job.writes_full_matrix = True
    job.copy(matrix, out, columns, n_threads)
