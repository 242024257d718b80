// The SIMD vector type and its basic operations, based on the vector extensions of GCC and Clang.
#pragma once
#include <cstring>
#include <type_traits>
#include <utility>

#include "primitives.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

using Index = ptrdiff_t;

constexpr int CACHE_LINE_BYTES = 64;

template <class T>
constexpr int LANES = VECTOR_BYTES / sizeof(T);

template <class T, int N>
struct VectorOf {
    typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = LANES<T>>
using Vector = typename VectorOf<T, N>::type;

// Bits<T> is the signed integer with the size of T. Mask<T> is the result of a vector comparison.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, int16_t,
                                std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>;
template <class T>
using Mask = Vector<Bits<T>>;

template <class T, int N = LANES<T>>
INLINE Vector<T, N> read_vector(const void *source) {
    Vector<T, N> v;
    memcpy(&v, source, sizeof v);
    return v;
}

template <class V>
INLINE void write_vector(void *destination, V v) {
    memcpy(destination, &v, sizeof v);
}

// Force `v` into a register. Otherwise GCC reloads it for each product that uses it.
template <class V>
INLINE V keep_in_register(V v) {
#ifdef __AVX2__
    asm("" : "+v"(v));
#endif
    return v;
}

template <class T, int N = LANES<T>>
INLINE Vector<T, N> splat(T x) {
    return x - Vector<T, N>{};
}

template <class V>
INLINE V minimum(V a, V b) {
    return a < b ? a : b;
}
template <class V>
INLINE V maximum(V a, V b) {
    return a > b ? a : b;
}

template <class T, int... I>
INLINE auto make_lane_indices(std::integer_sequence<int, I...>) {
    return Vector<Bits<T>, sizeof...(I)>{I...};
}

// Return a mask that selects the first `count` lanes.
template <class T, int N = LANES<T>>
INLINE Vector<Bits<T>, N> make_prefix_mask(Index count) {
    return make_lane_indices<T>(std::make_integer_sequence<int, N>{}) <
           (Bits<T>)minimum<Index>(count, N);
}

// Split `v` into subvectors of OutputLanes lanes, and return their sum.
template <class T, int OutputLanes, int N = LANES<T>>
INLINE Vector<T, OutputLanes> sum_subvectors(Vector<T, N> v) {
    if constexpr (N == OutputLanes) {
        return v;
    } else {
        const T *halves = (const T *)&v;
        return sum_subvectors<T, OutputLanes, N / 2>(read_vector<T, N / 2>(halves) +
                                                     read_vector<T, N / 2>(halves + N / 2));
    }
}

template <class T, int N = LANES<T>>
INLINE T sum_lanes(Vector<T, N> v) {
    const Vector<T, 2> pair = sum_subvectors<T, 2, N>(v);
    return pair[0] + pair[1];
}

template <class T, int... I>
INLINE Vector<T> shuffle(Vector<T> a, Vector<T> b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, I...);
#else
    return __builtin_shuffle(a, b, Mask<T>{I...});
#endif
}

// Transpose a square block of vectors in two stages. Interleaving transposes the submatrices within
// each 128-bit block, and even-odd selection then transposes the blocks. Each of these shuffles is
// one instruction that needs no index register.
template <class T, int... I>
INLINE void transpose(Vector<T> *v, std::integer_sequence<int, I...>) {
    constexpr int L = LANES<T>, BLOCK_LANES = 16 / sizeof(T), N_BLOCKS = L / BLOCK_LANES;
    Vector<T> previous[L];
    UNROLL for (int round = 1; round < BLOCK_LANES; round *= 2) {
        UNROLL for (int i = 0; i < L; i++) previous[i] = v[i];
        UNROLL for (int i = 0; i < L; i += 2) {
            const Vector<T>
                a = previous[i / BLOCK_LANES * BLOCK_LANES + i % BLOCK_LANES / 2],
                b = previous[i / BLOCK_LANES * BLOCK_LANES + (i % BLOCK_LANES + BLOCK_LANES) / 2];
            v[i] = shuffle<T, (I % 2 * L + I / BLOCK_LANES * BLOCK_LANES + I % BLOCK_LANES / 2)...>(
                a, b);
            v[i + 1] = shuffle<T, (I % 2 * L + I / BLOCK_LANES * BLOCK_LANES +
                                   (I % BLOCK_LANES + BLOCK_LANES) / 2)...>(a, b);
        }
    }
    UNROLL for (int round = 1; round < N_BLOCKS; round *= 2) {
        UNROLL for (int i = 0; i < L; i++) previous[i] = v[i];
        UNROLL for (int i = 0; i < L / 2; i++) {
            const Vector<T>
                a = previous[(i / BLOCK_LANES * 2 * BLOCK_LANES + i % BLOCK_LANES) % L],
                b = previous[(i / BLOCK_LANES * 2 * BLOCK_LANES + i % BLOCK_LANES + BLOCK_LANES) %
                             L];
            v[i] = shuffle<T, (I / BLOCK_LANES * 2 * BLOCK_LANES + I % BLOCK_LANES)...>(a, b);
            v[i + L / 2] =
                shuffle<T, (I / BLOCK_LANES * 2 * BLOCK_LANES + I % BLOCK_LANES + BLOCK_LANES)...>(
                    a, b);
        }
    }
}

template <class T>
INLINE void transpose(Vector<T> *block) {
    transpose<T>(block, std::make_integer_sequence<int, LANES<T>>{});
}

// Prefetches `prefetch_range` in `n_steps` steps of at most one cache line. If the range is empty,
// every step prefetches `cached_address`, which avoids a branch.
struct Prefetcher {
    const char *address;
    Index step_bytes;
    Prefetcher(PrefetchRange prefetch_range, Index n_steps, const void *cached_address)
        : address(prefetch_range.bytes ? prefetch_range.start : (const char *)cached_address),
          step_bytes(prefetch_range.bytes
                         ? minimum<Index>(prefetch_range.bytes / n_steps + 1, CACHE_LINE_BYTES)
                         : 0) {}
    INLINE void step() {
        __builtin_prefetch(address, 0, 2);
        address += step_bytes;
    }
};

// Call `function` with `value`, which is between 1 and MaxValue, as a compile-time constant.
template <int MaxValue, class F>
INLINE void dispatch_constant(Index value, F function) {
    if (value == MaxValue)
        function(std::integral_constant<int, MaxValue>{});
    else if constexpr (MaxValue > 1)
        dispatch_constant<MaxValue - 1>(value, function);
}

}  // namespace
