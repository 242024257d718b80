"""Classify contrasts of the coefficients as finite, infinite or undetermined under separation.

A contrast c is finite if it is orthogonal to the limit model's null space. It is +inf if c'V >= 0
for every separating V, which by Farkas's lemma is when c is a sum of the separated cells' margins
with nonnegative weights. It is undetermined if separating directions change it with both signs.
"""

import numpy as np
from scipy.optimize import linprog, nnls

from softlogit import limits
from softlogit.analysis.existence.separation import compute_logit_margins
from softlogit.array_types import Array, FloatArray, Mask
from softlogit.objective.class_bases import unflatten_coefficients
from softlogit.objective.problem import Problem


def classify_contrasts(
    problem: Problem,
    separated_cells: Mask,
    null_basis: FloatArray,
    direction: FloatArray,
    contrasts: FloatArray,
    tie_tolerance: float,
) -> Array:
    """Return the status of each row of `contrasts`.

    `null_basis` spans the null space of the limit model's Hessian, and `direction` separates all of
    `separated_cells`. Past the size limits, a contrast that is not finite is only "not finite".
    """
    projections = contrasts @ null_basis
    norms = np.linalg.norm(projections, axis=1)
    is_finite = norms <= 100 * tie_tolerance * np.linalg.norm(contrasts, axis=1)
    statuses = np.where(is_finite, "finite", "not finite").astype(object)
    n_entries = np.count_nonzero(separated_cells) * null_basis.shape[1]
    n_flops = n_entries * np.count_nonzero(~is_finite)
    if n_entries > limits.MAX_CONE_ENTRIES or n_flops > limits.MAX_CONE_FLOPS:
        return statuses

    margins = _compute_margin_matrix(problem, separated_cells, null_basis)
    signs = np.where(contrasts @ direction < 0, -1, 1)
    projections *= (signs / np.where(is_finite, np.inf, norms))[:, None]
    for index in np.flatnonzero(~is_finite):
        if statuses[index] != "not finite":
            continue
        counterexample = _find_opposing_direction(margins, projections[index], 1e3 * tie_tolerance)
        if counterexample is None:
            statuses[index] = "+inf" if signs[index] > 0 else "-inf"
        elif _is_opposing_direction(margins, projections[index], counterexample):
            # The same direction shows that every other contrast that it decreases is undetermined.
            is_decreased = projections @ counterexample < -1e-3 * np.linalg.norm(counterexample)
            statuses[is_decreased & (statuses == "not finite")] = "undetermined"
            statuses[index] = "undetermined"
    return statuses


def _compute_margin_matrix(
    problem: Problem, separated_cells: Mask, null_basis: FloatArray
) -> FloatArray:
    """Return a unit column for each separated cell: its margin along each null vector."""
    support = problem.targets.compute_support_mask()
    margins = np.empty((null_basis.shape[1], np.count_nonzero(separated_cells)))
    V = np.zeros(problem.shape)
    for row, null_vector in zip(margins, null_basis.T, strict=True):
        V[:-1] = unflatten_coefficients(null_vector, problem.n_outputs)
        row[...] = compute_logit_margins(problem.compute_logits(V), support)[separated_cells]
    margins /= np.linalg.norm(margins, axis=0)
    return margins


def _find_opposing_direction(
    margins: FloatArray, contrast: FloatArray, tolerance: float
) -> FloatArray | None:
    """Return z with margins'z >= 0 and contrast'z < 0, or None if `contrast` is in their cone."""
    cone_weights = nnls(margins, contrast, maxiter=30 * sum(margins.shape))[0]
    residual: FloatArray = margins @ cone_weights - contrast
    if np.linalg.norm(residual) <= tolerance:
        return None
    if _is_opposing_direction(margins, contrast, residual):
        return residual
    # The residual at the optimum would be such a z, but SciPy's nnls can terminate before it.
    solution = linprog(contrast, -margins.T, np.zeros(margins.shape[1]), bounds=(-1, 1))
    if solution.x is None or solution.fun is None:
        return residual
    return None if solution.fun >= -tolerance * np.sqrt(len(margins)) else np.asarray(solution.x)


def _is_opposing_direction(margins: FloatArray, contrast: FloatArray, z: FloatArray) -> bool:
    """Return True if z decreases `contrast`, and no separated cell's margin beyond roundoff."""
    decrease = -float(contrast @ z)
    return decrease > 0 and bool((z @ margins).min() >= -1e-6 * decrease)
