"""The variables of a formula. Changing one changes every column that is computed from it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from softlogit import limits
from softlogit.array_types import FloatArray, IndexArray, Mask, RowIndexer
from softlogit.designs.column_blocks import make_column_block
from softlogit.designs.protocol import InMemoryDesign
from softlogit.inference.arguments import read_indicator_groups
from softlogit.inference.derived_columns import (
    format_group_note,
    group_indicators,
    select_base_indicator,
)
from softlogit.inference.derived_variables import check_no_derived_variable
from softlogit.inference.fit_state import Estimate
from softlogit.inference.formula_averages import (
    FormulaAverager,
    FormulaSlopes,
    build_new_frame,
    find_terms_reading,
)
from softlogit.inference.marginal_effects import (
    Average,
    RowAverager,
    subtract_base_level,
)
from softlogit.inference.matrix_variables import Effects
from softlogit.inference.offset_columns import find_offset_slopes
from softlogit.inputs.data.features import read_features
from softlogit.inputs.formula.columns import read_column, read_frame
from softlogit.inputs.formula.design import Formula
from softlogit.inputs.formula.terms import INTERCEPT
from softlogit.inputs.frames.dataframes import get_column_names, get_shape


class FormulaVariables:
    """The `Variables` of a formula. Only effects and margins need the training rows.

    `rows` selects the formula's rows that the estimate holds, or is None for all of them.
    """

    def __init__(self, estimate: Estimate, formula: Formula, rows: IndexArray | None) -> None:
        if rows is not None and formula.has_rows:
            formula = formula.select_rows(rows)
        self.estimate, self.formula, self.names = estimate, formula, formula.variables
        self._term_indices = {
            formula.term_names[term]: term
            for term in formula.terms
            if formula.parsed.terms[term] != INTERCEPT
        }
        self.terms = {name: formula.get_columns([i]) for name, i in self._term_indices.items()}

    def find_interactions(self, term: Any) -> list[Any]:
        """Return the names of the interactions that contain `term`."""
        operands = {
            name: set(self.formula.parsed.terms[i]) for name, i in self._term_indices.items()
        }
        return [name for name in operands if operands[term] < operands[name]]

    def find_terms(self, variable: Any) -> list[str]:
        """Return the names of the terms that are computed from `variable` alone."""
        variables = self.formula.term_variables
        return [name for name, i in self._term_indices.items() if variables[i] == {variable}]

    def get_levels_or_range(self, name: Any) -> tuple[list[Any], bool]:
        """Return the levels of a variable and True, or its minimum and maximum and False."""
        summary = self.formula.summaries[name]
        if summary.levels is None and summary.bounds is None:
            raise ValueError(
                f"Variable {name!r} must be categorical or numeric; got free text, which has no "
                "levels or range."
            )
        if summary.levels is not None:
            return list(summary.levels), True
        return list(summary.bounds or ()), summary.is_indicator

    def factorize_variable(self, name: Any) -> tuple[list[Any], IndexArray]:
        """Return the sorted values of a variable, and each row's index among them, or -1."""
        codes, levels = self.formula.frame[name].factorize(sort=True)
        return levels.tolist(), codes

    def compute_effects(
        self, discrete: bool, factors: Any, grid: list[dict[Any, Any]], row_sets: list[RowIndexer]
    ) -> Iterator[Effects]:
        """Yield the average effects of all variables, for each of `row_sets` and then of `grid`."""
        declared_groups = read_indicator_groups(factors, self.names)
        groups = self._group_indicators(declared_groups, discrete)
        self._check_evaluation()
        self._check_no_derived_variable()
        settings = self._complete_settings(grid, declared_groups)
        observed_slopes = FormulaSlopes(self._averager, {})
        for averager in map(self._select_rows, row_sets):
            for setting in settings:
                is_observed = averager is self._averager and not setting
                slopes = FormulaSlopes(averager, setting, None if is_observed else observed_slopes)
                yield self._compute_setting_effects(groups, slopes)

    def compute_margins(
        self, grid: list[dict[Any, Any]], row_sets: list[RowIndexer]
    ) -> Iterator[Average]:
        """Yield the mean probabilities for each of `row_sets`, and then each setting in `grid`."""
        self._check_evaluation()
        settings = self._complete_settings(grid, [])
        if grid[0]:
            self._check_no_derived_variable()
        for averager in map(self._select_rows, row_sets):
            for _, batch in groupby(settings, dict.keys):
                yield from averager.average_at(list(batch))

    def build_design(self, X: Any) -> tuple[InMemoryDesign, Mask | None]:
        """Return the design of new rows, and a mask of those that are incomplete."""
        data, formula = read_frame(X, "X"), self.formula
        self._check_evaluation()
        labels = set(get_column_names(data, "X") or [])
        if missing_columns := [name for name in self.names if name not in labels]:
            raise ValueError(
                f"X must contain every variable of the formula; missing columns: {missing_columns}."
            )
        columns = {name: read_column(data[name]) for name in self.names}
        frame = build_new_frame(formula, columns, get_shape(data, "X")[0])
        matrix, is_missing = formula.evaluate_terms(formula.terms, frame)
        if not len(frame):
            raise ValueError("X must have at least one row; got 0.")
        is_missing |= ~np.isfinite(matrix.sum(axis=1))
        matrix.data[~np.isfinite(matrix.data)] = 0
        return read_features(matrix[:, int(formula.has_intercept) :], 1), is_missing

    def _compute_setting_effects(self, groups: list[list[int]], slopes: FormulaSlopes) -> Effects:
        """Return the effect of each variable or level, in the rows and the setting of `slopes`."""

        def average_at(changes: list[dict[Any, Any]]) -> Iterator[Average]:
            return slopes.averager.average_at([slopes.setting | change for change in changes])

        effects = Effects([], [], [])
        grouped_effects: dict[int, Average] = {}
        for group in groups:
            if len(group) == 1:
                continue
            grouped_effects |= self._compare_indicators(group, average_at)
            effects.notes.append(format_group_note(group, self.names))
        for index, name in enumerate(self.names):
            summary = self.formula.summaries[name]
            if index in grouped_effects:
                names_and_averages = [(name, grouped_effects[index])]
            elif (
                summary.levels is not None and len(summary.levels) <= limits.MAX_MARGIN_COMBINATIONS
            ):
                levels = list(summary.levels)
                levels.insert(0, levels.pop(summary.base_index))
                base, *other_averages = average_at([{name: level} for level in levels])
                names_and_averages = [
                    (f"{name}[{level}]", average.subtract(base))
                    for level, average in zip(levels[1:], other_averages, strict=True)
                ]
            elif [index] in groups:
                average_at_zero, average_at_one = average_at([{name: 0}, {name: 1}])
                names_and_averages = [(name, average_at_one.subtract(average_at_zero))]
            else:
                names_and_averages = [(name, slopes.average_slope(name))]
            effects.names.extend(label for label, _ in names_and_averages)
            effects.averages.extend(average for _, average in names_and_averages)
        if any(average.status == "undetermined" for average in effects.averages):
            effects.notes.append(
                "An undetermined variable enters by steps, or has no finite slope in some rows. "
                "Compare its margins."
            )
        return effects

    def _complete_settings(
        self, grid: list[dict[Any, Any]], declared_groups: list[list[int]]
    ) -> list[dict[Any, Any]]:
        """Return `grid`, in which setting an indicator to 1 sets the others in its group to 0."""
        if not grid[0]:
            return grid
        for setting in grid:
            for name, value in setting.items():
                if pd.isna(value) is True:
                    raise ValueError(f"at[{name!r}] must not be missing; got {value!r}.")
        index_groups = self._group_indicators(declared_groups, True)
        groups = [[self.names[j] for j in group] for group in index_groups if len(group) > 1]
        return [
            {
                name: 0
                for group in groups
                if any(setting.get(member) == 1 for member in group)
                for name in group
            }
            | setting
            for setting in grid
        ]

    @cached_property
    def _averager(self) -> FormulaAverager:
        """The averager of all rows, with dense and sparse columns in separate blocks."""
        matrix = self.formula.matrix
        is_dense = 2 * np.bincount(matrix.indices, minlength=matrix.shape[1]) > matrix.shape[0]
        blocks = [
            make_column_block(matrix if mask.all() else matrix[:, mask], self.formula.columns[mask])
            for mask in (is_dense, ~is_dense)
            if mask.any()
        ]
        rows = RowAverager(self.estimate, blocks)
        return FormulaAverager(self.formula, rows, self._offset_slopes)

    def _select_rows(self, indices: RowIndexer) -> FormulaAverager:
        return self._averager if isinstance(indices, slice) else self._averager.select_rows(indices)

    @cached_property
    def _indicators(self) -> dict[int, Mask]:
        """Map the index of each 0/1 variable to the mask of the rows in which it is 1."""
        return {
            j: (self.formula.frame[name] == 1).to_numpy(bool, na_value=False)
            for j, name in enumerate(self.names)
            if self.formula.summaries[name].is_indicator
        }

    @cached_property
    def _offset_slopes(self) -> dict[Any, FloatArray]:
        """Map the variable that equals the offset, if any, to each class's offset slope."""
        for name, summary in self.formula.summaries.items():
            if self.estimate.has_offset and summary.kind in ("boolean", "integer", "float"):
                values = self.formula.frame[name].to_numpy(np.float64, na_value=np.nan)
                if (slopes := find_offset_slopes(self.estimate, values)) is not None:
                    return {name: slopes}
        return {}

    @cached_property
    def _is_aliased(self) -> Mask:
        return np.asarray(~self.estimate.to_user.any(axis=1))

    def _check_evaluation(self) -> None:
        if (message := self.formula.find_evaluation_error()) is not None:
            raise ValueError(message)

    def _check_no_derived_variable(self) -> None:
        check_no_derived_variable(self.formula, self._is_aliased)

    def _group_indicators(
        self, declared_groups: list[list[int]], discrete: bool
    ) -> list[list[int]]:
        """Return groups of variable indices. Booleans and factors are always discrete."""
        summaries = list(self.formula.summaries.values())
        indicators = {
            j: is_one
            for j, is_one in self._indicators.items()
            if discrete or summaries[j].kind == "boolean" or summaries[j].levels is not None
        }
        return group_indicators(indicators, declared_groups)

    def _compare_indicators(
        self, group: list[int], average_at: Callable[[list[dict[Any, Any]]], Iterator[Average]]
    ) -> dict[int, Average]:
        """Return the change from the base level for each variable in a group of indicators."""
        columns = [
            self.formula.get_columns(find_terms_reading(self.formula, {self.names[j]}))
            for j in group
        ]
        aliased_columns = [
            j for j, indices in zip(group, columns, strict=True) if self._is_aliased[indices].all()
        ]
        base = select_base_indicator(group, self._indicators, aliased_columns)
        averages = average_at(
            [{self.names[j]: int(j in ones) for j in group} for ones in [base, *zip(group)]]
        )
        return subtract_base_level(self.estimate, averages, group, base, aliased_columns)
