"""Averages over the training rows of a formula, with some of its variables set or varied."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from softlogit.array_types import FloatArray, IndexArray, RowIndexer
from softlogit.designs.column_blocks import ColumnBlock, make_column_block, omit_block_columns
from softlogit.inference.finite_differences import FiniteDifferences
from softlogit.inference.marginal_effects import (
    STATUS_PRECEDENCE,
    Average,
    ColumnSlopes,
    EvaluatedRows,
    RowAverager,
    make_undefined_average,
)
from softlogit.inputs.formula.columns import build_frame, read_column
from softlogit.inputs.formula.design import Formula
from softlogit.inputs.formula.terms import Coding
from softlogit.inputs.formula.variables import convert_new_column

# Partitioning the rows by level copies them, which needs this many settings and rows per partition
# to be faster than evaluating each setting on all rows.
MIN_SETTINGS_TO_PARTITION = 8
MIN_ROWS_PER_PARTITION = 500


class FormulaAverager(NamedTuple):
    """A subset of the training rows."""

    formula: Formula
    """The formula of the subset, with the variable summaries of all rows."""
    rows: RowAverager
    offset_slopes: dict[Any, FloatArray]
    """Maps the variable that equals the offset, if any, to each class's offset slope."""

    def select_rows(self, indices: IndexArray) -> FormulaAverager:
        """Return the averager of the rows at `indices`."""
        formula = self.formula.select_rows(indices)
        formula.summaries = self.formula.summaries
        return FormulaAverager(formula, self.rows.select_rows(indices), self.offset_slopes)

    def average_at(self, settings: list[dict[Any, Any]]) -> Iterator[Average]:
        """Yield the mean probabilities for each of `settings`, which must have the same keys."""
        if not settings[0]:
            yield self.rows.average_probabilities(self.rows.evaluate(self.rows.observed))
            return
        grid = _SettingGrid(self, settings)
        if grid.has_constant_columns:
            yield from grid.average_constant_columns()
        elif partitions := grid.partition_rows():
            yield from self._average_partitions(settings, partitions)
        else:
            for index in range(len(settings)):
                yield self.rows.average_probabilities(grid.evaluate_rows(index))

    def _average_partitions(
        self, settings: list[dict[Any, Any]], partitions: list[IndexArray]
    ) -> list[Average]:
        """Return the averages of `average_at`, from those in each of the row sets `partitions`."""
        if len(partitions) == 1:
            return _SettingGrid(self, settings).average_constant_columns()
        weight_fractions = np.array(
            [self.rows.row_weights[indices].sum() for indices in partitions]
        )
        averages = [
            _SettingGrid(self.select_rows(indices), settings).average_constant_columns()
            for indices in partitions
        ]
        return [
            _pool_averages(parts, weight_fractions, partitions)
            for parts in zip(*averages, strict=True)
        ]


def _pool_averages(
    averages: tuple[Average, ...], weight_fractions: FloatArray, partitions: list[IndexArray]
) -> Average:
    """Return the mean over all rows, from `averages` over `partitions`, by `weight_fractions`."""
    worst_average = max(averages, key=lambda average: STATUS_PRECEDENCE.index(average.status))
    if worst_average.compute_row_values is None:
        return worst_average

    def compute_row_values() -> FloatArray:
        values = np.empty((len(worst_average.value), sum(map(len, partitions))))
        for average, indices in zip(averages, partitions, strict=True):
            assert average.compute_row_values is not None
            values[:, indices] = average.compute_row_values()
        return values

    return Average(
        weight_fractions @ [average.value for average in averages],
        np.tensordot(weight_fractions, [average.jacobian for average in averages], 1),
        compute_row_values,
        worst_average.status,
    )


class _SettingGrid:
    """Encodes the rows of `averager` under each of `settings`."""

    def __init__(self, averager: FormulaAverager, settings: list[dict[Any, Any]]) -> None:
        self.averager, formula = averager, averager.formula
        self.names = set(settings[0])
        columns = {
            name: read_column(pd.Series([setting[name] for setting in settings], dtype=object))
            for name in settings[0]
        }
        self.frame = build_new_frame(formula, columns, len(settings))
        self.terms = find_terms_reading(formula, self.names)
        self.columns = formula.get_columns(self.terms)
        self.fixed_blocks = omit_block_columns(averager.rows.observed, self.columns)
        # Most factors depend only on the grid or only on the training data, and are encoded once.
        self.encodings = {
            coding: _encode_factor(formula, coding, self.frame)
            for coding in formula.get_codings(self.terms)
            if set(formula.parsed.factors[coding[0]].variables) <= self.names
        }
        self.row_codings = [c for c in formula.get_codings(self.terms) if c not in self.encodings]
        self.changes_offset = not self.names.isdisjoint(averager.offset_slopes)
        self.data_encodings: dict[Coding, csr_array] = {}

    @property
    def has_constant_columns(self) -> bool:
        """Whether a setting changes only columns that it makes equal in all rows."""
        return not self.row_codings and not self.changes_offset

    def partition_rows(self) -> list[IndexArray]:
        """Return row sets within which a setting makes its columns constant, or an empty list.

        They exist if the set variables interact only with categorical factors of other variables.
        """
        formula, n_rows = self.averager.formula, self.averager.rows.n_rows
        if self.changes_offset or len(self.frame) < MIN_SETTINGS_TO_PARTITION:
            return []
        level_counts = {}
        for index, _ in self.row_codings:
            factor = formula.factors[index]
            if factor.levels is None or not self.names.isdisjoint(factor.expression.variables):
                return []
            level_counts[index] = len(factor.levels)
        if math.prod(level_counts.values()) * MIN_ROWS_PER_PARTITION > n_rows:
            return []
        codes = np.ravel_multi_index(
            [formula.training_values[index] for index in level_counts], [*level_counts.values()]
        )
        counts = np.bincount(codes)
        return np.split(np.argsort(codes, kind="stable"), np.cumsum(counts[counts > 0])[:-1])

    def average_constant_columns(self) -> list[Average]:
        """Return each setting's average. The factors of `row_codings` must be equal in all rows."""
        formula, n_settings = self.averager.formula, len(self.frame)
        encodings = dict(self.encodings)
        for index, is_reduced in self.row_codings:
            first_values = formula.training_values[index][:1].repeat(n_settings)
            encodings[index, is_reduced] = formula.factors[index].encode(first_values, is_reduced)
        values = formula.combine_columns(self.terms, encodings, n_settings)
        return self.averager.rows.average_probabilities_on_grid(
            self.fixed_blocks, values.toarray(), self.columns
        )

    def build_row_frame(self, index: int) -> Any:
        """Return the variables of the rows under setting `index`."""
        frame = self.averager.formula.frame
        return _replace_columns(frame, dict(self.frame.iloc[np.full(len(frame), index)].items()))

    def encode_factor(self, coding: Coding, index: int) -> csr_array:
        """Return the columns of `coding` under setting `index`, with one row if it is constant."""
        formula, (factor_index, is_reduced) = self.averager.formula, coding
        if coding in self.encodings:
            return self.encodings[coding][[index]]
        if not self.names.isdisjoint(formula.parsed.factors[factor_index].variables):
            return _encode_factor(formula, coding, self.build_row_frame(index))
        if coding not in self.data_encodings:
            values = formula.training_values[factor_index]
            self.data_encodings[coding] = formula.factors[factor_index].encode(values, is_reduced)
        return self.data_encodings[coding]

    def evaluate_rows(self, index: int) -> EvaluatedRows:
        """Return the rows and their probabilities under setting `index`."""
        formula, rows, offset_slopes = self.averager
        blocks = list(self.fixed_blocks)
        for term in self.terms:
            encodings = {c: self.encode_factor(c, index) for c in formula.get_codings([term])}
            blocks.append(_build_term_block(formula, term, encodings))
        offset = None
        for name in self.names & offset_slopes.keys():
            offset = float(self.frame[name].iloc[index]) * offset_slopes[name][None]
        return rows.evaluate(blocks, offset)


class FormulaSlopes:
    """Averages the derivatives of the probabilities over the rows of `averager`, at `setting`.

    `observed_slopes` is the instance for all rows with no setting, or None in that instance.
    """

    def __init__(
        self,
        averager: FormulaAverager,
        setting: dict[Any, Any],
        observed_slopes: FormulaSlopes | None = None,
    ) -> None:
        self.averager, self.formula, self.setting = averager, averager.formula, setting
        self.observed_slopes = observed_slopes
        self.standard_deviations: dict[Any, float] = {}
        self.has_derivative_cache: dict[tuple[int, Any], bool] = {}

    def average_slope(self, name: Any) -> Average:
        """Return the mean derivative of the probabilities with respect to the variable `name`."""
        formula, rows = self.formula, self.averager.rows
        summary = formula.summaries[name]
        is_categorical = any(
            factor.levels is not None and name in factor.expression.variables
            for factor in formula.factors
        )
        if summary.kind not in ("integer", "float") or is_categorical:
            return make_undefined_average(rows.estimate, "undetermined")
        if len(set(summary.bounds or ())) == 1:
            return make_undefined_average(rows.estimate, "aliased")
        if name in self._linear_columns:
            return self._column_slopes.average_slope(self._linear_columns[name])
        derivatives = []
        for term in find_terms_reading(formula, {name}):
            block = self._differentiate_factor(term, name) or self._differentiate_term(term, name)
            if block is None:
                return make_undefined_average(rows.estimate, "undetermined")
            derivatives.append(block)
        offset_slopes = self.averager.offset_slopes.get(name)
        return rows.average_derivative(self._evaluated_rows, derivatives, offset_slopes)

    @cached_property
    def _linear_columns(self) -> dict[Any, int]:
        """Map each variable that enters the model only as one column of the design to its index."""
        formula, columns = self.formula, {}
        if self.averager.rows.aliases.size:
            return {}
        for name in formula.variables:
            term, *other_terms = find_terms_reading(formula, {name})
            if other_terms or name in self.averager.offset_slopes:
                continue
            index, *other_factors = formula.parsed.terms[term]
            is_bare_column = isinstance(index, int) and formula.parsed.factors[index].is_column
            if is_bare_column and not other_factors and formula.summaries[name].levels is None:
                columns[name] = int(formula.get_columns([term])[0])
        return columns

    @cached_property
    def _column_slopes(self) -> ColumnSlopes:
        estimate = self.averager.rows.estimate
        return ColumnSlopes(estimate, len(self._linear_columns), self._evaluated_rows)

    @cached_property
    def _grid(self) -> _SettingGrid:
        return _SettingGrid(self.averager, [self.setting])

    @cached_property
    def _evaluated_rows(self) -> EvaluatedRows:
        return self._grid.evaluate_rows(0) if self.setting else self.averager.rows.evaluate_fit()

    @cached_property
    def _frame(self) -> Any:
        return self._grid.build_row_frame(0) if self.setting else self.formula.frame

    def _get_standard_deviation(self, name: Any) -> float:
        if name not in self.standard_deviations:
            values = self._frame[name].to_numpy(np.float64, na_value=np.nan)
            self.standard_deviations[name] = np.nanstd(values)
        return self.standard_deviations[name]

    def _has_derivative(self, term: int, name: Any) -> bool:
        if (term, name) not in self.has_derivative_cache:
            self.has_derivative_cache[term, name] = self._differentiate_term(term, name) is not None
        return self.has_derivative_cache[term, name]

    def _differentiate_factor(self, term: int, name: Any) -> ColumnBlock | None:
        """Return the derivative of `term` if it is linear in the one factor that reads `name`."""
        formula = self.formula
        codings = formula.get_codings([term])
        coding, *other_codings = (
            c for c in codings if name in formula.parsed.factors[c[0]].variables
        )
        if other_codings or any(coding not in product for _, product in formula.products[term]):
            return None
        index, is_reduced = coding
        derivative: Any = np.ones((1, 1))
        if not formula.parsed.factors[index].is_column:
            derivative = self._differentiate(partial(formula.compute_values, index), term, name)
        if derivative is None:
            return None
        encodings = {c: self._grid.encode_factor(c, 0) for c in codings if c != coding}
        encodings[coding] = formula.factors[index].encode(derivative, is_reduced)
        return _build_term_block(formula, term, encodings)

    def _differentiate_term(self, term: int, name: Any) -> ColumnBlock | None:
        formula = self.formula
        derivative = self._differentiate(
            lambda rows: formula.evaluate_terms([term], rows)[0], term, name
        )
        if derivative is None:
            return None
        return make_column_block(csr_array(derivative), formula.get_columns([term]))

    def _differentiate(self, evaluate: Callable[[Any], Any], term: int, name: Any) -> Any:
        """Return the derivative by `name` of `evaluate(frame)`, which is `term` or a factor of it.

        The result is None if it is undetermined, and 0 where the variable is missing.
        """

        def evaluate_at(values: FloatArray, rows: RowIndexer) -> Any:
            column = pd.Series(values, copy=False)
            return evaluate(_replace_columns(self._frame.iloc[rows], {name: column}))

        bounds = self.formula.summaries[name].bounds
        assert bounds is not None
        derivative = FiniteDifferences(
            evaluate_at,
            self._frame[name].to_numpy(np.float64, na_value=np.nan),
            (float(bounds[0]), float(bounds[1])),
            (self.observed_slopes or self)._get_standard_deviation(name),
        ).compute_derivative()
        # A term whose derivative is 0 in all of the observed rows is a step function.
        if derivative is not None and not abs(derivative).sum():
            observed_slopes = self.observed_slopes
            is_smooth = observed_slopes and observed_slopes._has_derivative(term, name)
            return derivative if is_smooth else None
        return derivative


def find_terms_reading(formula: Formula, variables: set[Any]) -> list[int]:
    return [term for term in formula.terms if variables & formula.term_variables[term]]


def build_new_frame(formula: Formula, columns: dict[Any, Any], row_count: int) -> Any:
    """Return a frame of `columns`, converted to the dtypes of the training columns."""
    converted_columns = {
        name: convert_new_column(name, values, formula.summaries[name])
        for name, values in columns.items()
    }
    return build_frame(converted_columns, pd.RangeIndex(row_count))


def _replace_columns(frame: Any, columns: dict[Any, Any]) -> Any:
    """Return `frame` with each series in `columns` substituted by name. No column is copied."""
    new_frame = frame.copy(deep=False)
    for name, column in columns.items():
        new_frame[name] = column.set_axis(frame.index)
    return new_frame


def _build_term_block(
    formula: Formula, term: int, encodings: dict[Coding, csr_array]
) -> ColumnBlock:
    """Return the columns of `term`, with one row if each of `encodings` has one row."""
    row_count = max(matrix.shape[0] for matrix in encodings.values())
    matrix = formula.combine_columns([term], encodings, row_count)
    return make_column_block(matrix, formula.get_columns([term]))


def _encode_factor(formula: Formula, coding: Coding, frame: Any) -> csr_array:
    index, is_reduced = coding
    factor, values = formula.factors[index], formula.compute_values(index, frame)
    if invalid_row_count := np.count_nonzero(factor.find_invalid_rows(values)):
        raise ValueError(
            f"{factor.expression.name} must be finite at the requested values; got missing or "
            f"infinite results in {invalid_row_count} of {len(frame)} rows."
        )
    return factor.encode(values, is_reduced)
