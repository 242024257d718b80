"""Parse a formula with formulaic, after replacing each factor with a placeholder name."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import formulaic
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Token

from softlogit.inputs.formula.expressions import COLUMN_PREFIX, Environment, Expression
from softlogit.inputs.formula.r_syntax import RANDOM_EFFECTS_MESSAGE

# The operands of a term: the index of a factor, or the text of a number. ("1",) is the intercept.
type Term = tuple[int | str, ...]
# The index of a factor, and whether it omits the column that earlier terms span.
type Coding = tuple[int, bool]
# A multiplier and some codings, whose row-wise product gives consecutive columns of a term.
type Product = tuple[float, tuple[Coding, ...]]
INTERCEPT: Term = ("1",)
FACTOR_TOKENS = (Token.Kind.NAME, Token.Kind.PYTHON)


class ParsedFormula(NamedTuple):
    """A formula that is bound to its columns and constants, but is not yet fitted."""

    text: str
    outcomes: list[Expression]
    factors: list[Expression]
    terms: tuple[Term, ...]


def parse_formula(
    text: Any, environment: Environment, dot_columns: list[Any], checks_removed_terms: bool = True
) -> ParsedFormula:
    """Parse `text`, in which a dot stands for the `dot_columns` that are not in the outcome."""
    if not isinstance(text, str):
        raise ValueError(
            f"formula must be a string, such as 'y ~ a + b'; got {type(text).__name__}."
        )
    with _report_syntax_errors(text):
        tokens = _tokenize_formula(text)
    _check_operators(tokens)
    expressions: list[Expression] = []
    indices: dict[tuple[Any, ...], int] = {}

    def add_placeholder(expression: Expression) -> str:
        key = (expression.name, expression.code, expression.variables)
        if key not in indices:
            indices[key] = len(expressions)
            expressions.append(expression)
        return f"f{indices[key]}"

    fragments, outcome_variables = [], None
    for token in tokens:
        if token.kind in FACTOR_TOKENS:
            bind = environment.bind_name if token.kind is Token.Kind.NAME else environment.bind_code
            fragments.append(add_placeholder(bind(token.token)))
        elif token.token == ".":
            labels = [label for label in dot_columns if label not in (outcome_variables or ())]
            columns = [Expression(str(label), f"{COLUMN_PREFIX}0", (label,)) for label in labels]
            fragments.append(f"({' + '.join(map(add_placeholder, columns)) or 1})")
        else:
            fragments.append("%in%" if token.token == "in" else token.token)
            if "~" in token.token and outcome_variables is None:
                outcome_variables = {
                    name for expression in expressions for name in expression.variables
                }

    with _report_syntax_errors(text):
        lhs_terms, rhs_terms = _parse_placeholders(" ".join(fragments))
    _check_sides(text, lhs_terms, rhs_terms)
    used_indices = list(dict.fromkeys(i for term in rhs_terms for i in term if isinstance(i, int)))
    outcomes = [expressions[int(term[0])] for term in lhs_terms]
    removed_expressions = [
        expression
        for i, expression in enumerate(expressions)
        if i not in used_indices and (i,) not in lhs_terms
    ]
    if checks_removed_terms:
        check_variables_exist(removed_expressions, [*environment.columns, *environment.vectors])
    terms = tuple(
        tuple(used_indices.index(i) if isinstance(i, int) else i for i in t) for t in rhs_terms
    )
    return ParsedFormula(text, outcomes, [expressions[i] for i in used_indices], terms)


def check_variables_exist(expressions: list[Expression], labels: list[Any]) -> None:
    """Raise a ValueError if an expression has a variable that is not among `labels`."""
    label_set = set(labels)
    for expression in expressions:
        if unknown_names := [name for name in expression.variables if name not in label_set]:
            raise ValueError(
                f"Each variable in formula must be a column of data; got {unknown_names[0]!r} in "
                f"the term {expression.name}. Put backticks around a name with spaces or "
                "punctuation, and I(...) around Python code."
            )


@lru_cache(maxsize=64)
def find_products(
    terms: tuple[Term, ...], spans_intercept: tuple[bool, ...]
) -> tuple[tuple[Product, ...], ...]:
    """Return the products of each term that together give a design matrix of full rank.

    The products depend only on `terms` and `spans_intercept`, so formulaic computes them from a
    synthetic frame of two rows.
    """
    frame = pd.DataFrame(
        {f"f{i}": ["a", "b"] if spans else [1.0, 2.0] for i, spans in enumerate(spans_intercept)},
        pd.RangeIndex(2),
    )
    term_strings = [":".join(f"f{i}" if isinstance(i, int) else i for i in term) for term in terms]
    spec = formulaic.ModelSpec(formulaic.Formula(term_strings, _ordering="none"), output="numpy")
    return tuple(
        tuple(
            (product.scale, tuple((int(f.factor.expr[1:]), f.reduced) for f in product.factors))
            for product in products
        )
        for _, products, _ in spec.get_model_matrix(frame).model_spec.structure
    )


@lru_cache(maxsize=64)
def _parse_placeholders(text: str) -> tuple[tuple[Term, ...], tuple[Term, ...]]:
    """Return the left-hand and right-hand terms of `text`. A missing side is an empty tuple."""
    formula = formulaic.Formula.from_spec(text)
    lhs_terms, rhs_terms = (
        tuple(
            tuple(int(f.expr[1:]) if f.expr[0] == "f" else f.expr for f in term.factors)
            for term in getattr(formula, side, ())
        )
        for side in ("lhs", "rhs")
    )
    return lhs_terms, rhs_terms


@contextmanager
def _report_syntax_errors(text: str) -> Iterator[None]:
    """Re-raise a syntax error in the formula `text` as a ValueError.

    formulaic's source excerpt is omitted, because it contains terminal escape sequences.
    """
    try:
        yield
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).partition("\n")[0]
        if "Missing operator" in reason:
            reason = "An operator is missing, or a name with spaces lacks backticks."
        raise ValueError(
            f"formula has invalid syntax; got {text!r}. {reason} Wrap arithmetic and comparisons "
            "in I(...)."
        ) from None


def _tokenize_formula(text: str) -> list[Any]:
    """Return the tokens of `text`, merging the method chains that formulaic's tokenizer splits."""
    tokens: list[Any] = []
    for token in tokenize(text):
        follows_code = tokens and tokens[-1].kind is Token.Kind.PYTHON
        if follows_code and token.kind in FACTOR_TOKENS and text[token.source_start] == ".":
            tokens[-1].token += token.token
        else:
            tokens.append(token)
    return tokens


def _check_operators(tokens: list[Any]) -> None:
    """Raise a ValueError if `tokens` contain |, or a power of a single factor such as x**2.

    The formula grammar reads x**2 as the interaction of x with itself, which reduces to x.
    """
    for previous_token, token in pairwise(tokens):
        if token.kind is not Token.Kind.OPERATOR:
            continue
        if "|" in token.token:
            raise ValueError(RANDOM_EFFECTS_MESSAGE)
        if token.token in ("**", "^") and previous_token.kind in FACTOR_TOKENS:
            raise ValueError(
                f"In formula, {token.token} is the interaction operator and must follow a "
                f"parenthesized sum of terms; got the single term {previous_token.token}. For a "
                f"power, write I({previous_token.token}**2)."
            )


def _check_sides(text: str, lhs_terms: tuple[Term, ...], rhs_terms: tuple[Term, ...]) -> None:
    if any(len(term) > 1 for term in lhs_terms):
        raise ValueError(
            "The outcome of formula must not contain the interaction operators /, * or :; got "
            f"{text!r}. For events out of trials, write 'I(trials - events) + events ~ ...'. Wrap "
            "other arithmetic in I(...)."
        )
    if not (lhs_terms and rhs_terms) or INTERCEPT in lhs_terms:
        raise ValueError(f"formula must have the form 'outcome ~ terms'; got {text!r}.")
