"""The Hessian of the loss on a lasso's working set, as Gram blocks that are summed over shards.

Each class has its own features. Block (k, j) has a row for each feature of class k and a column for
each feature of class j, both followed by the intercept.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.designs.dense import take_columns_or_zeros
from softlogit.designs.protocol import InMemoryDesign
from softlogit.designs.sharded import ShardedDesign
from softlogit.objective.problem import SUBSAMPLE_STRIDE, Problem
from softlogit.preconditioners.sampling import (
    generate_quasi_random,
    sample_rows_for_hessian,
)

# The cycles to serialize, send and add one float64 of a shard's term.
TRANSFER_CYCLES_PER_ENTRY = 30
# The interpreter overhead of one block on one shard.
BLOCK_OVERHEAD_CYCLES = 3e5
# The cycles to weight one row and to locate it in X, for one block.
ROW_OVERHEAD_CYCLES = 100
# This lower bound on the Hessian's diagonal keeps the leverages finite.
MIN_DIAGONAL = 1e-150


def _to_client_cycles(design: ShardedDesign, worker_cycles: float, n_sent_entries: float) -> float:
    """Return the duration of work that the workers share, and of each shard sending a term."""
    cluster = design.cluster
    transfer_cycles = TRANSFER_CYCLES_PER_ENTRY * n_sent_entries * len(cluster.shards)
    return (worker_cycles + transfer_cycles) / cluster.n_workers


def estimate_round_cycles(problem: Problem) -> float:
    """Return the duration of a float64 pass over the sharded `problem`, in cycles."""
    assert isinstance(problem.design, ShardedDesign)
    costs = problem.costs
    return _to_client_cycles(problem.design, 2 * costs.pass_cycles, costs.n_unknowns)


def estimate_gram_costs(
    problem: Problem, class_sizes: IndexArray, couples_classes: bool
) -> tuple[float, float]:
    """Return the fixed cycles of `compute_hessian_blocks`, and its cycles for each sampled row.

    `problem` has the features of the working set, and `class_sizes` the coefficient counts.
    """
    design = problem.design
    assert isinstance(design, ShardedDesign)
    n_terms, n_blocks = problem.shape
    n_entries = n_gram_entries = float(class_sizes @ class_sizes)
    if couples_classes:
        n_pairs = math.comb(n_blocks, 2)
        n_blocks += n_pairs
        n_entries = (n_entries + float(class_sizes.sum()) ** 2) / 2
        n_gram_entries += n_pairs * min(n_terms, 2 * float(class_sizes.mean())) ** 2
    size = design.total_size
    # Each block loads its columns of the row, and float64 doubles the cost of the products.
    row_cycles = n_blocks * (ROW_OVERHEAD_CYCLES + 2 * size.n_entries / size.n_rows)
    row_cycles += 2 * size.gram_row_cycles * n_gram_entries / n_terms**2
    shard_cycles = n_blocks * BLOCK_OVERHEAD_CYCLES + 10 * n_gram_entries
    return (
        _to_client_cycles(design, shard_cycles * len(design.cluster.shards), n_entries),
        _to_client_cycles(design, row_cycles, 0),
    )


def compute_hessian_blocks(
    problem: Problem,
    W: FloatArray,
    class_features: list[IndexArray],
    couples_classes: bool,
    n_sampled_rows: float,
) -> dict[tuple[int, int], FloatArray]:
    """Return the diagonal blocks (k, k) at `W` and, if `couples_classes`, the blocks with k > j.

    Each block is estimated from about `n_sampled_rows` rows, which are sampled by leverage.
    """
    leverage_scales = None
    if n_sampled_rows < problem.design.n_rows:
        is_member = np.zeros(W.shape, bool)
        is_member[-1] = True
        for k, features in enumerate(class_features):
            is_member[features, k] = True
        n_unknowns = is_member.sum() if couples_classes else is_member.sum(axis=0).mean()
        stride = min(SUBSAMPLE_STRIDE, int(problem.design.n_rows / n_sampled_rows))
        diagonal = problem.sum_over_shards(partial(_estimate_diagonal, W, stride))
        leverage_scales = is_member * (n_sampled_rows / n_unknowns) / diagonal.clip(MIN_DIAGONAL)
    compute_entries = _compute_coupled_blocks if couples_classes else _compute_diagonal_blocks
    entries = problem.sum_over_shards(partial(compute_entries, W, class_features, leverage_scales))

    pairs = _list_class_pairs(len(class_features), couples_classes)
    shapes = [(len(class_features[k]) + 1, len(class_features[j]) + 1) for k, j in pairs]
    segments = np.split(entries, list(accumulate(map(math.prod, shapes[:-1]))))
    return dict(zip(pairs, map(np.reshape, segments, shapes, strict=True), strict=True))


def _estimate_diagonal(W: FloatArray, stride: int, shard: Problem) -> FloatArray:
    """Return the diagonal of the Hessian of `shard`, estimated from every `stride`-th row.

    If those rows miss a rare column, its estimate is 0, and so all of its rows are sampled.
    """
    sample = shard.take_rows(slice(None, None, stride))
    diagonal: FloatArray = sample.compute_curvature_moments(W)[1]
    return diagonal * (shard.design.n_rows / sample.design.n_rows)


def _list_class_pairs(n_outputs: int, couples_classes: bool) -> list[tuple[int, int]]:
    return [(k, j) for k in range(n_outputs) for j in range(0 if couples_classes else k, k + 1)]


def _compute_diagonal_blocks(
    W: FloatArray,
    class_features: list[IndexArray],
    leverage_scales: FloatArray | None,
    shard: Problem,
) -> FloatArray:
    """Return the concatenated diagonal blocks of `shard`, each from a sample of its own."""

    def compute_entries(row_block: Problem) -> FloatArray:
        samples = _iter_class_samples(row_block, W, leverage_scales)
        blocks = [
            _compute_gram_block(design, weights, features, features)
            for (design, weights), features in zip(samples, class_features, strict=True)
        ]
        return np.concatenate(blocks, axis=None)

    return shard.sum_over_blocks(compute_entries)


def _iter_class_samples(
    row_block: Problem, W: FloatArray, leverage_scales: FloatArray | None
) -> Iterator[tuple[InMemoryDesign, FloatArray]]:
    """Yield the sampled rows of each class, and their curvatures over inclusion probabilities."""
    design = row_block.design
    if leverage_scales is None:
        for curvatures in row_block.compute_row_outputs("curvature", W).T:
            yield design, curvatures
        return
    leverages = row_block.compute_row_outputs("leverage", W, leverage_scales)
    draws = generate_quasi_random(0, design.n_rows, W.dtype)
    draws[0] = -1  # The first row is always included, because a kernel needs at least one.
    rows, classes = np.divmod(np.flatnonzero(leverages > draws[:, None]), row_block.n_outputs)
    unique_rows, row_positions = np.unique(rows, return_inverse=True)
    curvatures = row_block.take_rows(unique_rows).compute_row_outputs("curvature", W)
    inclusion_probabilities = np.where(rows > 0, np.minimum(leverages[rows, classes], 1), 1)
    weights = curvatures[row_positions, classes] / inclusion_probabilities
    for k in range(row_block.n_outputs):
        yield design.take_rows(rows[classes == k]), weights[classes == k]


def _compute_coupled_blocks(
    W: FloatArray,
    class_features: list[IndexArray],
    leverage_scales: FloatArray | None,
    shard: Problem,
) -> FloatArray:
    """Return the concatenated blocks k >= j of `shard`.

    All blocks use one sample, which keeps their matrix positive semidefinite.
    """

    def compute_entries(row_block: Problem) -> FloatArray:
        design = row_block.design
        curvatures = row_block.compute_row_outputs("curvature", W).T
        P = np.ascontiguousarray(row_block.compute_row_outputs("probability", W).T)
        row_weights = row_block.targets.get_row_weights(design.n_rows)
        blocks = []
        for k, j in _list_class_pairs(len(class_features), couples_classes=True):
            weights = curvatures[k] if k == j else row_weights * P[k] * P[j]
            gram = _compute_gram_block(design, weights, class_features[k], class_features[j])
            blocks.append(gram if k == j else -gram)
        return np.concatenate(blocks, axis=None)

    if leverage_scales is not None:
        shard = sample_rows_for_hessian(shard, W, leverage_scales)
    return shard.sum_over_blocks(compute_entries)


def _compute_gram_block(
    design: InMemoryDesign,
    weights: FloatArray,
    row_features: IndexArray,
    column_features: IndexArray,
) -> FloatArray:
    """Return [X_r 1]' diag(`weights`) [X_c 1], for the increasing features r and c."""
    features = np.union1d(row_features, column_features)
    gram = take_columns_or_zeros(design, features).compute_gram_matrices(weights[:, None].copy())[0]
    rows, columns = (
        np.append(features.searchsorted(subset), -1) for subset in (row_features, column_features)
    )
    block: FloatArray = gram[np.ix_(rows, columns)]
    return block
