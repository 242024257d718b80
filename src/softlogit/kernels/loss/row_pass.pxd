cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.runtime.parallel cimport Job
from softlogit.kernels.runtime.primitives cimport Index, LabelCursor, OutputKind, Tile


cdef class TargetsView:
    cdef readonly Index n_classes
    cdef DenseView labels, targets, weights, offset
    cdef double smoothing


cdef class LabelsView(TargetsView):
    cdef const int64_t *starts
    cdef const int32_t *rows
    cdef const Index *columns
    cdef const double *class_weights
    cdef Index first_row
    cdef tuple owners

    cdef LabelCursor find_cursor(self, Index label, Index row) noexcept nogil


cdef class RowPass(Job):
    cdef TargetsView targets_view
    cdef OutputKind output_kind
    cdef Index n_rows, n_features, n_outputs, tile_rows, stride, n_output_columns
    cdef Index n_tile_outputs  # The number of outputs that a tile holds, by default all.
    cdef bint is_W_zero, reads_labels
    cdef const char *W
    cdef const char *V
    cdef char *row_outputs
    cdef char *sums
    cdef char *squares
    # These are byte offsets in the scratch memory of a partition.
    cdef Index tile_offset, z_offset, u_offset, logit_shift_offset
    cdef Index labels_offset, targets_offset, weights_offset, intercept_sums_offset
    cdef Index cursors_offset, losses_offset

    cdef int set_arguments(self, TargetsView targets_view, output_kind, W, V, row_outputs, sums,
                           squares) except -1
    cdef tuple run_pass(self)
    cdef cnp.ndarray sum_partition_values(self, Index offset)
    cdef void initialize_tile(self, char *scratch) noexcept nogil
    cdef void process_rows(self, char *scratch, Index first_output, Index first_row,
                           Index end_row) noexcept nogil
    cdef Index get_first_row(self, int partition) noexcept nogil
    cdef void begin_partition(self, char *scratch) noexcept nogil
    cdef void compute_logits(self, char *scratch, Index first_row, Index n_rows, char *z,
                             char *u) noexcept nogil
    cdef void accumulate_sums(self, char *scratch, Index first_row, Index n_rows,
                              char *row_outputs) noexcept nogil
    cdef void *load_row_data(self, DenseView view, char *buffer, Index first_row,
                             Index n_rows) noexcept nogil
    cdef void apply_softmax(self, char *scratch, Tile *tile, Index first_row) noexcept nogil


cdef inline double scale_cycles_for_dtype(double cycles, cnp.dtype dtype) noexcept:
    """Return the cost in `dtype` of products and exponentials that take `cycles` in float32."""
    return cycles * (3 if dtype.itemsize == 8 else 1)


cdef inline void store_scalar(char *values, Index index, Index itemsize,
                              double value) noexcept nogil:
    if itemsize == 4:
        (<float *>values)[index] = <float>value
    else:
        (<double *>values)[index] = value
