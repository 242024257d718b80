"""Existence of the optimum if coefficients have bounds but no penalty.

A separating direction makes the loss decrease without a minimum only if the bounds allow it.
"""

import numpy as np

from softlogit import limits
from softlogit.analysis.existence.detection import (
    SeparationResult,
    ShardedSeparationError,
    detect_separation,
    verify_separating_direction,
)
from softlogit.analysis.existence.existence_certificate import certify_existence
from softlogit.array_types import FloatArray, IndexArray
from softlogit.fitting.preprocessing.class_mapping import to_stored_rows
from softlogit.fitting.smooth.certificate import compute_max_sample_stride
from softlogit.fitting.smooth.policy import get_policy
from softlogit.objective.coefficient_bounds import CoefficientBounds
from softlogit.objective.penalties import make_zero_penalty
from softlogit.objective.problem import Problem
from softlogit.records import replace_fields

# The evidence of an undecided test, whose separating direction violates the bounds.
INFEASIBLE_DIRECTION_EVIDENCE = "the classes are separated, but possibly only outside the bounds"


def find_divergent_features(problem: Problem, W: FloatArray | None = None) -> IndexArray:
    """Return the unpenalized features whose coefficients can diverge within their bounds.

    If `W` is given, the features whose coefficients all equal a bound in `W` are excluded.
    """
    features = problem.find_unpenalized_features()
    if (bounds := problem.penalty.bounds) is None or not features.size:
        return features
    if W is not None:
        features = bounds.select_interior_features(W, features)
    can_diverge = (np.isinf(bounds.lower) | np.isinf(bounds.upper)).any(axis=1)
    return np.asarray(features[can_diverge[features]])


def detect_bounded_separation(
    problem: Problem, features: IndexArray, W: FloatArray | None = None
) -> SeparationResult:
    """Run the separation test on `features`, and accept only a direction within the bounds.

    The fitted coefficients `W`, if given, may certify a minimum or be a separating direction.
    """
    if W is not None and _can_try_certificate(problem, len(features)):
        point = problem.evaluate(W)
        can_use_subsample = compute_max_sample_stride(problem.costs, get_policy()) > 0
        for sample in (problem.subsample[0], problem) if can_use_subsample else (problem,):
            if certificate := certify_existence(problem, point, features, sample):
                return certificate
    subproblem = problem.take_columns(features)
    assert subproblem.penalty.bounds is not None
    cone = subproblem.penalty.bounds.to_recession_cone()
    subproblem = replace_fields(subproblem, penalty=make_zero_penalty(len(features)))
    try:
        separation = detect_separation(subproblem)
    except ShardedSeparationError as error:
        if _is_in_cone(error.direction, cone):
            raise
        return SeparationResult("undecided", INFEASIBLE_DIRECTION_EVIDENCE)
    if separation.direction is None or _is_in_cone(separation.direction, cone):
        return separation
    if W is not None and (
        complete_separation := verify_separating_direction(
            subproblem, cone.clip(W[np.append(features, -1)])
        )
    ):
        return complete_separation
    return SeparationResult("undecided", INFEASIBLE_DIRECTION_EVIDENCE)


def _can_try_certificate(problem: Problem, n_features: int) -> bool:
    n_unknowns = (n_features + 1) * (problem.targets.n_classes - 1)
    return (
        problem.in_memory
        and n_unknowns < problem.design.n_rows
        and n_unknowns <= limits.MAX_FACTORIZATION_ORDER
        and problem.costs.estimate_exact_hessian_cycles(n_features) < np.inf
    )


def _is_in_cone(direction: FloatArray, cone: CoefficientBounds) -> bool:
    """Return whether `direction`, plus a constant for each feature, is within `cone`."""
    direction = to_stored_rows(direction.T).T
    if direction.shape[1] == 1:
        return np.array_equal(cone.clip(direction), direction)
    # Classes that the direction ties differ by a rounding error.
    tolerances = 1e-12 * abs(direction).max(axis=1)
    min_shifts = (cone.lower - direction).max(axis=1)
    return bool((min_shifts <= (cone.upper - direction).min(axis=1) + tolerances).all())
