"""BIC and extended BIC, with a design-effect correction for sampling and class weights.

Rao and Scott (1984) divide a weighted likelihood-ratio statistic by its design effect, and Lumley
and Scott (2015) base information criteria on the corrected statistic.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from softlogit.array_types import FloatArray, IndexArray
from softlogit.designs.shard import LazyValue
from softlogit.fitting.preprocessing.class_mapping import to_stored_rows
from softlogit.fitting.result import FitResult
from softlogit.objective.prediction import predict_rows
from softlogit.objective.problem import Problem
from softlogit.objective.sharded_problem import ShardedProblem


class Observations(NamedTuple):
    """The independent observations that the weighted rows of a problem represent.

    One observation of class k in row n has the weight `row_weights[n] * class_weights[k]`.
    """

    n_observations: float
    row_weights: FloatArray | LazyValue[FloatArray] | None = None
    """The sampling weights (of each shard, on Dask), or None if there are none."""
    class_weights: FloatArray | None = None


def compute_design_effect(
    problem: Problem, observations: Observations, results: Sequence[FitResult]
) -> float:
    """Return the factor by which the weights inflate the deviance that a noise feature explains.

    For one model it is sum(w^2 r^2) / sum(w r^2) over the observations, where w is the weight and
    r the norm of the residual. Overfitted and underfitted models can both underestimate it, so the
    maximum over `results` is returned.
    """
    _, row_weights, class_weights = observations
    if row_weights is None and class_weights is None:
        return 1.0
    models = [np.ascontiguousarray(to_stored_rows(result.rows).T) for result in results]

    def sum_residuals(shard: Problem, shard_weights: FloatArray | None) -> FloatArray:
        return np.array([_sum_residuals(shard, W, shard_weights, class_weights) for W in models])

    if isinstance(row_weights, LazyValue):
        assert isinstance(problem, ShardedProblem)
        sums = problem.sum_over_shards(sum_residuals, row_weights)
    else:
        sums = problem.sum_over_shards(partial(sum_residuals, shard_weights=row_weights))
    return float((sums[:, 0] / sums[:, 1]).max())


def _sum_residuals(
    shard: Problem, W: FloatArray, row_weights: FloatArray | None, class_weights: FloatArray | None
) -> tuple[float, float]:
    """Return the numerator and the denominator of the design effect of `W`, on one shard."""
    numerator = 0.0
    denominator = 0.0
    for rows, block in shard.iter_row_blocks():
        P = predict_rows(block.design, W, "probability", block.targets.offset)
        assert P is not None  # The fit evaluated the same logits.
        # Entry (n, k) is |e_k - P_n|^2. Its lower bound keeps the ratio defined for a perfect fit.
        squared_residuals = 1 - 2 * P + np.einsum("nk,nk->n", P, P)[:, None]
        terms = squared_residuals.clip(np.finfo(float).eps) * block.targets.to_matrix()
        terms *= block.targets.get_row_weights(len(P))[:, None]
        denominator += terms.sum()
        if row_weights is not None:
            terms *= row_weights[rows, None]
        if class_weights is not None:
            terms *= class_weights
        numerator += terms.sum()
    return numerator, denominator


def compute_bic(
    deviances: FloatArray, n_parameters: IndexArray, n_observations: float
) -> FloatArray:
    """Return the BIC of each model: `deviances` + log(`n_observations`) * `n_parameters`."""
    if n_observations <= 1:
        raise ValueError(
            "The counts in y or the frequency weights in sample_weight must sum to more than 1 "
            f"for BIC and EBIC; got {n_observations:g}."
        )
    return deviances + math.log(n_observations) * n_parameters


def compute_ebic_penalty(sizes: IndexArray, n_groups: int) -> FloatArray:
    """Return the term that the extended BIC adds to the BIC: 2 log(`n_groups` choose `sizes`)."""
    penalty: FloatArray = gammaln(n_groups + 1) - gammaln(sizes + 1) - gammaln(n_groups - sizes + 1)
    return 2 * penalty
