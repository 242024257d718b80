"""Parallel vector operations on coefficient arrays, which can have millions of entries.

Each function reads its arrays once. It calls BLAS on chunks that fit in the L1 cache and are too
short for BLAS to start its own threads.
"""
import numpy as np

cimport numpy as cnp
from cython cimport floating
from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport blas_int, daxpy, ddot, saxpy, sdot

from softlogit.kernels.runtime.allocation cimport get_double_pointer
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start
from softlogit.kernels.linalg.reductions cimport dot

cnp.import_array()

cdef enum:
    CHUNK_LENGTH = 2048
    MAX_RIDGE_BLOCK_LENGTH = 128
    MAX_TERMS = 64


cdef inline bint is_single_chunk(cnp.ndarray array) noexcept:
    """Return whether `array` is one float64 chunk, for which a Job's overhead would dominate."""
    return cnp.PyArray_SIZE(array) <= CHUNK_LENGTH and cnp.PyArray_TYPE(array) == cnp.NPY_DOUBLE


cdef class ChunkedJob(Job):
    """A job that processes several arrays of equal size and dtype in chunks."""
    cdef char *terms[MAX_TERMS]
    cdef char *vector
    cdef Index n_terms, size

    cdef int set_operands(self, list terms, cnp.ndarray vector, int n_threads) except -1:
        self.n_terms = len(terms)
        self.size = cnp.PyArray_SIZE(vector)
        dtype = vector.descr
        if self.n_terms > MAX_TERMS:
            raise TypeError(f"terms must have at most {MAX_TERMS} arrays; got {self.n_terms}.")
        for i in range(self.n_terms):
            self.terms[i] = <char *>get_data_pointer(terms[i], dtype)
        self.vector = <char *>get_data_pointer(vector)
        self.plan_coefficient_partitions(vector, n_threads)
        self.reserve_scratch(max(self.n_terms, min(self.size, CHUNK_LENGTH)) * 8)
        return 0

    cdef void process_chunk(self, char *scratch, Index byte_offset, blas_int count) noexcept nogil:
        pass

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index first = get_partition_start(self.size, partition, self.n_partitions)
        cdef Index last = get_partition_start(self.size, partition + 1, self.n_partitions)
        memset(self.get_scratch(partition), 0, self.n_terms * 8)
        while first < last:
            self.process_chunk(
                self.get_scratch(partition), first * self.itemsize,
                <int>min(CHUNK_LENGTH, last - first)
            )
            first += CHUNK_LENGTH


cdef class DotProductJob(ChunkedJob):
    """A job that accumulates the dot product of each term with `vector` in float64."""
    cdef void process_chunk(self, char *scratch, Index byte_offset, blas_int count) noexcept nogil:
        cdef blas_int increment = 1
        cdef Index i
        for i in range(self.n_terms):
            if self.itemsize == 4:
                (<double *>scratch)[i] += sdot(
                    &count, <float *>(self.terms[i] + byte_offset), &increment,
                    <float *>(self.vector + byte_offset), &increment
                )
            else:
                (<double *>scratch)[i] += ddot(
                    &count, <double *>(self.terms[i] + byte_offset), &increment,
                    <double *>(self.vector + byte_offset), &increment
                )


cdef int compute_dot_products(double *out, list terms, vector, int n_threads) except -1:
    """Store the dot product of terms[i] with `vector` in out[i]."""
    cdef DotProductJob job = DotProductJob.__new__(DotProductJob)
    job.set_operands(terms, vector, n_threads)
    job.run()
    sum_partition_results(out, job, job.n_terms)
    return 0


cpdef double compute_inner_product(cnp.ndarray first, cnp.ndarray second, int n_threads) except? -1:
    cdef blas_int increment = 1, count = cnp.PyArray_SIZE(first)
    cdef double total = 0
    if not (is_single_chunk(first) and is_single_chunk(second)):
        compute_dot_products(&total, [first], second, n_threads)
        return total
    return ddot(
        &count, <double *>get_data_pointer(first), &increment, <double *>get_data_pointer(second),
        &increment
    )


cdef void sum_partition_results(double *out, Job job, Index count) noexcept:
    """Store in `out` the sum over partitions of the first `count` doubles of scratch memory."""
    memset(out, 0, count * 8)
    for partition in range(job.n_partitions):
        for i in range(count):
            out[i] += (<double *>job.get_scratch(partition))[i]


cdef class LinearCombinationJob(ChunkedJob):
    """A job that writes sum_i coefficients[i] * terms[i] to `vector`."""
    cdef const double *coefficients

    cdef void process_chunk(self, char *scratch, Index byte_offset, blas_int count) noexcept nogil:
        combine_chunk(
            self.vector, self.coefficients, self.terms, self.n_terms, byte_offset, count,
            self.itemsize, scratch
        )


cdef void combine_chunk(
    char *out, const double *coefficients, char **terms, Index n_terms, Index byte_offset,
    blas_int count, Index itemsize, char *scratch
) noexcept nogil:
    cdef blas_int increment = 1
    cdef float coefficient
    cdef Index i
    memset(scratch, 0, count * itemsize)
    for i in range(n_terms):
        if itemsize == 4:
            coefficient = <float>coefficients[i]
            saxpy(
                &count, &coefficient, <float *>(terms[i] + byte_offset), &increment,
                <float *>scratch, &increment
            )
        else:
            daxpy(
                &count, <double *>coefficients + i, <double *>(terms[i] + byte_offset), &increment,
                <double *>scratch, &increment
            )
    memcpy(out + byte_offset, scratch, count * itemsize)


cdef int write_linear_combination(
    out, const double *coefficients, list terms, int n_threads
) except -1:
    """Write sum_i coefficients[i] * terms[i] to `out`, which may be one of `terms`."""
    cdef char *term_pointers[MAX_TERMS]
    cdef double scratch[CHUNK_LENGTH]
    if is_single_chunk(out) and len(terms) <= MAX_TERMS:
        for i in range(len(terms)):
            term_pointers[i] = <char *>get_double_pointer(terms[i])
        combine_chunk(
            <char *>get_double_pointer(out), coefficients, term_pointers, len(terms), 0,
            <int>cnp.PyArray_SIZE(out), 8, <char *>scratch
        )
        return 0
    cdef LinearCombinationJob job = LinearCombinationJob.__new__(LinearCombinationJob)
    job.set_operands(terms, out, n_threads)
    job.coefficients = coefficients
    return job.run()


def compute_linear_combination(list coefficients, list terms, out, int n_threads):
    cdef double coefficient_buffer[MAX_TERMS]
    for i in range(min(len(terms), MAX_TERMS)):
        coefficient_buffer[i] = coefficients[i]
    write_linear_combination(out, coefficient_buffer, terms, n_threads)
    return out


cdef class RidgeJob(Job):
    """A job that adds the gradient of the ridge penalty at `W` to `gradient`."""
    cdef const double *strengths
    cdef void *W
    cdef void *gradient
    cdef Index n_rows, n_outputs

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index first = get_partition_start(self.n_rows, partition, self.n_partitions)
        cdef Index last = get_partition_start(self.n_rows, partition + 1, self.n_partitions)
        cdef double *totals = <double *>self.get_scratch(partition)
        if self.itemsize == 4:
            add_ridge_to_rows(
                self.strengths, <float *>self.W, <float *>self.gradient, self.n_outputs, first,
                last, totals
            )
        else:
            add_ridge_to_rows(
                self.strengths, <double *>self.W, <double *>self.gradient, self.n_outputs, first,
                last, totals
            )


cdef void add_ridge_to_rows(
    const double *strengths, floating *W, floating *gradient, Index n_outputs, Index first,
    Index last, double *totals
) noexcept nogil:
    """Apply `add_ridge` to rows [first, last), and store its two results in `totals`.

    Adjacent rows usually have equal strengths, so they are processed in blocks.
    """
    cdef Index j = first, end, start, index
    cdef Index max_block_rows = max(1, MAX_RIDGE_BLOCK_LENGTH // n_outputs)
    cdef double penalty = 0, gap_bound = 0
    cdef floating strength
    while j < last:
        end = j + 1
        strength = <floating>strengths[j]
        while end < min(last, j + max_block_rows) and strengths[end] == strengths[j]:
            end += 1
        if strength > 0:
            start = j * n_outputs
            for index in range(start, end * n_outputs):
                gradient[index] += strength * W[index]
            penalty += strengths[j] * dot(W + start, W + start, end * n_outputs - start)
            gap_bound += (
                dot(gradient + start, gradient + start, end * n_outputs - start) / strengths[j]
            )
        j = end
    totals[0] = penalty / 2
    totals[1] = gap_bound / 2


def add_ridge(strengths, cnp.ndarray W, gradient, int n_threads):
    """Add strengths[j] * W[j] to gradient[j] in place, and return (penalty, gap bound).

    Let s be `strengths` and g the updated `gradient`. The penalty is sum_j s_j |W_j|^2 / 2, and the
    gap bound is the sum of |g_j|^2 / (2 s_j) over the rows with s_j > 0.
    """
    cdef double totals[2]
    if is_single_chunk(W):
        add_ridge_to_rows(
            get_double_pointer(strengths), get_double_pointer(W), get_double_pointer(gradient),
            W.shape[1], 0, W.shape[0], &totals[0]
        )
        return totals[0], totals[1]
    cdef RidgeJob job = RidgeJob.__new__(RidgeJob)
    job.n_rows = W.shape[0]
    job.n_outputs = W.shape[1]
    job.strengths = get_double_pointer(strengths)
    job.W, job.gradient = get_data_pointer(W), get_data_pointer(gradient, W.descr)
    job.plan_coefficient_partitions(W, n_threads)
    job.reserve_scratch(16)
    job.run()
    sum_partition_results(totals, job, 2)
    return totals[0], totals[1]


cdef void subtract_row_means(
    floating *W, Index n_rows, Index n_outputs, Index row_stride, Index column_stride
) noexcept nogil:
    cdef Index j, k
    cdef floating mean, inverse_count = <floating>(1.0 / n_outputs)
    for j in range(n_rows):
        mean = 0
        for k in range(n_outputs):
            mean += W[j * row_stride + k * column_stride] * inverse_count
        for k in range(n_outputs):
            W[j * row_stride + k * column_stride] -= mean


cpdef center_rows(cnp.ndarray W):
    """Subtract the mean of each row of `W` in place, which leaves the loss unchanged.

    Return `W`. A single column is not changed.
    """
    cdef Index itemsize = cnp.PyArray_ITEMSIZE(W)
    if not (W.ndim == 2 and cnp.PyArray_ISWRITEABLE(W) and is_float_array(W)):
        raise TypeError(
            f"W must be a writable 2-D float32 or float64 array; got ndim={W.ndim}, "
            f"dtype={W.dtype}, writeable={W.flags.writeable}."
        )
    if W.shape[1] > 1 and itemsize == 4:
        subtract_row_means(
            <float *>W.data, W.shape[0], W.shape[1], W.strides[0] // 4, W.strides[1] // 4
        )
    elif W.shape[1] > 1:
        subtract_row_means(
            <double *>W.data, W.shape[0], W.shape[1], W.strides[0] // 8, W.strides[1] // 8
        )
    return W


cdef class CastJob(Job):
    """A job that casts `source` to `out`, and centers each row if `row_length` exceeds 1."""
    cdef const char *source
    cdef char *out
    cdef Index source_itemsize, n_rows, row_length

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index row = get_partition_start(self.n_rows, partition, self.n_partitions), n_rows
        cdef Index end_row = get_partition_start(self.n_rows, partition + 1, self.n_partitions)
        while row < end_row:
            n_rows = min(CHUNK_LENGTH // self.row_length + 1, end_row - row)
            if self.itemsize == 4:
                cast_rows(self, row, n_rows, <float *>self.out + row * self.row_length)
            else:
                cast_rows(self, row, n_rows, <double *>self.out + row * self.row_length)
            row += n_rows


cdef void cast_rows(CastJob job, Index first_row, Index n_rows, floating *out) noexcept nogil:
    cdef const char *source = job.source + first_row * job.row_length * job.source_itemsize
    cdef Index count = n_rows * job.row_length, i
    if job.source_itemsize == 4:
        for i in range(count):
            out[i] = (<const float *>source)[i]
    else:
        for i in range(count):
            out[i] = <floating>(<const double *>source)[i]
    if job.row_length > 1:
        subtract_row_means(out, n_rows, job.row_length, job.row_length, 1)


def cast_array(cnp.ndarray array, dtype, int n_threads, *, bint should_center=False):
    """Return a C-contiguous copy of `array` in `dtype`. Both must be float32 or float64.

    With `should_center`, the copy of a matrix is also centered as by `center_rows`.
    """
    cdef cnp.ndarray source = cnp.PyArray_GETCONTIGUOUS(array)
    cdef cnp.ndarray out = cnp.PyArray_EMPTY(
        array.ndim, array.shape, (<cnp.dtype>np.dtype(dtype)).type_num, False
    )
    if not (is_float_array(source) and is_float_array(out)):
        raise TypeError(
            f"array and dtype must be float32 or float64; got {array.dtype} and {out.dtype}."
        )
    cdef CastJob job = CastJob.__new__(CastJob)
    job.source = source.data
    job.out = out.data
    job.source_itemsize = cnp.PyArray_ITEMSIZE(source)
    job.row_length = max(out.shape[1], 1) if should_center and out.ndim == 2 else 1
    job.n_rows = cnp.PyArray_SIZE(out) // job.row_length
    job.plan_coefficient_partitions(out, n_threads)
    job.run()
    return out


cdef inline bint is_float_array(cnp.ndarray array) noexcept:
    return (
        cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE)
        and cnp.PyArray_ISNOTSWAPPED(array)
    )
