"""Variables of a formula that were computed from other variables before the fit."""

from typing import Any

import numpy as np

from softlogit.array_types import FloatArray, Mask
from softlogit.inference.derived_columns import (
    find_relations,
    format_relation,
    select_search_rows,
)
from softlogit.inputs.formula.design import Formula


def check_no_derived_variable(formula: Formula, is_aliased: Mask) -> None:
    """Raise ValueError if a variable of `formula` is a power, product or logarithm of others.

    The search covers the columns of single-factor terms, and then the raw variables, which a
    transform or an interaction may hide. `is_aliased` is a mask over the columns of the fit.
    """
    if len(formula.variables) < 2 or formula.has_checked_relations:
        return
    variables_by_column = {
        j: formula.term_variables[term]
        for term in formula.terms
        if formula.term_variables[term] and len(formula.parsed.terms[term]) == 1
        for j in formula.get_matrix_columns([term]).tolist()
        if not is_aliased[formula.columns[j]]
    }
    matrix, columns = formula.matrix, list(variables_by_column)
    # A column with few nonzeros, as an indicator's, could be all zeros in evenly spaced rows.
    is_sparse = 2 * np.bincount(matrix.indices, minlength=matrix.shape[1]) < matrix.shape[0]
    sparse_columns = matrix[:, [j for j in columns if is_sparse[j]]].tocsc()
    nonzero_rows = np.split(sparse_columns.indices, sparse_columns.indptr[1:-1])
    rows = select_search_rows(matrix.shape[0], len(columns), nonzero_rows)
    names = [formula.names[formula.columns[j]] for j in variables_by_column]
    _check_columns(matrix[rows].toarray()[:, columns], names, list(variables_by_column.values()))

    names = [
        name
        for name, summary in formula.summaries.items()
        if summary.kind in ("boolean", "integer", "float")
        and (summary.levels is None or summary.is_indicator)
        and not all(
            is_aliased[formula.get_columns([term])].all()
            for term in formula.terms
            if name in formula.term_variables[term]
        )
    ]
    X = formula.frame[names].iloc[rows].to_numpy(np.float64, na_value=np.nan)
    _check_columns(X[np.isfinite(X).all(axis=1)], names, [{name} for name in names])
    formula.has_checked_relations = True


def _check_columns(X: FloatArray, names: list[Any], variables: list[set[Any]]) -> None:
    """Raise ValueError if a column of `X` is derived from a column with disjoint `variables`."""
    if X.shape[1] < 2 or not len(X):
        return
    is_numeric = ((X != 0) & (X != 1)).any(axis=0)
    for derived_column, source_columns in find_relations(X, 1e-12 * abs(X).max(axis=0), is_numeric):
        if not all(variables[derived_column] & variables[j] for j in source_columns):
            raise ValueError(format_relation((derived_column, source_columns), names))
