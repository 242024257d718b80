// Independent sigmoids of a tile and the outputs derived from them, with one row in each lane.
//
// The loss of a row is softplus(m), where the margin m is z for a negative row and -z for a
// positive row. Its residual is sigmoid(m) with the same sign flip, which avoids the cancellation
// in p - 1.
#pragma once
#include "elementary.hpp"

namespace {

// Compute the outputs of label k. Without `IsWeighted`, each of `row_weights` is 1, or 0 for a
// padding row, and both class weights are 1.
template <class T, OutputKind Kind, bool IsWeighted>
INLINE void compute_label_output(Tile &tile, Index k, const Vector<T> *row_weights) {
    using V = Vector<T>;
    constexpr int L = LANES<T>;
    const Index n_vectors = (tile.n_rows + L - 1) / L;
    const V zero = {}, one = zero + 1, bias = splat(((const T *)tile.z_bias)[k]);
    const Mask<T> sign_bit = (Mask<T>)-zero;
    T *logits = (T *)tile.z + k * tile.stride;
    const T *offsets = (const T *)tile.offset;
    V negative_weight = one, positive_weight = one;
    Bits<T> signs[MAX_TILE_ROWS];
    if (Kind != SIGMOID) {
        LabelCursor &label = tile.label_cursors[k];
        negative_weight = splat<T>(label.class_weights[0]);
        positive_weight = splat<T>(label.class_weights[1]);
        for (Index i = 0; i < n_vectors; i++) write_vector(signs + i * L, Mask<T>{});
        const Index first_row = tile.first_row, end_row = first_row + tile.n_rows;
        const int32_t *row = label.next_row, *end = label.end;
        for (; row < end && *row < end_row; row++) signs[*row - first_row] = sign_bit[0];
        label.next_row = row;
    }

    // The exponentials are a separate stage, so that the dependency chains of several vectors
    // overlap.
    V exponentials[MAX_TILE_ROWS / L];
    for (Index i = 0; i < n_vectors; i++) {
        V z = read_vector<T>(logits + i * L) + bias;
        if (offsets) z += read_vector<T>(offsets + k * tile.stride + i * L);
        write_vector(logits + i * L, z);
        exponentials[i] = exp_nonpositive<T>((V)((Mask<T>)z | sign_bit));
    }

    // `product` is prod(1 + e) - 1, so that one logarithm gives sum(log1p(e)). It cannot overflow,
    // because a lane has at most 64 factors in float32, and each is at most 2.
    V sum = zero, loss = zero, product = zero, nan_if_nonfinite = zero;
    for (Index i = 0; i < n_vectors; i++) {
        const V z = read_vector<T>(logits + i * L), e = exponentials[i];
        const V large = one / (one + e), small = e * large;
        const Mask<T> sign = Kind == SIGMOID ? Mask<T>{} : read_vector<Bits<T>>(signs + i * L);
        const V margin = (V)((Mask<T>)z ^ sign);
        V weight = row_weights[i], output = margin > zero ? large : small;
        if (IsWeighted) weight *= sign < 0 ? positive_weight : negative_weight;
        if (Kind == SIGMOID_CURVATURE) output = weight * large * small;
        if (Kind == SIGMOID_RESIDUAL) {
            output = (V)((Mask<T>)(weight * output) ^ sign);
            loss += weight * maximum(zero, margin);
            if (IsWeighted)
                loss += weight * log1p_nonnegative<T>(e);
            else
                product = product * (weight * e + one) + weight * e;
        }
        nan_if_nonfinite = (V)((Mask<T>)nan_if_nonfinite | (Mask<T>)(z - z));
        write_vector(logits + i * L, output);
        sum += output;
    }
    if (Kind == SIGMOID_RESIDUAL && !IsWeighted) loss += log1p_nonnegative<T>(product);
    if (tile.sums) tile.sums[k] += sum_lanes<T>(sum);
    (Kind == SIGMOID ? tile.loss : tile.losses[k]) += sum_lanes<T>(loss + nan_if_nonfinite);
}

template <class T, OutputKind Kind>
void compute_sigmoid_output(Tile &tile) {
    constexpr int L = LANES<T>;
    Vector<T> row_weights[MAX_TILE_ROWS / L];
    for (Index i = 0; i * L < tile.n_rows; i++)
        row_weights[i] = tile.weights ? read_vector<T>((const T *)tile.weights + i * L)
                         : make_prefix_mask<T>(tile.n_rows - i * L) ? splat<T>(1)
                                                                    : splat<T>(0);
    for (Index k = 0; k < tile.n_classes; k++) {
        if (Kind != SIGMOID && (tile.weights || tile.label_cursors[k].class_weights[0] != 1 ||
                                tile.label_cursors[k].class_weights[1] != 1))
            compute_label_output<T, Kind, true>(tile, k, row_weights);
        else
            compute_label_output<T, Kind, false>(tile, k, row_weights);
    }
}

}  // namespace
