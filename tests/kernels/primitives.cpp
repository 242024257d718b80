// Tests that compare each floating-point primitive with scalar loops.
// They do not need Python, so .ci/aarch64 can run them under emulation.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "primitives.h"

using Index = ptrdiff_t;
#define FOR_RANGE(i, count) for (Index i = 0; i < (count); i++)

const Index SIZES[] = {1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 33, 81};

template <class T>
struct PrimitiveTests {
    using Array = std::vector<T>;
    const Primitives &simd;
    std::mt19937 generator{};
    long n_compared = 0, n_mismatches = 0;

    Index draw_index(Index limit) { return generator() % limit; }
    Index pad_count(Index count) const {
        return (count + simd.lanes - 1) / simd.lanes * simd.lanes;
    }

    // Return multiples of 1/8, whose sums and products in these tests are exact in any order.
    template <class S = T>
    std::vector<S> draw_values(Index count) {
        std::vector<S> values(count);
        for (S &value : values) value = (draw_index(33) - 16) / 8.0;
        return values;
    }

    void expect_near(double actual, double expected, double tolerance = 0) {
        n_compared++;
        if (std::abs(actual - expected) <= tolerance) return;
        if (n_mismatches == 0) std::printf("got %.17g, expected %.17g\n", actual, expected);
        n_mismatches++;
    }

    template <class S>
    void check_load(Storage storage, Index m, Index n) {
        const Index n_rows = m + 1, n_columns = n + 2, itemsize = sizeof(S);
        const Index element_step = draw_index(3) == 0 ? 2 : 1;
        std::vector<S> data(n_rows * n_columns * element_step);
        for (S &value : data) value = draw_index(200) - (std::is_signed_v<S> ? 100 : 0);
        std::vector<int64_t> rows(n_rows), columns(n_columns);
        for (auto &row : rows) row = draw_index(n_rows);
        for (auto &column : columns) column = draw_index(n_columns);
        std::vector<double> center = draw_values<double>(n_columns + 16), scale(n_columns + 16);
        for (double &value : scale) value = 0.25 * (1 << draw_index(4));

        const bool is_fortran = draw_index(2), is_centered = draw_index(2);
        const Index row_stride = is_fortran ? element_step : n_columns * element_step,
                    column_stride = is_fortran ? n_rows * element_step : element_step;
        const StridedMatrix x = {(char *)data.data(),
                                 (char *)(data.data() + data.size()),
                                 storage,
                                 row_stride * itemsize,
                                 column_stride * itemsize,
                                 draw_index(3) ? nullptr : rows.data(),
                                 draw_index(3) ? nullptr : columns.data(),
                                 is_centered ? center.data() : nullptr,
                                 is_centered ? scale.data() : nullptr};
        const Index output_mask = 1 + draw_index(3);
        const bool loads_rows = output_mask & 1, loads_columns = output_mask & 2;
        Array by_row(m * pad_count(n), NAN), by_column(n * pad_count(m), NAN);
        simd.load(&x, {1, m, 2, n}, {loads_rows ? by_row.data() : nullptr, pad_count(n)},
                  {loads_columns ? by_column.data() : nullptr, pad_count(m)}, {});

        auto get_expected = [&](Index i, Index j) -> double {
            if (i >= m || j >= n) return 0;
            const Index row = x.rows ? rows[i + 1] : i + 1,
                        column = x.columns ? columns[j + 2] : j + 2;
            const double stored = data[row * row_stride + column * column_stride];
            const double value = storage == BOOL_BYTE ? stored != 0 : stored;
            return is_centered ? (value - center[j + 2]) * scale[j + 2] : value;
        };
        if (loads_rows)
            FOR_RANGE (i, m)
                FOR_RANGE (j, pad_count(n))
                    expect_near(by_row[i * pad_count(n) + j], get_expected(i, j));
        if (loads_columns)
            FOR_RANGE (j, n)
                FOR_RANGE (i, pad_count(m))
                    expect_near(by_column[j * pad_count(m) + i], get_expected(i, j));
    }

    // The source has no spare elements, so that a sanitizer detects any read past its end.
    template <class S>
    void check_packed_load(Storage storage, Index m, Index n) {
        std::vector<S> data((m + 1) * n);
        for (S &value : data) value = draw_index(100);
        const Index itemsize = sizeof(S);
        const StridedMatrix x = {(char *)data.data(), (char *)(data.data() + data.size()), storage,
                                 n * itemsize, itemsize, nullptr, nullptr, nullptr, nullptr};
        Array by_row(pad_count(m * n), NAN);
        simd.load(&x, {1, m, 0, n}, {by_row.data(), n}, {}, {});
        FOR_RANGE (i, pad_count(m * n)) expect_near(by_row[i], i < m * n ? data[n + i] : 0);
    }

    void test_load(Index m, Index n) {
        check_packed_load<double>(FLOAT64, m, n);
        check_packed_load<float>(FLOAT32, m, n);
        check_packed_load<int16_t>(INT16, m, n);
        check_packed_load<uint8_t>(UINT8, m, n);
        check_load<double>(FLOAT64, m, n);
        check_load<float>(FLOAT32, m, n);
        check_load<int64_t>(INT64, m, n);
        check_load<int32_t>(INT32, m, n);
        check_load<int16_t>(INT16, m, n);
        check_load<uint16_t>(UINT16, m, n);
        check_load<int8_t>(INT8, m, n);
        check_load<uint8_t>(UINT8, m, n);
        check_load<uint8_t>(BOOL_BYTE, m, n);
    }

    void test_store(Index m, Index n) {
        Array tile = draw_values(n * pad_count(m)), out(m * n);
        simd.store(tile.data(), pad_count(m), m, n, out.data());
        FOR_RANGE (i, m)
            FOR_RANGE (k, n) expect_near(out[i * n + k], tile[k * pad_count(m) + i]);
    }

    template <class Sum>
    void check_matmul(UpdateMode update, bool is_thin, Index m, Index n) {
        const Index depth = 1 + draw_index(40), c_row_stride = pad_count(n),
                    b_row_stride = is_thin ? pad_count(depth) : c_row_stride;
        const bool by_column = is_thin || draw_index(2);
        const Index a_row_stride = by_column ? 1 : depth, a_depth_stride = by_column ? m : 1;
        const Array a = draw_values(m * depth),
                    b = draw_values((is_thin ? c_row_stride : depth) * b_row_stride);
        std::vector<Sum> initial = draw_values<Sum>(m * c_row_stride), c = initial;
        const MatmulArguments p = {m,
                                   n,
                                   depth,
                                   a.data(),
                                   a_row_stride,
                                   a_depth_stride,
                                   b.data(),
                                   b_row_stride,
                                   c.data(),
                                   c_row_stride,
                                   update,
                                   {}};
        (is_thin ? simd.matmul_thin : simd.matmul)(&p);
        FOR_RANGE (i, m)
            FOR_RANGE (j, n) {
                double sum = update == OVERWRITE ? 0 : initial[i * c_row_stride + j];
                FOR_RANGE (d, depth)
                    sum += a[i * a_row_stride + d * a_depth_stride] *
                           b[is_thin ? j * b_row_stride + d : d * b_row_stride + j];
                expect_near(c[i * c_row_stride + j], sum);
            }
    }

    void test_matmul(Index m, Index n) {
        for (UpdateMode update : {OVERWRITE, ADD}) check_matmul<T>(update, false, m, n);
        check_matmul<double>(ADD_TO_DOUBLE, false, m, n);
    }

    void test_matmul_thin(Index, Index n) {
        for (UpdateMode update : {OVERWRITE, ADD})
            check_matmul<T>(update, true, 1 + draw_index(simd.max_thin_rows), n);
    }

    template <class Sum>
    void check_matmul_transposed(UpdateMode update, Index m, Index n) {
        const Index depth = 1 + draw_index(40), stride = pad_count(depth),
                    c_row_stride = (n + 3) / 4 * 4;
        Array a = draw_values(m * stride), b = draw_values(n * stride);
        // The padding must not affect the result.
        if (depth < stride) {
            a[depth] = NAN;
            b[depth] = NAN;
        }
        std::vector<Sum> initial = draw_values<Sum>(m * c_row_stride), c = initial;
        const MatmulArguments p = {m,        n,      depth,    a.data(),     stride, 1,
                                   b.data(), stride, c.data(), c_row_stride, update, {}};
        simd.matmul_transposed(&p);
        FOR_RANGE (i, m)
            FOR_RANGE (j, n) {
                double sum = update == OVERWRITE ? 0 : initial[i * c_row_stride + j];
                FOR_RANGE (d, depth) sum += a[i * stride + d] * b[j * stride + d];
                expect_near(c[i * c_row_stride + j], sum);
            }
    }

    void test_matmul_transposed(Index m, Index n) {
        for (UpdateMode update : {OVERWRITE, ADD}) check_matmul_transposed<T>(update, m, n);
        check_matmul_transposed<double>(ADD_TO_DOUBLE, m, n);
    }

    void test_multiply(Index m, Index n) {
        const Index stride = pad_count(n), b_row_stride = draw_index(2) * stride;
        Array a = draw_values(m * stride), b = draw_values(m * stride), out(m * stride);
        simd.multiply(m, n, a.data(), stride, b.data(), b_row_stride, out.data());
        FOR_RANGE (i, m)
            FOR_RANGE (j, n)
                expect_near(out[i * stride + j], a[i * stride + j] * b[i * b_row_stride + j]);
    }

    void test_axpy_rows(Index m, Index n) {
        const Index stride = pad_count(n);
        Array a = draw_values(m * stride), factors = draw_values(m),
              initial = draw_values(m * stride), out = initial;
        const std::vector<double> double_factors(factors.begin(), factors.end());
        simd.axpy_rows(m, n, double_factors.data(), a.data(), out.data());
        FOR_RANGE (i, m)
            FOR_RANGE (j, n)
                expect_near(out[i * stride + j],
                            initial[i * stride + j] + factors[i] * a[i * stride + j]);
    }

    void test_update_max_abs(Index m, Index n) {
        const Index stride = pad_count(n), nan_column = draw_index(n);
        Array a = draw_values(m * stride), out(stride, 1);
        a[draw_index(m) * stride + nan_column] = NAN;
        simd.update_max_abs(m, n, a.data(), stride, out.data());
        FOR_RANGE (j, n) {
            T max_abs = 1;
            FOR_RANGE (i, m) max_abs = std::max(max_abs, std::abs(a[i * stride + j]));
            if (j == nan_column)
                expect_near(std::isnan(out[j]), true);
            else
                expect_near(out[j], max_abs);
        }
    }

    void test_gather(Index m, Index n) { check_sparse_product(m, n, false); }
    void test_scatter(Index m, Index n) { check_sparse_product(m, n, true); }

    void check_sparse_product(Index m, Index n, bool transposed) {
        const Index first = draw_index(m), n_rows = 9, squared = draw_index(2);
        std::vector<int64_t> starts(m + 1);
        FOR_RANGE (i, m)
            starts[i + 1] = starts[i] + (draw_index(20) ? draw_index(6) : 510 + draw_index(600));
        std::vector<int32_t> indices(starts[m]);
        for (auto &index : indices) index = draw_index(n_rows);
        Array values = draw_values(starts[m]), dense = draw_values((n_rows + 1) * n),
              out((m - first) * n, NAN);
        const CompressedMatrix x = {starts.data(), indices.data(), values.data()};
        if (transposed) {
            const Index stride = n < 3 ? n : n < 5 ? 4 : (n + 7) / 8 * 8;
            const Array rows = draw_values((m - first - 1) * n + stride);
            std::vector<double> sums(n_rows * stride, 1), expected = sums;
            simd.scatter(&x, first, m, squared, rows.data(), n, sums.data(), stride);
            FOR_RANGE (i, m - first)
                FOR_RANGE (k, n)
                    for (Index entry = starts[first + i]; entry < starts[first + i + 1]; entry++)
                        expected[indices[entry] * stride + k] +=
                            values[entry] * (squared ? values[entry] : 1) * rows[i * n + k];
            FOR_RANGE (j, n_rows)
                FOR_RANGE (k, n) expect_near(sums[j * stride + k], expected[j * stride + k]);
            return;
        }
        simd.gather(&x, first, m, squared, dense.data(), n, out.data());
        FOR_RANGE (i, m - first)
            FOR_RANGE (k, n) {
                double sum = 0;
                for (Index entry = starts[first + i]; entry < starts[first + i + 1]; entry++)
                    sum += values[entry] * (squared ? values[entry] : 1) *
                           dense[indices[entry] * n + k];
                expect_near(out[i * n + k], sum);
            }
    }

    void check_softmax(OutputKind kind, Index m, Index K) {
        const Index stride = pad_count(m), n_reference_classes = draw_index(2);
        const Array logits = draw_values(K * stride), z_bias = draw_values(K),
                    u_bias = draw_values(K);
        Array z = logits, u = draw_values(K * stride), offset = draw_values(K * stride);
        Array labels(stride), targets(K * stride), weights(stride);
        FOR_RANGE (i, m) {
            labels[i] = draw_index(K);
            weights[i] = draw_index(4) / 2.0;
            FOR_RANGE (quarter, 4) targets[draw_index(K) * stride + i] += 0.25;
        }
        std::vector<double> sums(K), expected_sums(K);
        const bool is_soft = draw_index(2);
        Tile tile = {kind,
                     m,
                     stride,
                     K,
                     n_reference_classes,
                     z.data(),
                     u.data(),
                     z_bias.data(),
                     u_bias.data(),
                     draw_index(2) ? offset.data() : nullptr,
                     is_soft ? nullptr : labels.data(),
                     is_soft ? targets.data() : nullptr,
                     draw_index(2) ? weights.data() : nullptr,
                     draw_index(2) / 8.0,
                     sums.data(),
                     0,
                     0};
        simd.softmax(&tile);

        const double tolerance = 32 * std::numeric_limits<T>::epsilon();
        double loss = 0, min_change = 0;
        FOR_RANGE (i, m) {
            std::vector<double> logit(K), direction(K);
            double total = 0, mean = 0, weight = tile.weights ? weights[i] : 1;
            for (Index k = n_reference_classes; k < K; k++) {
                logit[k] = logits[k * stride + i] + z_bias[k - n_reference_classes];
                if (tile.offset) logit[k] += offset[(k - n_reference_classes) * stride + i];
                direction[k] = u[k * stride + i] + u_bias[k - n_reference_classes];
            }
            const double argmax = std::max_element(logit.begin(), logit.end()) - logit.begin();
            FOR_RANGE (k, K) {
                total += std::exp(logit[k]);
                mean += std::exp(logit[k]) * direction[k];
            }
            FOR_RANGE (k, K) {
                const double log_p = logit[k] - std::log(total), p = std::exp(log_p);
                const double raw_target = is_soft ? targets[k * stride + i] : labels[i] == k;
                const double target = raw_target * (1 - tile.smoothing) + tile.smoothing / K;
                const double change = direction[k] - mean / total, curvature = weight * p * (1 - p);
                // The order matches the enum OutputKind.
                const double expected_outputs[] = {logit[k],
                                                   k < K - 1 ? logit[k] : argmax,
                                                   p,
                                                   log_p,
                                                   weight * (p - target),
                                                   curvature,
                                                   curvature * direction[k],
                                                   weight * p * change};
                expect_near(z[k * stride + i], expected_outputs[kind],
                            tolerance * (p + std::abs(expected_outputs[kind])));
                if (k >= n_reference_classes)
                    expected_sums[k - n_reference_classes] += expected_outputs[kind];
                loss -= weight * target * log_p;
                if (weight > 0) min_change = std::min(min_change, change);
            }
        }
        // The sums are valid only for weighted outputs, which are zero in the padding rows.
        if (kind >= RESIDUAL)
            FOR_RANGE (k, K) expect_near(sums[k], expected_sums[k], tolerance * m);
        if (kind == RESIDUAL) expect_near(tile.loss, loss, tolerance * loss);
        if (kind == HESSIAN_PRODUCT) expect_near(tile.min_change, min_change, tolerance);
    }

    void test_softmax(Index m, Index n) {
        FOR_RANGE (kind, HESSIAN_PRODUCT + 1) check_softmax(OutputKind(kind), m, n + 1);
        for (OutputKind kind : {SIGMOID, SIGMOID_RESIDUAL, SIGMOID_CURVATURE})
            check_sigmoid(kind, m, n);
    }

    void check_sigmoid(OutputKind kind, Index m, Index n_labels) {
        const Index stride = pad_count(m), first_row = draw_index(100);
        const Array logits = draw_values(n_labels * stride), bias = draw_values(n_labels);
        Array z = logits, weights(stride);
        FOR_RANGE (i, m) weights[i] = draw_index(4) / 2.0;
        std::vector<std::vector<int32_t>> rows(n_labels);
        std::vector<LabelCursor> cursors;
        for (auto &label_rows : rows) {
            FOR_RANGE (i, m + 5)
                if (draw_index(3) == 0) label_rows.push_back(first_row + i);
            cursors.push_back({label_rows.data(),
                               label_rows.data() + label_rows.size(),
                               {1 + draw_index(2) / 2.0, 1.0 + draw_index(2)}});
        }
        std::vector<double> sums(n_labels), losses(n_labels);
        Tile tile = {kind, m, stride, n_labels, 0, z.data(), nullptr, bias.data()};
        tile.weights = draw_index(2) ? weights.data() : nullptr;
        tile.sums = sums.data();
        tile.first_row = first_row;
        tile.label_cursors = cursors.data();
        tile.losses = losses.data();
        simd.softmax(&tile);

        const double tolerance = 32 * std::numeric_limits<T>::epsilon();
        FOR_RANGE (k, n_labels) {
            double sum = 0, loss = 0;
            Index n_read = 0;
            FOR_RANGE (i, m) {
                const Index target = std::count(rows[k].begin(), rows[k].end(), first_row + i);
                const double logit = logits[k * stride + i] + bias[k],
                             p = 1 / (1 + std::exp(-logit));
                const double weight =
                    (tile.weights ? weights[i] : 1) * cursors[k].class_weights[target];
                const double outputs[] = {p, weight * (p - target), weight * p * (1 - p)};
                const double expected = outputs[kind - SIGMOID];
                expect_near(z[k * stride + i], expected, tolerance * std::abs(expected));
                sum += expected;
                loss += weight * std::log1p(std::exp(target ? -logit : logit));
                n_read += target;
            }
            if (kind == SIGMOID) continue;
            expect_near(sums[k], sum, tolerance * m);
            expect_near(cursors[k].next_row - rows[k].data(), n_read);
            if (kind == SIGMOID_RESIDUAL) expect_near(losses[k], loss, tolerance * loss);
        }
    }

    void test_combine_columns(Index m, Index n) { check_column_operation(m, n, false); }
    void test_dot_columns(Index m, Index n) { check_column_operation(m, n, true); }

    void check_column_operation(Index m, Index period, bool is_dot) {
        const Index first = draw_index(5), count = m * period - draw_index(period), n_terms = 3;
        const Array terms[] = {draw_values(first + count), draw_values(first + count),
                               draw_values(first + count)};
        const void *pointers[] = {terms[0].data(), terms[1].data(), terms[2].data()};
        Array vector = draw_values(first + count + 1), scalars = draw_values(n_terms * period);
        Array expected_vector = vector, expected_scalars = scalars;
        FOR_RANGE (i, count) {
            if (!is_dot) expected_vector[first + i] = 0;
            FOR_RANGE (k, n_terms) {
                const Index index = k * period + i % period;
                if (is_dot)
                    expected_scalars[index] += terms[k][first + i] * vector[first + i];
                else
                    expected_vector[first + i] += terms[k][first + i] * scalars[index];
            }
        }
        const ColumnOperands operands = {first,    count,         period,        n_terms,
                                         pointers, vector.data(), scalars.data()};
        (is_dot ? simd.dot_columns : simd.combine_columns)(&operands);
        FOR_RANGE (i, first + count + 1) expect_near(vector[i], expected_vector[i]);
        FOR_RANGE (i, n_terms * period) expect_near(scalars[i], expected_scalars[i]);
    }
};

int n_passed = 0, n_failed = 0;

template <class T>
void run_tests(const char *instruction_set, const Primitives &simd) {
    using Tests = PrimitiveTests<T>;
    const std::pair<const char *, void (Tests::*)(Index, Index)> table[] = {
        {"load", &Tests::test_load},
        {"store", &Tests::test_store},
        {"matmul", &Tests::test_matmul},
        {"matmul_thin", &Tests::test_matmul_thin},
        {"matmul_transposed", &Tests::test_matmul_transposed},
        {"multiply", &Tests::test_multiply},
        {"axpy_rows", &Tests::test_axpy_rows},
        {"update_max_abs", &Tests::test_update_max_abs},
        {"gather", &Tests::test_gather},
        {"scatter", &Tests::test_scatter},
        {"softmax", &Tests::test_softmax},
        {"combine_columns", &Tests::test_combine_columns},
        {"dot_columns", &Tests::test_dot_columns},
    };
    static_assert(sizeof simd == offsetof(Primitives, load) + std::size(table) * sizeof simd.load,
                  "table must have one test for each function in Primitives");
    for (auto [name, test] : table) {
        Tests tests{simd};
        for (Index m : SIZES)
            for (Index n : SIZES) (tests.*test)(m, n);
        std::printf("%s float%zu %s: %ld of %ld values differ\n", instruction_set, 8 * sizeof(T),
                    name, tests.n_mismatches, tests.n_compared);
        if (tests.n_mismatches || !tests.n_compared)
            n_failed++;
        else
            n_passed++;
    }
}

int main() {
    for (const char *instruction_set : {"baseline", "avx2", "avx512"})
        if (const Primitives *simd = softlogit_get_primitives(instruction_set)) {
            run_tests<float>(instruction_set, simd[0]);
            run_tests<double>(instruction_set, simd[1]);
        }
    std::printf("%d passed, %d failed\n", n_passed, n_failed);
    return n_failed || !n_passed;
}
