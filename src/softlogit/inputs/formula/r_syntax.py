"""Error messages that give the softlogit equivalent of each R formula function."""

import re
from collections.abc import Mapping
from typing import Any

EQUIVALENTS = {
    "offset": 'Pass offset="column", or an array, to multinom.',
    "factor as.factor as.character": "Write C(x).",
    "ordered as.ordered": "Write C(x, contr.poly).",
    "relevel fct_relevel": 'Write C(x, Treatment("base")).',
    "ns rcs s": 'Write cr(x, df=4, constraints="center") for a natural cubic spline.',
    "cbind": "Write 'failures + successes ~ ...'. The first column is the reference class.",
    "as.numeric as.integer as.double": "Write x.astype(float).",
    "is.na": "Write x.isna().",
    "ifelse": "Write np.where(condition, a, b).",
    "cut": "Write pd.cut(x, edges).",
    "interaction": "Write a:b.",
    "cluster": 'Pass clusters="column" to multinom.',
    "strata": 'Write C(x) for fixed effects, or pass strata="column" for a survey design.',
    "sqrt": "Write np.sqrt(x).",
    "log1p": "Write np.log1p(x).",
    "pmin pmax": "Write np.minimum(a, b) or np.maximum(a, b).",
    "mean median": "Write x.mean() or x.median().",
    "sd": "Write x.std().",
    "c": "Write a list, such as [1, 2], or C(x) for a factor.",
}
EQUIVALENT_BY_FUNCTION = {name: text for key, text in EQUIVALENTS.items() for name in key.split()}
STRING_OR_CALL = re.compile(r"""(["'`]).*?\1|(?<![\w.])([A-Za-z][\w.]*)\s*\(""")
RANDOM_EFFECTS_MESSAGE = (
    "A formula must not contain |: random effects such as (1|g) are not supported. Write C(g) for "
    'fixed effects, or pass clusters="g" for cluster-robust errors. For a logical or, write '
    "I(a | b)."
)
XOR_MESSAGE = (
    "^ is exclusive or in Python, so its operands must be boolean columns; got a constant or an "
    "integer operand. For a power, write ** as in I(x**2)."
)


def check_not_r_function(source: str, scope: Mapping[str, Any]) -> None:
    """Raise a ValueError if `source` calls one of R's functions that `scope` does not define."""
    for _, name in STRING_OR_CALL.findall(source):
        if name in EQUIVALENT_BY_FUNCTION and not callable(scope.get(name)):
            raise ValueError(
                f"A formula term must be Python code; got the R function {name}() in {source}. "
                + EQUIVALENT_BY_FUNCTION[name]
            )
