"""Read how the rows were sampled: the meaning of their weights, and their clusters and strata."""

from typing import Any, NamedTuple

import numpy as np

from softlogit.array_types import Array, FloatArray, IndexArray, Mask
from softlogit.designs.targets import Targets
from softlogit.fitting.existence_result import format_names
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.inputs import options
from softlogit.inputs.data.labels import check_label_spellings, read_labels
from softlogit.inputs.data.targets import read_weights
from softlogit.inputs.data.weight_types import (
    WEIGHT_TYPE_OPTIONS,
    WeightSummary,
    classify_weights,
    summarize_weights,
)
from softlogit.inputs.frames.dataframes import get_shape
from softlogit.objective.problem import Problem

COV_TYPES = ("auto", "model", "HC0", "HC1", "cluster", "design")
DF_METHODS = ("satterthwaite", "residual")
INDEPENDENT_ROWS = SamplingDesign("model")


class CovarianceOptions(NamedTuple):
    """The arguments of `infer` and `multinom` that choose the covariance, as they were passed."""

    weight_type: Any
    cov_type: Any
    df_method: Any

    def are_defaults(self) -> bool:
        defaults = "auto", "auto", "satterthwaite"
        return all(map(isinstance, self, [str] * 3, strict=True)) and self == defaults


def read_sampling_design(
    problem: Problem,
    sample_weight: Any,
    clusters: Any,
    strata: Any,
    covariance_options: CovarianceOptions,
    is_firth: bool,
    is_fitted: Mask | None = None,
) -> SamplingDesign:
    """Return the `SamplingDesign` of the rows of `problem` that have a positive weight.

    If `clusters` and `strata` have more rows than `problem`, `is_fitted` marks the rows that are in
    `problem`. The other rows remain in a survey design, like rows of weight 0.
    """
    targets, n_rows = problem.targets, problem.design.n_rows
    has_no_design = sample_weight is None and clusters is None and strata is None
    if has_no_design and covariance_options.are_defaults() and targets.labels is not None:
        return INDEPENDENT_ROWS

    rows: Any = slice(None) if targets.weights is None else targets.weights > 0
    proportions = get_soft_labels(targets, rows)
    weights = read_weights(sample_weight, n_rows)
    weights = None if weights is None else weights[rows]
    design = resolve_design_options(
        targets,
        None if weights is None else summarize_weights(weights, proportions),
        proportions is not None,
        clusters is not None,
        strata is not None,
        covariance_options,
    )._replace(weights=weights)
    if is_firth and design.cov_type != "model":
        raise ValueError(
            f"Firth's estimate requires cov_type='model', because sandwich errors are far too "
            f"small where events are rare; the arguments imply cov_type={design.cov_type!r}. Use "
            "maximum likelihood or, if the rows are independent and their weights count them, pass "
            'cov_type="model" and weight_type="frequency".'
        )
    if is_fitted is not None:
        n_rows, rows = len(is_fitted), np.flatnonzero(is_fitted)[rows]
    cluster_codes = None if clusters is None else _read_groups(clusters, "clusters", n_rows)[1]
    if design.cov_type == "design":
        design = _add_strata(design, cluster_codes, strata, n_rows, rows)
    elif cluster_codes is not None:
        design = design._replace(clusters=_renumber(cluster_codes[rows]))
    check_cluster_count(design.n_clusters)
    return design


def resolve_design_options(
    targets: Targets,
    weight_summary: WeightSummary | None,
    has_proportions: bool,
    has_clusters: bool,
    has_strata: bool,
    covariance_options: CovarianceOptions,
) -> SamplingDesign:
    """Return the design without its weights, clusters and strata.

    `weight_summary` describes the user's positive weights, if there are weights. `has_proportions`
    is True if a row with weight has a soft label that is not a count.
    """
    requested_cov_type = options.read_choice("cov_type", covariance_options.cov_type, COV_TYPES)
    weight_type = options.read_choice(
        "weight_type", covariance_options.weight_type, WEIGHT_TYPE_OPTIONS
    )
    df_method = options.read_choice("df_method", covariance_options.df_method, DF_METHODS)
    is_survey = weight_type == "sampling" or has_strata or requested_cov_type == "design"
    resolved_weight_type = None
    if weight_summary is not None:
        resolved_weight_type = classify_weights(weight_type, weight_summary, is_survey)
        is_survey = resolved_weight_type == "sampling"
    has_soft_labels = has_proportions and resolved_weight_type != "trials"
    cov_type = _resolve_cov_type(
        requested_cov_type, is_survey, has_soft_labels, has_clusters, has_strata
    )
    has_counts = targets.are_counts or (has_proportions and not has_soft_labels)
    return SamplingDesign(
        cov_type, resolved_weight_type, has_soft_labels, None, df_method, has_counts
    )


def get_soft_labels(targets: Targets, rows: Any = slice(None)) -> FloatArray | None:
    """Return the proportions in `rows`, or None if y holds labels, one-hot rows or counts."""
    if targets.probabilities is None or targets.are_counts:
        return None
    proportions: FloatArray = targets.probabilities[rows]
    return proportions if (proportions.max(axis=1) < 1).any() else None


def check_cluster_count(n_clusters: int | None) -> None:
    if n_clusters == 1:
        raise ValueError("clusters must have at least 2 labels among the rows with weight; got 1.")


def check_stratum_sizes(labels: Array, sizes: IndexArray, unit: str) -> None:
    """Raise ValueError unless each stratum has 2 or more units, which `unit` names."""
    if (sizes < 2).any():
        raise ValueError(
            f"strata must have at least 2 {unit}s per stratum to estimate a variance; got 1 in "
            f"strata {format_names(labels[sizes < 2])}. If the data is a subpopulation, pass the "
            "full sample and give the other rows weight 0. Otherwise merge each with a similar "
            "stratum."
        )


def _resolve_cov_type(
    requested_cov_type: str,
    is_survey: bool,
    has_soft_labels: bool,
    has_clusters: bool,
    has_strata: bool,
) -> str:
    if requested_cov_type == "cluster" and not has_clusters:
        raise ValueError("cov_type='cluster' requires `clusters`; got clusters=None.")
    if has_clusters and requested_cov_type not in ("auto", "cluster", "design"):
        raise ValueError(
            f"cov_type must be 'auto', 'cluster' or 'design' with `clusters`; got "
            f"{requested_cov_type!r}."
        )
    if not is_survey:
        if requested_cov_type != "auto":
            return requested_cov_type
        if has_clusters:
            return "cluster"
        return "HC0" if has_soft_labels else "model"
    if has_strata and requested_cov_type not in ("auto", "cluster", "design"):
        raise ValueError(
            f"cov_type must be 'auto' or 'design' with `strata`; got {requested_cov_type!r}."
        )
    if requested_cov_type == "model":
        raise ValueError(
            "cov_type must not be 'model' with sampling weights, which it would count as "
            "observations; got cov_type='model'. Non-integer weights are sampling weights by "
            'default. If they are row counts, pass weight_type="frequency".'
        )
    return requested_cov_type if requested_cov_type in ("HC0", "HC1") else "design"


def _add_strata(
    design: SamplingDesign, cluster_codes: IndexArray | None, strata: Any, n_rows: int, rows: Any
) -> SamplingDesign:
    """Return `design` with `strata` added.

    Clusters are nested in strata, so different strata may reuse a cluster label.
    """
    stratum_codes: IndexArray = np.zeros(n_rows, np.intp)
    if strata is not None:
        stratum_labels, stratum_codes = _read_groups(strata, "strata", n_rows)
    unit_strata = stratum_codes
    if cluster_codes is not None:
        pair_codes = stratum_codes * n_rows + cluster_codes
        unit_strata = np.unique(pair_codes) // n_rows
        cluster_codes = _renumber(pair_codes[rows])
    used_strata, stratum_codes = np.unique(stratum_codes[rows], return_inverse=True)
    sizes = np.bincount(unit_strata)[used_strata]
    if strata is not None:
        unit = "row" if cluster_codes is None else "cluster"
        check_stratum_sizes(stratum_labels[used_strata], sizes, unit)
    return design._replace(clusters=cluster_codes, strata=stratum_codes, stratum_sizes=sizes)


def _read_groups(values: Any, name: str, n_rows: int) -> tuple[Array, IndexArray]:
    """Return the sorted labels in `values`, and the index of each row's label."""
    shape = get_shape(values, name)
    if shape != (n_rows,):
        raise ValueError(
            f"{name} must have shape ({n_rows},), one label per row; got shape {shape}."
        )
    labels, codes = read_labels(values, name, allow_fractions=True)
    check_label_spellings(values, labels, name=name)
    return labels, codes.astype(np.intp)


def _renumber(codes: IndexArray) -> IndexArray:
    return np.unique(codes, return_inverse=True)[1]
