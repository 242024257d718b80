"""Fits by gradient descent: the metric, the step size, and the predicted and observed rates."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from softlogit import limits
from softlogit.analysis.existence.existence_certificate import (
    certify_existence,
    minimize_for_certificate,
    should_try_certificate,
)
from softlogit.analysis.spectrum.extreme_eigenvalues import (
    compute_contraction_rate,
    compute_gram_norm,
    compute_hessian_extremes,
    compute_lipschitz_constant,
    divide_or_inf,
)
from softlogit.analysis.spectrum.subspace import HessianSubspace, count_reduced_columns
from softlogit.array_types import FloatArray, SolveFunction
from softlogit.cost_model import CostModel
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.class_mapping import to_class_rows
from softlogit.fitting.preprocessing.decorrelation import find_near_dependencies
from softlogit.fitting.preprocessing.prepared_problem import PreparedProblem
from softlogit.fitting.preprocessing.scaling import CoordinateTransform
from softlogit.fitting.progress import compute_gradient_norm
from softlogit.fitting.result import FitResult, Iterate
from softlogit.fitting.smooth.minimize import minimize_smooth
from softlogit.fitting.smooth.solver_run import SolverRun
from softlogit.fitting.smooth.state import SolverState
from softlogit.kernels.runtime.tracing import record_phase
from softlogit.objective.class_bases import get_class_basis
from softlogit.objective.evaluation import Point
from softlogit.objective.problem import Problem
from softlogit.preconditioners.block_jacobi import BohningPreconditioner
from softlogit.records import replace_fields
from softlogit.solvers.gradient_descent import (
    StepSizeRule,
    iterate_gradient_descent,
    make_halving_options,
    scale_vector,
)
from softlogit.solvers.line_search import Step
from softlogit.solvers.protocols import EvaluatedPoint

STEP_RULE_NAMES = ("safe", "optimal", "backtracking")
# Under separation the error decreases as 1 / iterations, so further iterations change little.
DEFAULT_MAX_ITER_UNDER_SEPARATION = 1000
# Each step decreases F only slightly, so a stall takes many steps to detect.
MAX_STALLED_STEPS = 200
# A fixed step has diverged after this many steps without a new minimum of F.
MAX_NONDECREASING_STEPS = 100
# The slope of a step that decreases F by less than this fraction is rounding error.
MIN_MEASURABLE_RELATIVE_DECREASE = 1e-26


@dataclass(frozen=True)
class GradientDescentOptions:
    """The parameters of the public function `gradient_descent` that control the iteration."""

    step: float | str = "safe"
    accelerate: bool = False
    precondition: bool = False
    basis: str = "orthonormal"
    predict_rate: bool | None = None
    callback: Callable[[Iterate], bool] | None = None


def fit_gradient_descent(
    original: Problem,
    options: GradientDescentOptions,
    settings: SolverSettings,
    W0: FloatArray | None,
    has_max_iter: bool,
) -> FitResult:
    """Run gradient descent on `original` from `W0` or from 0, even if no optimum exists.

    `has_max_iter` is True if the user has set `max_iter`.
    """
    with original.limit_blas_threads():
        prepared_problem = PreparedProblem(original, coordinates=CoordinateTransform)
        initial_coef = (
            np.zeros(prepared_problem.problem.shape)
            if W0 is None
            else prepared_problem.to_solver(W0)
        )
        optimum = _find_certified_optimum(prepared_problem)
        if not has_max_iter and prepared_problem.is_separated():
            settings = replace(settings, max_iter=DEFAULT_MAX_ITER_UNDER_SEPARATION)
        needs_spectrum = options.step == "optimal" or options.predict_rate
        # A short run needs the separation test only if it converges.
        defers_separation_test = (
            has_max_iter
            and optimum is None
            and not needs_spectrum
            and _is_separation_test_expensive(prepared_problem, settings.max_iter)
        )
        return run_gradient_descent(
            prepared_problem, initial_coef, options, settings, defers_separation_test, optimum
        )


def _is_separation_test_expensive(prepared_problem: PreparedProblem, max_iter: int) -> bool:
    """Return True if the separation test costs more than both `max_iter` steps and 1e10 cycles.

    The test costs about as much as 30 Hessians.
    """
    costs = prepared_problem.problem.costs
    test_cycles = 30 * costs.estimate_exact_hessian_cycles(
        len(prepared_problem.unpenalized_features)
    )
    return test_cycles > max(max_iter * costs.iteration_cycles, 1e10)


def _find_certified_optimum(prepared_problem: PreparedProblem) -> FloatArray | None:
    """Return the optimum if Newton's method cheaply proves that it exists, or else None.

    That run also sets `prepared_problem.separation`.
    """
    problem = prepared_problem.problem
    if not should_try_certificate(problem):
        return None
    point = minimize_for_certificate(problem, prepared_problem.null_coef)
    separation = certify_existence(problem, point)
    problem.pass_counter.n_passes = 0
    if separation is None:
        return None
    prepared_problem.separation = separation
    return _to_class_columns(point.W)


def _to_class_columns(W: FloatArray) -> FloatArray:
    """Return `W` with one column for each class, even if there are two classes."""
    return np.ascontiguousarray(to_class_rows(W.T).T)


class DescentMetric:
    """The metric of the steps, which is defined in the user's coordinates.

    The passes run in the solver's coordinates. `optimum` must be None unless X has full rank.
    """

    def __init__(
        self,
        prepared_problem: PreparedProblem,
        options: GradientDescentOptions,
        optimum: FloatArray | None,
    ) -> None:
        self.optimum = optimum
        self.coordinates = prepared_problem.coordinates
        self.problem = prepared_problem.problem.with_all_classes()
        self.user_problem = prepared_problem.weighted_problem.with_all_classes()
        basis_name = "orthonormal" if options.precondition else options.basis
        self.class_basis = get_class_basis(basis_name, self.problem.n_outputs)
        self.class_metric = None
        if basis_name != "orthonormal":
            self.class_metric = self.class_basis @ self.class_basis.T

        self.preconditioner = None
        self.safe_step = 1.0
        n_features = self.problem.design.n_features
        if not options.precondition:
            gram_norm = compute_gram_norm(self.user_problem)
            lipschitz_constant = compute_lipschitz_constant(self.user_problem, gram_norm)
            class_metric_norm = 1 if self.class_metric is None else self.problem.n_outputs
            self.safe_step = 1 / (lipschitz_constant or 1) / class_metric_norm
        elif n_features > limits.MAX_FACTORIZATION_ORDER:
            raise ValueError(
                "precondition=True factorizes Böhning's bound, which is limited to "
                f"{limits.MAX_FACTORIZATION_ORDER:,} features; got {n_features:,}. "
                "Use precondition=False."
            )
        else:
            self.preconditioner = BohningPreconditioner(self.problem)

        # Every step calls these two functions, so the Euclidean case uses compiled ones.
        self.compute_direction: SolveFunction = self._compute_direction
        self.compute_gradient_norm: Callable[[EvaluatedPoint], float] = self._compute_gradient_norm
        if self.coordinates.is_identity:
            n_threads = self.problem.n_threads
            self.compute_gradient_norm = partial(compute_gradient_norm, n_threads=n_threads)
            if self.preconditioner is None and self.class_metric is None:
                scale = -self.coordinates.objective_scale
                self.compute_direction = partial(scale_vector, scale, n_threads)

    def _compute_direction(self, gradient: FloatArray) -> FloatArray:
        if self.preconditioner is not None:
            return self.preconditioner(-gradient)
        if not self.coordinates.is_identity:
            gradient = self.coordinates.to_solver(self.coordinates.unscale_gradient(gradient))
        if self.class_metric is not None:
            gradient = gradient @ self.class_metric
        return scale_vector(-self.coordinates.objective_scale, self.problem.n_threads, gradient)

    def _compute_gradient_norm(self, point: EvaluatedPoint) -> float:
        return float(np.linalg.norm(self.coordinates.unscale_gradient(point.gradient)))

    def compute_spectrum(self, W: FloatArray, null_objective: float) -> tuple[float, float]:
        """Return the extreme eigenvalues of the Hessian at the optimum, in this metric.

        If the optimum is unknown, `minimize_smooth` finds it from `W`.
        """
        is_full_rank = self.optimum is not None
        if self.optimum is None:
            W = minimize_smooth(self.problem, W, null_objective, SolverSettings(tol=1e-12)).point.W
        else:
            W = self.optimum
        if self.preconditioner is not None:
            subspace = HessianSubspace(self.problem, W, True, is_full_rank)
        else:
            user_W = self.coordinates.to_user(W)
            subspace = HessianSubspace(self.user_problem, user_W, False, is_full_rank)
        return compute_hessian_extremes(subspace, self.class_basis, "auto")

    def is_spectrum_within_budget(self, costs: CostModel, n_iterations: int) -> bool:
        """Return True if the spectrum costs at most a tenth of `n_iterations`, or about 0.1 s."""
        n_columns = count_reduced_columns(self.problem)
        spectrum_cycles = (
            3 * costs.estimate_exact_hessian_cycles(n_columns - 1)
            + (n_columns * (costs.n_outputs - 1)) ** 3 / 8
            + 30 * costs.iteration_cycles
        )
        return spectrum_cycles <= max(0.1 * n_iterations * costs.iteration_cycles, 2e8)


def run_gradient_descent(
    prepared_problem: PreparedProblem,
    initial_coef: FloatArray,
    options: GradientDescentOptions,
    settings: SolverSettings,
    defers_separation_test: bool = False,
    optimum: FloatArray | None = None,
) -> FitResult:
    """Run gradient descent on `prepared_problem` from `initial_coef`, in the solver's coordinates.

    With `defers_separation_test`, a run that ends at `max_iter` or by its callback is not tested
    for separation. `optimum` is the certified optimum, if it is known.
    """
    record_phase("solver", "gradient descent")
    metric = DescentMetric(prepared_problem, options, optimum)
    problem = metric.problem
    initial_coef = _to_class_columns(initial_coef)
    assumes_optimum = (
        defers_separation_test
        or prepared_problem.separation is None
        or prepared_problem.separation.kind == "none"
    )
    rule_name = options.step if isinstance(options.step, str) else "fixed"
    if rule_name == "optimal" and not assumes_optimum:
        rule_name = "safe"
    spectrum = None
    if rule_name == "optimal":
        spectrum = metric.compute_spectrum(initial_coef, prepared_problem.null_objective)
    rule = _make_step_size_rule(rule_name, options, metric.safe_step, spectrum)
    step_length = rule.line_search_options.initial_length
    squared_gradient_norms: list[float] = []

    def iterate_steps(point: Point) -> Iterator[Step[Point]]:
        steps = iterate_gradient_descent(problem, metric.compute_direction, rule, point)
        if rule_name == "fixed" and step_length > 2 * metric.safe_step:
            return _check_divergence(point, steps, step_length, metric.safe_step, settings.max_iter)
        return steps

    def report_step(step: Step[Point]) -> bool:
        """Record the gradient norm in the metric, and return True if the callback stops."""
        point = step.point
        is_measurable = step.decrease > MIN_MEASURABLE_RELATIVE_DECREASE * point.value
        squared_gradient_norms.append(-step.slope_before if is_measurable else 0.0)
        if options.callback is None:
            return False
        coef = prepared_problem.to_user(point.W)
        scale = prepared_problem.coordinates.objective_scale
        objective = point.value * scale
        gradient_norm = metric.compute_gradient_norm(point) * scale
        iteration = len(squared_gradient_norms)
        return options.callback(
            Iterate(iteration, coef[:, :-1], coef[:, -1], objective, gradient_norm)
        )

    # With nearly collinear columns, rounding error dominates both the gap and the eigenvalues.
    is_well_conditioned = (
        optimum is not None
        or find_near_dependencies(prepared_problem.weighted_problem, prepared_problem.coordinates)
        is None
    )
    with SolverRun(
        problem,
        prepared_problem.null_objective,
        replace_fields(settings, should_polish=False),
        SolverState(),
        metric.compute_gradient_norm,
        can_certify=assumes_optimum and is_well_conditioned,
    ) as run:
        evaluate_start = partial(problem.evaluate, initial_coef)
        point = run.run_solver(evaluate_start, iterate_steps, report_step, MAX_STALLED_STEPS)
        result = run.build_result(point)

    if defers_separation_test and result.status in ("max_iter", "stopped"):
        prepared_problem.separation = None
    predicts_rate = options.predict_rate
    if predicts_rate is None:
        predicts_rate = (
            is_well_conditioned
            and metric.is_spectrum_within_budget(problem.costs, len(squared_gradient_norms))
            and any(problem.design.column_max_abs.tolist())
        )
    has_rate = assumes_optimum and not defers_separation_test and rule_name != "backtracking"
    if spectrum is None and predicts_rate and has_rate:
        # The reported number of passes excludes those for the spectrum.
        n_passes = problem.pass_counter.n_passes
        spectrum = metric.compute_spectrum(result.point.W, prepared_problem.null_objective)
        problem.pass_counter.n_passes = n_passes
    return prepared_problem.build_result(
        result,
        settings.tol,
        step_rule=rule_name,
        step=None if rule_name == "backtracking" else step_length,
        predicted_rate=None if spectrum is None else _predict_rate(rule, *spectrum),
        observed_rate=_measure_rate(squared_gradient_norms),
    )


def _make_step_size_rule(
    rule_name: str,
    options: GradientDescentOptions,
    safe_step: float,
    spectrum: tuple[float, float] | None,
) -> StepSizeRule:
    """Return the rule called `rule_name`. Only the optimal rule has a `spectrum`."""
    momentum = None if options.accelerate else 0.0
    if rule_name == "backtracking":
        line_search_options = make_halving_options(2 * safe_step, safe_step, 0.5)
        return StepSizeRule(line_search_options, growth_factor=1.25, momentum=momentum)
    if spectrum is None:
        length = safe_step if isinstance(options.step, str) else options.step
        return StepSizeRule(make_halving_options(length, length), momentum=momentum)

    lambda_min, lambda_max = spectrum
    # A step of exactly 2 / lambda_max would not contract the direction of maximum curvature.
    lambda_min = max(lambda_min, 1e-9 * lambda_max)
    if options.accelerate:
        sqrt_ratio = math.sqrt(lambda_min / lambda_max)
        line_search_options = make_halving_options(1 / lambda_max, safe_step, 0.25)
        return StepSizeRule(line_search_options, momentum=(1 - sqrt_ratio) / (1 + sqrt_ratio))
    # Near the optimum, the optimal step achieves at least this fraction of the linear decrease.
    decrease_fraction = lambda_min / (lambda_min + lambda_max)
    length = 2 / (lambda_min + lambda_max)
    return StepSizeRule(make_halving_options(length, safe_step, decrease_fraction / 2))


def _check_divergence(
    start: Point, steps: Iterator[Step[Point]], length: float, safe_step: float, max_iter: int
) -> Iterator[Step[Point]]:
    """Yield `steps`, which have the fixed `length`, and raise ValueError if they diverge.

    The loss grows only linearly, so a step that is too long may oscillate without overflow.
    """
    min_value = start.value
    last_progress_iteration = 0
    for iteration, step in enumerate(steps, 1):
        value = step.point.value
        if value < min_value * (1 - 1e-13) or step.decrease < 1e-11 * value:
            min_value = min(min_value, value)
            last_progress_iteration = iteration
        is_oscillating = iteration - last_progress_iteration > MAX_NONDECREASING_STEPS
        ends_above_start = iteration == max_iter and value > start.value
        if not math.isfinite(value) or is_oscillating or ends_above_start:
            raise ValueError(
                f"Gradient descent diverges with step={length:g}: the objective has not decreased "
                f"since iteration {last_progress_iteration}. Use a step below "
                f"{2 * safe_step:.3g}, which guarantees descent, or step='safe', 'optimal' or "
                "'backtracking'."
            )
        yield step


def _predict_rate(rule: StepSizeRule, lambda_min: float, lambda_max: float) -> float:
    """Return the asymptotic contraction factor of one step under `rule`."""
    length = rule.line_search_options.initial_length
    if rule.momentum == 0:
        return compute_contraction_rate(length, lambda_min, lambda_max)
    return 1 - math.sqrt(min(length * lambda_min, 1))


def _measure_rate(squared_gradient_norms: list[float]) -> float | None:
    """Return the contraction factor of the gradient norm, over the last tenth of the steps.

    The first 0 in `squared_gradient_norms` and all later entries are excluded, because those steps
    are dominated by rounding error.
    """
    norms = squared_gradient_norms
    n_steps = norms.index(0.0) if 0.0 in norms else len(norms)
    window = 2 * max(1, n_steps // 20)
    if n_steps <= window:
        return None
    return float(divide_or_inf(norms[n_steps - 1], norms[n_steps - 1 - window]) ** (0.5 / window))
