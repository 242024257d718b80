"""Refit a restored table to the user's data, and check that it is the training data."""

import math
import reprlib
from typing import Any

import numpy as np

from softlogit.inference.class_order import read_class_order
from softlogit.inference.result import Inference
from softlogit.inference.row_labels import read_row_labels
from softlogit.inference.sharded_survey_design import read_sharded_sampling
from softlogit.inference.survey_design import CovarianceOptions, read_sampling_design
from softlogit.inference.table_builder import build_formula_table, build_table, fit_unpenalized
from softlogit.inputs.data.labels import to_label_list
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.distributed.partition_schema import read_declared_order
from softlogit.inputs.frames.dataframes import get_column_names, is_dask
from softlogit.inputs.frames.name_alignment import align_class_columns
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.inputs.problem_builder import read_axis_labels, read_problem
from softlogit.objective.sharded_problem import ShardedProblem
lazy from softlogit.inputs.formula.model_frame import reread_formula

# Two fits to the same rows, in any order, agree to this fraction of a standard error.
REFIT_TOLERANCE = 1e-5


def refit_table(table: Inference, X: Any, y: Any, row_arguments: dict[str, Any]) -> Inference:
    """Refit `table` on `X` and `y`, and raise ValueError if the result differs from `table`.

    `row_arguments` has the keys "weights", "offset", "clusters" and "strata", in that order.
    """
    covariance_options = CovarianceOptions(
        table.weight_type or "auto", table.cov_type, table.df_method
    )
    if is_dask(X) and (table.formula is not None or table.is_firth or table.store_data):
        raise ValueError(
            "attach_data requires X in memory for a table with a formula, Firth's estimate or "
            f"store_data=True; got a Dask {type(X).__name__}."
        )
    if table.formula is None:
        refitted_table = _refit_matrix(table, X, y, row_arguments, covariance_options)
    elif y is not None:
        raise ValueError(
            "y must be None for a table from multinom, whose formula names the outcome; got "
            f"{type(y).__name__}."
        )
    else:
        row_arguments = {
            name: table._column_arguments.get(name) if value is None else value
            for name, value in row_arguments.items()
        }
        model_frame = reread_formula(table._get_formula(), X, "drop", **row_arguments)
        refitted_table = build_formula_table(
            model_frame, table.reference, covariance_options, table.is_firth
        )
    difference = _find_difference(table, refitted_table)
    if difference is not None:
        raise ValueError(
            "attach_data requires the table's training data; got data whose refit differs in "
            f"{difference}. Pass the same rows, weights, offset, clusters and strata."
        )
    return refitted_table


def _refit_matrix(
    table: Inference,
    X: Any,
    y: Any,
    row_arguments: dict[str, Any],
    covariance_options: CovarianceOptions,
) -> Inference:
    weights, offset, clusters, strata = row_arguments.values()
    check_row_order(X, clusters=clusters, strata=strata)
    encoding = table._encoding and Encoding.from_state(table._encoding)
    y_names = get_column_names(y, "y") or []
    if set(y_names) == set(to_label_list(table.all_classes)):
        y = align_class_columns(y, table.all_classes)
    classes, problem = read_problem(
        X,
        y,
        weights,
        offset,
        targets=table._targets,
        fit_intercept=table.fit_intercept,
        encoding=encoding,
        allow_dask=True,
        row_labels={"clusters": clusters, "strata": strata},
    )
    sampling = (
        read_sharded_sampling(problem, clusters, strata, covariance_options)
        if isinstance(problem, ShardedProblem)
        else read_sampling_design(
            problem, weights, clusters, strata, covariance_options, table.is_firth
        )
    )
    order = read_class_order(classes, read_declared_order(y), table.reference)
    feature_names = read_axis_labels(X, classes, encoding).features
    if feature_names is None and problem.design.n_features == table._estimate.n_features:
        feature_names = table._features
    result = fit_unpenalized(problem, table.is_firth)
    return build_table(problem, result, feature_names, order, sampling, read_row_labels(X, y))


def _find_difference(table: Inference, refitted_table: Inference) -> str | None:
    """Return a description of the first result that differs, or None if all agree."""
    if table.all_classes.tolist() != refitted_table.all_classes.tolist():
        return (
            f"classes ({refitted_table.all_classes.tolist()}, expected "
            f"{table.all_classes.tolist()})"
        )
    if table.terms.tolist() != refitted_table.terms.tolist():
        return (
            f"terms ({reprlib.repr(refitted_table.terms.tolist())}, expected "
            f"{reprlib.repr(table.terms.tolist())})"
        )
    for name in ("n_observations", "loglik", "null_loglik"):
        expected, actual = getattr(table, name), getattr(refitted_table, name)
        if not math.isclose(expected, actual, rel_tol=1e-9, abs_tol=1e-7):
            return f"{name} ({actual:.10g}, expected {expected:.10g})"
    has_error = (table.status == "finite") & (refitted_table.status == "finite")
    tolerances = REFIT_TOLERANCE * table.se[has_error]
    is_finite = np.isfinite(table.coef)
    if (is_finite != np.isfinite(refitted_table.coef)).any():
        return "status (which coefficients are finite)"
    if (abs(table.coef[has_error] - refitted_table.coef[has_error]) > tolerances).any():
        return f"coef (by more than {REFIT_TOLERANCE:g} standard errors)"
    if (abs(table.se[has_error] - refitted_table.se[has_error]) > tolerances).any():
        return f"se (by a relative error above {REFIT_TOLERANCE:g})"
    return None
