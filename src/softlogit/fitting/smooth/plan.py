"""The phases of a smooth fit, and the conditions under which each one runs."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from softlogit.cost_model import CostModel
from softlogit.fitting.smooth.policy import SolverPolicy
from softlogit.fitting.smooth.state import SolverState

# The maximum cost of the Hessian at which a small problem uses Newton's method. Above it, a Hessian
# in every step costs more than the interpreter overhead of the preconditioners of L-BFGS.
MAX_NEWTON_HESSIAN_CYCLES = 1.7e6


class Phase(NamedTuple):
    """One run of one solver, from the last point of the previous phase."""

    solver: Literal["Newton", "L-BFGS", "primal-dual"]
    preconditioner: Literal["scheduled", "budgeted", "damped Hessian"] | None
    """Chosen by `PreconditionerSchedule` if "scheduled", and by `FallbackBudget` if "budgeted"."""
    number_format: Literal["float32", "float64"]
    """The type of W. The passes of a float32 phase may read a 16-bit copy of X."""
    is_fallback: bool = False
    """Whether the phase is part of the fallback, so that slow progress cannot interrupt it."""


NEWTON = Phase("Newton", None, "float64")
LBFGS_FLOAT32 = Phase("L-BFGS", "scheduled", "float32")
LBFGS_FLOAT64 = Phase("L-BFGS", "scheduled", "float64")
PRIMAL_DUAL = Phase("primal-dual", "budgeted", "float64", is_fallback=True)
DAMPED_LBFGS = Phase("L-BFGS", "damped Hessian", "float64", is_fallback=True)
FINAL_LBFGS = Phase("L-BFGS", "scheduled", "float64", is_fallback=True)


def choose_solver(requested_solver: str, costs: CostModel, policy: SolverPolicy) -> str:
    """Return "newton" or "quasi-newton" for the parameter `solver`, which may be "auto"."""
    if requested_solver == "newton" and costs.estimate_exact_hessian_cycles() == math.inf:
        raise ValueError(
            "solver='newton' needs the Hessian, which is limited to "
            f"{math.isqrt(costs.max_matrix_entries):,} unknowns; got {costs.n_unknowns:,}. "
            "Use solver='auto'."
        )
    if requested_solver != "auto":
        return requested_solver
    return "newton" if prefers_newton(costs, policy) else "quasi-newton"


def prefers_newton(costs: CostModel, policy: SolverPolicy) -> bool:
    return (
        policy.use_newton
        and policy.is_small_problem(costs)
        and costs.estimate_exact_hessian_cycles() <= MAX_NEWTON_HESSIAN_CYCLES
    )


def plan_phases(solver: str, costs: CostModel, state: SolverState) -> Iterator[Phase]:
    """Yield the phases of a fit by `solver`. The caller runs each before it requests the next.

    The next phase depends on `state.termination_reason`. L-BFGS is "interrupted" if it converges
    too slowly, and primal-dual Newton if it exceeds its budget.
    """
    if solver == "newton":
        yield NEWTON
        return

    if state.fallback_optimum is None:
        uses_float32 = state.policy.use_float32_steps and not state.policy.is_small_problem(costs)
        if uses_float32:
            yield LBFGS_FLOAT32
        if not uses_float32 or state.termination_reason == "stalled":
            yield LBFGS_FLOAT64
        if state.termination_reason != "interrupted":
            return

    # Each overrun at least doubles the budget of primal-dual Newton, so there are few rounds.
    while state.fallback_budget.candidates:
        yield PRIMAL_DUAL
        if state.termination_reason == "stalled":
            break
        if state.termination_reason != "interrupted":
            return
        yield LBFGS_FLOAT64
        if state.termination_reason in ("done", "max_iter"):
            return

    yield DAMPED_LBFGS if state.fallback_budget.allows_damped_hessian else FINAL_LBFGS
