"""The Python code of a factor, with each name bound to a column or to a constant."""

import ast
import builtins
import keyword
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.transforms.contrasts import Contrasts

from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.formula.columns import read_row_argument
from softlogit.inputs.formula.r_syntax import check_not_r_function
from softlogit.inputs.frames.dataframes import get_row_index, get_shape

COLUMN_PREFIX, CONSTANT_PREFIX, QUOTED_PREFIX = "_column_", "_constant_", "_quoted_"
# A string literal, or a name in backticks.
QUOTED_TEXT = re.compile(r"""  "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | `([^`]*)`  """, re.VERBOSE)
MUTABLE_TYPES = (list, dict, set, np.ndarray, pd.Series, pd.DataFrame)


class Expression(NamedTuple):
    """A factor's code, which no longer depends on the caller's scope."""

    name: str
    """The name of the factor in result tables."""
    code: str
    """Python source, in which `_column_i` is `variables[i]` and `_constant_i` is `constants[i]`."""
    variables: tuple[Any, ...]
    constants: tuple[Any, ...] | None = ()
    """The values from the caller's scope, or None if they held rows and were not stored."""
    reads_other_frame: bool = False
    """Whether a variable is a vector that is not addressed by a name, such as `frame['x']`."""

    @property
    def is_column(self) -> bool:
        """Whether the factor is a single variable without any transform."""
        return self.code == f"{COLUMN_PREFIX}0"

    @property
    def is_explicit_categorical(self) -> bool:
        """Whether the factor is a call of C or hashed."""
        return self.code.startswith(("C(", "hashed("))

    def build_namespace(self) -> dict[str, Any]:
        """Return the globals of `code`, without its columns."""
        constants = {f"{CONSTANT_PREFIX}{i}": v for i, v in enumerate(self.constants or ())}
        return {**TRANSFORMS, **constants}


@contextmanager
def report_errors(factor_name: str) -> Iterator[None]:
    """Raise any error of a factor's code as a ValueError that names the factor."""
    try:
        with np.errstate(all="ignore"):
            yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"The formula's term {factor_name} cannot be evaluated. {type(error).__name__}: {error}"
        ) from error


class Environment:
    """The names that a formula can use: the columns of `data`, and then the caller's `scope`.

    `vectors` collects the caller's objects with a value for each row, which become variables.
    """

    def __init__(self, data: Any, column_labels: list[Any], scope: Mapping[str, Any]) -> None:
        self.data, self.scope = data, scope
        self.row_count = get_shape(data, "data")[0]
        self.vectors: dict[str, Any] = {}
        # Python normalizes identifiers to NFKC. An exact spelling takes precedence.
        self.columns = {unicodedata.normalize("NFKC", str(label)): label for label in column_labels}
        self.columns |= {str(label): label for label in column_labels}
        self.columns |= {label: label for label in column_labels}

    def bind_name(self, name: str) -> Expression:
        """Return the expression of a bare or quoted name."""
        binder = _NameBinder(self, {f"{QUOTED_PREFIX}0": name})
        return binder.bind(name, ast.Name(f"{QUOTED_PREFIX}0"))

    def bind_code(self, source: str) -> Expression:
        """Return the expression of Python source, which may have names in backticks."""
        check_not_r_function(source, self.scope)
        quoted_names: dict[str, str] = {}

        def replace_quoted_name(match: re.Match[str]) -> str:
            if (name := match[1]) is None:
                return match[0]
            quoted_names[identifier := f"{QUOTED_PREFIX}{len(quoted_names)}"] = name
            return f" {identifier} "

        with report_errors(source):
            tree = ast.parse(QUOTED_TEXT.sub(replace_quoted_name, source).strip(), mode="eval").body
        binder = _NameBinder(self, quoted_names)
        return binder.bind(binder.format_source(tree), tree)


class _NameBinder(ast.NodeTransformer):
    """An AST transformer that binds the names in one factor to columns and constants.

    Subexpressions that read the caller's names and no column are evaluated immediately.
    """

    def __init__(self, environment: Environment, quoted_names: dict[str, str]) -> None:
        self.environment, self.quoted_names = environment, quoted_names
        self.labels: dict[ast.Name, Any] = {}
        self.constants: list[Any] = []
        self.local_names: set[str] = set()
        self.reads_other_frame = False

    def bind(self, name: str, tree: ast.expr) -> Expression:
        """Return the expression of `tree`, which is modified."""
        self.name = name
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        self.functions = {call.func for call in calls}
        # Lookup tables are indexed by value, so their length may equal the row count by
        # coincidence.
        self.lookup_tables = {
            argument
            for call in calls
            if getattr(call.func, "attr", None) in ("map", "replace", "isin")
            for argument in call.args
        }
        tree = self.visit(tree)
        match tree:
            case ast.Call(ast.Name("I"), [ast.Call(ast.Name("C")) as argument]):
                tree = argument
        variables: dict[Any, int] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node in self.labels:
                index = variables.setdefault(self.labels[node], len(variables))
                node.id = f"{COLUMN_PREFIX}{index}"
        return Expression(
            name, ast.unparse(tree), tuple(variables), tuple(self.constants), self.reads_other_frame
        )

    def format_source(self, node: ast.AST) -> str:
        """Return `node` as source, with backticks around the names that need them."""

        def restore_name(match: re.Match[str]) -> str:
            name = self.quoted_names.get(match[0], match[0])
            return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"

        return re.sub(rf"\b{QUOTED_PREFIX}\d+\b", restore_name, ast.unparse(node))

    def visit(self, node: ast.AST) -> Any:
        """Return `node` with its names replaced by those of columns and constants."""
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant() as constant]):
                label: Any = constant.value
                return self._add_variable(self.environment.columns.get(label, label))
            case (
                ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp()
            ):
                return self._visit_scope(node)
            case ast.Name() if self._find_source(node) == "column":
                name = self.quoted_names.get(node.id, node.id)
                return self._add_variable(self.environment.columns.get(name, name))
            case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call() | ast.BinOp():
                return self._fold_constant(node) or self.generic_visit(node)
        return self.generic_visit(node)

    def _visit_scope(self, node: Any) -> Any:
        """Visit a lambda or comprehension `node`, whose local names shadow all outer names."""
        outer_names = self.local_names
        if isinstance(node, ast.Lambda):
            self.generic_visit(node.args)
            parameter_names = {
                child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg)
            }
            self.local_names = outer_names | parameter_names
            node.body = self.visit(node.body)
        else:
            first_generator = node.generators[0]
            iterable, first_generator.iter = self.visit(first_generator.iter), ast.Constant(None)
            targets = [child for loop in node.generators for child in ast.walk(loop.target)]
            self.local_names = outer_names | {t.id for t in targets if isinstance(t, ast.Name)}
            self.generic_visit(node)
            first_generator.iter = iterable
        self.local_names = outer_names
        return node

    def _find_source(self, node: ast.Name) -> str:
        """Return where the name `node` is defined: "local", "column", "caller" or "builtin".

        An unknown name is classified as "column", or as "builtin" if it is called.
        """
        name, is_called = self.quoted_names.get(node.id, node.id), node in self.functions
        scope = self.environment.scope
        if node.id in self.local_names:
            return "local"
        if name in self.environment.columns and not is_called:
            return "column"
        # A non-callable variable of the caller, such as a number C, must not shadow C(...).
        is_usable = name in scope and (callable(scope[name]) or not is_called)
        if is_usable and scope[name] is not TRANSFORMS.get(name, self):
            return "caller"
        if node.id == "Q":
            return "local"
        is_builtin = node.id in TRANSFORMS or hasattr(builtins, node.id)
        return "builtin" if is_builtin or is_called else "column"

    def _fold_constant(self, node: ast.expr) -> ast.Name | None:
        """Evaluate `node`, and return the name of the constant or variable that replaces it.

        Return None unless `node` reads at least one of the caller's names and no column.
        """
        names = [child for child in ast.walk(node) if isinstance(child, ast.Name)]
        sources = {child.id: self._find_source(child) for child in names}
        if set(sources.values()) - {"builtin"} != {"caller"}:
            return None
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in TRANSFORMS:
            return None
        environment = self.environment
        namespace = TRANSFORMS | {
            identifier: environment.scope[self.quoted_names.get(identifier, identifier)]
            for identifier, source in sources.items()
            if source == "caller"
        }
        with report_errors(self.name):
            value = eval(ast.unparse(node), namespace)
        if isinstance(value, Contrasts) and not isinstance(node, ast.Name):
            return None
        shape = getattr(value, "shape", None)
        if isinstance(shape, tuple) and node not in self.lookup_tables:
            source = self.format_source(node).strip("`")
            if shape == (environment.row_count,):
                environment.vectors[source] = read_row_argument(value, environment.data, source)
                self.reads_other_frame |= not isinstance(node, ast.Name)
                return self._add_variable(source)
            if get_row_index(value) is not None:
                check_row_order(environment.data, "data", **{source: value})
        self.constants.append(deepcopy(value) if isinstance(value, MUTABLE_TYPES) else value)
        return ast.Name(f"{CONSTANT_PREFIX}{len(self.constants) - 1}")

    def _add_variable(self, label: Any) -> ast.Name:
        """Return a placeholder node for the column `label`. `bind` assigns its variable index."""
        self.labels[node := ast.Name(COLUMN_PREFIX)] = label
        return node
