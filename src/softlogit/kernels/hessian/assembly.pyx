"""Assembly of the Hessian from the Gram matrices of the class pairs k > j.

The pairs are in `np.tril_indices` order. Block (k, j) is the negated matrix of that pair, and
diagonal block k is the sum of the matrices of all pairs that contain k.
"""
import numpy as np

cimport numpy as cnp
from cython cimport floating

from softlogit.kernels.runtime.allocation cimport get_double_pointer, allocate_zero_vector
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start

cnp.import_array()


cdef inline Index get_pair_index(Index k, Index j) noexcept nogil:
    """Return the index of the unordered class pair (k, j) in `np.tril_indices` order."""
    return k * (k - 1) // 2 + j if k > j else j * (j - 1) // 2 + k


cdef class AssemblyJob(Job):
    """A job that fills the rows of the Hessian `out` from the Gram matrices `grams`."""
    cdef const char *grams
    cdef const double *ridge
    cdef char *out
    cdef Index n_classes, omitted_class, n_blocks, size, gram_stride_bytes, row_stride_bytes
    cdef double ridge_coupling

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index hessian_order = self.n_blocks * self.size, row
        for row in range(
            get_partition_start(hessian_order, partition, self.n_partitions),
            get_partition_start(hessian_order, partition + 1, self.n_partitions)
        ):
            if self.itemsize == 4:
                fill_row(self, row, <float *>self.out + row * hessian_order)
            else:
                fill_row(self, row, <double *>self.out + row * hessian_order)


cdef void fill_row(AssemblyJob job, Index row, floating *out) noexcept nogil:
    cdef Index size = job.size, block_index = row // size, i = row % size
    cdef Index k = block_index + (block_index >= job.omitted_class), j, m
    cdef floating *diagonal = out + block_index * size
    cdef const floating *gram
    for m in range(size):
        diagonal[m] = 0
    for j in range(job.n_classes):
        if j != k:
            gram = <floating *>(
                job.grams + get_pair_index(k, j) * job.gram_stride_bytes + i * job.row_stride_bytes
            )
            for m in range(size):
                diagonal[m] += gram[m]
            if j != job.omitted_class:
                for m in range(size):
                    out[(j - (j > job.omitted_class)) * size + m] = -gram[m]
    for j in range(job.n_blocks if job.ridge else 0):
        out[j * size + i] += <floating>(job.ridge[i] * ((j == block_index) - job.ridge_coupling))


def assemble_hessian(
    cnp.ndarray grams, Index n_classes, omitted_class=None, ridge=None, double ridge_coupling=0,
    int n_threads=1
):
    """Return H[k, i, j, l] for classes k, j and features i, l, without `omitted_class`.

    `grams` has shape (n_pairs, D, D). If `ridge` is not None, only the first len(ridge) features
    are used, and ridge[i] * ((k == j) - ridge_coupling) is added where i == l.
    """
    cdef AssemblyJob job = AssemblyJob.__new__(AssemblyJob)
    if grams.shape[2] > 1 and grams.strides[2] != cnp.PyArray_ITEMSIZE(grams):
        grams = np.ascontiguousarray(grams)
    job.n_classes, job.omitted_class = (
        n_classes, n_classes if omitted_class is None else omitted_class
    )
    job.n_blocks = n_classes - (omitted_class is not None)
    job.size = grams.shape[1]
    job.ridge_coupling = ridge_coupling
    if ridge is not None:
        job.ridge, job.size = get_double_pointer(ridge), min(job.size, len(ridge))
    job.grams = <char *>cnp.PyArray_DATA(grams)
    job.gram_stride_bytes = grams.strides[0]
    job.row_stride_bytes = grams.strides[1]
    cdef cnp.npy_intp[4] shape = [job.n_blocks, job.size, job.n_blocks, job.size]
    H = cnp.PyArray_EMPTY(4, shape, cnp.PyArray_TYPE(grams), False)
    job.out = <char *>get_data_pointer(H)
    job.plan_partitions(grams.descr, n_threads, cnp.PyArray_SIZE(H), job.n_blocks * job.size)
    job.run()
    return H


def compute_class_curvatures(cnp.ndarray grams, Index n_classes):
    """Return sum_n s_n p_nk (1 - p_nk) for each class k, from the intercept entries of `grams`."""
    cdef Index intercept_index = grams.shape[1] - 1, k, j
    totals = allocate_zero_vector(n_classes, cnp.NPY_DOUBLE)
    cdef double *out = get_double_pointer(totals)
    cdef double intercept_entry
    cdef void *pointer
    for k in range(n_classes):
        for j in range(k):
            pointer = cnp.PyArray_GETPTR3(
                grams, get_pair_index(k, j), intercept_index, intercept_index
            )
            intercept_entry = (
                (<float *>pointer)[0]
                if cnp.PyArray_ITEMSIZE(grams) == 4
                else (<double *>pointer)[0]
            )
            out[k] += intercept_entry
            out[j] += intercept_entry
    return totals


def find_max_curvature_class(grams, Index n_classes):
    """Return the index of the first class with the maximum of `compute_class_curvatures`."""
    curvatures = compute_class_curvatures(grams, n_classes)
    cdef const double *totals = get_double_pointer(curvatures)
    cdef Index max_class = 0, k
    for k in range(n_classes):
        if totals[k] > totals[max_class]:
            max_class = k
    return max_class
