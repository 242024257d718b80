"""Evaluation of a factor's operations, with exact integers and explicit missing rows.

An `EvaluationResult` holds only the rows in which it is not missing. As a result, `x > 0` is
missing rather than False where x is missing, and a transform such as `center` never receives NaN.
"""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues
from scipy.sparse import issparse

from softlogit.array_types import Mask
from softlogit.inputs.formula.columns import (
    MAX_EXACT_INTEGER,
    convert_integer_valued_floats,
    normalize_dtype,
)
from softlogit.inputs.formula.expressions import COLUMN_PREFIX
from softlogit.inputs.formula.operations import Operation
from softlogit.inputs.formula.r_syntax import XOR_MESSAGE

PANDAS_TYPES = (pd.Series, pd.DataFrame)
ARRAY_TYPES = (*PANDAS_TYPES, np.ndarray)
SEQUENCE_TYPES = (list, pd.Index, pd.api.extensions.ExtensionArray)


class EvaluationResult(NamedTuple):
    """The result of an operation."""

    data: Any
    """An array or accessor over the present rows, or a statistic such as a median."""
    is_present: Mask | None
    """A mask of the frame's rows in which the result is not missing, or None for a statistic."""
    metadata: Any = None
    """formulaic's description of a transform's columns, such as a spline's."""


class Evaluator:
    """Evaluate operations on `columns`, which are series that share `index`.

    `state` maps the source code of an operation to its statistic, or to the state of its transform.
    If `is_fitting` is True, evaluation writes the training values to `state`. Otherwise it reads
    them from `state`.
    """

    def __init__(
        self,
        columns: list[Any],
        index: Any,
        namespace: dict[str, Any],
        state: dict[str, Any],
        is_fitting: bool,
    ) -> None:
        self.columns, self.index, self.namespace = columns, index, namespace
        self.state, self.is_fitting = state, is_fitting
        self.all_rows: Mask = np.ones(len(index), bool)

    def evaluate(self, operation: Operation) -> EvaluationResult:
        """Return the value of `operation`."""
        if operation.code is None:
            column = self.columns[int(operation.source.removeprefix(COLUMN_PREFIX))]
            return _drop_missing_rows(column, self.all_rows)
        if operation.source in self.state and not operation.is_stateful:
            return EvaluationResult(self.state[operation.source], None)
        operands = {name: self.evaluate(operand) for name, operand in operation.operands.items()}
        is_logical = operation.missing_rule == "logical" and all(
            _get_dtype_kind(operand.data) == "b" or not np.size(operand.data)
            for operand in operands.values()
        )
        accepts_missing = is_logical or operation.missing_rule == "evaluate"
        rows = self.all_rows
        for name, (data, is_present, _) in operands.items():
            is_optional = accepts_missing and isinstance(data, ARRAY_TYPES)
            if is_present is not None and (name == operation.condition or not is_optional):
                rows = rows & is_present
        if not rows.any():
            return EvaluationResult(pd.Series(np.zeros(0), self.index[:0]), rows)
        arguments = {
            name: self._align(operand, rows, is_logical) for name, operand in operands.items()
        }
        value = self._wrap_result(self._apply(operation, arguments), rows)
        if value.is_present is None and self.is_fitting:
            for descendant in operation.walk():
                if not descendant.is_stateful:
                    self.state.pop(descendant.source, None)
            self.state[operation.source] = value.data
        elif accepts_missing and isinstance(value.data, pd.Series):
            # `_align` converts integers to floats to hold NaN, and this restores them.
            first_operand = next(iter(operands.values()), value)
            if _get_dtype_kind(first_operand.data) == "i":
                value = value._replace(data=convert_integer_valued_floats(value.data))
        if isinstance(operation.operator, ast.BitXor | ast.Invert):
            _check_boolean_result(operation, value.data)
        return value

    def _align(self, value: EvaluationResult, rows: Mask, is_logical: bool) -> Any:
        """Return the data of `value` in `rows`, with NaN or NA where it is absent."""
        data, is_present, _ = value
        if is_present is None or not isinstance(data, ARRAY_TYPES):
            return data
        if not (is_selected := rows[is_present]).all():
            data = data[is_selected]
        if (is_filled := is_present[rows]).all():
            return data
        table = (pd.Series if data.ndim == 1 else pd.DataFrame)(data)
        if is_logical:
            table = table.astype("boolean")
        elif _get_dtype_kind(data) in "iu" and (abs(table) > MAX_EXACT_INTEGER).any():
            table = table.convert_dtypes()
        table = table.set_axis(np.flatnonzero(is_filled)).reindex(np.arange(len(is_filled)))
        table = table.set_axis(self.index[rows])
        return table if is_logical or isinstance(data, PANDAS_TYPES) else table.to_numpy()

    def _apply(self, operation: Operation, arguments: dict[str, Any]) -> Any:
        """Run the code of `operation`, without integer overflow."""

        def evaluate_code(converted_arguments: dict[str, Any]) -> Any:
            assert operation.code is not None
            return eval(operation.code, self.namespace | arguments | converted_arguments)

        kinds = {name: _get_dtype_kind(argument) for name, argument in arguments.items()}
        if isinstance(operation.operator, ast.Add | ast.Sub | ast.USub):
            # NumPy adds booleans as a logical or.
            arguments |= {n: arguments[n].astype(np.int64) for n in kinds if kinds[n] == "b"}
        integers = {name: arguments[name] for name in kinds if kinds[name] in "iu"}
        if operation.is_stateful:
            floats = {name: values.astype(np.float64) for name, values in integers.items()}
            if infinite_count := sum(
                np.count_nonzero(np.isinf(np.asarray(arguments[n])))
                for n in kinds
                if kinds[n] == "f"
            ):
                raise ValueError(
                    "The arguments of a stateful transform must be finite; got "
                    f"{infinite_count:,} infinite values."
                )
            return evaluate_code(floats | {"_state": self.state.setdefault(operation.source, {})})
        if not integers or isinstance(operation.operator, ast.Mod | ast.FloorDiv):
            return evaluate_code({})
        return _run_without_overflow(evaluate_code, integers, operation.is_elementwise)

    def _wrap_result(self, data: Any, rows: Mask) -> EvaluationResult:
        """Classify the result of an operation on `rows` as an array, a statistic or an accessor."""
        metadata = None
        if isinstance(data, FactorValues):
            data, metadata = data.__wrapped__, data.__formulaic_metadata__
            data = pd.DataFrame(data) if isinstance(data, dict) else data
        data = data.toarray() if issparse(data) else data
        index = self.index if rows.all() else self.index[rows]
        is_sequence = (
            isinstance(data, ARRAY_TYPES + SEQUENCE_TYPES) and getattr(data, "ndim", 1) > 0
        )
        if not (is_sequence and len(data) == len(index)):
            is_statistic = is_sequence or isinstance(data, tuple | dict | set | np.ndarray)
            return EvaluationResult(
                data, None if is_statistic or pd.api.types.is_scalar(data) else rows
            )
        if isinstance(data, SEQUENCE_TYPES):
            data = pd.Series(data, index)
        if isinstance(data, PANDAS_TYPES) and not data.index.equals(index):
            is_default = data.index.equals(pd.RangeIndex(len(index)))
            is_permuted = not is_default and data.index.is_unique and data.index.isin(index).all()
            data = data.reindex(index) if is_permuted else data.set_axis(index)
        return _drop_missing_rows(data, rows)._replace(metadata=metadata)


def _drop_missing_rows(data: Any, rows: Mask) -> EvaluationResult:
    """Return `data`, which covers the mask `rows`, as a result without its missing values."""
    is_missing = np.asarray(pd.isna(data))
    if is_missing.any():
        is_complete = ~is_missing.reshape(len(data), -1).any(axis=1)
        data, rows = data[is_complete], rows.copy()
        rows[rows.copy()] = is_complete
    return EvaluationResult(normalize_dtype(data) if isinstance(data, pd.Series) else data, rows)


def _run_without_overflow(
    evaluate_code: Callable[[dict[str, Any]], Any], integers: dict[str, Any], is_elementwise: bool
) -> Any:
    """Return the result of `evaluate_code` on `integers`, or its float64 result on overflow.

    If the integer and float64 results differ, an evaluation with Python's unbounded integers
    determines whether an overflow occurred. The results can also differ because a function depends
    on the dtype, or needs more than 53 bits.
    """

    def run_with_dtype(dtype: type) -> Any:
        return evaluate_code({name: values.astype(dtype) for name, values in integers.items()})

    try:
        result = evaluate_code({})
    except ValueError, TypeError, OverflowError:
        return run_with_dtype(np.float64)  # NumPy rejects negative powers of integers.
    if _get_dtype_kind(result) not in ("iu" if is_elementwise else "iufb"):
        return result
    try:
        estimate = run_with_dtype(np.float64)
        floats = np.asarray(estimate, np.float64)
        if np.allclose(np.asarray(result, np.float64), floats, 1e-12, 0, equal_nan=True):
            return result
    except Exception:
        return result  # The code needs integers, as an array index does.
    try:
        if np.isinf(floats).any():
            return estimate
        exact_result = np.asarray(run_with_dtype(object), object)
        fits_dtype = np.array_equal(exact_result, np.asarray(result).astype(object))
    except Exception:
        return estimate  # NumPy's transcendental functions reject objects.
    return result if fits_dtype else estimate


def _get_dtype_kind(data: Any) -> str:
    """Return the kind of an array's dtype, or "O" for anything else."""
    if isinstance(data, pd.DataFrame):
        return str(data.to_numpy().dtype.kind)
    return str(getattr(getattr(data, "dtype", None), "kind", "O"))


def _check_boolean_result(operation: Operation, data: Any) -> None:
    """Raise a TypeError if ^ or ~ gave integer `data`, as bitwise logic is rarely intended."""
    if _get_dtype_kind(data) in "iu":
        if isinstance(operation.operator, ast.BitXor):
            raise TypeError(XOR_MESSAGE)
        raise TypeError("The operand of ~ must be boolean; got integers. Write x == 0 instead.")
