cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from softlogit.kernels.runtime.matrix_view cimport DenseView
from softlogit.kernels.runtime.primitives cimport (
    Buffer,
    Index,
    PrefetchRange,
    StridedMatrix,
    Window,
)
from softlogit.kernels.working_set.base cimport WorkingSetMatrix

cdef double MATMUL_FMA_CYCLES, GATHER_CYCLES
cdef Buffer NULL_BUFFER
cdef PrefetchRange NO_PREFETCH

cdef enum:
    PANEL_ROWS = 64  # The number of rows of X in a panel, which is a row-major buffer.


cdef class DenseColumnMatrix(WorkingSetMatrix):
    cdef DenseView X
    cdef DenseView working_X  # The columns of the working set.
    cdef object problem_targets
    cdef double *tiles
    cdef Index padded_width
    cdef bint uses_matmul, reads_in_place
    cdef cnp.ndarray last_full_gradient  # That of the last evaluation, or None.

    cdef DenseView make_column_view(self, const int32_t *indices, Index n_columns)
    cdef bint can_copy_tiles(self) except -1
    cdef int copy_tiles(self) except -1
    cdef bint has_cached_tiles(self) noexcept nogil
    cdef void load_tile(self, Index tile, double *out) noexcept nogil
    cdef PrefetchRange get_tile_prefetch_range(self, Index tile) noexcept nogil
    cdef double evaluate_in_place(self, const double *W, double *gradient) except? -1
    cdef Index count_gradient_sums(self) noexcept nogil
    cdef void sum_gradients(self, Index first, Index last) noexcept nogil
    cdef Buffer load_panel(self, Window window, Buffer scratch) noexcept nogil
    cdef void add_column_statistics(
        self, const double *panel, Index stride, Window window
    ) noexcept nogil


cdef DenseView copy_view(DenseView X, list owner)


cdef inline double *get_tile_column(
    DenseColumnMatrix X, Index tile, Index working_set_index
) noexcept nogil:
    return X.tiles + (tile * X.n_working_features + working_set_index) * X.tile_rows
