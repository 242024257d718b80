"""The order of the phases of a smooth fit, and the switches of `SolverPolicy`."""

from dataclasses import fields
from types import SimpleNamespace

import pytest
import reference

import softlogit as sl
from softlogit.fitting.smooth import plan
from softlogit.fitting.smooth.policy import SolverPolicy, get_policy, override_policy
from softlogit.fitting.smooth.state import SolverState
from softlogit.kernels.runtime.tracing import capture_trace

SWITCH_NAMES = [field.name for field in fields(SolverPolicy) if field.name.startswith("use_")]
SLOW_START = [(plan.LBFGS_FLOAT32, "interrupted")]


@pytest.mark.parametrize(
    ("candidates", "allows_damped_hessian", "expected_phases"),
    [
        (["low rank"], True, [(plan.LBFGS_FLOAT32, "done")]),
        (["low rank"], True, [(plan.LBFGS_FLOAT32, "stalled"), (plan.LBFGS_FLOAT64, "stalled")]),
        (["low rank"], True, [*SLOW_START, (plan.PRIMAL_DUAL, "max_iter")]),
        ([], True, [*SLOW_START, (plan.DAMPED_LBFGS, "done")]),
        (
            ["low rank"],
            False,
            [
                *SLOW_START,
                (plan.PRIMAL_DUAL, "interrupted"),
                (plan.LBFGS_FLOAT64, "stalled"),
                (plan.PRIMAL_DUAL, "stalled"),
                (plan.FINAL_LBFGS, "done"),
            ],
        ),
    ],
)
def test_next_phase_depends_on_termination_reason(
    candidates, allows_damped_hessian, expected_phases
):
    state = SolverState()
    state.fallback_budget = SimpleNamespace(
        candidates=candidates, allows_damped_hessian=allows_damped_hessian
    )

    phases = plan.plan_phases("quasi-newton", SimpleNamespace(is_small=False), state)

    for expected_phase, termination_reason in expected_phases:
        assert next(phases) == expected_phase
        state.termination_reason = termination_reason
    assert next(phases, None) is None


@pytest.fixture(scope="module")
def tall_problem():
    """X, y and the result of the fit with the default policy."""
    X, y = reference.make_dataset(35_000, 10, 3)
    model = sl.LogisticRegression().fit(X, y)
    assert reference.Objective(X, y).compute_gap(model) <= 1e-6
    return X, y, model.result_


@pytest.mark.parametrize("switch", SWITCH_NAMES)
def test_fit_converges_with_any_special_path_disabled(switch, tall_problem):
    X, y, expected = tall_problem

    with override_policy(**{switch: False}):
        model = sl.LogisticRegression().fit(X, y)

    assert model.result_.objective == pytest.approx(expected.objective, rel=1e-6)
    assert model.result_.status == "converged"


def test_override_applies_only_within_its_context():
    X, y = reference.make_dataset(50, 4, 3)

    with capture_trace() as trace:
        with override_policy(use_newton=False):
            sl.LogisticRegression().fit(X, y)
        sl.LogisticRegression().fit(X, y)

    assert trace.list_names("solver") == ["L-BFGS", "Newton"]
    assert get_policy() == SolverPolicy()
