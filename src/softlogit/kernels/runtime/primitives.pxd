# These declarations are documented in simd/primitives.h.
from libc.stdint cimport int16_t, int32_t, int64_t

ctypedef Py_ssize_t Index

cdef extern from "primitives.h" nogil:
    ctypedef int Storage

    ctypedef struct StridedMatrix:
        const char *data
        const char *end
        Storage storage
        ptrdiff_t row_stride, column_stride
        const int64_t *rows
        const int64_t *columns
        const double *center
        const double *scale

    ctypedef struct Window:
        ptrdiff_t first_row, n_rows, first_column, n_columns

    ctypedef struct Buffer:
        void *data
        ptrdiff_t stride

    ctypedef struct PrefetchRange:
        const char *start
        ptrdiff_t bytes

    ctypedef enum UpdateMode:
        OVERWRITE, ADD, ADD_TO_DOUBLE

    ctypedef struct MatmulArguments:
        ptrdiff_t m, n, depth
        const void *a
        ptrdiff_t a_row_stride, a_depth_stride
        const void *b
        ptrdiff_t b_row_stride
        void *c
        ptrdiff_t c_row_stride
        UpdateMode update
        PrefetchRange prefetch_range

    ctypedef struct CompressedMatrix:
        const int64_t *starts
        const int32_t *indices
        const void *values

    ctypedef enum OutputKind:
        LOGIT, ARGMAX, PROBABILITY, LOG_PROBABILITY, RESIDUAL, CURVATURE, LEVERAGE, HESSIAN_PRODUCT,
        SIGMOID, SIGMOID_RESIDUAL, SIGMOID_CURVATURE

    ctypedef struct LabelCursor:
        const int32_t *next_row
        const int32_t *end
        double class_weights[2]

    ctypedef struct Tile:
        OutputKind output_kind
        ptrdiff_t n_rows, stride, n_classes, n_reference_classes
        void *z
        void *u
        const void *z_bias
        const void *u_bias
        const void *offset
        const void *labels
        const void *targets
        const void *weights
        double smoothing
        double *sums
        double loss, min_change
        ptrdiff_t first_row
        LabelCursor *label_cursors
        double *losses

    ctypedef struct ColumnOperands:
        ptrdiff_t first, count, period, n_terms
        const void *const *terms
        void *vector
        void *scalars

    ctypedef struct Primitives:
        ptrdiff_t lanes, itemsize, max_thin_rows
        void (*load)(const StridedMatrix *, Window, Buffer, Buffer, PrefetchRange) noexcept nogil
        void (*store)(const void *, ptrdiff_t, ptrdiff_t, ptrdiff_t, void *) noexcept nogil
        void (*matmul)(const MatmulArguments *) noexcept nogil
        void (*matmul_thin)(const MatmulArguments *) noexcept nogil
        void (*matmul_transposed)(const MatmulArguments *) noexcept nogil
        void (*multiply)(ptrdiff_t, ptrdiff_t, const void *, ptrdiff_t, const void *, ptrdiff_t,
                         void *) noexcept nogil
        void (*axpy_rows)(ptrdiff_t, ptrdiff_t, const double *, const void *, void *) noexcept nogil
        void (*update_max_abs)(ptrdiff_t, ptrdiff_t, const void *, ptrdiff_t, void *) noexcept nogil
        void (*gather)(const CompressedMatrix *, ptrdiff_t, ptrdiff_t, int, const void *, ptrdiff_t,
                       void *) noexcept nogil
        void (*scatter)(const CompressedMatrix *, ptrdiff_t, ptrdiff_t, int, const void *,
                        ptrdiff_t, double *, ptrdiff_t) noexcept nogil
        void (*softmax)(Tile *) noexcept nogil
        void (*combine_columns)(const ColumnOperands *) noexcept nogil
        void (*dot_columns)(const ColumnOperands *) noexcept nogil

    ctypedef struct IntegerMatmulArguments:
        const int16_t *const *rows
        ptrdiff_t n_rows, first_column, n_columns, n_outputs
        const int16_t *operand
        const float *operand_scales
        float *out
        ptrdiff_t out_stride
        PrefetchRange prefetch_range

    ctypedef struct IntegerPrimitives:
        float (*quantize_changes)(const float *, float *, ptrdiff_t, int, int16_t *) noexcept nogil
        void (*add_logits)(const IntegerMatmulArguments *) noexcept nogil
        void (*add_sums)(const IntegerMatmulArguments *) noexcept nogil

    const int MAX_TILE_ROWS, MAX_LOGIT_COLUMNS, LOGIT_OPERAND_STRIDE, SUM_OPERAND_STRIDE
    const Storage FLOAT64, FLOAT32, INT16
    const IntegerPrimitives *softlogit_get_integer_primitives(const char *name)
    const Primitives *softlogit_get_primitives(const char *name)
