"""Refine a fit to full precision, and compute its covariance and its coefficients' statuses."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from softlogit.analysis.existence.detection import (
    SeparationResult,
    detect_separation,
    verify_separating_direction,
)
from softlogit.analysis.existence.row_space import compute_row_space, get_fixed_normals
from softlogit.array_types import Array, FloatArray, IndexArray, Mask, SolveFunction
from softlogit.designs.protocol import InMemoryDesign
from softlogit.designs.shard import LazyValue
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.preprocessing.class_mapping import drop_zero_weights, to_stored_rows
from softlogit.fitting.preprocessing.decorrelation import make_conditioning_transform
from softlogit.fitting.preprocessing.prepared_problem import fit_null_model
from softlogit.fitting.result import FitResult
from softlogit.fitting.unpenalized.firth import compute_firth_constant, minimize_firth
from softlogit.fitting.unpenalized.whitening import (
    ObservedData,
    ScaledProblem,
    WhitenedForFirth,
    WhitenedForLikelihood,
    WhitenedProblem,
    is_within_limits,
)
from softlogit.inference.covariance import invert_information
from softlogit.inference.estimability import classify_contrasts
from softlogit.inference.fit_state import Estimate, TrainingRows
from softlogit.inference.sample import InMemorySample, Sample, SampledRows
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.inference.sandwich import compute_sandwich
from softlogit.inference.sharded_sample import ShardedSample, ShardedSampling
from softlogit.inference.unit_moments import compute_sandwich_moments
from softlogit.kernels.data.dense_scan import select_evenly_spaced_rows
from softlogit.kernels.linalg.lapack import invert_if_well_conditioned
from softlogit.objective.class_bases import (
    flatten_coefficients,
    get_reference_transform,
    unflatten_coefficients,
)
from softlogit.objective.evaluation import Point
from softlogit.objective.hessian import compute_orthonormal_hessian
from softlogit.objective.jeffreys import FirthObjective
from softlogit.objective.problem import Problem
from softlogit.objective.sharded_problem import ShardedProblem
from softlogit.preconditioners.full_hessian import FullHessian
from softlogit.solvers.driver import run_solver
from softlogit.solvers.lbfgs import RebuildOnLargeDecrease, iterate_lbfgs

# Refinement terminates when a step decreases the loss by less than this tolerance * min(loss, 1).
REFINEMENT_TOLERANCE = 1e-20
# The inverse of a Hessian with a unit diagonal has ten correct digits if its norm is below this.
MAX_CONDITION_ESTIMATE = 1e5


class RefinedFit(NamedTuple):
    """An optimum in whitened coordinates."""

    whitened: WhitenedProblem
    problem: Problem
    """The problem that `point` minimizes. Under separation it is the limit model."""
    point: Point
    """The optimum, with the unpenalized loss."""
    null_basis: FloatArray
    """Spans the null space of the limit model's Hessian."""
    separation: SeparationResult | None = None
    """None if the estimate is known to be finite."""
    inverse_hessian: FloatArray | None = None
    """None unless the refinement computed it and found it well conditioned."""


def refine_estimate(
    observed_data: ObservedData,
    result: FitResult,
    reference_index: int,
    sampling: SamplingDesign | ShardedSampling,
) -> Estimate:
    """Return the state for inference. `reference_index` counts only the classes with weight."""
    model = result.rows.take(observed_data.active_classes, axis=0)
    arguments = observed_data.weighted_problem, model, result
    if result.solver == "firth":
        fit = _refine_firth_fit(*arguments)
    else:
        fit = _accept_precise_fit(*arguments) or _refine_likelihood_fit(*arguments)
    whitened_problem, null_basis = fit.whitened, fit.null_basis
    if fit.inverse_hessian is None:
        covariance, flat_directions = invert_information(fit.problem, fit.point.W, null_basis)
    else:
        covariance, flat_directions = fit.inverse_hessian, null_basis
    contrasts = _build_table_contrasts(whitened_problem, reference_index)
    statuses = _classify_coefficients(fit, contrasts)
    aliases: FloatArray = np.zeros((len(whitened_problem.to_user), 0))
    if whitened_problem.space is not None and whitened_problem.space.basis is not None:
        statuses[~contrasts.any(axis=1)] = "aliased"
        aliases = whitened_problem.coordinates.to_user(
            whitened_problem.space.compute_null_vectors()
        )

    if flat_directions.size:
        variances = np.einsum("ij,ij->i", contrasts @ covariance, contrasts)
        is_flat = ((contrasts @ flat_directions) ** 2).sum(axis=1) > variances
        statuses[is_flat & (statuses == "finite")] = "undetermined"
        if is_flat.any():
            null_basis = np.hstack([null_basis, flat_directions])

    W = fit.point.W
    sample = _create_sample(observed_data.weighted_problem, fit.problem, sampling)
    bread, moments, unreplicated_direction = None, None, None
    if sample.sampling.cov_type != "model":
        bread = covariance
        covariance = compute_sandwich(sample, W, bread)
        moments = compute_sandwich_moments(sample, W, contrasts)
        if moments is not None and not moments.is_replicated.all():
            unreplicated_basis = moments.get_unreplicated_directions()
            unreplicated_direction = _draw_direction(whitened_problem, unreplicated_basis)

    targets = whitened_problem.problem.targets
    rows = None
    if isinstance(sample, InMemorySample):
        cells = None if fit.separation is None else fit.separation.cells
        rows = TrainingRows.from_sample(sample.rows, targets, cells)
    return Estimate(
        W=W[:-1],
        covariance=covariance,
        to_user=whitened_problem.to_user,
        aliases=aliases,
        contrasts=contrasts,
        kinds=statuses,
        separation="none" if fit.separation is None else fit.separation.kind,
        loglik=-fit.point.value,
        null_loglik=-_compute_null_loss(observed_data),
        has_offset=targets.offset is not None,
        training_rows=rows,
        sharded_rows=sample if isinstance(sample, ShardedSample) else None,
        drift=_draw_direction(whitened_problem, null_basis) if null_basis.size else None,
        bread=bread,
        moments=moments,
        unreplicated_direction=unreplicated_direction,
    )


def _create_sample(
    weighted_problem: Problem, problem: Problem, sampling: SamplingDesign | ShardedSampling
) -> Sample[SampledRows]:
    """Return the rows of `problem`, which is `weighted_problem` on whitened columns."""
    columns = (weighted_problem.design.column_max_abs == 1).nonzero()[0]
    if isinstance(sampling, SamplingDesign):
        masks = _read_binary_columns(columns, weighted_problem.design)
        indicators = {j: is_one for j, is_one in masks.items() if not is_one.all()}
        return InMemorySample(SampledRows(problem, sampling, indicators))
    assert isinstance(problem, ShardedProblem)
    assert isinstance(weighted_problem, ShardedProblem)
    shard_masks = LazyValue(
        partial(_read_binary_columns, columns), weighted_problem.design.lazy_value
    )
    indicator_columns = []
    if columns.size:
        n_ones = problem.design.cluster.sum_values(partial(_count_ones, columns), shard_masks)
        indicator_columns = columns[n_ones < problem.design.n_rows].tolist()
    rows = problem.create_shard_state(
        lambda shard, design, masks: SampledRows(
            shard, design.sampling, {j: masks[j] for j in indicator_columns}
        ),
        sampling.shard_sampling,
        shard_masks,
    )
    sample: object = ShardedSample(problem.design.cluster, rows, sampling, problem.design.n_rows)
    return cast("Sample[SampledRows]", sample)


def _refine_firth_fit(
    weighted_problem: Problem, model: FloatArray, result: FitResult
) -> RefinedFit:
    whitened_problem = WhitenedForFirth(weighted_problem)
    problem = whitened_problem.problem
    objective = FirthObjective(problem, whitened_problem.log_gram)
    point = objective.evaluate(whitened_problem.from_model(model))
    value = point.value + compute_firth_constant(whitened_problem, objective)
    _check_training_data(value, whitened_problem.coordinates.objective_scale, result, None)

    point = problem.evaluate(minimize_firth(objective, point, SolverSettings()).point.W)
    return RefinedFit(whitened_problem, problem, point, _make_empty_basis(problem))


def _accept_precise_fit(
    weighted_problem: Problem, model: FloatArray, result: FitResult
) -> RefinedFit | None:
    """Return a `RefinedFit` of the unchanged `model`, or None if it needs refinement or whitening.

    A well-conditioned Hessian also proves that X has full rank, which saves a factorization.
    """
    existence = result.existence
    n_terms = weighted_problem.design.n_features + weighted_problem.intercept
    has_full_rank = existence is not None and existence.rank == n_terms
    is_precise = (
        _has_proved_existence(weighted_problem, result) and result.gap < REFINEMENT_TOLERANCE
    )
    if not (has_full_rank and is_precise and is_within_limits(weighted_problem, n_terms)):
        return None
    scaled_problem = ScaledProblem(weighted_problem)
    problem, W = scaled_problem.problem, scaled_problem.from_model(model)
    point = problem.evaluate(W)
    hessian = compute_orthonormal_hessian(problem, W)
    covariance = invert_if_well_conditioned(hessian, MAX_CONDITION_ESTIMATE)
    if covariance is None or not _is_optimum(point, covariance):
        return None
    _check_training_data(point.value, scaled_problem.coordinates.objective_scale, result, None)
    return RefinedFit(scaled_problem, problem, point, covariance[:, :0], None, covariance)


def _refine_likelihood_fit(
    weighted_problem: Problem, model: FloatArray, result: FitResult
) -> RefinedFit:
    coordinates = make_conditioning_transform(weighted_problem)
    conditioned_problem, scale = coordinates.problem, coordinates.objective_scale
    # The fit's proof of existence applies, as the data are checked below to be the same.
    if _has_proved_existence(weighted_problem, result):
        separation = SeparationResult("none", "", compute_row_space(conditioned_problem))
    else:
        separation = detect_separation(conditioned_problem)
    whitened_problem = WhitenedForLikelihood(weighted_problem, coordinates, separation.space)
    V = np.ascontiguousarray(coordinates.to_solver(to_stored_rows(model).T))
    if separation.kind == "undecided":
        # The fitted coefficients may themselves be a separating direction.
        separation = verify_separating_direction(conditioned_problem, V) or separation
    _check_training_data(
        conditioned_problem.compute_loss(V) * scale, scale, result, separation.cells
    )

    problem, W = whitened_problem.problem, whitened_problem.from_model(model)
    null_basis = _make_empty_basis(problem)
    if separation.cells is not None and separation.direction is not None:
        is_complete = separation.null_basis is None
        null_basis = np.eye(len(null_basis)) if is_complete else np.asarray(separation.null_basis)
        problem = problem.with_masked_logits(separation.cells)
        flat_coefficients = flatten_coefficients(W[:-1])
        projected_coefficients = flat_coefficients - null_basis @ (null_basis.T @ flat_coefficients)
        W[:-1] = unflatten_coefficients(projected_coefficients, problem.n_outputs)
    point = _minimize_loss(problem, W, null_basis)
    return RefinedFit(whitened_problem, problem, point, null_basis, separation)


def _make_empty_basis(problem: Problem) -> FloatArray:
    """Return a matrix with a row for each flattened coefficient of `problem`, and no columns."""
    return np.zeros((problem.design.n_features * (problem.n_outputs - 1), 0))


def _classify_coefficients(fit: RefinedFit, contrasts: FloatArray) -> Array:
    """Return the status of each row of `contrasts`, which is "finite" unless `fit` is separated."""
    separation, whitened_problem = fit.separation, fit.whitened
    if separation is None or separation.cells is None or separation.direction is None:
        return np.array(["finite"] * len(contrasts), object)
    assert whitened_problem.space is not None
    return classify_contrasts(
        whitened_problem.problem,
        separation.cells,
        fit.null_basis,
        flatten_coefficients(whitened_problem.from_solver(separation.direction)),
        contrasts,
        whitened_problem.space.tie_tolerance,
    )


def _has_proved_existence(weighted_problem: Problem, result: FitResult) -> bool:
    """Return True if the fit proved that the table's estimate exists.

    The fit's proof omits an all-zero column of y, which the table includes.
    """
    targets, existence = weighted_problem.targets, result.existence
    has_all_classes = len(targets.positive_weight_classes) == targets.n_classes
    return has_all_classes and existence is not None and bool(existence.exists)


def _check_training_data(
    objective: float, objective_scale: float, result: FitResult, separated_cells: Mask | None
) -> None:
    """Raise ValueError unless `objective` matches `result.objective`.

    The objective identifies the training data, independently of the row order.
    """
    tolerance = 1e-10 * abs(result.objective) + 1e-7 * objective_scale
    n_cells = 0 if separated_cells is None else np.count_nonzero(separated_cells)
    # Under complete separation the loss is about 0 on any subset of the rows, so the number of
    # separated cells is compared too.
    existence = result.existence
    is_subset = (
        existence is not None and existence.kind == "complete" and n_cells < existence.n_cells
    )
    if is_subset or not abs(objective - result.objective) <= tolerance:
        raise ValueError(
            "X, y, sample_weight and offset must be the model's training data, with objective "
            f"{result.objective:.10g}; got objective {objective:.10g}. Pass the arguments of fit, "
            "or refit the model."
        )


def _build_table_contrasts(whitened_problem: WhitenedProblem, reference_index: int) -> FloatArray:
    """Return `Estimate.contrasts`."""
    classes = get_reference_transform(whitened_problem.problem.n_outputs, reference_index)
    terms = whitened_problem.to_user[:-1]
    if whitened_problem.coordinates.problem.intercept:
        terms = np.concatenate([whitened_problem.to_user[-1:], terms])
    contrasts: FloatArray = classes[:, None, :, None] * terms[:, None]
    return contrasts.reshape(len(classes) * len(terms), -1)


def _is_negligible_decrease(point: Point, decrease: float) -> bool:
    return bool(decrease < REFINEMENT_TOLERANCE * min(point.value, 1))


def _is_optimum(point: Point, covariance: FloatArray) -> bool:
    gradient = flatten_coefficients(point.gradient[:-1])
    return _is_negligible_decrease(point, gradient.dot(covariance).dot(gradient) / 2)


def _minimize_loss(problem: Problem, W: FloatArray, null_basis: FloatArray) -> Point:
    rebuild_policy = RebuildOnLargeDecrease(partial(_factor_hessian, problem, null_basis), 1e-2)
    return run_solver(
        problem.evaluate(W),
        partial(iterate_lbfgs, problem, rebuild_policy),
        lambda step: _is_negligible_decrease(step.point, step.decrease),
        max_steps=300,
    )[0]


def _factor_hessian(problem: Problem, null_basis: FloatArray, W: FloatArray) -> SolveFunction:
    """Return a function that applies the pseudo-inverse of the Hessian at W, in place.

    Its steps are orthogonal to `null_basis`, along which roundoff would make them unbounded.
    """
    if not null_basis.size:
        return FullHessian(problem, W)
    covariance = invert_information(problem, W, null_basis)[0]

    def apply_inverse(gradient: FloatArray) -> FloatArray:
        step = covariance @ flatten_coefficients(gradient[:-1])
        gradient[:-1] = unflatten_coefficients(step, problem.n_outputs)
        return gradient

    return apply_inverse


def _compute_null_loss(observed_data: ObservedData) -> float:
    """Return the loss of the intercept-only model, even if the fitted model has no intercept."""
    problem = observed_data.weighted_problem
    if not problem.intercept or problem.targets.labels is None:
        problem = drop_zero_weights(replace(problem, intercept=True))[0]
    return fit_null_model(problem)[1]


def _draw_direction(whitened_problem: WhitenedProblem, basis: FloatArray) -> FloatArray:
    """Return a fixed random vector in the span of `basis`, as coefficients in the user's units."""
    combination = basis / np.linalg.norm(basis, axis=0) @ get_fixed_normals(basis.shape[1])
    W = unflatten_coefficients(
        combination / np.linalg.norm(combination), whitened_problem.problem.n_outputs
    )
    direction: FloatArray = whitened_problem.to_user @ W
    tolerance = 1e-10 if whitened_problem.space is None else whitened_problem.space.tie_tolerance
    roundoff = 100 * tolerance * np.linalg.norm(whitened_problem.to_user, axis=1)[:, None]
    direction[abs(direction) <= roundoff] = 0
    return direction


def _is_zero_or_one(values: FloatArray) -> Mask:
    return np.asarray((values == 0) | (values == 1))


def _read_binary_columns(columns: IndexArray, design: InMemoryDesign) -> dict[int, Mask]:
    """Return the mask of the 1s in each of `columns` that holds only 0s and 1s, by column index."""
    masks: dict[int, Mask] = {}
    if not columns.size:
        return masks
    sample = design.take_rows(select_evenly_spaced_rows(design.n_rows)).to_array()
    for column in columns[_is_zero_or_one(sample[:, columns]).all(axis=0)].tolist():
        values = design.take_columns(np.array([column])).to_array()[:, 0]
        if _is_zero_or_one(values).all():
            masks[column] = values == 1
    return masks


def _count_ones(columns: IndexArray, masks: dict[int, Mask]) -> FloatArray:
    """Return the number of 1s in each of `columns`, or infinity if it is not in `masks`."""
    return np.array(
        [np.count_nonzero(masks[j]) if j in masks else np.inf for j in columns.tolist()]
    )
