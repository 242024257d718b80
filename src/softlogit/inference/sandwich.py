"""Sandwich variances, from the variation of the scores between independent sampling units.

With g_hi the score of unit i in stratum h, which has n_h units, the meat of a survey design is
sum_h n_h / (n_h - 1) sum_i (g_hi - mean_h) (g_hi - mean_h)'. Otherwise it is sum_i g_i g_i' times
a finite-sample multiplier. Scores are in the orthonormal basis of the classes, for X of full rank.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csc_array

from softlogit.array_types import FloatArray, IndexArray
from softlogit.designs.sums import Sums
from softlogit.inference.sample import Groups, GroupSum, Sample, SampledRows
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.objective.class_bases import get_class_basis
from softlogit.objective.hessian import assemble_hessian_in_basis
from softlogit.objective.problem import Problem


def compute_sandwich(sample: Sample[SampledRows], W: FloatArray, bread: FloatArray) -> FloatArray:
    """Return the covariance of the flattened W. `bread` is the inverse Hessian at W."""
    sampling = sample.sampling
    products, stratum_totals = sample.sum_over_groups(
        GroupSum(
            "unit",
            partial(_sum_group_scores, W),
            partial(sum_unit_products, sampling.stratum_sizes),
            len(bread),
            partial(_sum_row_products, W) if sampling.n_clusters is None else None,
        )
    )
    meat = center_products(products, stratum_totals, sampling.stratum_sizes)
    multiplier = sampling.compute_variance_multiplier(sample.n_rows, len(bread))
    covariance: FloatArray = multiplier * bread @ meat @ bread
    return covariance


def sum_unit_products(stratum_sizes: IndexArray | None, totals: FloatArray, units: Groups) -> Sums:
    """Return the arguments of `center_products` for `units`, each with one row of `totals`."""
    if stratum_sizes is None or units.strata is None:
        return Sums([totals.T @ totals, None])
    scaled_totals = totals * np.sqrt(stratum_sizes / (stratum_sizes - 1))[units.strata, None]
    stratum_totals = sum_by_group(totals, units.strata, None, len(stratum_sizes))
    return Sums([scaled_totals.T @ scaled_totals, stratum_totals])


def center_products(
    products: FloatArray, stratum_totals: FloatArray | None, stratum_sizes: IndexArray | None
) -> FloatArray:
    """Return the meat, from the sum of n_h / (n_h - 1) g g' and the total g of each stratum h."""
    if stratum_totals is None or stratum_sizes is None:
        return products
    return np.asarray(products - stratum_totals.T / (stratum_sizes - 1) @ stratum_totals)


def project_residuals(residuals: FloatArray) -> FloatArray:
    """Return `residuals`, of shape (n_rows, n_classes), in the orthonormal basis of the classes."""
    return np.asarray(residuals @ get_class_basis("orthonormal", residuals.shape[1]))


def sum_by_group(
    values: FloatArray,
    groups: IndexArray,
    weights: FloatArray | None = None,
    n_groups: int | None = None,
) -> FloatArray:
    """Return the weighted sum of the rows of `values` in each group, with a row for each group."""
    weights = np.ones(len(groups)) if weights is None else weights
    shape = None if n_groups is None else (n_groups, len(groups))
    return np.asarray(csc_array((weights, groups, np.arange(len(groups) + 1)), shape) @ values)


def sum_scores(
    X: FloatArray, residuals: FloatArray, groups: IndexArray, n_groups: int | None = None
) -> FloatArray:
    """Return each group's gradient of the loss, given the result of `project_residuals`."""
    return np.hstack([sum_by_group(X, groups, column, n_groups) for column in residuals.T])


def _sum_group_scores(
    W: FloatArray, rows: SampledRows, groups: IndexArray, n_groups: int | None = None
) -> FloatArray:
    residuals = project_residuals(rows.problem.compute_row_outputs("residual", W))
    return sum_scores(rows.X, residuals, groups, n_groups)


def center_unit_totals(totals: FloatArray, sampling: SamplingDesign) -> FloatArray:
    """Return a matrix M such that M'M is the meat of `totals`, which has a row for each unit."""
    strata, sizes = sampling.get_unit_strata(), sampling.stratum_sizes
    if strata is None or sizes is None:
        return totals
    means = sum_by_group(totals, strata) / sizes[:, None]
    inflation = sizes / (sizes - 1)
    # A unit outside the subpopulation has a total of 0, and still deviates from its stratum's mean.
    n_empty_units = sizes - np.bincount(strata)
    return np.vstack(
        [
            (totals - means[strata]) * np.sqrt(inflation)[strata, None],
            means * np.sqrt(inflation * n_empty_units)[:, None],
        ]
    )


def _sum_row_products(W: FloatArray, rows: SampledRows, codes: IndexArray, units: Groups) -> Sums:
    """Return `sum_unit_products` when each row is a sampling unit, without storing the scores.

    The Gram kernel computes the sums of score products.
    """
    problem, sampling = rows.problem, rows.sampling
    row_weights = problem.targets.get_row_weights(len(codes)) ** 2
    if sampling.frequencies is not None:
        row_weights /= sampling.frequencies
    if units.strata is None or (sizes := sampling.stratum_sizes) is None:
        return Sums([_sum_score_products(problem, W, row_weights), None])
    products = _sum_score_products(problem, W, row_weights * (sizes / (sizes - 1))[units.strata])
    return Sums([products, _sum_group_scores(W, rows, units.strata, len(sizes))])


def _sum_score_products(problem: Problem, W: FloatArray, row_weights: FloatArray) -> FloatArray:
    """Return the sum of the outer products of the per-row scores, weighted by `row_weights`.

    A row's score is the unweighted gradient of its loss at `W`.
    """

    def compute_block_grams(block: Problem) -> FloatArray:
        residuals = block.compute_row_outputs("probability", W) - block.targets.to_matrix()
        return -block.design.compute_gram_matrices(
            residuals, block.targets.weights, use_column_pairs=True
        )[:, :-1, :-1]

    reweighted_problem = replace(problem, targets=replace(problem.targets, weights=row_weights))
    grams = reweighted_problem.sum_over_blocks(compute_block_grams)
    products = assemble_hessian_in_basis(grams, get_class_basis("orthonormal", problem.n_outputs))
    return products.reshape(len(products) * products.shape[1], -1)
