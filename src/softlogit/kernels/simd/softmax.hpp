// The softmax of a tile and the outputs derived from it, with one row in each lane.
//
// After the maximum logit is subtracted, the denominator is 1 + others_sum. Storing others_sum
// separately avoids cancellation in 1 - p of the most probable class, and in a loss near zero.
#pragma once
#include "elementary.hpp"
#include "sigmoid.hpp"

namespace {

// Each stage processes all rows before the next begins, so that many short dependency chains
// overlap.
template <class T, OutputKind Kind>
void compute_softmax_output(Tile &tile) {
    using V = Vector<T>;
    constexpr int L = LANES<T>;
    const Tile args = tile;
    const Index K = args.n_classes, n_vectors = (args.n_rows + L - 1) / L;
    const V zero = {}, one = zero + 1;
    const T label_weight = 1 - args.smoothing, uniform_weight = args.smoothing / K;
    V center[MAX_TILE_ROWS / L], others_sum[MAX_TILE_ROWS / L], weight[MAX_TILE_ROWS / L];
    V inverse_denominator[MAX_TILE_ROWS / L], shift[MAX_TILE_ROWS / L];
    V loss = zero, min_change = zero;

    auto get_address = [&](const void *buffer, Index k, Index i) {
        return (T *)buffer + k * args.stride + i * L;
    };
    auto get_target = [&](Index k, V class_index, Index i) {
        if (args.targets)
            return read_vector<T>(get_address(args.targets, k, i)) * label_weight + uniform_weight;
        return read_vector<T>(get_address(args.labels, 0, i)) == class_index
                   ? splat(label_weight + uniform_weight)
                   : splat(uniform_weight);
    };
    auto get_direction = [&](Index k, Index i) {
        return k < args.n_reference_classes
                   ? zero
                   : read_vector<T>(get_address(args.u, k, i)) +
                         ((const T *)args.u_bias)[k - args.n_reference_classes];
    };

    // Add the bias and the offset, and find the maximum logit of each row.
    for (Index i = 0; i < n_vectors; i++) {
        V max_logit = splat<T>(args.n_reference_classes ? 0 : -__builtin_inf()),
          nan_if_nonfinite = zero;
        if (args.n_reference_classes) write_vector(get_address(args.z, 0, i), zero);
        for (Index k = args.n_reference_classes; k < K; k++) {
            V z = read_vector<T>(get_address(args.z, k, i)) +
                  ((const T *)args.z_bias)[k - args.n_reference_classes];
            if (args.offset)
                z += read_vector<T>(get_address(args.offset, k - args.n_reference_classes, i));
            write_vector(get_address(args.z, k, i), z);
            max_logit = maximum(max_logit, z);
            nan_if_nonfinite = (V)((Mask<T>)nan_if_nonfinite | (Mask<T>)(z - z));
        }
        center[i] = max_logit;
        loss += nan_if_nonfinite;
        if (Kind == ARGMAX) {
            V class_index = splat<T>(K - 1), argmax = class_index;
            for (Index k = K - 1; k >= 0; k--, class_index -= 1)
                argmax =
                    read_vector<T>(get_address(args.z, k, i)) == max_logit ? class_index : argmax;
            write_vector(get_address(args.z, K - 1, i), argmax);
        }
        weight[i] = args.weights ? read_vector<T>(get_address(args.weights, 0, i))
                    : make_prefix_mask<T>(args.n_rows - i * L) ? one
                                                               : zero;
    }

    for (Index i = 0; Kind > ARGMAX && i < n_vectors; i++) {
        // Exponentiate the shifted logits, and sum them except for one maximum.
        V below_max_sum = zero, n_ties = -one, linear_loss = zero, class_index = zero;
        for (Index k = 0; k < K; k++, class_index += 1) {
            const V z = read_vector<T>(get_address(args.z, k, i)) - center[i],
                    exp_z = exp_nonpositive<T>(z);
            below_max_sum = exp_z == one ? below_max_sum : below_max_sum + exp_z;
            n_ties = exp_z == one ? n_ties + 1 : n_ties;
            if (Kind == RESIDUAL) linear_loss -= get_target(k, class_index, i) * z;
            write_vector(get_address(args.z, k, i), Kind == LOG_PROBABILITY ? z : exp_z);
        }
        others_sum[i] = below_max_sum + n_ties;
        if (Kind == RESIDUAL) loss += weight[i] * linear_loss;
    }

    for (Index i = 0; Kind > ARGMAX && i < n_vectors; i++) {
        inverse_denominator[i] = one / (one + others_sum[i]);
        if (Kind == RESIDUAL) loss += weight[i] * log1p_nonnegative<T>(others_sum[i]);
        if (Kind == LOG_PROBABILITY) shift[i] = log1p_nonnegative<T>(others_sum[i]);
        others_sum[i] *= inverse_denominator[i];
        if (Kind == HESSIAN_PRODUCT) {
            // u is centered on the most probable class, so that p'u has no large term. The maximum
            // logit is no longer needed, so its buffer is reused.
            shift[i] = zero;
            center[i] = zero;
            for (Index k = 0; k < K; k++)
                center[i] = read_vector<T>(get_address(args.z, k, i)) == one ? get_direction(k, i)
                                                                             : center[i];
            for (Index k = 0; k < K; k++)
                shift[i] +=
                    read_vector<T>(get_address(args.z, k, i)) * (get_direction(k, i) - center[i]);
            shift[i] *= inverse_denominator[i];
        }
    }

    // Write the outputs, and sum them for each class.
    for (Index k = 0; Kind > ARGMAX && k < K; k++) {
        const V class_index = splat<T>(k);
        V sum = zero;
        for (Index i = 0; i < n_vectors; i++) {
            const V exp_z = read_vector<T>(get_address(args.z, k, i)),
                    p = exp_z * inverse_denominator[i];
            V output = p;
            // For LOG_PROBABILITY, the buffer holds the shifted logit instead of its exponential.
            if (Kind == LOG_PROBABILITY) output = exp_z - shift[i];
            if (Kind == RESIDUAL) {
                const V target = get_target(k, class_index, i);
                output = weight[i] * (exp_z == one ? (one - target) - others_sum[i] : p - target);
            }
            if (Kind == CURVATURE || Kind == LEVERAGE)
                output = weight[i] * p * (exp_z == one ? others_sum[i] : one - p);
            if (Kind == LEVERAGE) output *= get_direction(k, i);
            if (Kind == HESSIAN_PRODUCT) {
                const V change = (get_direction(k, i) - center[i]) - shift[i];
                min_change = minimum(min_change, weight[i] * p > 0 ? change : zero);
                output = weight[i] * p * change;
            }
            write_vector(get_address(args.z, k, i), output);
            sum += output;
        }
        if (args.sums && k >= args.n_reference_classes)
            args.sums[k - args.n_reference_classes] += sum_lanes<T>(sum);
    }

    tile.loss += sum_lanes<T>(loss);
    if (Kind == HESSIAN_PRODUCT)
        for (int i = 0; i < L; i++)
            tile.min_change = minimum<double>(tile.min_change, min_change[i]);
}

template <class T>
void softmax(Tile *tile) {
    dispatch_constant<SIGMOID_CURVATURE + 1>(tile->output_kind + 1, [&](auto kind) {
        constexpr auto Kind = OutputKind(decltype(kind)::value - 1);
        if constexpr (Kind >= SIGMOID)
            compute_sigmoid_output<T, Kind>(*tile);
        else
            compute_softmax_output<T, Kind>(*tile);
    });
}

}  // namespace
