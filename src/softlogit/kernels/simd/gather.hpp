// Products of a CSR matrix, or of its transpose, and a dense matrix.
#pragma once
#include "convert.hpp"

namespace {

constexpr int MAX_GATHER_VECTORS = 5;
// The number of entries that are summed in T before the partial sum is added to a float64 total.
constexpr Index MAX_PARTIAL_SUM_ENTRIES = 512;

// Compute columns [column, column + count) of the product. They are accumulated in N - 1 full
// vectors and one vector of TailLanes lanes.
template <class T, int N, int TailLanes>
__attribute__((noinline)) void gather_columns(const CompressedMatrix &x, Index first, Index last,
                                              bool squared, const T *dense, Index n_columns,
                                              Index column, Index count, T *out) {
    constexpr int L = LANES<T>, TAIL_OFFSET = (N - 1) * L;
    constexpr int N_ACCUMULATORS = N <= 3 ? 2 : 1;
    const int32_t *indices = x.indices;
    const T *values = (const T *)x.values;
    dense += column;

    auto sum_entries = [&](Index entry, Index end, T *destination) __attribute__((always_inline)) {
        Vector<T> sums[N_ACCUMULATORS][N];
        Vector<T, TailLanes> tail_sums[N_ACCUMULATORS];
        UNROLL for (int s = 0; s < N_ACCUMULATORS; s++) {
            UNROLL for (int j = 0; j < N; j++) sums[s][j] = Vector<T>{};
            tail_sums[s] = Vector<T, TailLanes>{};
        }
        auto accumulate_entry = [&](int accumulator) __attribute__((always_inline)) {
            const T *row = dense + indices[entry] * n_columns;
            const T value = squared ? values[entry] * values[entry] : values[entry];
            UNROLL for (int j = 0; j < N - 1; j++)
                sums[accumulator][j] += value * read_vector<T>(row + j * L);
            tail_sums[accumulator] += value * read_vector<T, TailLanes>(row + TAIL_OFFSET);
            entry++;
        };
        while (entry + 2 <= end) {
            accumulate_entry(0);
            accumulate_entry(N_ACCUMULATORS - 1);
        }
        if (entry < end) accumulate_entry(0);
        UNROLL for (int j = 0; j < N - 1; j++)
            write_vector(destination + j * L, N_ACCUMULATORS == 1
                                                  ? sums[0][j]
                                                  : sums[0][j] + sums[N_ACCUMULATORS - 1][j]);
        write_vector(destination + TAIL_OFFSET, N_ACCUMULATORS == 1
                                                    ? tail_sums[0]
                                                    : tail_sums[0] + tail_sums[N_ACCUMULATORS - 1]);
    };

    for (Index outer_index = first; outer_index < last; outer_index++) {
        const Index begin = x.starts[outer_index], end = x.starts[outer_index + 1];
        const Index out_offset = (outer_index - first) * n_columns + column;
        if (end - begin <= MAX_PARTIAL_SUM_ENTRIES &&
            out_offset + TAIL_OFFSET + TailLanes <= (last - first) * n_columns) {
            sum_entries(begin, end, out + out_offset);
            continue;
        }
        T partial_sum[TAIL_OFFSET + TailLanes];
        double sums[TAIL_OFFSET + TailLanes] = {};
        for (Index i = begin; i < end; i += MAX_PARTIAL_SUM_ENTRIES) {
            sum_entries(i, minimum(end, i + MAX_PARTIAL_SUM_ENTRIES), partial_sum);
            for (int k = 0; k < TAIL_OFFSET + TailLanes; k++) sums[k] += partial_sum[k];
        }
        for (Index k = 0; k < count; k++) out[out_offset + k] = sums[k];
    }
}

template <class T, int... I>
INLINE auto gather_vector(const T *dense, const int32_t *indices,
                          std::integer_sequence<int, I...>) {
    return Vector<T, sizeof...(I)>{dense[indices[I]]...};
}

// Compute the product with one dense column. The lanes hold the entries of a sparse row, and those
// lanes of its last vector that belong to the next row are masked out.
template <class T, bool Squared>
void gather_column(const CompressedMatrix &x, Index first, Index last, const T *dense, T *out) {
    constexpr int L = LANES<T> < 8 ? LANES<T> : 8;
    const int32_t *indices = x.indices;
    const T *values = (const T *)x.values;
    constexpr auto lanes = std::make_integer_sequence<int, L>{};
    const Index last_vector_start = x.starts[last] - L;
    for (Index outer_index = first; outer_index < last; outer_index++) {
        const Index end = x.starts[outer_index + 1];
        Index entry = x.starts[outer_index];
        double sum = 0;
        while (entry < end && entry <= last_vector_start) {
            Vector<T, L> partial_sum = {};
            auto n_remaining = splat<Bits<T>, L>(minimum(end - entry, MAX_PARTIAL_SUM_ENTRIES));
            for (const Index stop =
                     minimum(minimum(end, entry + MAX_PARTIAL_SUM_ENTRIES), last_vector_start + 1);
                 entry < stop; entry += L) {
                Vector<T, L> terms = read_vector<T, L>(values + entry);
                if (Squared) terms *= terms;
                terms *= gather_vector(dense, indices + entry, lanes);
                partial_sum += (Vector<T, L>)((decltype(n_remaining))terms &
                                              (make_lane_indices<T>(lanes) < n_remaining));
                n_remaining -= L;
            }
            sum += sum_lanes<T, L>(partial_sum);
        }
        for (; entry < end; entry++)
            sum += values[entry] * (Squared ? values[entry] : 1) * dense[indices[entry]];
        out[outer_index - first] = sum;
    }
}

// Call `function` with the smallest vector width that holds `count` lanes.
template <int Lanes, class F>
INLINE void dispatch_vector_width(Index count, F function) {
    if (count > Lanes / 2)
        function(std::integral_constant<int, Lanes>{});
    else if constexpr (Lanes > 1)
        dispatch_vector_width<Lanes / 2>(count, function);
}

template <class T>
void gather(const CompressedMatrix *x, Index first, Index last, int squared, const void *dense,
            Index n_columns, void *out) {
    constexpr int L = LANES<T>, BLOCK_COLUMNS = MAX_GATHER_VECTORS * L;
    if (n_columns == 1 && squared)
        return gather_column<T, true>(*x, first, last, (const T *)dense, (T *)out);
    if (n_columns == 1) return gather_column<T, false>(*x, first, last, (const T *)dense, (T *)out);
    // The tail vector may overwrite the start of the next row, so the last columns are written
    // first.
    for (Index column = (n_columns - 1) / BLOCK_COLUMNS * BLOCK_COLUMNS; column >= 0;
         column -= BLOCK_COLUMNS) {
        const Index count = minimum<Index>(BLOCK_COLUMNS, n_columns - column),
                    n_vectors = (count + L - 1) / L;
        dispatch_constant<MAX_GATHER_VECTORS>(n_vectors, [&](auto N) {
            dispatch_vector_width<L>(count - (n_vectors - 1) * L, [&](auto TailLanes) {
                gather_columns<T, decltype(N)::value, decltype(TailLanes)::value>(
                    *x, first, last, squared, (const T *)dense, n_columns, column, count, (T *)out);
            });
        });
    }
}

template <class T, bool Squared>
void scatter_column(const CompressedMatrix &x, Index first, Index last, const T *dense,
                    double *sums) {
    const int32_t *indices = x.indices;
    const T *values = (const T *)x.values;
    for (Index outer_index = first; outer_index < last; outer_index++) {
        const double factor = dense[outer_index - first];
        auto scatter_entry = [&](Index entry) __attribute__((always_inline)) {
            const double value = values[entry];
            sums[indices[entry]] += (Squared ? value * value : value) * factor;
        };
        const Index end = x.starts[outer_index + 1];
        Index entry = x.starts[outer_index];
        for (; entry + 4 <= end; entry += 4) {
            scatter_entry(entry);
            scatter_entry(entry + 1);
            scatter_entry(entry + 2);
            scatter_entry(entry + 3);
        }
        for (; entry < end; entry++) scatter_entry(entry);
    }
}

template <class T>
void scatter(const CompressedMatrix *x, Index first, Index last, int squared, const void *dense,
             Index n_columns, double *sums, Index stride) {
    const int32_t *indices = x->indices;
    const T *values = (const T *)x->values;
    if (n_columns == 1 && squared)
        return scatter_column<T, true>(*x, first, last, (const T *)dense, sums);
    if (n_columns == 1) return scatter_column<T, false>(*x, first, last, (const T *)dense, sums);
    dispatch_vector_width<LANES<double>>(n_columns, [&](auto lanes) {
        constexpr int L = decltype(lanes)::value;
        for (Index outer_index = first; outer_index < last; outer_index++) {
            const Index begin = x->starts[outer_index], end = x->starts[outer_index + 1];
            for (Index k = 0; k < n_columns; k += L) {
                const Vector<double, L> row = read_vector_as<double, T, L>(
                    (const T *)dense + (outer_index - first) * n_columns + k);
                for (Index entry = begin; entry < end; entry++) {
                    const double value = values[entry];
                    double *destination = sums + indices[entry] * stride + k;
                    write_vector(destination, read_vector<double, L>(destination) +
                                                  (squared ? value * value : value) * row);
                }
            }
        }
    });
}

}  // namespace
