// Type conversions of vectors. No vector is wider than a register, because compilers keep wider
// vectors in memory.
#pragma once
#include "vector.hpp"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace {

template <class T, int N, int... I>
INLINE Vector<T, 2 * N> concatenate_vectors(Vector<T, N> low, Vector<T, N> high,
                                            std::integer_sequence<int, I...>) {
    return Vector<T, 2 * N>{low[I]..., high[I]...};
}

template <class T, int N>
INLINE Vector<T, 2 * N> concatenate_vectors(Vector<T, N> low, Vector<T, N> high) {
    return concatenate_vectors<T, N>(low, high, std::make_integer_sequence<int, N>{});
}

// Read N integers of one or two bytes as int32. GCC does not emit these instructions by itself.
template <class S, int N>
INLINE Vector<int32_t, N> read_integers(const char *source) {
#ifdef __AVX2__
    if constexpr (N > 8) {
        return concatenate_vectors<int32_t, N / 2>(
            read_integers<S, N / 2>(source), read_integers<S, N / 2>(source + N / 2 * sizeof(S)));
    } else {
        const __m128i narrow = N * sizeof(S) == 16 ? (__m128i)read_vector<int64_t, 2>(source)
                               : N * sizeof(S) == 8
                                   ? _mm_cvtsi64_si128(read_vector<int64_t, 1>(source)[0])
                                   : _mm_cvtsi32_si128(read_vector<int32_t, 1>(source)[0]);
        const __m256i wide = std::is_same_v<S, int8_t>    ? _mm256_cvtepi8_epi32(narrow)
                             : std::is_same_v<S, uint8_t> ? _mm256_cvtepu8_epi32(narrow)
                             : std::is_same_v<S, int16_t> ? _mm256_cvtepi16_epi32(narrow)
                                                          : _mm256_cvtepu16_epi32(narrow);
        return read_vector<int32_t, N>(&wide);
    }
#else
    using Int16 = std::conditional_t<std::is_signed_v<S>, int16_t, uint16_t>;
    return __builtin_convertvector(
        (__builtin_convertvector((read_vector<S, N>(source)), Vector<Int16, N>)),
        Vector<int32_t, N>);
#endif
}

template <class Target, class S, int N, int... I>
INLINE Vector<Target, N> convert_vector(Vector<S, N> v, std::integer_sequence<int, I...>) {
    return Vector<Target, N>{Target(v[I])...};
}

template <class Target, class S, int N>
INLINE Vector<Target, N> convert_vector(Vector<S, N> v) {
    return convert_vector<Target, S, N>(v, std::make_integer_sequence<int, N>{});
}

// NumPy's bool, in which any nonzero byte is True. A C++ bool may hold only 0 or 1.
using BoolByte = char;

// The bits of IEEE binary16, and of bfloat16, which is the upper half of a float32.
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// Read N values of binary16 as float32, which is exact.
template <int N>
INLINE Vector<float, N> read_float16(const char *source) {
#ifdef __AVX2__
    // One statement serves every vector width, whereas each width has its own intrinsic.
    Vector<float, N> values;
    asm("vcvtph2ps %1, %0" : "=v"(values) : "m"(*(const char(*)[2 * N]) source));
    return values;
#else
    using Integers = Vector<int32_t, N>;
    constexpr int32_t MIN_NORMAL = 0x0400, INFINITE = 0x7c00, BIAS_CHANGE = (127 - 15) << 23;
    const Integers bits = read_integers<int16_t, N>(source), magnitude = bits & 0x7fff;
    // Adding the bias change twice maps the maximum exponent to that of float32.
    const Integers normal =
        (magnitude << 13) + BIAS_CHANGE + ((magnitude >= INFINITE) & BIAS_CHANGE);
    const Integers subnormal =
        (Integers)(__builtin_convertvector(magnitude, Vector<float, N>) * 0x1p-24f);
    return (Vector<float, N>)((magnitude < MIN_NORMAL ? subnormal : normal) | (bits & INT32_MIN));
#endif
}

// Read N values of type S, and convert them to T.
template <class T, class S, int N = LANES<T>>
INLINE Vector<T, N> read_vector_as(const void *source) {
    if constexpr (N > LANES<S>) {
        return concatenate_vectors<T, N / 2>(
            read_vector_as<T, S, N / 2>(source),
            read_vector_as<T, S, N / 2>((const char *)source + VECTOR_BYTES));
    } else if constexpr (std::is_same_v<S, BoolByte>) {
#ifdef __AVX2__
        // A comparison and a mask replace the conversion, so bool is as fast as uint8.
        if constexpr (std::is_same_v<T, double> && N == 4) {
            const __m256i wide =
                _mm256_cvtepu8_epi64(_mm_cvtsi32_si128(read_vector<int32_t, 1>(source)[0]));
            const __m256i is_true = _mm256_cmpgt_epi64(wide, _mm256_setzero_si256());
            return (Vector<T, N>)_mm256_and_pd(_mm256_castsi256_pd(is_true), _mm256_set1_pd(1));
        }
#endif
        const Vector<int32_t, N> bytes = read_integers<uint8_t, N>((const char *)source);
        const Vector<int32_t, N> ones = Vector<int32_t, N>{} + 1;
        return convert_vector<T, int32_t, N>(bytes < ones ? bytes : ones);
    } else if constexpr (std::is_same_v<S, Float16>) {
        return convert_vector<T, float, N>(read_float16<N>((const char *)source));
    } else if constexpr (std::is_same_v<S, BFloat16>) {
        const auto bits = (Vector<uint32_t, N>)read_integers<uint16_t, N>((const char *)source);
        return convert_vector<T, float, N>((Vector<float, N>)(bits << 16));
    } else if constexpr (sizeof(S) <= 2) {
        return convert_vector<T, int32_t, N>(read_integers<S, N>((const char *)source));
    } else {
        return convert_vector<T, S, N>(read_vector<S, N>(source));
    }
}

template <class T, int N>
INLINE void add_to_doubles(double *destination, Vector<T, N> v) {
    constexpr int L = N < LANES<double> ? N : LANES<double>;
    UNROLL for (int i = 0; i < N; i += L)
        write_vector(destination + i, read_vector<double, L>(destination + i) +
                                          read_vector_as<double, T, L>((const T *)&v + i));
}

}  // namespace
