"""Validate the scalar and solver parameters that functions and estimators have in common."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from softlogit import limits
from softlogit.array_types import FloatArray
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.smooth.gradient_descent import STEP_RULE_NAMES, GradientDescentOptions
from softlogit.inputs.data.numeric_arrays import read_float_array
from softlogit.kernels.runtime.resources import get_default_thread_count
from softlogit.objective.class_bases import BASIS_NAMES

# These solvers also support L1 penalties and regularization paths.
GENERAL_SOLVERS = ("auto", "newton", "quasi-newton")
SOLVERS = (*GENERAL_SOLVERS, "gd")
MAX_THREAD_COUNT = 1024
# Concrete types come first, because isinstance is slow for an abstract base class.
REAL_TYPES = (float, int, Real)
INTEGER_TYPES = (int, Integral, np.bool_)
BOOLEAN_TYPES = (bool, np.bool_)


def make_parameter_error(name: str, value: Any, constraint: str) -> ValueError:
    return ValueError(f"The {name!r} parameter must be {constraint}. Got {value!r} instead.")


def read_number(
    name: str, value: Any, max_value: float = math.inf, *, positive: bool = False
) -> float:
    """Return `value` as a float in [0, max_value], excluding 0 if `positive` is True."""
    if not (isinstance(value, REAL_TYPES) and 0 <= float(value) <= max_value) or (
        positive and value == 0
    ):
        raise make_parameter_error(
            name, value, f"a number in {'(' if positive else '['}0, {max_value:g}]"
        )
    return float(value)


def read_count(name: str, value: Any) -> int:
    if not (isinstance(value, INTEGER_TYPES) and int(value) >= 0):
        raise make_parameter_error(name, value, "a non-negative integer")
    return int(value)


def read_flag(name: str, value: Any) -> bool:
    if not isinstance(value, BOOLEAN_TYPES):
        raise make_parameter_error(name, value, "True or False")
    return bool(value)


def read_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise make_parameter_error(name, value, f"one of {', '.join(map(repr, choices))}")
    return value


def read_class_weight(value: Any) -> Any:
    if not (value is None or isinstance(value, Mapping) or str(value) == "balanced"):
        raise make_parameter_error("class_weight", value, "None, 'balanced' or a dict")
    return value


def read_thread_count(value: Any) -> int:
    if value is None or (isinstance(value, Integral) and value == -1):
        return get_default_thread_count()
    if not (isinstance(value, Integral) and 1 <= int(value) <= MAX_THREAD_COUNT):
        raise make_parameter_error(
            "n_threads", value, f"None, -1 or an integer from 1 to {MAX_THREAD_COUNT}"
        )
    return int(value)


def read_settings(
    solver: Any, tol: Any, max_iter: Any, verbose: Any, allow_descent: bool = True
) -> SolverSettings:
    solver = read_choice("solver", solver, SOLVERS)
    if not allow_descent and solver not in GENERAL_SOLVERS:
        raise ValueError(
            f"solver must be one of {GENERAL_SOLVERS}, except for single fits with l1_ratio=0 and "
            f"no lower_bounds or upper_bounds; got solver={solver!r}. Use solver='auto'."
        )
    return SolverSettings(
        solver,
        read_number("tol", tol),
        min(read_count("max_iter", max_iter), sys.maxsize),
        read_count("verbose", verbose) > 0,
    )


def read_eps(eps: Any) -> float:
    return read_number("eps", eps, 1, positive=True)


def read_Cs(Cs: Any) -> int | FloatArray:
    """Return `Cs` as a grid size, or as a new array of positive values."""
    if isinstance(Cs, Integral) and int(Cs) > 0:
        return int(Cs)
    values = read_float_array(Cs, "Cs")
    if values.ndim != 1 or not values.size or not (values > 1e-300).all():
        raise ValueError(
            f"Cs must be a positive integer or a list of positive numbers; got {Cs!r}."
        )
    return values.copy()


def read_l1_ratios(l1_ratios: Any) -> list[float]:
    ratios = [l1_ratios] if np.ndim(l1_ratios) == 0 else list(l1_ratios)
    return [read_number("l1_ratios", ratio, 1) for ratio in ratios or [l1_ratios]]


def read_callback(value: Any) -> Callable[[Any], bool] | None:
    """Wrap the callback `value` so that only a Python or NumPy True stops the solver.

    Any other return value is ignored, even if it is truthy.
    """
    if not (value is None or callable(value)):
        raise make_parameter_error("callback", value, "None or a callable")

    def should_stop(iterate: Any) -> bool:
        result = value(iterate)
        return isinstance(result, BOOLEAN_TYPES) and bool(result)

    return None if value is None else should_stop


def read_descent_options(
    step: Any,
    accelerate: Any,
    precondition: Any,
    basis: Any,
    predict_rate: Any = None,
    callback: Any = None,
) -> GradientDescentOptions:
    is_number = isinstance(step, Real) and 0 < float(step) < math.inf
    if not (is_number or (isinstance(step, str) and step in STEP_RULE_NAMES)):
        raise make_parameter_error(
            "step", step, f"a positive number or one of {', '.join(map(repr, STEP_RULE_NAMES))}"
        )
    return GradientDescentOptions(
        float(step) if is_number else str(step),
        read_flag("accelerate", accelerate),
        read_flag("precondition", precondition),
        read_choice("basis", basis, BASIS_NAMES),
        None if predict_rate is None else read_flag("predict_rate", predict_rate),
        read_callback(callback),
    )


def read_estimator_descent_options(
    solver: str, solver_options: Any, n_features: int
) -> GradientDescentOptions | None:
    """Return the gradient descent options of an estimator, or None if `solver` is not "gd".

    By default acceleration is on, and so is preconditioning unless `n_features` is too large.
    """
    if solver_options is None and solver != "gd":
        return None
    defaults = {
        "step": "safe",
        "accelerate": True,
        "precondition": n_features <= limits.MAX_PRECONDITIONED_FEATURES,
        "basis": "orthonormal",
    }
    valid_keys = {*defaults, "predict_rate", "callback"} if solver == "gd" else set()
    if not (
        solver_options is None
        or (isinstance(solver_options, Mapping) and set(solver_options) <= valid_keys)
    ):
        constraint = (
            f"None or a dict with keys among {sorted(valid_keys)}" if valid_keys else "None"
        )
        raise make_parameter_error(
            "solver_options", solver_options, f"{constraint} for solver={solver!r}"
        )
    return (
        read_descent_options(**{**defaults, **(solver_options or {})}) if solver == "gd" else None
    )
