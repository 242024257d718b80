// Vector operations on C-contiguous matrices, with separate scalars for each column.
//
// A matrix is read as a flat array in periods of whole rows, so that narrow rows fill the vectors.
#pragma once
#include "convert.hpp"

namespace {

// Call `function(start, offset, n_vectors, lanes)` on consecutive ranges that cover the entries
// [0, count). A range starts `offset` entries into its period, and does not cross into the next.
template <class T, class F>
INLINE void iterate_period_ranges(Index count, Index period, F function) {
    constexpr int L = LANES<T>;
    using std::integral_constant;
    for (Index start = 0; start < count; start += period) {
        const Index length = minimum(period, count - start);
        Index j = 0;
        for (; j + 4 * L <= length; j += 4 * L)
            function(start + j, j, integral_constant<int, 4>{}, integral_constant<int, L>{});
        for (; j + L <= length; j += L)
            function(start + j, j, integral_constant<int, 1>{}, integral_constant<int, L>{});
        for (; j < length; j++)
            function(start + j, j, integral_constant<int, 1>{}, integral_constant<int, 1>{});
    }
}

template <class T>
void combine_columns(const ColumnOperands *operands) {
    const ColumnOperands args = *operands;
    iterate_period_ranges<T>(
        args.count, args.period,
        [&](Index start, Index offset, auto n_vectors, auto lanes) __attribute__((always_inline)) {
            constexpr int N = decltype(n_vectors)::value, L = decltype(lanes)::value;
            Vector<T, L> sums[N];
            UNROLL for (int j = 0; j < N; j++) sums[j] = Vector<T, L>{};
            for (Index i = 0; i < args.n_terms; i++) {
                const T *term = (const T *)args.terms[i] + args.first + start;
                const T *scalars = (const T *)args.scalars + i * args.period + offset;
                UNROLL for (int j = 0; j < N; j++)
                    sums[j] += read_vector<T, L>(scalars + j * L) * read_vector<T, L>(term + j * L);
            }
            UNROLL for (int j = 0; j < N; j++)
                write_vector((T *)args.vector + args.first + start + j * L, sums[j]);
        });
}

template <class T>
void dot_columns(const ColumnOperands *operands) {
    const ColumnOperands args = *operands;
    iterate_period_ranges<T>(
        args.count, args.period,
        [&](Index start, Index offset, auto n_vectors, auto lanes) __attribute__((always_inline)) {
            constexpr int N = decltype(n_vectors)::value, L = decltype(lanes)::value;
            Vector<T, L> factors[N];
            UNROLL for (int j = 0; j < N; j++)
                factors[j] = read_vector<T, L>((const T *)args.vector + args.first + start + j * L);
            for (Index i = 0; i < args.n_terms; i++) {
                const T *term = (const T *)args.terms[i] + args.first + start;
                T *sums = (T *)args.scalars + i * args.period + offset;
                UNROLL for (int j = 0; j < N; j++)
                    write_vector(sums + j * L, read_vector<T, L>(sums + j * L) +
                                                   factors[j] * read_vector<T, L>(term + j * L));
            }
        });
}

}  // namespace
