"""Samples of rows that approximate the Hessian, as in the sub-sampled Newton method of Xu et al.

The leverage of row n in class k is estimated as h_nk sum_j x_nj^2 / H_jj, with h = s p (1 - p).
Every diagonal entry of H then draws the same number of rows, so the sample includes rare columns,
rare classes and outliers. A row is included with probability min(1, oversampling * leverage), and
is weighted by the inverse of that probability.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from softlogit.array_types import FloatArray, IndexArray
from softlogit.designs.protocol import InMemoryDesign
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.problem import Problem

# The fractional part of the golden ratio, times 2^32.
GOLDEN_RATIO_UINT32 = np.uint32(2654435769)


def compute_leverage_scales(problem: Problem, W: FloatArray, oversampling: float) -> FloatArray:
    """Return `oversampling` / H_jj for the Hessian H at `W`, with the shape of `W`."""
    diagonal = problem.compute_curvature_moments(W)[1] + problem.ridge[:, None].astype(W.dtype)
    return np.asarray(oversampling / np.maximum(diagonal, np.finfo(W.dtype).tiny ** 0.5))


def generate_quasi_random(first_row: int, n_rows: int, dtype: np.dtype[Any]) -> FloatArray:
    """Return a number in (0, 1) for each of `n_rows` rows, starting at the index `first_row`.

    Multiples of the golden ratio are reproducible, and more uniform than random numbers.
    """
    row_numbers = np.arange(first_row + 1, first_row + 1 + n_rows, dtype=np.uint32)
    return np.asarray((row_numbers * GOLDEN_RATIO_UINT32).astype(dtype) * 2.0**-32)


def compute_grouped_grams(
    design: InMemoryDesign,
    samples: Sequence[tuple[IndexArray, IndexArray, FloatArray]],
    n_groups: int,
) -> FloatArray:
    """Return a weighted Gram matrix of `design` for each of `n_groups` groups of sampled rows.

    Each element of `samples` has equally long arrays of row indices, group indices and weights.
    """
    rows, groups, weights = map(np.concatenate, zip(*samples, strict=True))
    # NumPy sorts a narrow integer type by radix sort.
    order = np.argsort(groups.astype(np.min_scalar_type(n_groups)), kind="stable")
    group_starts = groups[order].searchsorted(np.arange(n_groups + 1))
    sample = design.take_rows(rows[order])
    return sample.compute_gram_matrices(weights[order, None], group_starts=group_starts)


def _iter_block_leverages(
    problem: Problem, W: FloatArray, leverage_scales: FloatArray
) -> Iterator[tuple[int, Problem, FloatArray, FloatArray]]:
    """Yield each block's first row index, its problem, its scaled leverages and its draws.

    The draws are one quasi-random number in (0, 1) for each row of the block.
    """
    for rows, block in problem.iter_row_blocks():
        draws = generate_quasi_random(rows.start, block.design.n_rows, W.dtype)
        yield rows.start, block, block.compute_row_outputs("leverage", W, leverage_scales), draws


def compute_sampled_class_grams(
    problem: Problem, W: FloatArray, leverage_scales: FloatArray
) -> FloatArray:
    """Return an estimate of X' diag(h_k) X at `W`, from a separate sample for each class k."""
    record_phase("shortcut", "sampled class blocks")
    n_outputs = problem.n_outputs
    samples = []
    for first_row, block, leverages, draws in _iter_block_leverages(problem, W, leverage_scales):
        sample_indices = np.flatnonzero(leverages > draws[:, None])
        curvatures = block.compute_row_outputs("curvature", W).ravel()[sample_indices]
        weights = curvatures / np.minimum(leverages.ravel()[sample_indices], 1)
        samples.append(
            (first_row + sample_indices // n_outputs, sample_indices % n_outputs, weights)
        )
    return compute_grouped_grams(problem.design, samples, n_outputs)


def sample_rows_for_hessian(
    problem: Problem, W: FloatArray, leverage_scales: FloatArray
) -> Problem:
    """Return `problem` on a reweighted sample whose Hessian at `W` estimates that of all rows."""
    record_phase("shortcut", "sampled Hessian")
    samples = []
    for first_row, _, leverages, draws in _iter_block_leverages(problem, W, leverage_scales):
        row_leverages = leverages @ np.ones(problem.n_outputs, W.dtype)
        sample_indices = np.flatnonzero(row_leverages > draws)
        samples.append(
            (first_row + sample_indices, 1 / np.minimum(row_leverages[sample_indices], 1))
        )
    rows, weights = map(np.concatenate, zip(*samples, strict=True))
    if not rows.size:
        return problem
    sample = problem.take_rows(rows)
    if sample.targets.weights is not None:
        weights = weights * sample.targets.weights
    return replace(sample, targets=replace(sample.targets, weights=weights))
