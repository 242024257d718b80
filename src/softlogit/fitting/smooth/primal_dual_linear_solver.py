"""The linear systems of primal-dual Newton: their preconditioner, precision and budget."""

import math
from itertools import islice
from typing import NamedTuple

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.cost_model import (
    INFINITE_COST,
    ITERATION_OVERHEAD_CYCLES,
    CostModel,
    PreconditionerCost,
)
from softlogit.designs.protocol import Design
from softlogit.fitting.smooth.policy import SolverPolicy
from softlogit.kernels.linalg.vector_ops import add_ridge
from softlogit.kernels.runtime.tracing import record_phase, record_work
from softlogit.objective.problem import Problem
from softlogit.preconditioners.class_cluster_blocks import ClusterBlockPreconditioner
from softlogit.preconditioners.hessian import HessianPreconditioner
from softlogit.preconditioners.protocol import Preconditioner, PreconditionerFactory
from softlogit.preconditioners.rebuild_policy import RebuildPolicy
from softlogit.preconditioners.sparse_low_rank import SparseLowRankPreconditioner
from softlogit.records import replace_fields
from softlogit.solvers.conjugate_gradients import iterate_conjugate_gradients

# The expected number of primal-dual Newton steps in a fit.
EXPECTED_STEP_COUNT = 15
# The budget is BUDGET_MULTIPLE times the estimated cost of the completed steps, plus
# BUDGET_SLACK_FRACTION of the estimated cost of a fit, which allows for one ill-conditioned system.
BUDGET_MULTIPLE = 2.0
BUDGET_SLACK_FRACTION = 0.5
# Conjugate gradients stop at this fraction of the minimum initial r' inv(M) r of all steps. The
# current step's own initial value can be dominated by a few probabilities that have overshot.
RELATIVE_RESIDUAL_TOLERANCE = 0.01
MAX_PRODUCTS_PER_SOLVE = 200
# The maximum build cost, in Hessian-vector products, at which the exact Hessian may replace another
# preconditioner.
MAX_REPLACEMENT_COST_PRODUCTS = 2 * MAX_PRODUCTS_PER_SOLVE
# A preconditioner is rebuilt once the Hessian-vector products since its build cost these multiples
# of the build. The limits apply between Newton steps and within a step, respectively.
MAX_AGE_BETWEEN_STEPS_BUILDS = 1.0
MAX_AGE_WITHIN_STEP_BUILDS = 2.5
# The limits on `condition_estimate` for products with the 16-bit copy of X, and in float32.
MAX_QUANTIZED_CONDITION = 1e6
MAX_FLOAT32_CONDITION = 1e9


class PrimalDualCandidate(NamedTuple):
    """A preconditioner, with the cycles of one build, of one product and of an entire fit."""

    name: str
    build: PreconditionerFactory
    build_cycles: float
    product_cycles: float
    total_cycles: float
    is_revised: bool = False
    """Whether `total_cycles` was raised after an overrun."""


def list_primal_dual_candidates(
    costs: CostModel, policy: SolverPolicy
) -> list[PrimalDualCandidate]:
    """Return the cheapest candidate, followed by the exact Hessian if that is not the cheapest.

    The list omits candidates that `policy` disables or that do not fit in memory.
    """
    if not policy.use_primal_dual:
        return []

    def make_candidate(
        name: str, build: PreconditionerFactory, cost: PreconditionerCost, products_per_step: float
    ) -> PrimalDualCandidate:
        product_cycles = costs.iteration_cycles + cost.solve_cycles + ITERATION_OVERHEAD_CYCLES
        step_cycles = (
            costs.estimate_dual_step_cycles()
            + cost.build_cycles / 2
            + products_per_step * product_cycles
        )
        return PrimalDualCandidate(
            name, build, cost.build_cycles, product_cycles, EXPECTED_STEP_COUNT * step_cycles
        )

    exact_hessian = make_candidate(
        "exact Hessian",
        HessianPreconditioner,
        costs.estimate_float64_hessian_cost() if policy.use_exact_hessian else INFINITE_COST,
        products_per_step=4,
    )
    cluster_blocks = make_candidate(
        "cluster blocks",
        ClusterBlockPreconditioner,
        costs.estimate_cluster_blocks_cost() if policy.use_cluster_blocks else INFINITE_COST,
        # With few rows for each feature, single rows couple the classes, so clusters help less.
        products_per_step=15 if costs.design_size.n_rows > 2 * costs.n_terms else 60,
    )
    low_rank = make_candidate(
        "low rank",
        SparseLowRankPreconditioner,
        costs.estimate_low_rank_cost() if policy.use_sparse_low_rank else INFINITE_COST,
        products_per_step=20,
    )
    cheapest_candidate = min(
        exact_hessian, cluster_blocks, low_rank, key=lambda candidate: candidate.total_cycles
    )
    candidates = (
        [cheapest_candidate]
        if cheapest_candidate is exact_hessian
        else [cheapest_candidate, exact_hessian]
    )
    return [candidate for candidate in candidates if candidate.total_cycles < math.inf]


class PrimalDualLinearSolver:
    """Solve the Newton systems by conjugate gradients, preconditioned by `candidates[0]`.

    `quantized_design` is a 16-bit copy of X that L-BFGS has found to be accurate, if there is one.
    """

    def __init__(
        self,
        candidates: list[PrimalDualCandidate],
        policy: SolverPolicy,
        quantized_design: Design | None = None,
    ) -> None:
        self.candidates = candidates
        self.policy = policy
        self.quantized_design = quantized_design
        self.preconditioner: Preconditioner | None = None
        self.products_since_build = 0
        self.min_initial_residual = math.inf
        # `step_count` and `elapsed_cycles` count from the first use of the current candidate.
        self.step_count = 0
        self.elapsed_cycles = 0.0

    def is_over_budget(self) -> bool:
        """Return True if the linear systems have cost more than the current candidate allows."""
        candidate = self.candidates[0]
        if candidate.is_revised:
            return self.elapsed_cycles > candidate.total_cycles
        fit_fraction = (
            BUDGET_MULTIPLE * self.step_count / EXPECTED_STEP_COUNT + BUDGET_SLACK_FRACTION
        )
        return self.elapsed_cycles > fit_fraction * candidate.total_cycles

    def revise_candidates(self) -> list[PrimalDualCandidate]:
        """Return the candidates, with the cost of the current one estimated from its steps so far.

        That cost at least doubles, and the candidate is dropped if the next one is then cheaper.
        """
        current_candidate, *alternatives = self.candidates
        observed_cycles = EXPECTED_STEP_COUNT * self.elapsed_cycles / self.step_count
        current_candidate = current_candidate._replace(
            total_cycles=max(observed_cycles, 2 * current_candidate.total_cycles), is_revised=True
        )
        if alternatives and alternatives[0].total_cycles < current_candidate.total_cycles:
            return alternatives
        return [current_candidate, *alternatives]

    def compute_newton_step(self, dual: Problem, gradient: FloatArray) -> FloatArray:
        """Return an approximation of -inv(H) `gradient`, for the Hessian H of `dual` at W = 0."""
        candidate = self.candidates[0]
        V = np.zeros(dual.shape)
        self.step_count += 1

        build_products = candidate.build_cycles / candidate.product_cycles
        rebuild_policy = RebuildPolicy(max_age=MAX_AGE_BETWEEN_STEPS_BUILDS * build_products)
        age = self.products_since_build
        if self.preconditioner is not None and not rebuild_policy.is_stale(age):
            max_products = MAX_AGE_WITHIN_STEP_BUILDS * build_products - age
            if self._refine_solution(self.preconditioner, dual, gradient, V, max_products):
                return V

        if self.preconditioner is None:
            self.preconditioner = candidate.build(dual, np.zeros(dual.shape))
        else:
            problem = self._quantize_if_accurate(self.preconditioner, dual)
            self.preconditioner.rebuild(problem, np.zeros(dual.shape))
        self.products_since_build = 0
        self.elapsed_cycles += candidate.build_cycles

        # Switch to the next candidate if the Hessian-vector products of this solve cost more than
        # MAX_AGE_WITHIN_STEP_BUILDS builds of that candidate.
        next_cycles = self.candidates[1].build_cycles if len(self.candidates) > 1 else math.inf
        next_build_products = next_cycles / candidate.product_cycles
        max_products = MAX_AGE_WITHIN_STEP_BUILDS * next_build_products
        is_solved = self._refine_solution(self.preconditioner, dual, gradient, V, max_products)
        if is_solved or next_build_products > MAX_REPLACEMENT_COST_PRODUCTS:
            return V
        self.candidates = self.candidates[1:]
        self.preconditioner = None
        self.step_count = 0
        self.elapsed_cycles = 0.0
        return self.compute_newton_step(dual, gradient)

    def _quantize_if_accurate(self, preconditioner: Preconditioner, dual: Problem) -> Problem:
        """Return `dual` on the 16-bit copy of X if its conditioning allows, or else `dual`."""
        is_accurate = preconditioner.condition_estimate < MAX_QUANTIZED_CONDITION
        if self.quantized_design is None or not is_accurate:
            return dual
        return replace_fields(dual, design=self.quantized_design)

    def _refine_solution(
        self,
        preconditioner: Preconditioner,
        dual: Problem,
        gradient: FloatArray,
        V: FloatArray,
        max_products: float,
    ) -> bool:
        """Improve `V` in place, and return True if it converges within `max_products` products."""
        is_well_conditioned = preconditioner.condition_estimate < MAX_FLOAT32_CONDITION
        uses_float32 = is_well_conditioned and not self.policy.is_small_problem(dual.costs)
        zeros = np.zeros(dual.shape, np.float32 if uses_float32 else np.float64)
        problem = self._quantize_if_accurate(preconditioner, dual)
        sample = preconditioner.sample_hessian_rows(problem)
        record_phase("preconditioner", self.candidates[0].name)
        record_phase("number format", zeros.dtype.name if problem is dual else "16-bit X")

        def multiply_by_hessian(direction: FloatArray) -> FloatArray:
            self.products_since_build += 1
            self.elapsed_cycles += self.candidates[0].product_cycles
            record_work("primal-dual Hessian products", 1)
            product = sample.compute_loss_hessian_product(zeros, direction)[0]
            add_ridge(dual.ridge, direction, product, dual.n_threads)
            return product

        correction = zeros.copy()
        residual = np.negative(gradient, dtype=zeros.dtype)
        is_resumed = V.any()
        if is_resumed:
            residual -= multiply_by_hessian(V.astype(zeros.dtype))
        squared_norms = iterate_conjugate_gradients(
            multiply_by_hessian, preconditioner, correction, residual, dual.n_threads
        )
        initial_squared_norm = next(squared_norms)
        if not is_resumed:
            self.min_initial_residual = min(self.min_initial_residual, initial_squared_norm)
        tolerance = RELATIVE_RESIDUAL_TOLERANCE * self.min_initial_residual
        n_products = math.ceil(min(max_products, MAX_PRODUCTS_PER_SOLVE))
        is_solved = any(norm <= tolerance for norm in islice(squared_norms, n_products))
        V += correction
        return is_solved
