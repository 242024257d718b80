"""The solver's choices, compared with a stored table, on problems that together cover every branch.

After a deliberate change, regenerate it with `python tests/fitting/test_solver_selection.py`.
"""

import json
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from policy_problems import PROBLEMS, fit_problem

from softlogit.kernels.runtime.tracing import capture_trace

TABLE_PATH = Path(__file__).parents[1] / "stored" / "policy.json"
# Other instruction sets round differently, and so take a few more or fewer passes.
MAX_PASS_RATIO, MAX_EXTRA_PASSES = 1.3, 6

# The phases that the table must cover, by kind. Number formats depend on the instruction set, so
# the table omits them.
METHODS = {
    "solver": {
        "Newton",
        "L-BFGS",
        "primal-dual",
        "limit model",
        "gradient descent",
        "working set",
        "SQR",
        "exchanges",
        "Firth",
    },
    "preconditioner": {
        "diagonal",
        "shared factors",
        "class blocks",
        "Hessian",
        "exact Hessian",
        "cluster blocks",
        "low rank",
    },
    "shortcut": {
        "subsample start",
        "row basis",
        "decorrelation",
        "sampled class blocks",
        "sampled Hessian",
    },
}


def observe_policy(name):
    """Fit the problem `name`, and return its row of the table."""
    with capture_trace() as trace:
        result = fit_problem(name).result_
    return {
        "status": result.status,
        "solver": result.solver,
        "methods": {kind: sorted(set(trace.list_names(kind))) for kind in METHODS},
        "passes": result.n_passes,
        "objective": result.objective,
    }


@pytest.mark.parametrize("name", PROBLEMS)
def test_policy_matches_stored_table(name):
    expected = json.loads(TABLE_PATH.read_text())[name]

    actual = observe_policy(name)

    assert actual.pop("passes") <= MAX_PASS_RATIO * expected.pop("passes") + MAX_EXTRA_PASSES
    assert actual.pop("objective") == pytest.approx(expected.pop("objective"), rel=1e-6, abs=1e-3)
    assert actual == expected


@pytest.mark.parametrize("kind", METHODS)
def test_stored_table_covers_every_method(kind):
    rows = json.loads(TABLE_PATH.read_text()).values()
    assert {method for row in rows for method in row["methods"][kind]} == METHODS[kind]


if __name__ == "__main__":
    lines = [f"  {json.dumps(name)}: {json.dumps(observe_policy(name))}" for name in PROBLEMS]
    TABLE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
