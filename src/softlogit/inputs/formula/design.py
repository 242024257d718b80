"""The fitted right-hand side of a formula, which builds design matrices for any rows."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, reduce
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack, kron

from softlogit import limits
from softlogit.array_types import Array, IndexArray, Mask
from softlogit.inputs.formula.columns import build_frame
from softlogit.inputs.formula.factors import Factor
from softlogit.inputs.formula.row_dependence import depends_on_other_rows, format_row_dependence
from softlogit.inputs.formula.terms import INTERCEPT, Coding, ParsedFormula, Product, find_products
from softlogit.inputs.formula.variables import Variable, summarize_variable
lazy from softlogit.inputs.formula import state


class Formula:
    """A fitted formula, which builds the design matrix for training rows or new rows.

    Terms and factors are identified by index. The intercept is the first column of `matrix`.
    `columns` and `get_columns` give indices into the fitted coefficients, where the intercept is
    last. `frame` holds the variables of the fitted rows, or is None if the rows were not stored.
    """

    def __init__(
        self,
        parsed: ParsedFormula,
        factors: list[Factor],
        products: tuple[tuple[Product, ...], ...],
        frame: Any,
    ) -> None:
        self.parsed, self.factors, self.products, self.frame = parsed, factors, products, frame
        self.text, self.terms = parsed.text, range(len(parsed.terms))
        self.variables = list(
            dict.fromkeys(v for expression in parsed.factors for v in expression.variables)
        )
        # The reason why the formula cannot be evaluated on new rows, or None.
        self.evaluation_error: str | None = None
        self.has_checked_relations = False
        names_by_term = [self._build_column_names(term_products) for term_products in products]
        names = [name for term_names in names_by_term for name in term_names]
        # An intercept-only model fits the intercept as a column of X, since X cannot be empty.
        self.has_intercept = parsed.terms[0] == INTERCEPT and len(names) > 1
        self.names = names[self.has_intercept :]
        self.columns: IndexArray = np.roll(np.arange(len(names)), self.has_intercept)
        self._term_starts = np.cumsum([0, *map(len, names_by_term)])

    @classmethod
    def fit(
        cls, parsed: ParsedFormula, factors: list[Factor], values: list[Array], frame: Any
    ) -> Formula:
        """Fit the codings of `factors`, and return the formula for the training `frame`.

        `values[i]` holds the values of `factors[i]` in `frame`.
        """
        for term in parsed.terms:
            term_factors = [factors[i] for i in term if isinstance(i, int)]
            level_count = math.prod(len(factor.levels or "1") for factor in term_factors)
            if level_count > limits.MAX_FACTORIZATION_ORDER:
                raise ValueError(
                    f"A formula term must have at most {limits.MAX_FACTORIZATION_ORDER:,} "
                    f"coefficients; got {level_count:,} levels in "
                    f"{':'.join(factor.expression.name for factor in term_factors)}."
                )
        products = find_products(parsed.terms, tuple(factor.spans_intercept for factor in factors))
        for index, is_reduced in {c for term in products for _, codings in term for c in codings}:
            factors[index].fit_coding(is_reduced)
        formula = cls(parsed, factors, products, frame)
        formula.training_values = values
        if duplicate_names := [
            name for name, count in Counter(formula.term_names).items() if count > 1
        ]:
            raise ValueError(
                f"Term names in formula must be unique; got the duplicate {duplicate_names[0]!r}. "
                "Rename the column."
            )
        return formula

    def to_state(self, store_data: bool) -> dict[str, Any]:
        """Return a dict of built-in and NumPy types, with the training rows if `store_data`."""
        return state.export_state(self, store_data and self.has_rows)

    @staticmethod
    def from_state(formula_state: dict[str, Any]) -> Formula:
        """Return the formula for a result of `to_state`, or for a dict of storage format 4."""
        return state.import_state(formula_state)

    def select_rows(self, rows: IndexArray) -> Formula:
        """Return a copy of the formula that is restricted to the training row indices `rows`."""
        columns = {name: column.iloc[rows] for name, column in self.frame.items()}
        frame = build_frame(columns, pd.RangeIndex(len(rows)))
        formula = Formula(self.parsed, self.factors, self.products, frame)
        formula.training_values = [values[rows] for values in self.training_values]
        formula.evaluation_error = self.evaluation_error
        return formula

    @property
    def has_rows(self) -> bool:
        """Whether `frame` and `matrix` are available."""
        return self.frame is not None

    @cached_property
    def training_values(self) -> list[Array]:
        """The values of each factor in `frame`."""
        return [factor.compute_values(self.frame) for factor in self.factors]

    @cached_property
    def matrix(self) -> csr_array:
        """The design matrix of `frame`."""
        return self._build_matrix(
            self.terms, dict(enumerate(self.training_values)), len(self.frame)
        )

    @cached_property
    def summaries(self) -> dict[Any, Variable]:
        """The summary of each variable."""
        return {
            name: summarize_variable(
                name,
                self.frame[name],
                [f for f in self.factors if f.expression.variables == (name,)],
            )
            for name in self.variables
        }

    @cached_property
    def term_names(self) -> list[str]:
        """The name of each term. Column names that contain a colon are quoted with backticks."""
        names = [
            f"`{expression.name}`"
            if expression.is_column and ":" in expression.name
            else expression.name
            for expression in self.parsed.factors
        ]
        terms = [() if term == INTERCEPT else term for term in self.parsed.terms]
        return [":".join(names[i] if isinstance(i, int) else i for i in term) for term in terms]

    @cached_property
    def term_variables(self) -> list[set[Any]]:
        """The variables that each term reads."""
        return [
            {name for i in term if isinstance(i, int) for name in self.parsed.factors[i].variables}
            for term in self.parsed.terms
        ]

    def get_matrix_columns(self, terms: Iterable[int]) -> IndexArray:
        """Return the indices in `matrix` of the columns of `terms`."""
        term_starts = self._term_starts
        return np.array(
            [j for term in terms for j in range(*term_starts[term : term + 2])], np.intp
        )

    def get_columns(self, terms: Iterable[int]) -> IndexArray:
        """Return the indices of the fitted coefficients that belong to `terms`."""
        return self.columns[self.get_matrix_columns(terms)]

    def get_codings(self, terms: Iterable[int]) -> list[Coding]:
        """Return the distinct codings in `terms`."""
        codings = (
            c for term in terms for _, term_product in self.products[term] for c in term_product
        )
        return list(dict.fromkeys(codings))

    def find_evaluation_error(self) -> str | None:
        """Return the reason why the formula cannot be evaluated on new rows, or None if it can."""
        if self.evaluation_error is not None or not self.has_rows:
            return self.evaluation_error
        for factor, values in zip(self.factors, self.training_values, strict=True):
            if depends_on_other_rows(factor, self.frame, values):
                return format_row_dependence(factor.expression.name)
        return None

    def compute_values(self, index: int, frame: Any) -> Array:
        """Return the values of `factors[index]` for the new rows in `frame`.

        Raise a ValueError if the value in one row depends on the other rows of `frame`.
        """
        factor = self.factors[index]
        values = factor.compute_values(frame)
        if len(frame) > 1 and depends_on_other_rows(factor, frame, values):
            raise ValueError(format_row_dependence(factor.expression.name))
        return values

    def evaluate_terms(self, terms: Iterable[int], frame: Any) -> tuple[csr_array, Mask]:
        """Return the design columns of `terms` for `frame`, and a mask of the invalid rows.

        A row is invalid if the value of one of the factors is missing or infinite.
        """
        indices = dict.fromkeys(index for index, _ in self.get_codings(terms))
        values = {index: self.compute_values(index, frame) for index in indices}
        is_invalid = np.zeros(len(frame), bool)
        for index in indices:
            is_invalid |= self.factors[index].find_invalid_rows(values[index])
        return self._build_matrix(terms, values, len(frame)), is_invalid

    def combine_columns(
        self, terms: Iterable[int], matrix_by_coding: Mapping[Coding, csr_array], row_count: int
    ) -> csr_array:
        """Return the design columns of `terms`, as products of the matrices in `matrix_by_coding`.

        A matrix with one row is broadcast to `row_count` rows.
        """
        blocks = []
        for scale, codings in (
            term_product for term in terms for term_product in self.products[term]
        ):
            operands = [matrix_by_coding[coding] for coding in codings] or [
                csr_array(np.ones((1, 1)))
            ]
            block = reduce(_multiply_rows, operands)
            block = block if scale == 1 else block * scale
            blocks.append(
                block if block.shape[0] == row_count else block[np.zeros(row_count, np.intp)]
            )
        return csr_array(hstack(blocks, "csr")) if blocks else csr_array((row_count, 0))

    def _build_matrix(
        self, terms: Iterable[int], values: Mapping[int, Array], row_count: int
    ) -> csr_array:
        matrix_by_coding = {
            (index, is_reduced): self.factors[index].encode(values[index], is_reduced)
            for index, is_reduced in self.get_codings(terms)
        }
        with np.errstate(all="ignore"):
            return self.combine_columns(terms, matrix_by_coding, row_count)

    def _build_column_names(self, products: tuple[Product, ...]) -> list[str]:
        """Return the column names of one term's `products`. The first factor varies fastest."""
        names = []
        for _, codings in products:
            level_names_by_factor = [
                self.factors[i].codings[is_reduced][0] for i, is_reduced in codings
            ]
            names += [
                ":".join(level_names[::-1]) or "intercept"
                for level_names in product(*level_names_by_factor[::-1])
            ]
        return names


def _multiply_rows(A: Any, B: Any) -> Any:
    """Return the elementwise product of each column of A with each column of B.

    In the columns of the result, the column index of A varies fastest.
    """
    if 1 in (A.shape[0], B.shape[0]):
        return csr_array(kron(B, A, "csr"))
    # Repeat each row of A once for each stored entry in the same row of B.
    A_repeated = A[np.repeat(np.arange(B.shape[0]), np.diff(B.indptr))]
    row_lengths = np.diff(A_repeated.indptr)
    columns = A_repeated.indices + np.repeat(B.indices, row_lengths) * A.shape[1]
    csr_arrays = (
        A_repeated.data * np.repeat(B.data, row_lengths),
        columns,
        A_repeated.indptr[B.indptr],
    )
    return csr_array(csr_arrays, shape=(A.shape[0], A.shape[1] * B.shape[1]))
