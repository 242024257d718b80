"""Convert a formula and a data frame to the arguments of a fit, dropping incomplete rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from softlogit.array_types import Array, FloatArray, Mask
from softlogit.designs.column_blocks import make_column_block
from softlogit.inputs import options
from softlogit.inputs.data.numeric_arrays import read_float_array
from softlogit.inputs.formula.columns import (
    build_frame,
    convert_integer_valued_floats,
    normalize_dtype,
    read_column,
    read_frame,
    read_row_argument,
    select_rows,
)
from softlogit.inputs.formula.design import Formula
from softlogit.inputs.formula.evaluation import EvaluationResult
from softlogit.inputs.formula.expressions import Environment
from softlogit.inputs.formula.factors import Factor
from softlogit.inputs.formula.outcomes import (
    build_outcome,
    convert_to_targets,
    find_zero_count_rows,
)
from softlogit.inputs.formula.row_dependence import format_row_dependence
from softlogit.inputs.formula.state import format_omitted_constants
from softlogit.inputs.formula.terms import ParsedFormula, check_variables_exist, parse_formula
from softlogit.inputs.frames.categorical_detection import factorize_categoricals, read_levels
from softlogit.inputs.frames.dataframes import get_column_names, get_row_index, get_shape
from softlogit.inputs.frames.spellings import check_level_spellings, check_not_numeric_text
from softlogit.inputs.frames.vector_columns import VectorColumn, is_vector_column
from softlogit.inputs.messages import format_value

GROUP_PARAMETERS = ("clusters", "strata")


class FormulaData(NamedTuple):
    """The arguments of a fit, as read from a formula and a data frame.

    `formula`, `X` and `y` cover the fitted rows, which are complete and have nonzero weight.
    """

    formula: Formula
    X: Any
    y: Any
    targets: str
    by_row: dict[str, Any]
    """The weights and offset of the fitted rows, and the clusters and strata of the sample."""
    is_fitted: Mask
    """A mask of the fitted rows within the sample.

    The sample consists of the rows whose weight, cluster and stratum are not missing.
    """
    n_dropped: int
    data_index: Any
    """The pandas index of the data, or None."""
    is_retained: Mask
    """A mask of the fitted rows within the data."""


def read_formula(
    text: Any, data: Any, scope: Mapping[str, Any], missing: Any, **row_arguments: Any
) -> FormulaData:
    """Fit the formula `text` to `data`, and return the arguments of the model fit.

    `scope` holds the caller's variables. Each value of `row_arguments` may be a column name.
    """
    data = read_frame(data, "data")
    labels = get_column_names(data, "data") or []
    argument_columns = {
        argument for argument in row_arguments.values() if isinstance(argument, str)
    }
    environment = Environment(data, labels, scope)
    parsed = parse_formula(text, environment, [n for n in labels if n not in argument_columns])
    return _fit_formula(parsed, data, environment.vectors, missing, row_arguments)


def reread_formula(formula: Formula, data: Any, missing: Any, **row_arguments: Any) -> FormulaData:
    """Fit a restored `formula` to its training `data` again, with its own constants.

    A vector that the formula took from the caller must now be a column of `data`.
    """
    for expression in (*formula.parsed.outcomes, *formula.parsed.factors):
        if expression.constants is None:
            raise ValueError(format_omitted_constants(expression))
    formula_data = _fit_formula(
        formula.parsed, read_frame(data, "data"), {}, missing, row_arguments
    )
    for name, fitted_summary in formula.summaries.items():
        new_summary = formula_data.formula.summaries[name]
        if (new_summary.levels, new_summary.bounds) != (
            fitted_summary.levels,
            fitted_summary.bounds,
        ):
            raise ValueError(
                f"data must be the training data, in which column {name!r} has "
                f"levels={format_value(fitted_summary.levels)} and "
                f"bounds={format_value(fitted_summary.bounds)}; got "
                f"levels={format_value(new_summary.levels)} and "
                f"bounds={format_value(new_summary.bounds)}."
            )
    return formula_data


def read_offset_column(new_rows: Any, name: str) -> tuple[FloatArray, Mask]:
    """Return the column `name` with 0 where it is missing, and a mask of those rows."""
    values = read_float_array(
        read_row_argument(name, read_frame(new_rows, "X"), "offset"), "offset"
    )
    return np.where(np.isnan(values), 0, values), np.isnan(values)


def _fit_formula(
    parsed: ParsedFormula,
    data: Any,
    vectors: dict[str, Any],
    missing: Any,
    row_arguments: dict[str, Any],
) -> FormulaData:
    drops_rows = options.read_choice("missing", missing, ("drop", "raise")) == "drop"
    arguments = {
        name: read_row_argument(argument, data, name)
        for name, argument in row_arguments.items()
        if argument is not None
    }
    model_frame = _ModelFrame(parsed, data, vectors, drops_rows)
    is_sampled = model_frame.is_retained.copy()
    for name, argument in arguments.items():
        is_missing = np.asarray(argument.isna()).reshape(len(argument), -1).any(axis=1)
        model_frame.drop_incomplete_rows(is_missing, name)
        if name != "offset":
            is_sampled &= ~is_missing
    model_frame.drop_rows_missing_a_column()
    if isinstance(weights := arguments.get("weights"), pd.Series):
        model_frame.drop_zero_weight_rows((weights == 0).to_numpy(bool, na_value=False))
    formula, y = model_frame.fit_factors("weights" in arguments)

    is_retained, selected_arguments = model_frame.is_retained, dict.fromkeys(row_arguments)
    for name, argument in arguments.items():
        argument = argument[is_sampled if name in GROUP_PARAMETERS else is_retained]
        selected_arguments[name] = argument.reset_index(drop=True)
        if name in GROUP_PARAMETERS and argument.ndim == 1:
            selected_arguments[name] = normalize_dtype(selected_arguments[name])
    X = formula.matrix[:, int(formula.has_intercept) :]
    if not (is_finite := np.isfinite(X.data)).all():
        raise ValueError(
            "Formula terms must be finite; got infinite or NaN values in "
            f"{formula.names[X.indices[~is_finite].min()]}. Change its transform, or drop those "
            "rows."
        )
    y, targets = convert_to_targets(y)
    n_dropped = int(np.count_nonzero(~(is_retained | model_frame.has_zero_weight)))
    return FormulaData(
        formula,
        make_column_block(X, []).values,
        y,
        targets,
        selected_arguments,
        is_retained[is_sampled],
        n_dropped,
        get_row_index(data),
        is_retained,
    )


class _ModelFrame:
    """The variables of a formula, and the rows that are still candidates for the fit."""

    def __init__(
        self, parsed: ParsedFormula, data: Any, vectors: dict[str, Any], drops_rows: bool
    ) -> None:
        self.parsed, self.drops_rows = parsed, drops_rows
        self.expressions = [*parsed.outcomes, *parsed.factors]
        check_variables_exist(self.expressions, [*(get_column_names(data, "data") or []), *vectors])
        self.columns = {
            name: vectors[name] if name in vectors else read_column(data[name])
            for name in dict.fromkeys(
                v for expression in self.expressions for v in expression.variables
            )
        }
        row_count, index = get_shape(data, "data")[0], get_row_index(data)
        # The caller's functions may align the columns with other series by this index.
        has_constants = any(expression.constants for expression in self.expressions)
        keeps_index = has_constants and index is not None and index.is_unique
        self.index = index if keeps_index else None
        self.is_retained: Mask = np.ones(row_count, bool)
        self.missing_counts = Counter[str]()
        self.has_zero_weight: Mask = np.zeros(row_count, bool)

    def drop_incomplete_rows(self, is_missing: Mask, name: str) -> None:
        """Drop the rows in which `name` is missing, or raise under missing="raise"."""
        if is_missing.any() and not self.drops_rows:
            raise ValueError(
                f'With missing="raise", data must be complete, but {name!r} is missing in '
                f'{np.count_nonzero(is_missing):,} rows. Impute the values, or pass missing="drop".'
            )
        self.is_retained &= ~is_missing
        self.missing_counts[name] += int(np.count_nonzero(is_missing))

    def drop_rows_missing_a_column(self) -> None:
        """Drop the rows in which a factor that is a plain column is missing."""
        for expression in self.expressions:
            if expression.is_column:
                column = self.columns[expression.variables[0]]
                self.drop_incomplete_rows(column.isna().to_numpy(), expression.name)

    def drop_zero_weight_rows(self, is_zero_weight: Mask) -> None:
        """Drop the rows in the mask `is_zero_weight`, without counting them as incomplete."""
        self.has_zero_weight |= self.is_retained & is_zero_weight
        if self.is_retained.any() and not (self.is_retained & ~is_zero_weight).any():
            raise ValueError(
                "At least one complete row must have a nonzero weight; got weights or counts that "
                f"are all zero in {np.count_nonzero(self.is_retained):,} rows."
            )
        self.is_retained &= ~is_zero_weight

    def fit_factors(self, has_weights: bool) -> tuple[Formula, Any]:
        """Drop the rows in which any factor is missing, and return the formula and the outcome.

        Statistics and levels come from the fitted rows, so the factors are evaluated again after
        rows are dropped. A factor that produces missing values twice, such as a lag, raises a
        ValueError, because the loop would not converge.
        """
        factors, outcome_count = list(map(Factor, self.expressions)), len(self.parsed.outcomes)
        incomplete_factors: set[tuple[Factor, str]] = set()

        def drop_missing_values(factor: Factor, is_missing: Mask, stage: str) -> bool:
            if not is_missing.any():
                return False
            if (factor, stage) in incomplete_factors:
                raise ValueError(format_row_dependence(factor.expression.name))
            incomplete_factors.add((factor, stage))
            self.drop_incomplete_rows(expand_mask(is_missing), factor.expression.name)
            return True

        def expand_mask(is_selected: Mask) -> Mask:
            mask = np.zeros(len(self.is_retained), bool)
            mask[rows[is_selected]] = True
            return mask

        while True:
            rows, frame = np.flatnonzero(self.is_retained), self._build_frame()
            values: list[EvaluationResult] = []
            for factor in factors:
                values.append(value := factor.fit_values(frame))
                assert value.is_present is not None
                drop_missing_values(factor, ~value.is_present, "value")
            if not self.is_retained[rows].all():
                continue
            y = build_outcome(factors[:outcome_count], values[:outcome_count], frame)
            if y.ndim == 1:
                drop_missing_values(factors[0], y.isna().to_numpy(), "level")
            self.drop_zero_weight_rows(expand_mask(find_zero_count_rows(y)))
            arrays: list[Array] = []
            for factor, value in list(zip(factors, values, strict=True))[outcome_count:]:
                arrays.append(array := factor.fit_levels(value, frame))
                if factor.levels is not None:
                    _check_levels(factor, value.data, has_weights or y.ndim > 1)
                    drop_missing_values(factor, array < 0, "level")
            if self.is_retained[rows].all():
                frame = frame.reset_index(drop=True)
                return Formula.fit(self.parsed, factors[outcome_count:], arrays, frame), y

    def _build_frame(self) -> Any:
        """Return a frame of the variables in the retained rows.

        Integer-valued float variables of an explicitly categorical factor are cast to integers.
        """
        if not self.is_retained.any():
            raise ValueError(
                "data must have at least one complete row; got no row without missing values in "
                "the model variables."
                + "".join(
                    f" {name!r} is missing in {count:,} of {len(self.is_retained):,} rows."
                    for name, count in (+self.missing_counts).most_common(3)
                )
            )
        columns = {
            name: select_rows(column, self.is_retained) for name, column in self.columns.items()
        }
        for expression in self.expressions:
            if expression.is_explicit_categorical:
                columns |= {
                    n: convert_integer_valued_floats(columns[n]) for n in expression.variables
                }
        if self.index is None:
            return build_frame(columns, pd.RangeIndex(np.count_nonzero(self.is_retained)))
        return build_frame(columns, self.index[self.is_retained])


def _check_levels(factor: Factor, column: Any, is_table: bool) -> None:
    """Raise a ValueError if the values of `column` are not valid levels for `factor`.

    Numeric strings and IDs are accepted if the factor is declared categorical with C(...).
    """
    expression, levels = factor.expression, factor.levels or []
    name = expression.variables[0] if factor.operation.code is None else expression.name
    if column.dtype.kind == "O" and column.dtype != "category":
        check_level_spellings(levels, name)
        if not expression.is_explicit_categorical:
            check_not_numeric_text(levels, name)
    if expression.is_column and not is_vector_column(column):
        for coded_column in factorize_categoricals(column.to_frame()).values():
            assert not isinstance(coded_column, VectorColumn)
            read_levels(coded_column, name, is_table)
