"""The stored form of a `Formula`: built-in and NumPy types, and cloudpickle bytes for the rest.

The keys of the state, and the keys of `Factor.state`, are part of the storage format.
"""

import io
from collections.abc import Sized
from typing import Any

import cloudpickle
import formulaic
import numpy as np
import pandas as pd
from narwhals.dependencies import is_into_dataframe
from scipy.sparse import csr_array

from softlogit.inputs.formula.columns import build_frame, normalize_dtype
from softlogit.inputs.formula.design import Formula
from softlogit.inputs.formula.expressions import Environment, Expression
from softlogit.inputs.formula.factors import Factor
from softlogit.inputs.formula.terms import ParsedFormula, parse_formula
from softlogit.inputs.formula.variables import Variable

# A list shorter than this length is assumed to hold levels or knots, not training rows.
MIN_ROW_LIST_LENGTH = 20


class _ContainsRowsError(Exception):
    """Raised when an object to be pickled may hold training rows."""


class _RowFreePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that raises `_ContainsRowsError` if it encounters a frame or a long vector.

    The check includes the globals of pickled functions.
    """

    def __init__(self, file: io.BytesIO, row_count: int) -> None:
        super().__init__(file)
        self.min_list_length = max(MIN_ROW_LIST_LENGTH, row_count)
        self.min_array_length = min(row_count, max(MIN_ROW_LIST_LENGTH, row_count // 2))

    def persistent_id(self, value: Any) -> None:
        """Inspect each object before it is pickled."""
        if isinstance(value, type | str | bytes | range):
            return
        if isinstance(value, list | tuple):
            has_rows = len(value) >= self.min_list_length
        elif isinstance(shape := getattr(value, "shape", None), tuple):
            has_rows = is_into_dataframe(value) or max(shape, default=0) >= self.min_array_length
        else:
            has_rows = isinstance(value, Sized) and len(value) >= self.min_array_length
        if has_rows:
            raise _ContainsRowsError


def export_state(formula: Formula, store_data: bool) -> dict[str, Any]:
    """Return the state of `formula`. Without `store_data`, omit each object that holds rows."""
    error = formula.find_evaluation_error()
    row_count = len(formula.frame) if formula.has_rows and not store_data else None

    def dump_objects(objects: Any) -> bytes | None:
        if row_count is None:
            return bytes(cloudpickle.dumps(objects))
        try:
            for value in objects.values() if isinstance(objects, dict) else objects:
                _RowFreePickler(io.BytesIO(), row_count).dump(value)
        except _ContainsRowsError:
            return None
        return bytes(cloudpickle.dumps(objects))

    def export_expression(expression: Expression) -> dict[str, Any]:
        constants = None if expression.constants is None else dump_objects(expression.constants)
        return expression._asdict() | {"constants": constants}

    factors = []
    for factor in formula.factors:
        expression = export_expression(factor.expression)
        has_rows = expression["constants"] is None or dump_objects(factor.get_statistics()) is None
        if has_rows:
            error = error or format_omitted_constants(factor.expression)
        codings = {
            is_reduced: (names, matrix is not None and _export_matrix(matrix))
            for is_reduced, (names, matrix) in factor.codings.items()
        }
        factors.append(
            {
                "expression": expression,
                "state": cloudpickle.dumps({} if has_rows else factor.state),
                "levels": cloudpickle.dumps(factor.levels),
                "base_index": factor.base_index,
                "spans_intercept": factor.spans_intercept,
                "width": factor.width,
                "codings": codings,
            }
        )
    summaries = [summary._asdict() for summary in formula.summaries.values()]
    return {
        "text": formula.text,
        "outcomes": list(map(export_expression, formula.parsed.outcomes)),
        "factors": factors,
        "terms": formula.parsed.terms,
        "products": formula.products,
        "summaries": cloudpickle.dumps(summaries),
        "evaluation_error": error,
        "n_rows": len(formula.frame) if store_data else None,
        "columns": {n: _export_column(formula.frame[n]) for n in formula.variables if store_data},
    }


def import_state(state: dict[str, Any]) -> Formula:
    """Return the formula for a result of `export_state`, or for a dict of storage format 4."""
    frame = None
    if state["n_rows"] is not None:
        columns = {name: _import_column(*fields) for name, fields in state["columns"].items()}
        frame = build_frame(columns, pd.RangeIndex(state["n_rows"]))
    if "context" in state:
        return _refit_format_4(state, frame)
    factors = [
        Factor(
            _import_expression(factor["expression"]),
            cloudpickle.loads(factor["state"]),
            cloudpickle.loads(factor["levels"]),
            factor["base_index"],
            factor["spans_intercept"],
            factor["width"],
            {
                is_reduced: (names, csr_array(*matrix) if matrix else None)
                for is_reduced, (names, matrix) in factor["codings"].items()
            },
        )
        for factor in state["factors"]
    ]
    outcomes = list(map(_import_expression, state["outcomes"]))
    expressions = [factor.expression for factor in factors]
    parsed = ParsedFormula(state["text"], outcomes, expressions, state["terms"])
    formula = Formula(parsed, factors, state["products"], frame)
    summaries = [Variable(**summary) for summary in cloudpickle.loads(state["summaries"])]
    formula.summaries = dict(zip(formula.variables, summaries, strict=True))
    formula.evaluation_error = state["evaluation_error"]
    return formula


def format_omitted_constants(expression: Expression) -> str:
    """Return the error message for a factor whose objects were not stored."""
    return (
        f"Evaluating the formula term {expression.name} requires store_data=True; got "
        "store_data=False. The term references a frame or a long array, possibly through a "
        "function, which was not stored because it may contain training rows. Refit with "
        "store_data=True, or precompute the term as a column of data."
    )


def _refit_format_4(state: dict[str, Any], frame: Any) -> Formula:
    """Rebuild a formula from a format 4 `state` by refitting its text to the stored `frame`.

    Raise a ValueError if the design matrix differs from the one that format 4 produced.
    """
    text, context, dot_columns = (
        state["text"],
        cloudpickle.loads(state["context"]),
        state["available"],
    )
    message = (
        f"The design matrix of formula {text!r} must match the stored coefficients, but this table "
        "is from an earlier release (storage format 4) that evaluated the formula differently. "
        "Refit the model."
    )
    labels = list(dict.fromkeys([*frame.columns, *dot_columns]))
    try:
        environment = Environment(frame, labels, context)
        parsed = parse_formula(text, environment, dot_columns, checks_removed_terms=False)
        all_columns = build_frame(dict(frame.items()) | environment.vectors, frame.index)
        factors = list(map(Factor, parsed.factors))
        values = [
            factor.fit_levels(factor.fit_values(all_columns), all_columns) for factor in factors
        ]
        formula = Formula.fit(parsed, factors, values, all_columns)
    except (ValueError, KeyError) as error:
        raise ValueError(message) from error
    # Format 4 passed the text and the rows directly to formulaic.
    parser_context = {"__formulaic_variables_available__": dot_columns}
    terms = formulaic.Formula.from_spec(text, context=parser_context).rhs
    spec = formulaic.ModelSpec(terms, output="sparse", na_action="ignore")
    with np.errstate(all="ignore"):
        expected_matrix = csr_array(spec.get_model_matrix(frame, context=context).__wrapped__)
    actual_matrix = formula.matrix
    if (
        expected_matrix.shape != actual_matrix.shape
        or (abs(actual_matrix - expected_matrix) > 1e-9 * abs(expected_matrix)).nnz
    ):
        raise ValueError(message)
    return formula


def _import_expression(fields: dict[str, Any]) -> Expression:
    constants = fields["constants"]
    return Expression(**fields | {"constants": constants and cloudpickle.loads(constants)})


def _export_matrix(matrix: Any) -> tuple[Any, ...]:
    """Return the arguments with which `csr_array` rebuilds `matrix`."""
    return (matrix.data, matrix.indices, matrix.indptr), matrix.shape


def _export_column(series: Any) -> tuple[Any, list[Any] | None, bool]:
    """Return `(values, categories, is_ordered)`, the stored form of `series`.

    For a categorical series, `values` holds the codes. Otherwise `categories` is None.
    """
    if series.dtype == "category":
        return series.cat.codes.to_numpy(), series.cat.categories.tolist(), series.cat.ordered
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy(), None, False
    return series.to_numpy(object, na_value=None), None, False


def _import_column(values: Any, categories: list[Any] | None, is_ordered: bool) -> Any:
    if categories is not None:
        return pd.Series(pd.Categorical.from_codes(values, categories, is_ordered))
    series = normalize_dtype(pd.Series(values, dtype=values.dtype))
    is_time = series.dtype == object and pd.api.types.infer_dtype(series) == "datetime"
    return series.infer_objects() if is_time else series
