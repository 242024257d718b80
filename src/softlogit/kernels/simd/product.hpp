// Register-blocked matrix products of tiles.
#pragma once
#include "convert.hpp"

namespace {

// A block of sums, a row of b and one element of a must fit in the 32 or 16 vector registers.
constexpr int BLOCK_ROWS = 6, BLOCK_VECTORS = VECTOR_BYTES == 64 ? 4 : 2;
// The number of cache lines that each step prefetches: half of those it reads, and at least one.
constexpr int PREFETCHES_PER_STEP = VECTOR_BYTES == 64 ? 2 : 1;

template <class T, int M, int N>
void multiply_block(const MatmulArguments &args, Index row, Index column, Prefetcher prefetcher) {
    constexpr int L = LANES<T>;
    // A small block is limited by the latency of its additions, so it has two sets of accumulators.
    constexpr int N_ACCUMULATORS = M * N <= 6 ? 2 : 1;
    const Index a_row_stride = args.a_row_stride, a_depth_stride = args.a_depth_stride,
                b_row_stride = args.b_row_stride;
    const T *a = (const T *)args.a + row * a_row_stride, *b = (const T *)args.b + column;
    Vector<T> sums[N_ACCUMULATORS][M][N];
    UNROLL for (int s = 0; s < N_ACCUMULATORS; s++)
        UNROLL for (int i = 0; i < M; i++)
            UNROLL for (int j = 0; j < N; j++) sums[s][i][j] = Vector<T>{};

    auto accumulate_products = [&](int accumulator) __attribute__((always_inline)) {
        Vector<T> b_row[N];
        UNROLL for (int j = 0; j < N; j++) b_row[j] = read_vector<T>(b + j * L);
        UNROLL for (int i = 0; i < M; i++)
            UNROLL for (int j = 0; j < N; j++)
                sums[accumulator][i][j] += a[i * a_row_stride] * b_row[j];
        prefetcher.step();
        if (PREFETCHES_PER_STEP > 1) prefetcher.step();
        a += a_depth_stride;
        b += b_row_stride;
    };
    Index n_remaining = args.depth;
    for (; n_remaining >= 2; n_remaining -= 2) {
        accumulate_products(0);
        accumulate_products(N_ACCUMULATORS - 1);
    }
    if (n_remaining) accumulate_products(0);

    const UpdateMode update = args.update;
    const Index c_row_stride = args.c_row_stride;
    void *c = args.c;
    UNROLL for (int i = 0; i < M; i++)
        UNROLL for (int j = 0; j < N; j++) {
            const Vector<T> sum = N_ACCUMULATORS == 1
                                      ? sums[0][i][j]
                                      : sums[0][i][j] + sums[N_ACCUMULATORS - 1][i][j];
            const Index c_offset = (row + i) * c_row_stride + column + j * L;
            if (update == ADD_TO_DOUBLE)
                add_to_doubles<T, L>((double *)c + c_offset, sum);
            else
                write_vector((T *)c + c_offset,
                             update == ADD ? read_vector<T>((T *)c + c_offset) + sum : sum);
        }
}

// Return the size of the next block, when `n_remaining` items are split evenly into blocks of at
// most MaxSize.
template <int MaxSize>
INLINE int get_next_block_size(Index n_remaining) {
    return n_remaining > 2 * MaxSize ? MaxSize
           : n_remaining > MaxSize   ? (n_remaining + 1) / 2
                                     : n_remaining;
}

template <class T>
void matmul(const MatmulArguments *args) {
    constexpr int L = LANES<T>;
    const Index n_vectors = (args->n + L - 1) / L;
    const Index n_steps = (args->m + BLOCK_ROWS - 1) / BLOCK_ROWS *
                          ((n_vectors + BLOCK_VECTORS - 1) / BLOCK_VECTORS) * args->depth;
    Prefetcher prefetcher(args->prefetch_range, PREFETCHES_PER_STEP * n_steps, args->b);
    for (Index first_vector = 0, n; first_vector < n_vectors; first_vector += n) {
        n = get_next_block_size<BLOCK_VECTORS>(n_vectors - first_vector);
        for (Index row = 0, m; row < args->m; row += m) {
            m = get_next_block_size<BLOCK_ROWS>(args->m - row);
            dispatch_constant<BLOCK_ROWS>(m, [&](auto M) {
                dispatch_constant<BLOCK_VECTORS>(n, [&](auto N) {
                    multiply_block<T, decltype(M)::value, decltype(N)::value>(
                        *args, row, first_vector * L, prefetcher);
                });
            });
            prefetcher.address += PREFETCHES_PER_STEP * prefetcher.step_bytes * args->depth;
        }
    }
}

// If a has few rows, transposing b in memory costs as much as the arithmetic. A transposition in
// registers overlaps with the arithmetic.
constexpr int MAX_THIN_ROWS = VECTOR_BYTES == 64 ? 14 : 7;

template <class T, int M>
void multiply_thin(const MatmulArguments &args) {
    constexpr int L = LANES<T>, N_ACCUMULATORS = M <= 4 ? 2 : 1;
    const Index b_row_stride = args.b_row_stride, depth = args.depth, n = args.n,
                vectorized_depth = depth / L * L;
    Prefetcher prefetcher(args.prefetch_range, (n + L - 1) / L * ((depth + 1) / 2), args.b);
    for (Index column = 0; column < n; column += L) {
        const T *a = (const T *)args.a, *b = (const T *)args.b + column * b_row_stride;
        Vector<T> sums[N_ACCUMULATORS][M];
        UNROLL for (int s = 0; s < N_ACCUMULATORS; s++)
            UNROLL for (int i = 0; i < M; i++) sums[s][i] = Vector<T>{};
        auto accumulate_products = [&](Index count) __attribute__((always_inline)) {
            Vector<T> block[L];
            const T *b_row = b;
            UNROLL for (int j = 0; j < L; j++, b_row += b_row_stride)
                block[j] = read_vector<T>(b_row);
            transpose<T>(block);
            UNROLL for (int j = 0; j < L; j++) {
                if (j == count) break;
                UNROLL for (int i = 0; i < M; i++)
                    sums[j % N_ACCUMULATORS][i] += a[j * M + i] * block[j];
                if (j % 2 == 0) prefetcher.step();
            }
            a += L * M;
            b += L;
        };
        for (Index d = 0; d < vectorized_depth; d += L) accumulate_products(L);
        if (vectorized_depth < depth) accumulate_products(depth - vectorized_depth);
        UNROLL for (int i = 0; i < M; i++) {
            T *c = (T *)args.c + i * args.c_row_stride + column;
            const Vector<T> sum =
                N_ACCUMULATORS == 1 ? sums[0][i] : sums[0][i] + sums[N_ACCUMULATORS - 1][i];
            write_vector(c, args.update == ADD ? read_vector<T>(c) + sum : sum);
        }
    }
}

template <class T>
void matmul_thin(const MatmulArguments *args) {
    dispatch_constant<MAX_THIN_ROWS>(args->m,
                                     [&](auto M) { multiply_thin<T, decltype(M)::value>(*args); });
}

// If both a and b are contiguous along the depth, no transposition is needed. The lanes hold
// partial sums of one dot product, and are reduced at the end.
constexpr int DOT_ROWS = VECTOR_BYTES == 64 ? 5 : 3, DOT_COLUMNS = 4;

// Return, within each 128-bit block, the sums of adjacent lanes of a and then those of b.
template <class T, int... I>
INLINE Vector<T> add_adjacent_lanes(Vector<T> a, Vector<T> b, std::integer_sequence<int, I...>) {
    constexpr int L = LANES<T>, BLOCK_LANES = 16 / sizeof(T);
    return shuffle<T, (I % BLOCK_LANES / (BLOCK_LANES / 2) * L + I / BLOCK_LANES * BLOCK_LANES +
                       2 * I % BLOCK_LANES)...>(a, b) +
           shuffle<T, (I % BLOCK_LANES / (BLOCK_LANES / 2) * L + I / BLOCK_LANES * BLOCK_LANES +
                       2 * I % BLOCK_LANES + 1)...>(a, b);
}

// Return the horizontal sums of the 16 / sizeof(T) vectors at `v`.
template <class T>
INLINE Vector<T, 16 / sizeof(T)> sum_each_vector(const Vector<T> *v) {
    constexpr auto lanes = std::make_integer_sequence<int, LANES<T>>{};
    Vector<T> sums = add_adjacent_lanes<T>(v[0], v[1], lanes);
    if constexpr (sizeof(T) == 4)
        sums = add_adjacent_lanes<T>(sums, add_adjacent_lanes<T>(v[2], v[3], lanes), lanes);
    return sum_subvectors<T, 16 / sizeof(T)>(sums);
}

template <class T, int M>
INLINE void multiply_dot_block(const MatmulArguments &args, Index row, Index column,
                               Prefetcher &prefetcher) {
    constexpr int L = LANES<T>, N = DOT_COLUMNS, BLOCK_LANES = 16 / sizeof(T);
    const T *a[M], *b[N];
    UNROLL for (int i = 0; i < M; i++) a[i] = (const T *)args.a + (row + i) * args.a_row_stride;
    UNROLL for (int j = 0; j < N; j++)
        b[j] = (const T *)args.b + minimum(column + j, args.n - 1) * args.b_row_stride;
    Vector<T> sums[M][N];
    UNROLL for (int i = 0; i < M; i++)
        UNROLL for (int j = 0; j < N; j++) sums[i][j] = Vector<T>{};

    Index offset = 0;
    auto accumulate_products = [&](auto apply_mask) __attribute__((always_inline)) {
        Vector<T> a_vectors[M];
        UNROLL for (int i = 0; i < M; i++) a_vectors[i] = apply_mask(read_vector<T>(a[i] + offset));
        UNROLL for (int j = 0; j < N; j++) {
            const Vector<T> b_vector = apply_mask(keep_in_register(read_vector<T>(b[j] + offset)));
            UNROLL for (int i = 0; i < M; i++) sums[i][j] += a_vectors[i] * b_vector;
        }
        prefetcher.step();
        if (M == 1) prefetcher.step();
    };
    for (; offset + L <= args.depth; offset += L)
        accumulate_products([](Vector<T> v) { return v; });
    const Mask<T> valid_lanes = make_prefix_mask<T>(args.depth - offset);
    if (offset < args.depth)
        accumulate_products([&](Vector<T> v) { return (Vector<T>)((Mask<T>)v & valid_lanes); });

    UNROLL for (int j = 0; j < N; j += BLOCK_LANES)
        UNROLL for (int i = 0; i < M; i++) {
            const auto valid_columns = make_prefix_mask<T, BLOCK_LANES>(args.n - column - j);
            const Vector<T, BLOCK_LANES> sum =
                (Vector<T, BLOCK_LANES>)((decltype(valid_columns))sum_each_vector<T>(sums[i] + j) &
                                         valid_columns);
            const Index c_offset = (row + i) * args.c_row_stride + column + j;
            if (args.update == ADD_TO_DOUBLE)
                add_to_doubles<T, BLOCK_LANES>((double *)args.c + c_offset, sum);
            else
                write_vector((T *)args.c + c_offset,
                             args.update == ADD
                                 ? read_vector<T, BLOCK_LANES>((T *)args.c + c_offset) + sum
                                 : sum);
        }
}

template <class T>
void matmul_transposed(const MatmulArguments *arguments) {
    const MatmulArguments args = *arguments;
    const Index n_blocks =
        (args.m + DOT_ROWS - 1) / DOT_ROWS * ((args.n + DOT_COLUMNS - 1) / DOT_COLUMNS);
    Prefetcher prefetcher(args.prefetch_range,
                          n_blocks * ((args.depth + LANES<T> - 1) / LANES<T>)*(args.m == 1 ? 2 : 1),
                          args.b);
    for (Index column = 0; column < args.n; column += DOT_COLUMNS)
        for (Index row = 0, m; row < args.m; row += m) {
            m = get_next_block_size<DOT_ROWS>(args.m - row);
            dispatch_constant<DOT_ROWS>(m, [&](auto M) __attribute__((always_inline)) {
                multiply_dot_block<T, decltype(M)::value>(args, row, column, prefetcher);
            });
        }
}

template <class T>
void multiply(Index m, Index n, const void *a, Index a_row_stride, const void *b,
              Index b_row_stride, void *out) {
    for (Index i = 0; i < m; i++)
        for (Index j = 0; j < n; j += LANES<T>)
            write_vector((T *)out + i * a_row_stride + j,
                         read_vector<T>((const T *)a + i * a_row_stride + j) *
                             read_vector<T>((const T *)b + i * b_row_stride + j));
}

template <class T>
void axpy_rows(Index m, Index n, const double *factors, const void *a, void *out) {
    const T *source = (const T *)a;
    T *destination = (T *)out;
    for (Index i = 0; i < m; i++) {
        const T factor = T(factors[i]);
        for (Index j = 0; j < n; j += LANES<T>, source += LANES<T>, destination += LANES<T>)
            write_vector(destination,
                         read_vector<T>(destination) + factor * read_vector<T>(source));
    }
}

}  // namespace
