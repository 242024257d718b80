"""A factor's code as a tree of single operations, each with a rule for missing values."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

import numpy as np
from formulaic.transforms import TRANSFORMS

from softlogit.inputs.formula.expressions import COLUMN_PREFIX
from softlogit.inputs.formula.r_syntax import XOR_MESSAGE

# Functions and methods whose result is meaningful where an argument is missing.
MISSING_VALUE_FUNCTIONS = frozenset(
    {"isna", "isnull", "notna", "notnull", "isnan", "isfinite", "fillna", "nan_to_num"}
    | {"combine_first", "ffill", "bfill", "interpolate", "fmin", "fmax"}
    | {"nansum", "nanmean", "nanmedian", "nanmin", "nanmax"}
)
# These methods propagate a missing value, unless their arguments specify a replacement.
MISSING_VALUE_METHODS = frozenset({"replace", "groupby"})
ELEMENTWISE_TRANSFORMS = [TRANSFORMS[name] for name in ("I", "bs", "cr", "cc", "poly")]
ELEMENTWISE_TRANSFORMS += [TRANSFORMS[name] for name in ("center", "scale", "standardize")]
SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Syntax that groups operands, and is not an operation of its own.
CONTAINERS = (ast.Starred, ast.Slice, ast.Tuple, ast.List, ast.Dict, ast.FormattedValue)

type MissingRule = Literal["propagate", "evaluate", "logical"]


@dataclass(eq=False)
class Operation:
    """One call, operator or attribute access that reads the data, or one column."""

    source: str
    """The source of the whole subtree, which is also the key of its fitted state."""
    code: CodeType | None
    """The compiled code, which references `operands` by name, or None for a column."""
    operands: dict[str, Operation]
    missing_rule: MissingRule = "propagate"
    """The handling of a missing operand.

    Under "propagate", the result is missing. Under "evaluate", the operand is passed to `code`.
    Under "logical", it is the unknown value of Kleene's three-valued logic.
    """
    condition: str | None = None
    """The operand that must be present even under the rule "evaluate", as in `np.where`."""
    is_elementwise: bool = False
    """Whether each row's result is known to depend on that row of the operands alone."""
    is_stateful: bool = False
    operator: ast.AST | None = None

    def walk(self) -> Iterator[Operation]:
        """Yield this operation and all of its descendants, in preorder."""
        yield self
        for operand in self.operands.values():
            yield from operand.walk()


def compile_operation(node: ast.expr, namespace: dict[str, Any]) -> Operation:
    """Return the tree of operations for `node`, which is modified."""
    source = ast.unparse(node)
    if isinstance(node, ast.Name) and node.id.startswith(COLUMN_PREFIX):
        return Operation(source, None, {}, is_elementwise=True)
    operation = Operation(source, None, {}, operator=getattr(node, "op", None))
    match node:
        case ast.BinOp(_, ast.BitXor(), ast.Constant()):
            raise TypeError(XOR_MESSAGE)
    function = None
    if isinstance(node, ast.Call) and not _find_columns(node.func):
        function = eval(ast.unparse(node.func), namespace)
    extractor = _OperandExtractor(node, namespace)
    extractor.generic_visit(node)
    operation.operands = extractor.operands
    if isinstance(node, ast.Call):
        _classify_call(operation, node, function, namespace)
    elif isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
        operation.is_elementwise = not isinstance(operation.operator, ast.MatMult)
        if isinstance(operation.operator, ast.BitAnd | ast.BitOr):
            operation.missing_rule = "logical"
    # An operation on a constant vector is not elementwise, since it aligns rows by position.
    operation.is_elementwise &= bool(operation.operands)
    if operation.is_elementwise and not operation.is_stateful:
        operation.is_elementwise = all(
            _is_operand_or_scalar(child, operation, namespace)
            for child in getattr(node, "args", ast.iter_child_nodes(node))
            if isinstance(child, ast.expr)
        )
    operation.code = compile(ast.unparse(node), "<formula>", "eval")
    return operation


def _classify_call(
    operation: Operation, call: ast.Call, function: Any, namespace: dict[str, Any]
) -> None:
    """Set the properties of a call. `function` is None for a method of the data."""
    name = getattr(call.func, "attr", "") if function is None else getattr(function, "__name__", "")
    operation.is_elementwise = (isinstance(function, np.ufunc) and not function.signature) or any(
        function is transform for transform in ELEMENTWISE_TRANSFORMS
    )
    if getattr(function, "__is_stateful_transform__", False):
        operation.is_stateful = True
        call.keywords.append(ast.keyword("_state", ast.Name("_state")))
    elif (function is np.where or (function is None and name in ("where", "mask"))) and call.args:
        operation.missing_rule, operation.condition = "evaluate", ast.unparse(call.args[0])
    elif (function is None and name in MISSING_VALUE_METHODS) or (
        MISSING_VALUE_FUNCTIONS & _find_called_names(call, name, namespace)
    ):
        operation.missing_rule = "evaluate"


def _find_called_names(call: ast.Call, name: str, namespace: dict[str, Any]) -> set[str]:
    """Return `name`, and the names used by the caller's functions and lambdas in `call`."""
    names = {name}
    for node in ast.walk(call):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Name) and callable(function := namespace.get(node.id)):
            names.add(getattr(function, "__name__", ""))
            package = str(getattr(function, "__module__", "")).partition(".")[0]
            if package not in ("numpy", "pandas", "scipy", "formulaic"):
                names.update(getattr(getattr(function, "__code__", None), "co_names", ()))
    return names


def _is_operand_or_scalar(node: ast.expr, operation: Operation, namespace: dict[str, Any]) -> bool:
    if isinstance(node, ast.Name):
        return node.id in operation.operands or np.isscalar(namespace.get(node.id))
    return isinstance(getattr(node, "operand", node), ast.Constant)


def _find_columns(node: ast.AST) -> list[ast.Name]:
    return [
        child
        for child in ast.walk(node)
        if isinstance(child, ast.Name) and child.id.startswith(COLUMN_PREFIX)
    ]


class _OperandExtractor(ast.NodeTransformer):
    """Replace each subexpression of `root` that reads the data by the name of an operand."""

    def __init__(self, root: ast.expr, namespace: dict[str, Any]) -> None:
        self.root, self.namespace = root, namespace
        self.operands: dict[str, Operation] = {}

    def visit(self, node: ast.AST) -> Any:
        """Return `node`, or the name of the operand that it becomes."""
        if not (columns := _find_columns(node)):
            return node
        if isinstance(node, SCOPES) or isinstance(self.root, SCOPES):
            # The body has local names, so only whole columns can be evaluated outside it.
            self.operands |= {
                child.id: compile_operation(child, self.namespace) for child in columns
            }
            return node
        is_method = isinstance(node, ast.Attribute) and node is getattr(self.root, "func", None)
        if is_method or isinstance(node, CONTAINERS) or not isinstance(node, ast.expr):
            return self.generic_visit(node)
        name = f"_operand_{len(self.operands)}"
        self.operands[name] = compile_operation(node, self.namespace)
        return ast.Name(name)
