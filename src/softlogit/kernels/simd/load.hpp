// Copies of tiles between the caller's arrays and padded buffers.
#pragma once
#include "convert.hpp"

namespace {

// One axis of a window, with `count` indices from `first`. If `subset` is not NULL, it maps them to
// indices of the matrix.
struct Axis {
    Index first, count, stride;
    const int64_t *subset;
    Index get_byte_offset(Index i) const {
        return (subset ? subset[first + i] : first + i) * stride;
    }
};

// Copy N elements from index `start_index` of `axis` one at a time, with zeros past its end.
template <class S, int N>
__attribute__((noinline)) void read_scalars(const char *slice, const Axis &axis, Index start_index,
                                            S *out) {
    for (int i = 0; i < N; i++) {
        out[i] = S{};
        if (start_index + i < axis.count)
            memcpy(out + i, slice + axis.get_byte_offset(start_index + i), sizeof(S));
    }
}

// Copy the elements that `read_scalars` would from each of N slices, to one row of `out` each.
template <class S, int N>
__attribute__((noinline)) void read_scalar_block(const char *const *slices, const Axis &axis,
                                                 Index start_index, S (*out)[N]) {
    const int count = minimum<Index>(N, axis.count - start_index);
    if (count < N) memset((void *)out, 0, N * sizeof *out);
    for (int i = 0; i < count; i++) {
        const Index offset = axis.get_byte_offset(start_index + i);
        UNROLL for (int j = 0; j < N; j++) memcpy(&out[j][i], slices[j] + offset, sizeof(S));
    }
}

// Reads a vector of (x - center) * scale. It computes in a type that represents the storage type S,
// and then rounds to T.
template <class T, class S>
struct Standardizer {
    using ComputeType = std::conditional_t<sizeof(S) <= 2 || std::is_same_v<S, float>, T, double>;
    static constexpr int L = LANES<ComputeType>, N_SUBVECTORS = LANES<T> / L;
    Vector<ComputeType> center[N_SUBVECTORS], scale[N_SUBVECTORS];

    INLINE void set_uniform(ComputeType uniform_center, ComputeType uniform_scale) {
        UNROLL for (int i = 0; i < N_SUBVECTORS; i++) {
            scale[i] = splat(uniform_scale);
            center[i] = splat(uniform_center * uniform_scale);
        }
    }
    INLINE void set_per_lane(const double *centers, const double *scales) {
        UNROLL for (int i = 0; i < N_SUBVECTORS; i++) {
            scale[i] = read_vector_as<ComputeType, double>(scales + i * L);
            center[i] = read_vector_as<ComputeType, double>(centers + i * L) * scale[i];
        }
    }
    // If the scales are powers of two, only the subtraction has a rounding error.
    INLINE Vector<T, L> read_subvector(const char *source, int i) const {
        return convert_vector<T, ComputeType, L>(
            read_vector_as<ComputeType, S>(source + i * L * sizeof(S)) * scale[i] - center[i]);
    }
    INLINE Vector<T> operator()(const char *source) const {
        if constexpr (N_SUBVECTORS == 1)
            return read_subvector(source, 0);
        else
            return concatenate_vectors<T, L>(read_subvector(source, 0), read_subvector(source, 1));
    }
};

// Write the first `n_rows` vectors of `block`, with zeros in the lanes from `n_columns` on.
template <class T>
INLINE void write_block(const Vector<T> *block, T *destination, Index stride, Index n_rows,
                        Index n_columns) {
    constexpr int L = LANES<T>;
    if (n_rows >= L && n_columns >= L) {
        UNROLL for (int j = 0; j < L; j++) write_vector(destination + j * stride, block[j]);
    } else {
        const Mask<T> valid_lanes = make_prefix_mask<T>(n_columns);
        UNROLL for (int j = 0; j < L; j++)
            if (j < n_rows)
                write_vector(destination + j * stride, valid_lanes ? block[j] : Vector<T>{});
    }
}

// Load a window in square blocks. A slice is a row or column of x along the `inner` axis. The rows
// of `same_order` run along `inner`, and those of `transposed` along `outer`.
template <class T, class S, bool InnerIsColumns>
void load_blocks(const StridedMatrix &x, const Axis outer, const Axis inner, Buffer same_order,
                 Buffer transposed, PrefetchRange prefetch_range) {
    constexpr int L = LANES<T>;
    const double *centers = x.center, *scales = x.scale;
    const bool is_contiguous = inner.stride == sizeof(S) && !inner.subset;
    const Index padded_bytes = (inner.first + (inner.count + L - 1) / L * L) * sizeof(S);

    Prefetcher prefetcher(prefetch_range, outer.count * ((inner.count + L - 1) / L), x.data);

    // Processing L slices at a time limits the number of concurrent memory streams.
    for (Index outer_index = 0; outer_index < outer.count; outer_index += L) {
        const int n_slices = minimum<Index>(L, outer.count - outer_index);
        const char *slices[L], *next_slices[L];
        bool can_read_vectors = is_contiguous;
        for (int j = 0; j < L; j++) {
            slices[j] = x.data + outer.get_byte_offset(outer_index + minimum(j, n_slices - 1));
            next_slices[j] =
                outer.subset
                    ? x.data + outer.get_byte_offset(minimum(outer_index + L + j, outer.count - 1))
                    : nullptr;
            can_read_vectors &= slices[j] + padded_bytes <= x.end;
        }
        for (Index i = 0; i < inner.count; i += L) {
            Standardizer<T, S> standardizer;
            standardizer.set_uniform(0, 1);
            if (InnerIsColumns && centers)
                standardizer.set_per_lane(centers + inner.first + i, scales + inner.first + i);
            Vector<T> block[L];
            auto read_slice = [&](int j, const char *source) __attribute__((always_inline)) {
                if (!InnerIsColumns && centers) {
                    const Index column = outer.first + outer_index + minimum(j, n_slices - 1);
                    standardizer.set_uniform(centers[column], scales[column]);
                }
                block[j] = standardizer(source);
            };
            if (can_read_vectors) {
                const Index start = (inner.first + i) * sizeof(S);
                UNROLL for (int j = 0; j < L; j++) {
                    read_slice(j, slices[j] + start);
                    // The hardware prefetcher cannot follow many columns, or a subset of the rows.
                    if (InnerIsColumns && outer.subset)
                        __builtin_prefetch(next_slices[j] + start, 0, 2);
                    else if (InnerIsColumns)
                        prefetcher.step();
                    else
                        for (Index offset = 0; offset < Index(L * sizeof(S));
                             offset += CACHE_LINE_BYTES)
                            __builtin_prefetch(slices[j] + start + inner.count * sizeof(S) + offset,
                                               0, 2);
                }
            } else {
                S scalars[L][L];
                read_scalar_block<S, L>(slices, inner, i, scalars);
                if (InnerIsColumns && outer.subset)
                    for (int j = 0; j < L; j++)
                        __builtin_prefetch(next_slices[j] + inner.get_byte_offset(i), 0, 2);
                UNROLL for (int j = 0; j < L; j++) read_slice(j, (const char *)scalars[j]);
            }

            if (same_order.data)
                write_block<T>(block, (T *)same_order.data + outer_index * same_order.stride + i,
                               same_order.stride, n_slices, inner.count - i);
            if (transposed.data) {
                transpose<T>(block);
                write_block<T>(block, (T *)transposed.data + i * transposed.stride + outer_index,
                               transposed.stride, inner.count - i, n_slices);
            }
        }
    }
}

// Load long contiguous rows one at a time. If `prefetch_range` is empty, prefetch a later row.
template <class T, class S>
void load_rows(const StridedMatrix &x, const Axis rows, const Axis columns, Buffer out,
               PrefetchRange prefetch_range) {
    constexpr int L = LANES<T>, MAX_CHUNK_VECTORS = 1024 / L, PREFETCH_DISTANCE_ROWS = 4;
    constexpr int VECTORS_PER_PREFETCH =
        L * sizeof(S) < CACHE_LINE_BYTES ? (L * sizeof(S) == 32 ? 2 : 4) : 1;
    const Index n_vectors = (columns.count + L - 1) / L;
    Standardizer<T, S> standardizers[MAX_CHUNK_VECTORS], identity;
    identity.set_uniform(0, 1);
    for (Index first_vector = 0; first_vector < n_vectors; first_vector += MAX_CHUNK_VECTORS) {
        const Index first = columns.first + first_vector * L,
                    count = minimum<Index>(n_vectors - first_vector, MAX_CHUNK_VECTORS);
        for (Index i = 0; x.center && i < count; i++)
            standardizers[i].set_per_lane(x.center + first + i * L, x.scale + first + i * L);
        Prefetcher prefetcher(prefetch_range, rows.count * ((count - 1) / VECTORS_PER_PREFETCH + 1),
                              x.data);
        auto copy_rows = [&](auto get_standardizer) __attribute__((always_inline)) {
            for (Index row = 0; row < rows.count; row++) {
                const char *start = x.data + first * sizeof(S),
                           *source = start + rows.get_byte_offset(row);
                T *destination = (T *)out.data + row * out.stride + first_vector * L;
                if (!prefetch_range.bytes) {
                    prefetcher.address = start + rows.get_byte_offset(minimum(
                                                     row + PREFETCH_DISTANCE_ROWS, rows.count - 1));
                    prefetcher.step_bytes =
                        minimum<Index>(VECTORS_PER_PREFETCH * L * sizeof(S), CACHE_LINE_BYTES);
                }
                auto copy_vector = [&](Index i) __attribute__((always_inline)) {
                    write_vector(destination + i * L,
                                 get_standardizer(i)(source + i * L * sizeof(S)));
                };
                Index i = 0;
                for (; i + VECTORS_PER_PREFETCH < count; i += VECTORS_PER_PREFETCH) {
                    copy_vector(i);
                    if (VECTORS_PER_PREFETCH > 1) copy_vector(i + 1);
                    if (VECTORS_PER_PREFETCH > 2) {
                        copy_vector(i + 2);
                        copy_vector(i + 3);
                    }
                    prefetcher.step();
                }
                for (; i + 1 < count; i++) copy_vector(i);
                prefetcher.step();

                const char *tail = source + i * L * sizeof(S);
                S scalars[L];
                if (tail + sizeof scalars > x.end) {
                    read_scalars<S, L>(x.data + rows.get_byte_offset(row), columns,
                                       (first_vector + i) * L, scalars);
                    tail = (const char *)scalars;
                }
                const Mask<T> valid_lanes =
                    make_prefix_mask<T>(columns.count - (first_vector + i) * L);
                write_vector(destination + i * L, (Mask<T>)get_standardizer(i)(tail) & valid_lanes);
            }
        };
        if (x.center)
            copy_rows([&](Index i) -> const auto & { return standardizers[i]; });
        else
            copy_rows([&](Index) -> const auto & { return identity; });
    }
}

// Load a contiguous column, and prefetch its next `count` rows.
template <class T, class S>
INLINE void load_column(const char *source, Index count, double center, double scale, T *buffer) {
    constexpr int L = LANES<T>;
    Standardizer<T, S> standardizer;
    standardizer.set_uniform(center, scale);
    Index i = 0;
    for (; i + L <= count; i += L) {
        write_vector(buffer + i, standardizer(source + i * sizeof(S)));
        __builtin_prefetch(source + (count + i) * sizeof(S), 0, 2);
    }
    if (i == count) return;
    S tail[L];
    read_scalars<S, L>(source, {0, count, sizeof(S), nullptr}, i, tail);
    write_vector(buffer + i,
                 make_prefix_mask<T>(count - i) ? standardizer((const char *)tail) : Vector<T>{});
}

// Convert `count` contiguous values, and write zeros up to the end of the last vector.
template <class T, class S>
void load_packed(const char *source, Index count, T *buffer, PrefetchRange prefetch_range) {
    // A step reads one cache line, or one vector if that is longer.
    constexpr int L = LANES<T>, LINE_VALUES = CACHE_LINE_BYTES / sizeof(S);
    constexpr int STEP = LINE_VALUES > L ? LINE_VALUES : L;
    Prefetcher prefetcher(prefetch_range, count / STEP + 1, source);
    Index i = 0;
    for (; i + STEP <= count; i += STEP) {
        UNROLL for (int j = 0; j < STEP; j += L)
            write_vector(buffer + i + j, read_vector_as<T, S>(source + (i + j) * sizeof(S)));
        prefetcher.step();
    }
    load_column<T, S>(source + i * sizeof(S), count - i, 0, 1, buffer + i);
}

template <class T, class S>
void load_as(const StridedMatrix &x, Window window, Buffer by_row, Buffer by_column,
             PrefetchRange prefetch_range) {
    const Axis rows = {window.first_row, window.n_rows, x.row_stride, x.rows};
    const Axis columns = {window.first_column, window.n_columns, x.column_stride, x.columns};
    const bool has_long_rows =
        x.column_stride == sizeof(S) && !x.columns && window.n_columns > 2 * LANES<T>;
    const bool is_packed = !x.center && !x.rows && !x.columns && x.column_stride == sizeof(S) &&
                           x.row_stride == window.n_columns * x.column_stride &&
                           by_row.stride == window.n_columns;
    if (is_packed && !by_column.data) {
        load_packed<T, S>(x.data + rows.get_byte_offset(0) + columns.get_byte_offset(0),
                          rows.count * columns.count, (T *)by_row.data, prefetch_range);
    } else if (has_long_rows && !by_column.data) {
        load_rows<T, S>(x, rows, columns, by_row, prefetch_range);
    } else if (x.row_stride != sizeof(S)) {
        load_blocks<T, S, true>(x, rows, columns, by_row, by_column, prefetch_range);
    } else if (by_row.data || x.rows) {
        load_blocks<T, S, false>(x, columns, rows, by_column, by_row, prefetch_range);
    } else {
        for (Index j = 0, column = columns.first; j < columns.count; j++, column++)
            load_column<T, S>(x.data + columns.get_byte_offset(j) + rows.get_byte_offset(0),
                              rows.count, x.center ? x.center[column] : 0,
                              x.center ? x.scale[column] : 1,
                              (T *)by_column.data + j * by_column.stride);
    }
}

template <class T>
void load(const StridedMatrix *x, Window window, Buffer by_row, Buffer by_column,
          PrefetchRange prefetch_range) {
    // The order matches the enum Storage.
    static constexpr decltype(&load_as<T, T>) loaders[] = {
        load_as<T, double>,   load_as<T, float>,    load_as<T, int64_t>, load_as<T, int32_t>,
        load_as<T, int16_t>,  load_as<T, uint16_t>, load_as<T, int8_t>,  load_as<T, uint8_t>,
        load_as<T, BoolByte>, load_as<T, Float16>,  load_as<T, BFloat16>};
    loaders[x->storage](*x, window, by_row, by_column, prefetch_range);
}

template <class T>
void store(const void *tile, Index stride, Index n_rows, Index n_columns, void *out) {
    constexpr int L = LANES<T>;
    // A vector may overwrite the start of the next row, so the last columns are written first.
    for (Index k = (n_columns - 1) / L * L; k >= 0; k -= L) {
        const Index count = minimum<Index>(L, n_columns - k);
        for (Index n = 0; n < n_rows; n += L) {
            Vector<T> block[L];
            UNROLL for (int j = 0; j < L; j++)
                block[j] = j < count ? read_vector<T>((const T *)tile + (k + j) * stride + n)
                                     : Vector<T>{};
            transpose<T>(block);
            for (int j = 0; j < L && n + j < n_rows; j++) {
                const Index out_offset = (n + j) * n_columns + k;
                if (out_offset + L <= n_rows * n_columns)
                    write_vector((T *)out + out_offset, block[j]);
                else
                    memcpy((T *)out + out_offset, block + j, count * sizeof(T));
            }
        }
    }
}

template <class T>
void update_max_abs(Index m, Index n, const void *a, Index a_row_stride, void *out) {
    // Nonnegative floats have the order of their bit patterns, in which NaN is the maximum.
    const Mask<T> magnitude_mask = ~(Mask<T>)splat<T>(-0.0);
    for (Index j = 0; j < n; j += LANES<T>) {
        Mask<T> max_abs = read_vector<Bits<T>>((T *)out + j);
        for (Index i = 0; i < m; i++)
            max_abs = maximum(max_abs, read_vector<Bits<T>>((const T *)a + i * a_row_stride + j) &
                                           magnitude_mask);
        write_vector((T *)out + j, max_abs);
    }
}

}  // namespace
