"""Validate the data and parameters of a fit, and combine them into a Problem."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from softlogit.array_types import Array, FloatArray, Mask
from softlogit.designs.sharded import ShardedDesign, ShardedTargets
from softlogit.designs.targets import Targets
from softlogit.fitting.existence_result import AxisLabels, label_existence
from softlogit.fitting.result import FitResult
from softlogit.inputs import options
from softlogit.inputs.data.features import check_finite_features, read_features
from softlogit.inputs.data.labels import check_label_spellings
from softlogit.inputs.data.numeric_arrays import read_float_array, read_non_negative_vector
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.data.targets import (
    TARGET_KINDS,
    apply_class_weights,
    check_multiple_classes,
    check_nonzero_weights,
    read_offset,
    read_targets,
)
from softlogit.inputs.distributed.partitions import get_meta
from softlogit.inputs.distributed.shards import ParseOptions, read_shards
from softlogit.inputs.distributed.weighted_levels import drop_zero_weight_levels
from softlogit.inputs.frames.categorical_detection import factorize_categoricals, find_encoding
from softlogit.inputs.frames.dataframes import (
    extract_if_numeric,
    get_column_names,
    get_row_index,
    get_shape,
    is_dask,
)
from softlogit.inputs.frames.name_alignment import align_to_features
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.kernels.data.column_statistics import find_first_non_finite
from softlogit.objective.penalties import RidgePenalty, make_elastic_net_penalty
from softlogit.objective.problem import Problem
from softlogit.objective.sharded_problem import ShardedProblem
from softlogit.records import replace_fields


class TrainingData(NamedTuple):
    """The validated input of a fit.

    `problem` is in the original units of X, and has a single logit if there are two classes.
    """

    classes: Array
    problem: Problem
    encoding: Encoding | None
    """The one-hot encoding of X, or None if X has no categorical columns."""


def read_problem(*args: Any, **kwargs: Any) -> tuple[Array, Problem]:
    """Return the classes and problem of `read_data`, without detecting categorical columns.

    X must be numeric unless the keyword argument `encoding` is provided.
    """
    return read_data(*args, **kwargs, detect_categoricals=False)[:2]


def read_data(
    X: Any,
    y: Any,
    sample_weight: Any = None,
    offset: Any = None,
    *,
    targets: Any = "auto",
    class_weight: Any = None,
    label_smoothing: Any = 0.0,
    C: Any = math.inf,
    penalty_factor: Any = None,
    fit_intercept: Any = False,
    n_threads: Any = None,
    allow_dask: bool = False,
    is_multilabel: bool = False,
    encoding: Encoding | None = None,
    detect_categoricals: bool = True,
    row_labels: dict[str, Any] | None = None,
) -> TrainingData:
    """Validate the arguments of a fit, and return its classes, ridge problem and encoding.

    `penalty_factor` has one value per column of X before encoding. The penalty of feature j is
    penalty_factor[j] / C, and the intercept is unpenalized. `row_labels` is used only for a Dask X,
    as in `read_shards`. With `is_multilabel`, y is a 0/1 matrix for a Dask X, and otherwise
    `MultilabelTargets`.
    """
    C = options.read_number("C", C, positive=True)
    smoothing = options.read_number("label_smoothing", label_smoothing, 1)
    intercept = options.read_flag("fit_intercept", fit_intercept)
    target_kind = options.read_choice("targets", targets, TARGET_KINDS)

    class_weight = options.read_class_weight(class_weight)
    design: Any
    parsed_targets: Targets
    is_sharded = allow_dask and is_dask(X)
    if is_sharded:
        n_columns = get_meta(X).shape[-1]
        penalty_factors, is_dropped = _read_penalty_factors(penalty_factor, X, n_columns)
        factorized_columns = factorize_categoricals(X) if detect_categoricals else None
        if factorized_columns:
            is_unpenalized = _find_unpenalized_columns(C, penalty_factors, is_dropped, n_columns)
            encoding = find_encoding(
                X, factorized_columns, is_unpenalized, intercept, None, getattr(y, "ndim", 1) > 1
            )
        target_kind = "multilabel" if is_multilabel else target_kind
        parse_options = ParseOptions(
            np.zeros(0), target_kind, class_weight, smoothing, is_dropped, encoding
        )
        classes, design, parsed_targets, encoding = _read_encoded_shards(
            X, y, sample_weight, offset, parse_options, n_threads, row_labels, detect_categoricals
        )
        if encoding is not None:
            penalty_factors = encoding.expand_to_columns(penalty_factors)
            is_dropped = encoding.expand_to_columns(is_dropped)
    else:
        n_threads = options.read_thread_count(n_threads)
        numbers = extract_if_numeric(X) if detect_categoricals else None
        factorized_columns = (
            factorize_categoricals(X, n_threads)
            if detect_categoricals and numbers is None
            else None
        )
        if factorized_columns:
            n_rows, n_columns = get_shape(X, "X")
        elif encoding is not None:
            n_columns = len(encoding.read_column_names(X))
            n_rows = get_shape(X, "X")[0]
        else:
            design = read_features(X if numbers is None else numbers, n_threads)
            check_finite_features(design, X)
            n_rows, n_columns = design.n_rows, design.n_features
        check_row_order(X, y=y, sample_weight=sample_weight, offset=offset)
        classes, parsed_targets = read_targets(y, n_rows, sample_weight, target_kind)
        penalty_factors, is_dropped = _read_penalty_factors(penalty_factor, X, n_columns)
        if factorized_columns:
            is_unpenalized = _find_unpenalized_columns(C, penalty_factors, is_dropped, n_columns)
            encoding = find_encoding(
                X,
                factorized_columns,
                is_unpenalized,
                intercept,
                parsed_targets.weights,
                parsed_targets.are_counts,
            )
        if encoding is not None:
            design = encoding.build_design(X, n_threads, factorized_columns, parsed_targets.weights)
            penalty_factors = encoding.expand_to_columns(penalty_factors)
            is_dropped = encoding.expand_to_columns(is_dropped)
        design = design if is_dropped is None else design.with_zeroed_columns(is_dropped)
    if not is_multilabel:
        check_multiple_classes(classes)
    if parsed_targets.labels is not None:
        check_label_spellings(y, classes)
    if not is_sharded:
        parsed_targets = apply_class_weights(parsed_targets, classes, class_weight)
        check_nonzero_weights(parsed_targets)
        offset = read_offset(offset, design.n_rows, classes)
        if offset is not None or smoothing:
            parsed_targets = replace(parsed_targets, offset=offset, smoothing=smoothing)

    ridge = np.zeros(design.n_features + 1)
    ridge[:-1] = 1 / C
    if penalty_factors is not None:
        ridge[:-1] *= penalty_factors
    if is_dropped is not None and math.isinf(C):
        ridge[:-1] = is_dropped
    if find_first_non_finite(ridge) is not None:
        raise ValueError(
            f"C must be large enough that penalty_factor / C is finite; got C={C:g}, for which "
            "the penalty overflows."
        )
    n_outputs = len(classes) if len(classes) > 2 and not is_multilabel else 1
    problem_type: type[Problem] = ShardedProblem if is_sharded else Problem
    return TrainingData(
        classes,
        problem_type(design, parsed_targets, n_outputs, RidgePenalty(ridge), intercept),
        encoding,
    )


def _read_encoded_shards(
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    parse_options: ParseOptions,
    n_threads: Any,
    row_labels: dict[str, Any] | None,
    is_new_encoding: bool,
) -> tuple[Array, ShardedDesign, ShardedTargets, Encoding | None]:
    """Return the results of `read_shards`, and the encoding that they use.

    `parse_options.dropped_columns` has one entry per column of X before encoding. As in memory, a
    new encoding omits the unpenalized levels whose rows all have weight 0.
    """
    encoding = parse_options.encoding
    can_have_zero_weights = sample_weight is not None or getattr(y, "ndim", 1) > 1

    def read_with_encoding(
        encoding: Encoding | None,
    ) -> tuple[Array, ShardedDesign, ShardedTargets]:
        shard_options = parse_options
        if encoding is not None:
            is_dropped = encoding.expand_to_columns(parse_options.dropped_columns)
            if can_have_zero_weights:  # A partition is encoded before its weights are known.
                encoding = encoding.with_unseen_levels_allowed(encoding.categoricals)
            shard_options = replace(parse_options, dropped_columns=is_dropped, encoding=encoding)
        return read_shards(X, y, sample_weight, offset, shard_options, n_threads, row_labels)

    classes, design, targets = read_with_encoding(encoding)
    if encoding is not None and is_new_encoding and can_have_zero_weights:
        problem = ShardedProblem(
            design, targets, 1, RidgePenalty(np.zeros(design.n_features + 1)), False
        )
        if (weighted_encoding := drop_zero_weight_levels(encoding, problem)) is not encoding:
            del problem, design, targets  # This releases the first shards.
            return *read_with_encoding(weighted_encoding), weighted_encoding
    return classes, design, targets, encoding


def _find_unpenalized_columns(
    C: float, penalty_factors: FloatArray | None, is_dropped: Mask | None, n_columns: int
) -> Mask:
    """Return a mask of the columns that are fitted without a penalty."""
    is_unpenalized: Mask = np.full(n_columns, math.isinf(C))
    if penalty_factors is not None:
        is_unpenalized |= penalty_factors == 0
    return is_unpenalized if is_dropped is None else is_unpenalized & ~is_dropped


def _read_penalty_factors(
    penalty_factor: Any, X: Any, n_features: int
) -> tuple[FloatArray | None, Mask | None]:
    """Return `penalty_factor` with infinities replaced by 1, and a mask of the infinite entries.

    The mask is None if all entries are finite.
    """
    if penalty_factor is None:
        return None, None
    factors = read_float_array(
        align_to_features(penalty_factor, X, "penalty_factor", 1.0), "penalty_factor"
    )
    is_dropped = factors == np.inf
    factors = np.where(is_dropped, 1.0, factors)
    factors = read_non_negative_vector(factors, n_features, "penalty_factor", "feature")
    return factors, np.full(n_features, is_dropped) if is_dropped.any() else None


def with_l1_ratio(
    problem: Problem, l1_ratio: Any, grouped: Any, encoding: Encoding | None = None
) -> Problem:
    """Return `problem` with the fraction `l1_ratio` of its ridge penalty converted to a lasso.

    If `grouped` is True, the indicators of each categorical column in `encoding` form one group.
    """
    ratio = options.read_number("l1_ratio", l1_ratio, 1)
    grouped = options.read_flag("grouped", grouped)
    if not ratio:
        return problem
    groups = np.append(encoding.sources, len(encoding.names)) if grouped and encoding else None
    penalty = make_elastic_net_penalty(
        (1 - ratio) * problem.ridge, ratio * problem.ridge, grouped, groups
    )
    return replace_fields(problem, penalty=penalty)


def read_axis_labels(X: Any, classes: Array, encoding: Encoding | None = None) -> AxisLabels:
    """Return the class labels and, if X is a frame, its feature names and row index."""
    if encoding is not None:
        return AxisLabels(classes, encoding.make_coef_names(), get_row_index(X))
    if (names := get_column_names(X, "X")) is None:
        return AxisLabels(classes)
    return AxisLabels(classes, np.fromiter(names, object, len(names)), get_row_index(X))


def label_result(X: Any, data: TrainingData, result: FitResult) -> FitResult:
    """Return `result` with the feature names and row labels of X.

    `existence.cells` is dropped, because it would disclose the training labels.
    """
    if result.existence is None and data.encoding is None:
        return result
    axis_labels = read_axis_labels(X, data.classes, data.encoding)
    existence = result.existence and label_existence(
        result.existence, axis_labels, keep_cells=False
    )
    return replace_fields(
        result, existence=existence, coef_names=axis_labels.features if data.encoding else None
    )
