// Vectorized exp and log1p, accurate to a few ULPs on the ranges that softmax needs.
#pragma once
#include "vector.hpp"

namespace {

template <class T>
struct FloatTraits;
template <>
struct FloatTraits<float> {
    static constexpr int fraction_bits = 23, exp_degree = 7, atanh_terms = 5;
    static constexpr float min_exp_argument = -87;
};
template <>
struct FloatTraits<double> {
    static constexpr int fraction_bits = 52, exp_degree = 13, atanh_terms = 11;
    static constexpr double min_exp_argument = -708;
};

// Adding this constant rounds a small value to an integer, which the lowest bits of the sum hold.
template <class T>
constexpr T ROUNDING_BIAS = T(Bits<T>(3) << (FloatTraits<T>::fraction_bits - 1));

constexpr long double LN2 = 0.693147180559945309417232121458176568L;
// ln 2 = LN2_HIGH + LN2_LOW, where LN2_HIGH has so few significant bits that n * LN2_HIGH is exact.
constexpr double LN2_HIGH = 355.0 / 512, LN2_LOW = -2.121944400546905827679e-4;

struct InverseFactorials {
    double values[14] = {1};
    constexpr InverseFactorials() {
        for (int i = 1; i < 14; i++) values[i] = values[i - 1] / i;
    }
};
constexpr InverseFactorials INVERSE_FACTORIAL;

// Return exp(x) = 2^n exp(r) for x <= 0, where |r| <= ln(2) / 2, or 0 if it would be denormal.
template <class T>
INLINE Vector<T> exp_nonpositive(Vector<T> x) {
    using Traits = FloatTraits<T>;
    using Unsigned = Vector<std::make_unsigned_t<Bits<T>>>;
    const Vector<T> biased_n = x * T(1 / LN2) + ROUNDING_BIAS<T>, n = biased_n - ROUNDING_BIAS<T>;
    const Vector<T> r = x - n * T(LN2_HIGH) - n * T(LN2_LOW);
    Vector<T> series = splat<T>(INVERSE_FACTORIAL.values[Traits::exp_degree]);
    UNROLL for (int i = Traits::exp_degree - 1; i >= 0; i--)
        series = series * r + T(INVERSE_FACTORIAL.values[i]);
    const Unsigned scaled = (Unsigned)series + ((Unsigned)biased_n << Traits::fraction_bits);
    return x > Traits::min_exp_argument ? (Vector<T>)scaled : Vector<T>{};
}

// Return log(1 + x) = n ln 2 + 2 atanh((f - 1) / (f + 1)) for x >= 0, where 1 + x = 2^n f and f is
// between sqrt(1/2) and sqrt(2).
template <class T>
INLINE Vector<T> log1p_nonnegative(Vector<T> x) {
    using Traits = FloatTraits<T>;
    const Mask<T> bits = (Mask<T>)(x + 1);
    const Mask<T> n = (bits - (Mask<T>)splat<T>(0.70710678118654752)) >> Traits::fraction_bits;
    const Vector<T> f_minus_one = n == 0 ? x : (Vector<T>)(bits - (n << Traits::fraction_bits)) - 1;
    const Vector<T> s = f_minus_one / (f_minus_one + 2), s_squared = s * s;
    Vector<T> series = {};
    UNROLL for (int i = Traits::atanh_terms - 1; i >= 0; i--)
        series = series * s_squared + T(2.0 / (2 * i + 1));
    const Vector<T> exponent =
        (Vector<T>)(n + (Mask<T>)splat<T>(ROUNDING_BIAS<T>)) - ROUNDING_BIAS<T>;
    return exponent * T(LN2) + s * series;
}

}  // namespace
