"""Divide the fitted rows into the subgroups that the argument `by` describes."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from softlogit import limits
from softlogit.array_types import IndexArray, RowIndexer
from softlogit.inference.matrix_variables import Variables
from softlogit.inference.row_labels import RowLabels
from softlogit.inputs.data.row_alignment import check_row_count, check_row_order
from softlogit.inputs.frames.dataframes import get_column_names, get_shape
lazy from softlogit.inputs.formula.columns import read_column


class Subgroup(NamedTuple):
    """The fitted rows that have the same value for each key of `by`."""

    values: dict[Any, Any]
    rows: RowIndexer


def read_subgroups(
    by: Any, variables: Variables, row_labels: RowLabels, n_rows: int, n_settings: int
) -> list[Subgroup]:
    """Return the nonempty subgroups of the `n_rows` fitted rows, with the last key varying fastest.

    `n_settings` is the number of combinations in `at`, which is evaluated in each subgroup.
    """
    levels_by_name: dict[Any, list[Any]] = {}
    group_levels = np.zeros((1, 0), np.intp)
    group_codes: IndexArray = np.zeros(n_rows, np.intp)
    for name, labels in _read_keys(by, variables.names).items():
        if labels is None:
            levels, codes = variables.factorize_variable(name)
        else:
            levels, codes = _factorize_labels(labels, name, row_labels, n_rows)
        if codes.min() < 0:
            raise ValueError(
                f"by must not be missing in a fitted row; got {np.count_nonzero(codes < 0):,} "
                f"missing values of {name!r}. Give them a label of their own."
            )
        _check_group_count(len(levels), n_settings)
        group_codes = group_codes * len(levels) + codes
        present_codes, group_codes = _renumber_codes(group_codes)
        _check_group_count(len(present_codes), n_settings)
        parent_group_indices, level_indices = np.divmod(present_codes, len(levels))
        group_levels = np.column_stack([group_levels[parent_group_indices], level_indices])
        levels_by_name[name] = levels
    # A stable sort of 16-bit integers is a radix sort.
    order = np.argsort(group_codes.astype(np.uint16), kind="stable")
    rows_by_group = np.split(order, np.cumsum(np.bincount(group_codes))[:-1])
    return [
        Subgroup(
            {
                name: levels[index]
                for (name, levels), index in zip(levels_by_name.items(), indices, strict=True)
            },
            rows,
        )
        for indices, rows in zip(group_levels.tolist(), rows_by_group, strict=True)
    ]


def _read_keys(by: Any, variable_names: list[Any]) -> dict[Any, Any]:
    """Return a dict from each key of `by` to its labels, which are None for a model variable."""
    if isinstance(by, Mapping):
        return dict(by)
    if (column_names := get_column_names(by, "by")) is not None:
        return {name: by[name] for name in column_names}
    is_list = isinstance(by, list) or (isinstance(by, tuple) and by not in variable_names)
    keys: dict[Any, Any] = {}
    for key in by if is_list else [by]:
        name, labels = key, None
        if not isinstance(key, tuple) and get_shape(key, "by"):
            name, labels = getattr(key, "name", None), key
            name = "group" if name is None or name == "" else name
        elif key not in variable_names:
            raise ValueError(
                "by must be a variable of the model, a series or array with a label for each row "
                f"of the data, or a list of those; got {key!r}. The variables are "
                f"{reprlib.repr(variable_names)}. For another column, pass data[name]. For a list "
                "of row labels, pass np.array(labels)."
            )
        if name in keys:
            raise ValueError(
                f"The keys of by must have distinct names; got {name!r} twice. To name arrays, "
                "pass a dict from names to labels."
            )
        keys[name] = labels
    return keys


def _factorize_labels(
    labels: Any, name: Any, row_labels: RowLabels, n_rows: int
) -> tuple[list[Any], IndexArray]:
    """Return the sorted `labels` of the fitted rows, and each row's index, or -1 if missing."""
    if len(shape := get_shape(labels, "by")) != 1:
        raise ValueError(f"by must have one label per row; got shape {shape} for {name!r}.")
    check_row_count("by", shape[0], row_labels.count_data_rows(n_rows))
    if row_labels.data_index is not None:
        check_row_order(pd.DataFrame(index=row_labels.make_data_index(n_rows)), "data", by=labels)
    column = read_column(labels)
    if row_labels.is_fitted is not None:
        column = column[row_labels.is_fitted]
    codes, levels = column.factorize(sort=True)
    return levels.tolist(), codes


def _renumber_codes(codes: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the sorted distinct `codes`, and the index of each code among them."""
    if codes.max() > len(codes):
        return np.unique(codes, return_inverse=True)
    is_present = np.bincount(codes) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[codes]


def _check_group_count(n_groups: int, n_settings: int) -> None:
    if n_groups * n_settings > limits.MAX_MARGIN_COMBINATIONS:
        raise ValueError(
            f"at and by must specify at most {limits.MAX_MARGIN_COMBINATIONS:,} combinations; got "
            f"{n_settings:,} of at in each of {n_groups:,} subgroups. Bin a continuous variable."
        )
