"""The functions that return an `Inference`: from a fitted model, and from a formula."""

import sys
from collections import ChainMap
from dataclasses import replace
from typing import Any

from softlogit.api.fit_warnings import warn_about_result
from softlogit.fitting.existence_result import AxisLabels, label_existence
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.result import FitResult
from softlogit.inference.class_order import adopt_model_offset, read_class_order
from softlogit.inference.model_checks import read_training_problem
from softlogit.inference.result import Inference
from softlogit.inference.row_labels import read_row_labels
from softlogit.inference.sharded_survey_design import read_sharded_sampling
from softlogit.inference.survey_design import CovarianceOptions, read_sampling_design
from softlogit.inference.table_builder import build_formula_table, build_table
from softlogit.inputs import options
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.distributed.partition_schema import read_declared_order
from softlogit.inputs.frames.dataframes import is_dask
from softlogit.inputs.problem_builder import read_axis_labels
from softlogit.kernels.runtime.resources import enforce_memory_limit
from softlogit.objective.sharded_problem import ShardedProblem
lazy from softlogit.inputs.formula.model_frame import read_formula


@enforce_memory_limit
def infer(
    model: Any,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    reference: Any = None,
    cov_type: str = "auto",
    clusters: Any = None,
    offset: Any = None,
    weight_type: str = "auto",
    strata: Any = None,
    df_method: str = "satterthwaite",
    store_data: bool = False,
) -> Inference:
    """Return the coefficients against a reference class, with standard errors and tests.

    Parameters
    ----------
    model : LogisticRegression or FirthLogisticRegression
        A model fitted without label smoothing or class weights, and with ``C=np.inf`` if it has the
        parameter C. It is not modified.
    X, y, sample_weight, offset : as in fit
        The data that the model was fitted on.
    reference : label, optional
        The reference class. The default is the first level of a categorical y, the first column of
        a frame y, and otherwise the first class.
    cov_type : {"auto", "model", "HC0", "HC1", "cluster", "design"}, default="auto"
        The covariance estimator. "auto" selects "design" for sampling weights or strata, "cluster"
        if `clusters` is given, "HC0" for soft labels that are not counts, and otherwise "model",
        which is the inverse Hessian.
    clusters, strata : array-like of shape (n_samples,), optional
        A label for each row. Rows of one cluster need not be independent. A survey draws its
        clusters, or its rows, from each stratum independently.
    weight_type : {"auto", "frequency", "sampling", "trials"}, default="auto"
        The meaning of a row weight w: w identical observations ("frequency"), one observation that
        represents w population units ("sampling"), or proportions out of w trials ("trials").
        "auto" selects "sampling" if any weight is not an integer or `strata` is given. Otherwise it
        raises ValueError, unless all weights are 0 or 1, or the weights times the proportions in y
        are integer counts.
    df_method : {"satterthwaite", "residual"}, default="satterthwaite"
        The degrees of freedom of tests and intervals under a sandwich covariance. "satterthwaite"
        computes them for each estimate. "residual" uses `df_residual` for all, as R's survey
        package does, and rejects too often if the clusters are few or unequal.
    store_data : bool, default=False
        Whether a pickle of the returned `Inference` includes the training rows.

    Returns
    -------
    Inference
        The coefficients, with their errors and tests.
    """
    store_data = options.read_flag("store_data", store_data)
    if clusters is not None or strata is not None:
        check_row_order(X, clusters=clusters, strata=strata)
    if is_dask(X):
        _check_dask_options(model, store_data)
    dask_labels = {"clusters": clusters, "strata": strata}
    problem = read_training_problem(model, X, y, sample_weight, offset, dask_labels)
    order = read_class_order(model.classes_, read_declared_order(y), reference)
    order = adopt_model_offset(order, offset, reference)
    covariance_options = CovarianceOptions(weight_type, cov_type, df_method)
    is_firth = model.result_.solver == "firth"
    sampling = (
        read_sharded_sampling(problem, clusters, strata, covariance_options)
        if isinstance(problem, ShardedProblem)
        else read_sampling_design(
            problem, sample_weight, clusters, strata, covariance_options, is_firth
        )
    )
    feature_names = read_axis_labels(X, model.classes_, model._encoding).features
    row_labels = read_row_labels(X, y)
    table = build_table(problem, model.result_, feature_names, order, sampling, row_labels)
    table._encoding = model._encoding and model._encoding.to_state()
    table._targets = model.targets
    table.store_data = store_data
    return table


def _check_dask_options(model: Any, store_data: bool) -> None:
    if getattr(getattr(model, "result_", None), "solver", None) == "firth":
        raise ValueError(
            "infer does not support Dask data for a FirthLogisticRegression. Fit "
            "LogisticRegression(C=np.inf) or, if X fits in memory, use X, y = dask.compute(X, y)."
        )
    if store_data:
        raise ValueError(
            "store_data must be False on Dask data, whose rows stay on the workers; got True."
        )


@enforce_memory_limit
def multinom(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    weight_type: str = "auto",
    clusters: Any = None,
    strata: Any = None,
    offset: Any = None,
    reference: Any = None,
    firth: bool = False,
    cov_type: str = "auto",
    missing: str = "drop",
    df_method: str = "satterthwaite",
    store_data: bool = False,
) -> Inference:
    """Fit `formula` to `data`, unpenalized or with Firth's penalty, and return an `Inference`.

    This function requires formulaic, which the extra `formula` installs. `formula` is executed as
    Python code, so it must come from a trusted source.

    Parameters
    ----------
    formula : str
        The model formula, such as ``"vote ~ sex * age + I(age**2) + C(region)"``. It may refer to
        variables in the caller's scope. Its left side is a column of labels or of proportions, or a
        sum of columns of counts.
    data : pandas, polars or pyarrow frame, or dict of columns
        The columns that the formula names.
    weights, clusters, strata, offset : str or array-like of shape (n_samples,), optional
        The name of a column, or a value for each row of `data`. They are as in `infer`, except
        that a vector offset is added to the log odds against the reference class.
    weight_type : {"auto", "frequency", "sampling", "trials"}, default="auto"
        How to interpret the weights, as in `infer`.
    reference : label, optional
        The class that the others are compared with, as in `infer`.
    cov_type : {"auto", "model", "HC0", "HC1", "cluster", "design"}, default="auto"
        The kind of covariance, as in `infer`.
    firth : bool, default=False
        Whether to compute Firth's estimate, which is finite under separation.
    missing : {"drop", "raise"}, default="drop"
        Whether to drop the rows in which a term or another argument is missing, or to raise.
    df_method : {"satterthwaite", "residual"}, default="satterthwaite"
        The degrees of freedom under a sandwich covariance, as in `infer`.
    store_data : bool, default=False
        Whether a pickle of the returned `Inference` includes the training rows.

    Returns
    -------
    Inference
        The coefficients, with their errors and tests.

    Examples
    --------
    >>> from softlogit import multinom
    >>> data = {"dose": ["low", "high"], "well": [30, 10], "ill": [10, 20]}
    >>> multinom("well + ill ~ dose", data).odds_ratios.round(3).tolist()
    [[2.0, 0.167]]
    """
    is_firth = options.read_flag("firth", firth)
    store_data = options.read_flag("store_data", store_data)
    caller = sys._getframe(2)  # Frame 1 is the decorator's.
    scope = ChainMap(dict(caller.f_locals), caller.f_globals)
    row_arguments = {"weights": weights, "offset": offset, "clusters": clusters, "strata": strata}
    model_frame = read_formula(formula, data, scope, missing, **row_arguments)
    covariance_options = CovarianceOptions(weight_type, cov_type, df_method)
    table = build_formula_table(
        model_frame, reference, covariance_options, is_firth, _warn_about_fit
    )
    table._column_arguments = {
        name: value for name, value in row_arguments.items() if isinstance(value, str)
    }
    table.store_data = store_data
    return table


def _warn_about_fit(result: FitResult, names: AxisLabels) -> None:
    if result.existence is not None:
        result = replace(
            result, existence=label_existence(result.existence, names, keep_cells=False)
        )
    hint = " In multinom, set firth=True." if result.status == "separated" else ""
    warn_about_result(result, SolverSettings(), hint)
