// This file is compiled once for each instruction set. The build defines VECTOR_BYTES and the names
// of the tables. All other symbols have internal linkage, so the builds share no code.
#include "columns.hpp"
#include "gather.hpp"
#include "load.hpp"
#include "product.hpp"
#include "softmax.hpp"

namespace {
template <class T>
constexpr Primitives table = {LANES<T>,    sizeof(T),    MAX_THIN_ROWS,      load<T>,
                              store<T>,    matmul<T>,    matmul_thin<T>,     matmul_transposed<T>,
                              multiply<T>, axpy_rows<T>, update_max_abs<T>,  gather<T>,
                              scatter<T>,  softmax<T>,   combine_columns<T>, dot_columns<T>};
}

extern "C" const Primitives TABLE[2] = {table<float>, table<double>};

#ifdef __AVX2__
#include "integer.hpp"
extern "C" const IntegerPrimitives INTEGER_TABLE = {quantize_changes, add_logits, add_sums};
#endif
