// Matrix products of 16-bit integers. One x86 instruction multiplies two pairs and adds them to a
// 32-bit lane, which is twice the throughput of a float32 multiply-add.
#pragma once
#include "elementary.hpp"
#include "product.hpp"

namespace {

using Int16Vector = Vector<int16_t>;
using Int32Vector = Vector<int32_t>;
constexpr int INT16_LANES = LANES<int16_t>, FLOAT_LANES = LANES<float>;

// Multiply the int16 lanes of `a` and `b`, and add each adjacent pair of products to one int32 lane
// of `sums`: sums[i] += a[2i] b[2i] + a[2i + 1] b[2i + 1].
INLINE void multiply_add_pairs(Int32Vector &sums, Int16Vector a, Int16Vector b) {
#if VECTOR_BYTES == 64
    // Inline assembly lets the rest of this build run on processors without VNNI.
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    sums = keep_in_register(sums + (Int32Vector)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#endif
}

// Interleave the lanes of a and b from the low (Half = 0) or high (Half = 1) half of each 128-bit
// block.
template <int Half, int... I>
INLINE Int16Vector interleave_lanes(Int16Vector a, Int16Vector b,
                                    std::integer_sequence<int, I...>) {
    return shuffle<int16_t, (I % 2 * INT16_LANES + I / 8 * 8 + 4 * Half + I % 8 / 2)...>(a, b);
}

// Interleave the 128-bit blocks of a and b, and return the first (Half = 0) or second (Half = 1)
// vector.
template <int Half, int... I>
INLINE Vector<float> merge_blocks(Vector<float> a, Vector<float> b,
                                  std::integer_sequence<int, I...>) {
    return shuffle<float, ((Half * FLOAT_LANES + I) / 4 % 2 * FLOAT_LANES +
                           (Half * FLOAT_LANES + I) / 8 * 4 + I % 4)...>(a, b);
}

// Return the low 16 bits of each 32-bit lane of a and b.
template <int... I>
INLINE Int16Vector pack_low_halves(Int16Vector a, Int16Vector b, std::integer_sequence<int, I...>) {
    return shuffle<int16_t, (2 * I)...>(a, b);
}

INLINE Vector<float> to_floats(Int32Vector sums) {
    return __builtin_convertvector(sums, Vector<float>);
}

float quantize_changes(const float *exact, float *quantized, Index count, int is_logit_operand,
                       int16_t *out) {
    auto get_change = [&](Index offset) {
        return make_prefix_mask<float>(count - offset)
                   ? read_vector<float>(exact + offset) - read_vector<float>(quantized + offset)
                   : Vector<float>{};
    };
    Vector<float> abs_sums[2] = {}, max_abs = {};
    for (Index offset = 0; offset < count; offset += INT16_LANES)
        UNROLL for (int half = 0; half < 2; half++) {
            const Vector<float> difference = get_change(offset + half * FLOAT_LANES),
                                magnitude = maximum(difference, -difference);
            abs_sums[half] += magnitude;
            max_abs = maximum(max_abs, magnitude);
        }
    // An int32 lane sums two elements of every vector in add_logits, and all elements in add_sums.
    // Rounding can increase each by 1/2, so the limit on their sum has a margin of MAX_TILE_ROWS.
    const Vector<float> lane_sums = is_logit_operand
                                        ? 2 * maximum(abs_sums[0], abs_sums[1])
                                        : splat(sum_lanes<float>(abs_sums[0] + abs_sums[1]));
    const Vector<float> lane_scales =
        maximum(max_abs / INT16_MAX, lane_sums / (UINT16_MAX - MAX_TILE_ROWS));
    float scale = 1e-30f;
    UNROLL for (int i = 0; i < FLOAT_LANES; i++) scale = maximum(scale, lane_scales[i]);

    const float inverse_scale = 1 / scale;
    for (Index offset = 0; offset < count; offset += INT16_LANES) {
        Vector<float> rounded[2];
        UNROLL for (int half = 0; half < 2; half++) {
            float *sum = quantized + offset + half * FLOAT_LANES;
            rounded[half] =
                get_change(offset + half * FLOAT_LANES) * inverse_scale + ROUNDING_BIAS<float>;
            write_vector(sum,
                         read_vector<float>(sum) + (rounded[half] - ROUNDING_BIAS<float>)*scale);
        }
        write_vector(out + offset, pack_low_halves((Int16Vector)rounded[0], (Int16Vector)rounded[1],
                                                   std::make_integer_sequence<int, INT16_LANES>{}));
    }
    return scale;
}

// The number of classes per register block in add_logits and add_sums.
constexpr int LOGIT_BLOCK_CLASSES = VECTOR_BYTES == 64 ? 5 : 2,
              SUM_BLOCK_CLASSES = VECTOR_BYTES == 64 ? 12 : 5;

template <int M>
INLINE void add_logit_block(const IntegerMatmulArguments &args, Index row, Index k,
                            Prefetcher &prefetcher) {
    const int16_t *x[4], *w[M];
    Int32Vector sums[M][4];
    UNROLL for (int j = 0; j < 4; j++) x[j] = args.rows[row + j] + args.first_column;
    UNROLL for (int i = 0; i < M; i++) {
        w[i] = args.operand + (k + i) * LOGIT_OPERAND_STRIDE;
        UNROLL for (int j = 0; j < 4; j++) sums[i][j] = Int32Vector{};
    }
    for (Index offset = 0; offset < args.n_columns; offset += INT16_LANES) {
        Int16Vector coefficients[M];
        UNROLL for (int i = 0; i < M; i++)
            coefficients[i] = keep_in_register(read_vector<int16_t>(w[i] + offset));
        UNROLL for (int j = 0; j < 4; j++) {
            const Int16Vector entries = keep_in_register(read_vector<int16_t>(x[j] + offset));
            UNROLL for (int i = 0; i < M; i++)
                multiply_add_pairs(sums[i][j], coefficients[i], entries);
        }
        prefetcher.step();
    }
    UNROLL for (int i = 0; i < M; i++) {
        Vector<float> partial_sums[4];
        UNROLL for (int j = 0; j < 4; j++) partial_sums[j] = to_floats(sums[i][j]);
        float *out = args.out + (k + i) * args.out_stride + row;
        write_vector(out, read_vector<float, 4>(out) +
                              args.operand_scales[k + i] * sum_each_vector<float>(partial_sums));
    }
}

void add_logits(const IntegerMatmulArguments *arguments) {
    const IntegerMatmulArguments args = *arguments;
    const Index n_blocks =
        (args.n_outputs + LOGIT_BLOCK_CLASSES - 1) / LOGIT_BLOCK_CLASSES * ((args.n_rows + 3) / 4);
    Prefetcher prefetcher(args.prefetch_range,
                          n_blocks * ((args.n_columns + INT16_LANES - 1) / INT16_LANES),
                          args.operand);
    for (Index row = 0; row < args.n_rows; row += 4)
        for (Index k = 0, m; k < args.n_outputs; k += m) {
            m = get_next_block_size<LOGIT_BLOCK_CLASSES>(args.n_outputs - k);
            dispatch_constant<LOGIT_BLOCK_CLASSES>(m, [&](auto M) __attribute__((always_inline)) {
                add_logit_block<decltype(M)::value>(args, row, k, prefetcher);
            });
        }
}

template <int M>
INLINE void add_sum_block(const IntegerMatmulArguments &args, Index column, Index k,
                          Prefetcher &prefetcher) {
    constexpr auto int16_indices = std::make_integer_sequence<int, INT16_LANES>{};
    constexpr auto float_indices = std::make_integer_sequence<int, FLOAT_LANES>{};
    const int16_t *residuals = args.operand + k * SUM_OPERAND_STRIDE;
    Int32Vector sums[M][2];
    UNROLL for (int i = 0; i < M; i++) {
        sums[i][1] = Int32Vector{};
        sums[i][0] = Int32Vector{};
    }
    for (Index row = 0; row < args.n_rows; row += 2) {
        const Int16Vector a = read_vector<int16_t>(args.rows[row] + column),
                          b = read_vector<int16_t>(args.rows[row + 1] + column);
        const Int16Vector low = interleave_lanes<0>(a, b, int16_indices),
                          high = interleave_lanes<1>(a, b, int16_indices);
        UNROLL for (int i = 0; i < M; i++) {
            const Int16Vector pair = (Int16Vector)splat(
                read_vector<int32_t, 1>(residuals + i * SUM_OPERAND_STRIDE + row)[0]);
            multiply_add_pairs(sums[i][0], low, pair);
            multiply_add_pairs(sums[i][1], high, pair);
        }
        prefetcher.step();
    }
    UNROLL for (int i = 0; i < M; i++) {
        const Vector<float> low = to_floats(sums[i][0]), high = to_floats(sums[i][1]);
        float *out = args.out + (k + i) * args.out_stride + column;
        write_vector(out, read_vector<float>(out) + args.operand_scales[k + i] *
                                                        merge_blocks<0>(low, high, float_indices));
        write_vector(out + FLOAT_LANES,
                     read_vector<float>(out + FLOAT_LANES) +
                         args.operand_scales[k + i] * merge_blocks<1>(low, high, float_indices));
    }
}

void add_sums(const IntegerMatmulArguments *arguments) {
    const IntegerMatmulArguments args = *arguments;
    const Index n_blocks = (args.n_outputs + SUM_BLOCK_CLASSES - 1) / SUM_BLOCK_CLASSES *
                           ((args.n_columns + INT16_LANES - 1) / INT16_LANES);
    Prefetcher prefetcher(args.prefetch_range, n_blocks * ((args.n_rows + 1) / 2), args.operand);
    for (Index column = args.first_column; column < args.first_column + args.n_columns;
         column += INT16_LANES)
        for (Index k = 0, m; k < args.n_outputs; k += m) {
            m = get_next_block_size<SUM_BLOCK_CLASSES>(args.n_outputs - k);
            dispatch_constant<SUM_BLOCK_CLASSES>(m, [&](auto M) __attribute__((always_inline)) {
                add_sum_block<decltype(M)::value>(args, column, k, prefetcher);
            });
        }
}

}  // namespace
