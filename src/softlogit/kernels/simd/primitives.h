/* The C interface of the SIMD primitives, with one function table for each instruction set and
   precision. A `void *` points to floating-point values of the table's precision. */
#ifndef SOFTLOGIT_PRIMITIVES_H
#define SOFTLOGIT_PRIMITIVES_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    FLOAT64,
    FLOAT32,
    INT64,
    INT32,
    INT16,
    UINT16,
    INT8,
    UINT8,
    BOOL_BYTE,
    FLOAT16,
    BFLOAT16
} Storage;

/* A strided matrix of any storage type, read as (x - center) * scale. */
typedef struct {
    const char *data;
    const char *end; /* The exclusive upper bound on the addresses that may be read. */
    Storage storage;
    ptrdiff_t row_stride, column_stride; /* These are in bytes. */
    const int64_t *rows, *columns;       /* The selected indices, or NULL to select all. */
    const double *center, *scale;        /* One value per selected column, or NULL. */
} StridedMatrix;

typedef struct {
    ptrdiff_t first_row, n_rows, first_column, n_columns;
} Window;

/* A matrix whose rows are `stride` elements apart, and zero-padded to full vectors. */
typedef struct {
    void *data;
    ptrdiff_t stride;
} Buffer;

/* A memory range that a primitive prefetches at a constant rate while it runs. */
typedef struct {
    const char *start;
    ptrdiff_t bytes;
} PrefetchRange;

typedef enum { OVERWRITE, ADD, ADD_TO_DOUBLE } UpdateMode;

/* The operands of c = a b or c += a b, where a is m x depth and b is depth x n. The rows of b and
   c are padded to full vectors. */
typedef struct {
    ptrdiff_t m, n, depth;
    const void *a;
    ptrdiff_t a_row_stride, a_depth_stride;
    const void *b;
    ptrdiff_t b_row_stride;
    void *c;
    ptrdiff_t c_row_stride;
    UpdateMode update;
    PrefetchRange prefetch_range;
} MatmulArguments;

typedef struct {
    const int64_t *starts;
    const int32_t *indices;
    const void *values;
} CompressedMatrix;

/* The output that softmax computes from the logits z. Here s is the row weight, p the probability,
   t the target and u the logit direction. */
typedef enum {
    LOGIT,           /* z */
    ARGMAX,          /* The index of the first maximum of z, stored in the last class. */
    PROBABILITY,     /* p */
    LOG_PROBABILITY, /* log p */
    RESIDUAL,        /* s (p - t) */
    CURVATURE,       /* s p (1 - p) */
    LEVERAGE,        /* s p (1 - p) u */
    HESSIAN_PRODUCT, /* s p (u - p'u) */
    /* In these kinds each class is an independent label, with p = 1 / (1 + exp(-z)). */
    SIGMOID,          /* p */
    SIGMOID_RESIDUAL, /* s (p - t) */
    SIGMOID_CURVATURE /* s p (1 - p) */
} OutputKind;

enum { MAX_TILE_ROWS = 256 };

/* The increasing indices of the unread rows in which a label is 1, and the factors of the weights
   of its rows of 0 and of 1. */
typedef struct {
    const int32_t *next_row, *end;
    double class_weights[2];
} LabelCursor;

/* Class-major buffers of one tile: the entry of class k and row n is at k * stride + n. */
typedef struct {
    OutputKind output_kind;
    ptrdiff_t n_rows, stride, n_classes;
    /* The number of leading classes whose logit is 0. The biases, `offset` and `sums` omit them. */
    ptrdiff_t n_reference_classes;
    void *z, *u;
    const void *z_bias, *u_bias;
    const void *offset, *labels, *targets, *weights; /* Each of these may be NULL. */
    double smoothing;
    double *sums;      /* Accumulates the sum of the outputs of each class, unless it is NULL. */
    double loss;       /* Accumulates the cross-entropy. It becomes NaN if a logit is not finite. */
    double min_change; /* The running minimum of u - p'u. */
    /* SIGMOID_RESIDUAL and SIGMOID_CURVATURE read these instead of `labels`, `targets` and `loss`.
       Both arrays have an entry for each class. */
    ptrdiff_t first_row;
    LabelCursor *label_cursors;
    double *losses;
} Tile;

/* The entries [first, first + count) of `vector` and of each of `terms`. Entry first + i of term k
   corresponds to scalars[k * period + i % period]. */
typedef struct {
    ptrdiff_t first, count, period, n_terms;
    const void *const *terms;
    void *vector, *scalars;
} ColumnOperands;

typedef struct {
    ptrdiff_t lanes, itemsize, max_thin_rows;
    /* Copy a window in row-major order, column-major order or both. A buffer is skipped if its
       `data` is NULL. */
    void (*load)(const StridedMatrix *, Window, Buffer by_row, Buffer by_column, PrefetchRange);
    /* Write a class-major tile to `out` as a C-contiguous n_rows x n_columns matrix. */
    void (*store)(const void *tile, ptrdiff_t stride, ptrdiff_t n_rows, ptrdiff_t n_columns,
                  void *out);
    void (*matmul)(const MatmulArguments *);
    /* Multiply with b stored transposed, for m <= max_thin_rows, a_row_stride = 1 and
       a_depth_stride = m. b is read in full blocks of lanes x lanes. */
    void (*matmul_thin)(const MatmulArguments *);
    /* Multiply with b stored transposed, for a_depth_stride = 1. The rows of a and b are read in
       full vectors, and the rows of c are zero-padded to a multiple of 4. */
    void (*matmul_transposed)(const MatmulArguments *);
    /* Set out[i] = a[i] * b[i] elementwise, for m padded rows of n elements. If b_row_stride is 0,
       b has one row. */
    void (*multiply)(ptrdiff_t m, ptrdiff_t n, const void *a, ptrdiff_t a_row_stride, const void *b,
                     ptrdiff_t b_row_stride, void *out);
    /* Add factors[i] * a[i] to out[i], for m padded rows of n elements. */
    void (*axpy_rows)(ptrdiff_t m, ptrdiff_t n, const double *factors, const void *a, void *out);
    /* Set out[j] = max(out[j], |a[i][j]|) over m padded rows of n elements. NaN propagates. */
    void (*update_max_abs)(ptrdiff_t m, ptrdiff_t n, const void *a, ptrdiff_t a_row_stride,
                           void *out);
    /* Multiply rows [first, last) of a CSR matrix, elementwise squared if `squared`, by `dense`.
       `dense` has n_columns columns, and must be followed by one row of padding. */
    void (*gather)(const CompressedMatrix *, ptrdiff_t first, ptrdiff_t last, int squared,
                   const void *dense, ptrdiff_t n_columns, void *out);
    /* Add the product of the transpose of those CSR rows and `dense` to `sums`. The rows of `sums`
       and the last row of `dense` are padded to a multiple of 8 elements, or to a power of two
       if n_columns < 8. */
    void (*scatter)(const CompressedMatrix *, ptrdiff_t first, ptrdiff_t last, int squared,
                    const void *dense, ptrdiff_t n_columns, double *sums, ptrdiff_t stride);
    /* Replace the logits z of a tile by the output that its `output_kind` selects. */
    void (*softmax)(Tile *);
    /* Set `vector`, which may be one of the terms, to the sum of the terms times their scalars. */
    void (*combine_columns)(const ColumnOperands *);
    /* Add the products of `vector` and each term to the scalars of that term. */
    void (*dot_columns)(const ColumnOperands *);
} Primitives;

/* The row strides of `operand` below, in elements. A power of two would map all rows to the same
   cache set. */
enum {
    MAX_LOGIT_COLUMNS = 1024,
    LOGIT_OPERAND_STRIDE = MAX_LOGIT_COLUMNS + 32,
    SUM_OPERAND_STRIDE = MAX_TILE_ROWS + 32
};

/* The operands of the product of a block of X and `operand`, which has n_outputs rows with one
   scale each. `rows` must be padded to a multiple of 4 pointers, and each is read in full vectors.
 */
typedef struct {
    const int16_t *const *rows;
    ptrdiff_t n_rows, first_column, n_columns, n_outputs;
    const int16_t *operand;
    const float *operand_scales;
    float *out;
    ptrdiff_t out_stride;
    PrefetchRange prefetch_range;
} IntegerMatmulArguments;

typedef struct {
    /* Quantize `exact - quantized` to integer multiples of a scale, and return the scale. Write the
       integers to `out`, and add the multiples to `quantized`. The scale is the smallest at which
       no product overflows. All three arrays are padded to a multiple of 32 elements, `out` with
       zeros. `is_logit_operand` is true for an operand of add_logits, and false for add_sums. */
    float (*quantize_changes)(const float *exact, float *quantized, ptrdiff_t count,
                              int is_logit_operand, int16_t *out);
    /* Add the product of `operand` and the transposed block of X to the logits in `out`:
       out[k][i] += operand_scales[k] * sum_j operand[k][j - first_column] * rows[i][j] */
    void (*add_logits)(const IntegerMatmulArguments *);
    /* Add the product of `operand` and the block of X to the gradient sums in `out`:
       out[k][j] += operand_scales[k] * sum_i operand[k][i] * rows[i][j] */
    void (*add_sums)(const IntegerMatmulArguments *);
} IntegerPrimitives;

/* Return the table of the instruction set `name`, or NULL if int16 is no faster than float32. */
const IntegerPrimitives *softlogit_get_integer_primitives(const char *name);

/* Return the float32 and float64 tables of instruction set `name`, or NULL if the CPU lacks it. */
const Primitives *softlogit_get_primitives(const char *name);

#ifdef __cplusplus
}
#endif
#endif
