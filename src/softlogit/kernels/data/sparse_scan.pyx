"""Scans of a CSR matrix: its column statistics, its duplicate entries and its transpose."""
import numpy as np

from cython cimport floating
from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from softlogit.kernels.runtime.matrix_view cimport SparseView
from softlogit.kernels.runtime.parallel cimport Job, get_data_pointer, get_partition_start
from softlogit.kernels.runtime.primitives cimport Index

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void *, int) noexcept nogil

# `compute_column_statistics` has one counter per partition and column, which takes 24 bytes
# including the transposition. The total counter count is limited to the larger of MAX_COUNTERS and
# n_entries / 4.
cdef Index MAX_COUNTERS = 1_300_000
# The interval between two checks for cancellation.
cdef enum:
    POLL_INTERVAL_ROWS = 1024


cdef class ColumnStatisticsJob(Job):
    """A job that computes the entry count and maximum |x| of each column.

    Each partition scans its rows into its own row of `counts` and of `max_bits`. The finish phase
    accumulates both over the partitions. Nonnegative floats have the order of their bit patterns,
    in which NaN is the maximum.
    """
    cdef SparseView rows
    cdef Index n_columns
    cdef int64_t *counts
    cdef int64_t *max_bits

    cdef void run_partition(self, int partition) noexcept nogil:
        memset(self.counts + partition * self.n_columns, 0, self.n_columns * 8)
        memset(self.max_bits + partition * self.n_columns, 0, self.n_columns * 8)
        if self.itemsize == 4:
            scan_entries(self, partition, <float *>self.rows.view.values)
        else:
            scan_entries(self, partition, <double *>self.rows.view.values)

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index n_columns = self.n_columns, source, j
        cdef Index first = get_partition_start(n_columns, partition, self.n_partitions)
        cdef Index end = get_partition_start(n_columns, partition + 1, self.n_partitions)
        cdef int64_t *counts = self.counts
        cdef int64_t *max_bits = self.max_bits
        for source in range(1, self.n_partitions):
            for j in range(first, end):
                counts[source * n_columns + j] += counts[(source - 1) * n_columns + j]
                max_bits[j] = max(max_bits[j], max_bits[source * n_columns + j])


cdef void scan_entries(ColumnStatisticsJob job, int partition, floating *values) noexcept nogil:
    cdef const int32_t *indices = job.rows.view.indices
    cdef int64_t *counts = job.counts + partition * job.n_columns
    cdef int64_t *max_bits = job.max_bits + partition * job.n_columns
    cdef Index first_row = job.rows.find_partition_start(partition, job.n_partitions)
    cdef Index end_row = job.rows.find_partition_start(partition + 1, job.n_partitions)
    cdef Index entry, j
    cdef double magnitude
    cdef int64_t bits, previous_max
    for entry in range(job.rows.view.starts[first_row], job.rows.view.starts[end_row]):
        j = indices[entry]
        magnitude = fabs(values[entry])
        memcpy(&bits, &magnitude, sizeof(bits))
        previous_max = max_bits[j]
        max_bits[j] = bits if bits > previous_max else previous_max
        counts[j] += 1


cdef class TransposeJob(Job):
    """A job that converts the CSR matrix `rows` to the CSC matrix `columns`."""
    cdef SparseView rows, columns
    cdef Index n_columns
    cdef int64_t *out_indices  # The next output index of each partition in each column.
    cdef const int64_t *counts

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef int64_t *out_indices = self.out_indices + partition * self.n_columns
        cdef Index j
        memcpy(out_indices, self.columns.view.starts, self.n_columns * 8)
        for j in range(self.n_columns if partition else 0):
            out_indices[j] += self.counts[(partition - 1) * self.n_columns + j]
        if self.itemsize == 4:
            transpose_entries(
                self, partition, <float *>self.rows.view.values, <float *>self.columns.view.values
            )
        else:
            transpose_entries(
                self, partition, <double *>self.rows.view.values, <double *>self.columns.view.values
            )


cdef void transpose_entries(TransposeJob job, int partition, floating *values,
                            floating *out) noexcept nogil:
    cdef const int64_t *starts = job.rows.view.starts
    cdef const int32_t *indices = job.rows.view.indices
    cdef int32_t *out_rows = <int32_t *>job.columns.view.indices
    cdef int64_t *out_indices = job.out_indices + partition * job.n_columns
    cdef Index last_entry = starts[job.rows.outer_size] - 1
    cdef Index row, entry, out_index
    for row in range(job.rows.find_partition_start(partition, job.n_partitions),
                     job.rows.find_partition_start(partition + 1, job.n_partitions)):
        if row % POLL_INTERVAL_ROWS == 0 and job.poll_cancellation():
            return
        for entry in range(starts[row], starts[row + 1]):
            prefetch(out_indices + indices[min(entry + 32, last_entry)], 1)
            out_index = out_indices[indices[min(entry + 16, last_entry)]]
            prefetch(out_rows + out_index, 1)
            prefetch(out + out_index, 1)
            out_index = out_indices[indices[entry]]
            out_indices[indices[entry]] = out_index + 1
            out_rows[out_index] = <int32_t>row
            out[out_index] = values[entry]


def compute_column_statistics(SparseView rows, Index n_columns, int n_threads):
    """Return the entry counts, of shape (n_partitions, n_columns), and each column's maximum |x|.

    Row p of the counts covers the partitions up to p, so the last row covers all of X. The maximum
    is NaN if the column contains a NaN.
    """
    cdef ColumnStatisticsJob job = ColumnStatisticsJob.__new__(ColumnStatisticsJob)
    job.rows = rows
    job.n_columns = n_columns
    cdef Index max_counters = min(rows.n_entries, max(rows.n_entries // 4, MAX_COUNTERS))
    job.plan_partitions(
        rows.values.dtype, n_threads, 3.0 * rows.n_entries, max_counters // max(n_columns, 1)
    )
    counts = np.empty((job.n_partitions, n_columns), np.int64)
    max_abs = np.empty((job.n_partitions, n_columns))
    job.counts = <int64_t *>get_data_pointer(counts)
    job.max_bits = <int64_t *>get_data_pointer(max_abs)
    job.has_finish_phase = True
    job.run()
    return counts, max_abs[0].copy()


cdef class SortCheckJob(Job):
    """A job that sets a flag in the scratch memory of each partition that has an unsorted row."""
    cdef SparseView rows

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef const int64_t *starts = self.rows.view.starts
        cdef const int32_t *indices = self.rows.view.indices
        cdef Index row, entry
        cdef int is_unsorted = 0
        for row in range(self.rows.find_partition_start(partition, self.n_partitions),
                         self.rows.find_partition_start(partition + 1, self.n_partitions)):
            for entry in range(starts[row] + 1, starts[row + 1]):
                is_unsorted |= indices[entry] <= indices[entry - 1]
            if is_unsorted:
                break
        self.get_scratch(partition)[0] = <char>is_unsorted


cdef bint has_unsorted_row(SparseView rows, int n_threads) except -1:
    """Return True unless the indices of each row are strictly increasing."""
    cdef SortCheckJob job = SortCheckJob.__new__(SortCheckJob)
    job.rows = rows
    job.plan_partitions(rows.values.dtype, n_threads, rows.n_entries, rows.outer_size)
    job.reserve_scratch(1)
    job.run()
    for partition in range(job.n_partitions):
        if job.get_scratch(partition)[0]:
            return True
    return False


def has_duplicate_entries(SparseView rows, Index n_columns, int n_threads):
    """Return True if a row of the CSR matrix `rows` has two entries in the same column."""
    cdef int32_t[::1] last_row
    cdef const int64_t *starts = rows.view.starts
    cdef const int32_t *indices = rows.view.indices
    cdef Index row, entry
    cdef int has_duplicate = 0
    if not has_unsorted_row(rows, n_threads):
        return False
    last_row = np.zeros(n_columns, np.int32)
    with nogil:
        for row in range(rows.outer_size):
            for entry in range(starts[row], starts[row + 1]):
                has_duplicate |= last_row[indices[entry]] == row + 1
                last_row[indices[entry]] = <int32_t>(row + 1)
    return bool(has_duplicate)


def transpose_sparse(SparseView rows, counts, int n_threads):
    """Return `rows` in CSC format. `counts` is the first result of `compute_column_statistics`."""
    cdef TransposeJob job = TransposeJob.__new__(TransposeJob)
    job.rows = rows
    job.n_columns = counts.shape[1]
    job.plan_partitions(rows.values.dtype, n_threads, 0, 1)
    job.n_partitions = len(counts)
    starts = np.zeros(job.n_columns + 1, np.int64)
    np.cumsum(counts[job.n_partitions - 1], out=starts[1:])
    out_indices = np.empty_like(counts)
    job.counts = <int64_t *>get_data_pointer(counts, np.int64)
    job.out_indices = <int64_t *>get_data_pointer(out_indices, np.int64)
    job.columns = SparseView(
        starts, np.empty(rows.n_entries, np.int32), np.empty(rows.n_entries, rows.values.dtype)
    )
    job.run()
    return job.columns
