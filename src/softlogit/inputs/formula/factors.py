"""Fit the statistics, levels and contrasts of a factor, and encode it as design columns."""

import ast
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from scipy.sparse import csc_matrix, csr_array, eye_array

from softlogit.array_types import Array, Mask
from softlogit.inputs.formula.columns import factorize_column, normalize_dtype
from softlogit.inputs.formula.evaluation import ARRAY_TYPES, EvaluationResult, Evaluator
from softlogit.inputs.formula.expressions import COLUMN_PREFIX, Expression, report_errors
from softlogit.inputs.formula.operations import Operation, compile_operation

TIME_TYPES = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")


@dataclass(eq=False)
class Factor:
    """One operand of a formula term, with its fitted statistics, levels and codings.

    Its values are an array with one row per row of a frame. For a categorical factor, the array is
    a vector of level indices, with -1 for missing values. For a numeric factor, it is a float
    matrix, with NaN for missing values.
    """

    expression: Expression
    state: dict[str, Any] = field(default_factory=dict)
    """The training statistics, as in `Evaluator`."""
    levels: list[Any] | None = None
    base_index: int = 0
    """The index of the base level under treatment contrasts, and otherwise 0."""
    spans_intercept: bool = False
    width: int = 1
    """The number of columns of a numeric factor's values."""
    codings: dict[bool, tuple[list[str], Any]] = field(default_factory=dict)
    """The column names and the coding matrix of the factor, keyed by `is_reduced`.

    The matrix maps levels or numeric values to design columns.
    """

    def fit_values(self, frame: Any) -> EvaluationResult:
        """Evaluate the factor on `frame`, and record its statistics."""
        self.state = {}
        return self._evaluate(frame, is_fitting=True)

    def fit_levels(self, value: EvaluationResult, frame: Any) -> Array:
        """Set `levels` or `width` from `value`, and return the factor's array of values.

        `value` is the result of `fit_values(frame)`, and must have no missing rows.
        """
        data, name = value.data, self.expression.name
        self._metadata = value.metadata
        if self.expression.is_explicit_categorical:
            self._contrasts, levels, self.spans_intercept = self._evaluate_options(frame)
        elif data.ndim == 1 and pd.api.types.infer_dtype(data) in TIME_TYPES:
            raise ValueError(
                f"A formula term must be numeric or categorical, but {name!r} holds dates or times "
                f"(dtype {data.dtype}). Convert it to numbers, as in I(x.dt.year), or write C(x) "
                "for one level per value."
            )
        elif data.ndim == 1 and data.dtype.kind == "O":
            self._contrasts, levels, self.spans_intercept = TreatmentContrasts(), None, True
        else:
            self.width = 1 if data.ndim == 1 else data.shape[1]
            self.spans_intercept = bool(value.metadata and value.metadata.spans_intercept)
            names = getattr(value.metadata, "column_names", None) or range(self.width)
            self._fields = None if data.ndim == 1 else list(getattr(data, "columns", names))
            return self._convert_value(value)
        with report_errors(name):
            codes, distinct_values = factorize_column(data, name)
            if levels is None:
                is_categorical = data.dtype == "category"
                levels = distinct_values if is_categorical else sort_levels(distinct_values)
        self.levels = list(levels.tolist() if hasattr(levels, "tolist") else levels)
        if isinstance(self._contrasts, TreatmentContrasts):
            with report_errors(name):
                base = self._contrasts.get_drop_field(self.levels, reduced_rank=False)
                self.base_index = self.levels.index(base)
        return self._find_level_indices(distinct_values)[codes]

    def fit_coding(self, is_reduced: bool) -> None:
        """Store the column names and matrix in `codings[is_reduced]`. Call `fit_levels` first."""
        name = self.expression.name
        if self.levels is not None:
            identity = csc_matrix(eye_array(len(self.levels)))
            with report_errors(name):
                coded_matrix = self._contrasts.apply(identity, self.levels, is_reduced, "sparse")
            metadata, matrix = (
                coded_matrix.__formulaic_metadata__,
                csr_array(coded_matrix.__wrapped__),
            )
            names = [metadata.format.format(name=name, field=f) for f in metadata.column_names]
        elif self._fields is None:
            names, matrix = [name], None
        else:
            is_included = [not is_reduced or f != self._metadata.drop_field for f in self._fields]
            names = [
                f"{name}[{f}]"
                for f, is_field_included in zip(self._fields, is_included, strict=True)
                if is_field_included
            ]
            matrix = csr_array(np.eye(self.width)[:, is_included]) if is_reduced else None
        self.codings[is_reduced] = names, matrix

    def compute_values(self, frame: Any) -> Array:
        """Return the values in the rows of `frame`, with the training statistics and levels."""
        return self._convert_value(self._evaluate(frame, is_fitting=False))

    def encode(self, values: Array, is_reduced: bool) -> csr_array:
        """Return the design columns for `values`. A missing level is encoded as the last level."""
        matrix = self.codings[is_reduced][1]
        if self.levels is not None:
            return csr_array(matrix[values], dtype=np.float64)
        row_count, width = values.shape
        indices = np.tile(np.arange(width, dtype=np.int32), row_count)
        indptr = np.arange(row_count + 1) * width
        columns = csr_array((values.flatten(), indices, indptr), shape=values.shape)
        columns.eliminate_zeros()
        return columns if matrix is None else csr_array(columns @ matrix)

    def find_invalid_rows(self, values: Array) -> Mask:
        """Return a mask of the rows in which `values` are missing or infinite."""
        return np.asarray(values < 0 if values.ndim == 1 else ~np.isfinite(values).all(axis=1))

    def get_statistics(self) -> dict[str, Any]:
        """Return `state` without the state of transforms."""
        transforms = {
            descendant.source for descendant in self.operation.walk() if descendant.is_stateful
        }
        return {key: value for key, value in self.state.items() if key not in transforms}

    @cached_property
    def operation(self) -> Operation:
        """The compiled operation tree. For C(x, ...) and I(x), it evaluates only the argument x."""
        tree = ast.parse(self.expression.code, mode="eval").body
        while isinstance(tree, ast.Call) and ast.unparse(tree.func) in ("C", "I") and tree.args:
            tree = tree.args[0]
        with report_errors(self.expression.name):
            return compile_operation(tree, self.expression.build_namespace())

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether static analysis proves that each row's value depends on no other row."""
        pending_operations = [self.operation]
        while pending_operations:
            operation = pending_operations.pop()
            if operation.source in self.state and not operation.is_stateful:
                if not pd.api.types.is_scalar(self.state[operation.source]):
                    return False
            elif operation.is_elementwise:
                pending_operations.extend(operation.operands.values())
            else:
                return False
        return True

    def _evaluate(self, frame: Any, is_fitting: bool) -> EvaluationResult:
        expression, operation = self.expression, self.operation
        columns = [frame[name] for name in expression.variables]
        evaluator = Evaluator(
            columns, frame.index, expression.build_namespace(), self.state, is_fitting
        )
        with report_errors(expression.name):
            data, is_present, metadata = evaluator.evaluate(operation)
            if is_present is None or not isinstance(data, ARRAY_TYPES):
                raise TypeError(
                    f"A term must have one value for each row of the data, which has {len(frame)} "
                    f"rows; got {type(data).__name__} of shape {np.shape(data)}."
                )
            if isinstance(data, np.ndarray) and data.ndim == 1:
                data = normalize_dtype(pd.Series(data))
        return EvaluationResult(data, is_present, metadata)

    def _evaluate_options(self, frame: Any) -> tuple[Any, Any, bool]:
        """Evaluate the options of the factor's `C(...)` or `hashed(...)` call on `frame`.

        Return `(contrasts, levels, spans_intercept)`. `levels` is None if the call omits it.
        """
        call: Any = ast.parse(self.expression.code, mode="eval").body
        call.args[:1] = [ast.Constant(None)]
        namespace = self.expression.build_namespace()
        namespace |= {"C": _read_categorical_options, "hashed": _read_hashed_options}
        for i, name in enumerate(self.expression.variables):
            namespace[f"{COLUMN_PREFIX}{i}"] = frame[name]
        with report_errors(self.expression.name):
            contrasts, levels, spans_intercept = eval(ast.unparse(call), namespace)
            contrasts = contrasts() if isinstance(contrasts, type) else contrasts
            if not isinstance(contrasts, Contrasts):
                contrasts = CustomContrasts(contrasts)
        return contrasts, levels, spans_intercept

    def _convert_value(self, value: EvaluationResult) -> Array:
        data, is_present, _ = value
        assert is_present is not None
        values: Array
        with report_errors(self.expression.name):
            if self.levels is not None:
                codes, distinct_values = factorize_column(data, self.expression.name)
                values = np.full(len(is_present), -1)
                values[is_present] = self._find_level_indices(distinct_values)[codes]
                return values
            if len(data) and np.iscomplexobj(data):
                raise TypeError("A term must have real values; got complex numbers.")
            values = np.full((len(is_present), self.width), np.nan)
            if len(data):
                values[is_present] = np.asarray(data, np.float64).reshape(len(data), self.width)
        return values

    def _find_level_indices(self, distinct_values: list[Any]) -> Array:
        indices = {level: i for i, level in enumerate(self.levels or ())}
        return np.array([indices.get(value, -1) for value in distinct_values], np.intp)


def sort_levels(levels: list[Any]) -> list[Any]:
    """Sort `levels`, with any strings after the other values."""
    return sorted(levels, key=lambda level: (isinstance(level, str), level))


def _read_categorical_options(
    data: None,
    contrasts: Any = TreatmentContrasts,
    *,
    levels: Any = None,
    spans_intercept: bool = True,
) -> tuple[Any, Any, bool]:
    """Return the arguments of a call of formulaic's `C`."""
    return TreatmentContrasts if contrasts is None else contrasts, levels, spans_intercept


def _read_hashed_options(
    data: None, levels: int, contrasts: Any = None, *, spans_intercept: bool = False, **_: Any
) -> tuple[Any, Any, bool]:
    """Return the arguments of a call of formulaic's `hashed`."""
    return _read_categorical_options(
        data, contrasts, levels=range(levels), spans_intercept=spans_intercept
    )
