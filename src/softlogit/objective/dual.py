"""The dual variables of the loss: probabilities Q that are updated separately from W.

Q is stored as the offsets log Q. At W = 0, a `Problem` with those offsets has the probabilities Q,
so its passes compute the Hessian H(Q) and products with it.

The optimum satisfies X'S(Q - T) + ridge W = 0 and Q = softmax(Z), where Z has the logits and S the
row weights. In each row, let the logit error e be z - log q minus its mean under q. Newton's method
on both equations then takes the step

    (H(Q) + ridge) V = -X'S(Q (1 + e) - T) - ridge W,    q <- q (1 + e), with e evaluated at W + V.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.designs.protocol import PassRequest
from softlogit.designs.targets import Targets
from softlogit.kernels.steps.dual_update import update_dual_probabilities
from softlogit.objective.problem import Problem


class DualPoint(NamedTuple):
    """A dual iterate: the probabilities Q, and the terms of the Newton step from (Q, W)."""

    problem: Problem
    """The problem whose offsets are log Q."""
    gradient: FloatArray
    """The loss gradient in the Newton system, X'S(Q (1 + e) - T)."""
    divergence: float
    """The sum of s q e^2 / 2, which approximates the KL divergence of Q from softmax(Z)."""


def compute_dual_point(
    problem: Problem,
    W: FloatArray,
    previous_point: DualPoint | None = None,
    negligible_probability: float = 0.0,
) -> DualPoint:
    """Return the dual point after the step from `previous_point` to the coefficients `W`.

    If `previous_point` is None, Q is softmax(Z). Otherwise each probability is at least
    min(softmax(Z), `negligible_probability`), so a tiny probability can increase to that value in
    one step.
    """
    targets = problem.targets
    logits = problem.compute_logits(W)
    if targets.offset is not None:
        logits += targets.offset
    previous_offset = None if previous_point is None else previous_point.problem.targets.offset
    offset, divergence = update_dual_probabilities(
        logits, previous_offset, targets, negligible_probability, problem.n_threads
    )
    weighted_residuals = logits  # The kernel overwrote `logits` with the residuals to save memory.
    problem.pass_counter.n_passes += 2
    dual_problem = replace(problem, targets=replace(targets, offset=offset))
    return DualPoint(dual_problem, _multiply_transposed(problem, weighted_residuals), divergence)


def compute_dual_probabilities(dual_problem: Problem) -> FloatArray:
    """Return Q, with shape (n_rows, n_classes), from the `problem` of a `DualPoint`."""
    offset_only_problem = dual_problem.take_columns(np.arange(0))
    W = np.zeros((2, dual_problem.n_outputs))
    return offset_only_problem.compute_row_outputs("probability", W)


def _multiply_transposed(problem: Problem, row_values: FloatArray) -> FloatArray:
    """Return [X 1]' row_values, from a pass at W = 0 that has `row_values` as its offsets."""
    product = np.empty(problem.shape)
    request = PassRequest("logit", np.zeros(problem.shape), sums=product)
    problem.design.run_pass(request, Targets(problem.targets.n_classes, offset=row_values))
    product[-1] = np.einsum("nk->k", row_values) * problem.intercept
    return product
