"""Conversion of the numeric and categorical columns of a data frame to a one-hot CSR matrix."""
import numpy as np

cimport numpy as cnp
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t

from softlogit.kernels.runtime.allocation cimport (
    get_double_pointer,
    get_index_pointer,
    allocate_vector,
    get_typed_pointer,
    allocate_zero_vector,
)
from softlogit.kernels.runtime.primitives cimport Index
from softlogit.kernels.runtime.parallel cimport Job, get_partition_start

cnp.import_array()


cdef inline int32_t *get_int32_pointer(array) except NULL:
    return <int32_t *>get_typed_pointer(array, cnp.NPY_INT32)


def factorize_objects(objects):
    """Return the distinct `objects` in order of appearance, and the code of each object."""
    cdef PyObject **items = <PyObject **>get_typed_pointer(objects, cnp.NPY_OBJECT)
    codes = allocate_vector(len(objects), cnp.NPY_INT32)
    cdef int32_t *out = get_int32_pointer(codes)
    cdef dict code_by_object = {}
    cdef PyObject *existing_code
    cdef Index i
    for i in range(len(objects)):
        existing_code = PyDict_GetItemWithError(code_by_object, <object>items[i])
        if existing_code:
            out[i] = <object>existing_code
        else:
            out[i] = len(code_by_object)
            code_by_object[<object>items[i]] = out[i]
    return list(code_by_object), codes


def count_codes(codes, Index n_values):
    """Return `np.bincount(codes, minlength=n_values)` without copying the int32 `codes`."""
    counts = allocate_zero_vector(n_values, cnp.NPY_INTP)
    cdef Index *out = get_index_pointer(counts)
    cdef const int32_t *code_values = get_int32_pointer(codes)
    cdef Index i
    for i in range(len(codes)):
        if not 0 <= code_values[i] < n_values:
            raise ValueError(
                f"The codes of a categorical column of X must be in range({n_values}); "
                f"got {code_values[i]}."
            )
        out[code_values[i]] += 1
    return counts


cdef struct SourceColumn:
    const double *numeric_values  # This is NULL for a categorical column.
    const int32_t *codes
    const int32_t *column_of_code
    int32_t column


cdef class CsrBuildJob(Job):
    """A job that builds a CSR matrix from columns, in two phases.

    Each partition counts the nonzero entries in its rows, and then writes them after the entries of
    the preceding partitions.
    """
    cdef const SourceColumn *sources
    cdef Index n_sources, n_rows
    cdef Index *partition_nnz
    cdef int64_t *starts
    cdef int32_t *columns
    cdef double *values

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef Index first_row = get_partition_start(self.n_rows, partition, self.n_partitions), i, j
        cdef Index nnz = 0
        cdef Index end_row = get_partition_start(self.n_rows, partition + 1, self.n_partitions)
        cdef SourceColumn source
        for j in range(self.n_sources):
            source = self.sources[j]
            if source.numeric_values:
                for i in range(first_row, end_row):
                    nnz += source.numeric_values[i] != 0
            else:
                for i in range(first_row, end_row):
                    nnz += source.column_of_code[source.codes[i]] >= 0
        self.partition_nnz[partition] = nnz

    cdef void finish_partition(self, int partition) noexcept nogil:
        cdef Index entry_index = 0, i, j
        cdef const SourceColumn *source
        cdef int32_t column
        cdef double value
        for j in range(partition):
            entry_index += self.partition_nnz[j]
        for i in range(
            get_partition_start(self.n_rows, partition, self.n_partitions),
            get_partition_start(self.n_rows, partition + 1, self.n_partitions)
        ):
            for j in range(self.n_sources):
                source = self.sources + j
                if source.numeric_values:
                    column = source.column
                    value = source.numeric_values[i]
                else:
                    column = source.column_of_code[source.codes[i]]
                    value = 1
                if column >= 0 and value != 0:
                    self.columns[entry_index] = column
                    self.values[entry_index] = value
                    entry_index += 1
            self.starts[i + 1] = entry_index


def build_csr_arrays(list sources, Index n_rows, int n_threads):
    """Return the CSR arrays (data, indices, indptr) of the columns in `sources`.

    A numeric source is (values, output column). A categorical source is (codes, array of the output
    column of each code), where -1 drops a code.
    """
    cdef CsrBuildJob job = CsrBuildJob.__new__(CsrBuildJob)
    cdef Index n_sources = len(sources), j
    source_buffer = allocate_zero_vector(n_sources * sizeof(SourceColumn), cnp.NPY_UINT8)
    cdef SourceColumn *source = <SourceColumn *>cnp.PyArray_DATA(source_buffer)
    for j in range(n_sources):
        source_values, output_columns = sources[j]
        if isinstance(output_columns, np.ndarray):
            source[j].codes = get_int32_pointer(source_values)
            source[j].column_of_code = get_int32_pointer(output_columns)
        else:
            source[j].numeric_values = get_double_pointer(source_values)
            source[j].column = output_columns
    job.sources = source
    job.n_sources = n_sources
    job.n_rows = n_rows
    job.has_finish_phase = True
    job.plan_partitions(np.dtype(np.float64), n_threads, 8.0 * n_rows * n_sources, n_rows)
    partition_nnz = allocate_vector(job.n_partitions, cnp.NPY_INTP)
    starts = allocate_zero_vector(n_rows + 1, cnp.NPY_INT64)
    columns = allocate_vector(n_rows * n_sources, cnp.NPY_INT32)
    values = allocate_vector(n_rows * n_sources, cnp.NPY_DOUBLE)
    job.partition_nnz = get_index_pointer(partition_nnz)
    job.starts = <int64_t *>cnp.PyArray_DATA(starts)
    job.columns = get_int32_pointer(columns)
    job.values = get_double_pointer(values)
    job.run()
    return values[: job.starts[n_rows]], columns[: job.starts[n_rows]], starts
