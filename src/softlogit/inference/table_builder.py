"""Build an `Inference` from checked data, for `infer`, `multinom` and `attach_data`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from softlogit.designs.dask_worker import release_worker_thread
from softlogit.fitting.existence_result import AxisLabels
from softlogit.fitting.fit import fit_model
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.result import FitResult
from softlogit.fitting.unpenalized.firth import fit_firth
from softlogit.fitting.unpenalized.whitening import ObservedData, check_size_limits
from softlogit.inference.class_order import ClassOrder, read_class_order
from softlogit.inference.estimates import make_label_array
from softlogit.inference.refinement import refine_estimate
from softlogit.inference.result import Inference
from softlogit.inference.row_labels import UNLABELED_ROWS, RowLabels
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.inference.sharded_sample import ShardedSampling
from softlogit.inference.survey_design import CovarianceOptions, read_sampling_design
from softlogit.inputs.data.labels import warn_if_regression
from softlogit.inputs.problem_builder import read_problem
from softlogit.kernels.runtime.blas_threads import run_blas_task
from softlogit.objective.problem import Problem
lazy from softlogit.inputs.formula.model_frame import FormulaData


def fit_unpenalized(problem: Problem, is_firth: bool) -> FitResult:
    """Return the maximum-likelihood or Firth fit, after checking the size limits of a table."""
    check_size_limits(problem, min(problem.shape[0] - 1, problem.design.n_rows))
    return (fit_firth if is_firth else fit_model)(problem, SolverSettings())


def build_table(
    problem: Problem,
    result: FitResult,
    feature_names: Any,
    order: ClassOrder,
    design: SamplingDesign | ShardedSampling,
    row_labels: RowLabels = UNLABELED_ROWS,
) -> Inference:
    """Refine `result` to full precision, and return its table.

    `row_labels` identifies the rows of `problem` in the user's data.
    """
    sampling = design if isinstance(design, SamplingDesign) else design.summary
    with (
        problem.limit_blas_threads(),
        nullcontext() if problem.in_memory else release_worker_thread(),
    ):
        observed_data = ObservedData(problem)
        if len(observed_data.active_classes) < len(order.classes):
            order = order.select_classes(observed_data.active_classes)
        task = partial(refine_estimate, observed_data, result, order.reference_index, design)
        refined_estimate = run_blas_task(math.prod(problem.shape) ** 3, problem.n_threads, task)
        table = Inference(
            refined_estimate, feature_names, order, sampling, result, problem.n_threads
        )
    weights = problem.targets.weights
    if problem.in_memory and weights is not None and observed_data.weighted_problem is not problem:
        row_labels = row_labels.drop_zero_weights(weights)
    table._row_labels = row_labels
    moments = refined_estimate.moments
    if moments is not None and "unreplicated" in table.status and not moments.is_replicated.any():
        unit = "row" if sampling.clusters is None else "cluster"
        unit_count = sampling.n_clusters or refined_estimate.n_rows
        raise ValueError(
            f"cov_type={sampling.cov_type!r} requires more {unit}s than the model can fit exactly; "
            f"got {unit_count} {unit}s for {len(table.terms)} terms. Add {unit}s or remove terms."
        )
    return table


def build_formula_table(
    model_frame: FormulaData,
    reference: Any,
    covariance_options: CovarianceOptions,
    is_firth: bool,
    report_fit: Callable[[FitResult, AxisLabels], None] | None = None,
) -> Inference:
    """Fit `model_frame`, and return its table. `report_fit` is called to warn about the fit."""
    formula, X, y, targets, row_arguments, is_fitted, *_ = model_frame
    weights, offset, clusters, strata = row_arguments.values()
    classes, problem = read_problem(
        X, y, weights, targets=targets, fit_intercept=formula.has_intercept
    )
    if report_fit is not None and problem.targets.labels is not None:
        warn_if_regression(len(classes), problem.design.n_rows)
    order = read_class_order(classes, y, reference)
    if offset is not None:
        offset = order.read_offset(offset, problem.design.n_rows)
        problem = replace(problem, targets=replace(problem.targets, offset=offset))
    sampling = read_sampling_design(
        problem, weights, clusters, strata, covariance_options, is_firth, is_fitted
    )

    feature_names = make_label_array(formula.names)
    result = fit_unpenalized(problem, is_firth)
    if report_fit is not None:
        report_fit(result, AxisLabels(classes, feature_names))
    row_labels = RowLabels(model_frame.data_index, model_frame.is_retained)
    table = build_table(problem, result, feature_names, order, sampling, row_labels)
    table.formula = formula.text
    table.n_dropped = model_frame.n_dropped
    table._formula = formula
    return table
