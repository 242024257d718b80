"""The `Variables` protocol, and its implementation for a matrix or a data frame."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csc_array

from softlogit.array_types import Array, FloatArray, IndexArray, Mask, RowIndexer
from softlogit.designs.column_blocks import (
    ColumnBlocks,
    make_column_block,
    omit_block_columns,
    take_block_rows,
)
from softlogit.designs.protocol import InMemoryDesign
from softlogit.fitting.existence_result import format_names
from softlogit.inference.arguments import read_indicator_groups
from softlogit.inference.derived_columns import (
    OneCounts,
    Relation,
    count_ones,
    find_derived_column,
    find_overlaps,
    format_group_note,
    format_relation,
    group_exclusive_columns,
)
from softlogit.inference.fit_state import Estimate
from softlogit.inference.marginal_effects import (
    Average,
    ColumnSlopes,
    RowAverager,
    make_undefined_average,
    select_training_rows,
    subtract_base_level,
)
from softlogit.inference.offset_columns import absorb_offset_column
from softlogit.inputs.data.features import check_finite_features
from softlogit.inputs.data.numeric_arrays import read_finite_array
from softlogit.inputs.frames.dataframes import get_column_names
from softlogit.inputs.frames.one_hot_encoding import Encoding, read_design


class Effects(NamedTuple):
    """The name and average of each marginal effect, and notes for their summary."""

    names: list[Any]
    averages: list[Average]
    notes: list[str]


class Variables(Protocol):
    """Maps the variables that the user names to the columns of the design matrix."""

    @property
    def names(self) -> list[Any]: ...

    @property
    def terms(self) -> dict[Any, IndexArray]:
        """The column indices of each term other than the intercept."""

    def find_interactions(self, term: Any) -> list[Any]:
        """Return the interactions that contain `term`."""

    def find_terms(self, variable: Any) -> list[Any]:
        """Return the terms that are computed from `variable` alone."""

    def get_levels_or_range(self, name: Any) -> tuple[list[Any], bool]:
        """Return the levels of a variable and True, or its minimum and maximum and False."""

    def factorize_variable(self, name: Any) -> tuple[list[Any], IndexArray]:
        """Return the sorted values of a variable, and each row's index among them, or -1."""

    def compute_effects(
        self, discrete: bool, factors: Any, grid: list[dict[Any, Any]], row_sets: list[RowIndexer]
    ) -> Iterator[Effects]:
        """Yield the effects of all variables, for each of `row_sets` and then of `grid`.

        `discrete` and `factors` are as in `Inference.marginal_effects`. Each entry of `row_sets` is
        ``slice(None)`` or row indices, and each setting in `grid` maps variables to values.
        """

    def compute_margins(
        self, grid: list[dict[Any, Any]], row_sets: list[RowIndexer]
    ) -> Iterator[Average]:
        """Yield the mean probabilities for each of `row_sets`, and then each setting in `grid`."""

    def build_design(self, X: Any) -> tuple[InMemoryDesign, Mask | None]:
        """Return the design of the new rows `X`, and a mask of those that are incomplete."""


class MatrixVariables:
    """The `Variables` of a matrix or frame, in which a categorical column is one variable."""

    def __init__(
        self,
        estimate: Estimate,
        column_names: list[Any],
        has_names: bool,
        encoding: Encoding | None,
    ) -> None:
        self._fitted_estimate = estimate
        self.column_names = column_names
        self.has_names = has_names
        self.encoding = encoding
        self.names = column_names if encoding is None else list(encoding.names)
        starts = range(len(column_names) + 1) if encoding is None else encoding.starts
        self.terms: dict[Any, IndexArray] = {
            name: np.arange(*starts[j : j + 2]) for j, name in enumerate(self.names)
        }
        categoricals_by_index = {} if encoding is None else encoding.categoricals
        self.categoricals = {
            self.names[index]: value for index, value in categoricals_by_index.items()
        }

    @cached_property
    def estimate(self) -> Estimate:
        """The estimate for averages. An offset that equals a column of X is absorbed into W."""
        return absorb_offset_column(self._fitted_estimate)

    def find_interactions(self, term: Any) -> list[Any]:
        return []

    def find_terms(self, variable: Any) -> list[Any]:
        return [variable] if variable in self.terms else []

    def get_levels_or_range(self, name: Any) -> tuple[list[Any], bool]:
        if name in self.categoricals:
            return list(self.categoricals[name].levels), True
        columns = self.terms[name]
        if len(columns) > 1:
            raise ValueError(
                f"variable must be a numeric or categorical column; got the vector column {name!r}."
            )
        if columns[0] in self._one_counts.counts:
            return [0, 1], True
        extremes = self.estimate.sum_over_rows(
            lambda part: np.percentile(part.compute_columns(columns)[0], [0, 100]).tolist()
        )
        return [min(extremes), max(extremes)], False

    def create_shard_binder(self, changes_columns: bool) -> Callable[[Estimate], MatrixVariables]:
        """Return a function that binds these variables to the estimate of one shard's rows.

        What depends on all rows is computed first, and sent along. `changes_columns` is False if
        the shards will average only their observed rows.
        """
        names = ["_one_counts", "_overlaps", "_derived_column"] if changes_columns else []
        shared_values = {name: getattr(self, name) for name in names}
        arguments = self.column_names, self.has_names, self.encoding

        def bind_rows(part: Estimate) -> MatrixVariables:
            variables = MatrixVariables(part, *arguments)
            vars(variables).update(shared_values, estimate=part)
            return variables

        return bind_rows

    def factorize_variable(self, name: Any) -> tuple[list[Any], IndexArray]:
        estimate, columns = self.estimate, self.terms[name]
        if name in self.categoricals:
            levels, coded_levels = (
                list(self.categoricals[name].levels),
                self.categoricals[name].coded_levels,
            )
            base_index = next((k for k, level in enumerate(levels) if level not in coded_levels), 0)
            codes = np.full(len(estimate.X), base_index, np.intp)
            for j, level in zip(columns.tolist(), coded_levels, strict=True):
                is_level = estimate.indicators.get(j)
                if is_level is None:  # The column is constant in the rows with weight.
                    is_level = estimate.compute_columns(np.array([j]))[0][:, 0] != 0
                codes[is_level] = levels.index(level)
            return levels, codes
        if len(columns) > 1:
            raise ValueError(
                f"by must be a numeric or categorical column; got the vector column {name!r}."
            )
        if columns[0] in estimate.indicators:
            return [0, 1], estimate.indicators[columns[0]].astype(np.intp)
        values, (roundoff,) = estimate.compute_columns(columns)
        return _factorize_inexact_values(values[:, 0], roundoff)

    def compute_effects(
        self, discrete: bool, factors: Any, grid: list[dict[Any, Any]], row_sets: list[RowIndexer]
    ) -> Iterator[Effects]:
        declared_groups = read_indicator_groups(factors, self.column_names)
        groups = self._group_indicators(declared_groups, discrete)
        self._check_no_derived_column()
        settings = self._encode_settings(grid, declared_groups)
        notes = [format_group_note(group, self.column_names) for group in groups if len(group) > 1]
        groups = [*(self.terms[name].tolist() for name in self.categoricals), *groups]
        for rows in row_sets:
            estimate = select_training_rows(self.estimate, rows)
            # The slopes at the observed rows need only the whitened X.
            blocks = take_block_rows(self._observed_blocks, rows) if groups or grid[0] else []
            for setting in settings:
                averages = self._compute_setting_effects(estimate, blocks, setting, groups)
                yield Effects(self.column_names, averages, notes)

    def compute_margins(
        self, grid: list[dict[Any, Any]], row_sets: list[RowIndexer]
    ) -> Iterator[Average]:
        if grid[0]:
            self._check_no_derived_column()
        settings = self._encode_settings(grid, [])
        all_rows = RowAverager(self.estimate, self._observed_blocks)
        for averager in map(all_rows.select_rows, row_sets):
            if not grid[0]:
                yield averager.average_probabilities(averager.evaluate(averager.observed))
                continue
            for columns, batch in groupby(settings, dict.keys):
                values = [[setting[j] for j in columns] for setting in batch]
                fixed_blocks = omit_block_columns(averager.observed, list(columns))
                yield from averager.average_probabilities_on_grid(
                    fixed_blocks, np.array(values), np.array(list(columns), np.intp)
                )

    def build_design(self, X: Any) -> tuple[InMemoryDesign, Mask | None]:
        new_names = get_column_names(X, "X") if self.has_names else None
        design = read_design(X, self.encoding, 1) if new_names in (None, self.names) else None
        if design is None or design.n_features != len(self.column_names):
            actual = f"{design.n_features} features" if design else f"the columns {new_names}"
            raise ValueError(
                f"X must have the {len(self.names)} features that the model was fitted on, in "
                f"their order; got {actual}."
            )
        check_finite_features(design, X)
        return design, None

    def _compute_setting_effects(
        self,
        estimate: Estimate,
        observed_blocks: ColumnBlocks,
        setting: dict[int, float],
        groups: list[list[int]],
    ) -> list[Average]:
        """Return each column's effect on the rows of `estimate`, with the columns in `setting` set.

        Each of `groups` holds the indicator columns of one factor.
        """
        all_columns, blocks, evaluated_rows = range(len(self.column_names)), observed_blocks, None
        if setting:
            fixed_block = make_column_block(np.array([list(setting.values())]), list(setting))
            blocks = [*omit_block_columns(blocks, list(setting)), fixed_block]
            evaluated_rows = RowAverager(estimate, observed_blocks).evaluate(blocks)
            if evaluated_rows.status == "aliased":
                return [make_undefined_average(estimate, "aliased")] * len(all_columns)
        effects: dict[int, Average] = {}
        for group in groups:
            averager = RowAverager(estimate, observed_blocks, self.encoding is not None)
            effects |= self._compare_with_base_level(averager, blocks, group)
        if continuous_columns := [j for j in all_columns if j not in effects]:
            slopes = ColumnSlopes(estimate, len(continuous_columns), evaluated_rows)
            effects |= {j: slopes.average_slope(j) for j in continuous_columns}
        return [effects[j] for j in all_columns]

    def _encode_settings(
        self, grid: list[dict[Any, Any]], declared_groups: list[list[int]]
    ) -> list[dict[int, float]]:
        """Return the value of each column that each setting in `grid` determines."""
        groups = self._group_indicators(declared_groups, True) if grid[0] else []
        settings = []
        for setting in grid:
            values: dict[int, float] = {}
            for name, value in setting.items():
                encoded_values = self._encode_value(name, value)
                # Setting an indicator to 1 sets the others in its group to 0.
                for group in groups:
                    if any(encoded_values.get(j) == 1 for j in group):
                        values = dict.fromkeys(group, 0.0) | values
                values |= encoded_values
            settings.append(values)
        return settings

    def _encode_value(self, name: Any, value: Any) -> dict[int, float]:
        """Return the encoding of `value` for the variable `name`, keyed by column index."""
        columns = self.terms[name].tolist()
        if name not in self.categoricals:
            entries = read_finite_array(value, f"at[{name!r}]").ravel()
            if len(entries) != len(columns):
                raise ValueError(
                    f"A value of at[{name!r}] must have {len(columns)} entries; got {value!r:.80}."
                )
            return dict(zip(columns, entries.tolist(), strict=True))
        categorical = self.categoricals[name]
        if value not in categorical.levels:
            levels = format_names(np.fromiter(categorical.levels, object))
            raise ValueError(
                f"at[{name!r}] must be one of the fitted levels {levels}; got {value!r}."
            )
        pairs = zip(columns, categorical.coded_levels, strict=True)
        return {j: float(level == value) for j, level in pairs}

    def _group_indicators(
        self, declared_groups: list[list[int]], discrete: bool
    ) -> list[list[int]]:
        """Return the declared and detected groups of 0/1 columns that encode no categorical."""
        columns, overlaps = self._overlaps if discrete else ([], find_overlaps([]))
        return group_exclusive_columns(columns, overlaps, declared_groups)

    @cached_property
    def _one_counts(self) -> OneCounts:
        counts = self.estimate.sum_over_rows(lambda part: count_ones(part.indicators))
        return OneCounts(counts, self.estimate.n_rows)

    @cached_property
    def _overlaps(self) -> tuple[list[int], Mask]:
        """The 0/1 columns that encode no categorical, and their `find_overlaps`."""
        categorical_columns = {j for name in self.categoricals for j in self.terms[name].tolist()}
        columns = [j for j in sorted(self._one_counts.counts) if j not in categorical_columns]
        if not columns:
            return columns, find_overlaps([])
        return columns, self.estimate.sum_over_rows(
            lambda part: find_overlaps([part.indicators[j] for j in columns])
        )

    @cached_property
    def _derived_column(self) -> Relation | None:
        return find_derived_column(self.estimate, list(self._one_counts.counts))

    def _check_no_derived_column(self) -> None:
        if (relation := self._derived_column) is not None:
            raise ValueError(format_relation(relation, self.column_names))

    def _compare_with_base_level(
        self, averager: RowAverager, blocks: ColumnBlocks, columns: list[int]
    ) -> dict[int, Average]:
        """Return the change from the base level for each of the indicator `columns` of a factor."""
        estimate = self.estimate
        aliased_columns = [j for j in columns if not estimate.to_user[j].any()]
        base = self._one_counts.select_base(columns, aliased_columns)
        settings = np.vstack([np.isin(columns, base), np.eye(len(columns))])
        averages = averager.average_probabilities_on_grid(
            omit_block_columns(blocks, columns), settings, np.array(columns)
        )
        return subtract_base_level(estimate, averages, columns, base, aliased_columns)

    @cached_property
    def _observed_blocks(self) -> ColumnBlocks:
        """The training rows, as blocks of numeric columns, of indicators and of the intercept."""
        estimate = self.estimate
        numeric_columns = np.array(
            [j for j in range(estimate.n_features) if j not in estimate.indicators], np.intp
        )
        rows_by_indicator = [np.flatnonzero(is_one) for is_one in estimate.indicators.values()]
        starts = np.cumsum([0, *map(len, rows_by_indicator)])
        row_indices: Array = np.concatenate([np.zeros(0, np.intp), *rows_by_indicator])
        shape = len(estimate.X), len(rows_by_indicator)
        indicators = csc_array((np.ones(len(row_indices)), row_indices, starts), shape)
        return [
            make_column_block(estimate.compute_columns(numeric_columns)[0], numeric_columns),
            make_column_block(indicators, list(estimate.indicators)),
            make_column_block(np.ones((1, 1)), [estimate.n_features]),
        ]


def _factorize_inexact_values(values: FloatArray, roundoff: float) -> tuple[list[Any], IndexArray]:
    """Return the distinct `values`, each with an error of at most `roundoff`, and their codes."""
    sorted_values = np.sort(values)
    level_minima = sorted_values[np.diff(sorted_values, prepend=-np.inf) > 2 * roundoff]
    levels = level_minima.round(-math.ceil(math.log10(max(roundoff, 1e-300))))
    is_integer = (levels == levels.round()).all() and abs(levels).max() < 2**53
    codes = np.searchsorted(level_minima, values, "right") - 1
    return (levels.astype(np.int64) if is_integer else levels).tolist(), codes
