"""Translate scikit-learn's estimator parameters to those of softlogit.

The parameters are read at each fit and never modified, as `clone` and `set_params` require. A
parameter at its default value is treated as unset, so it cannot conflict with another.
"""

import math
from numbers import Integral
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from softlogit.array_types import Array, FloatArray
from softlogit.fitting.compact_array import map_leading_axes
from softlogit.inputs import options
from softlogit.inputs.data.numeric_arrays import read_float_array
from softlogit.inputs.problem_builder import TrainingData, with_l1_ratio
from softlogit.kernels.runtime.resources import get_default_thread_count
from softlogit.objective.problem import Problem

# scikit-learn's `get_params` returns these sentinels for unset parameters.
PLACEHOLDERS = ("deprecated", "warn")
SKLEARN_SOLVERS = (
    "lbfgs",
    "liblinear",
    "newton-cd",
    "newton-cd-gram",
    "newton-cg",
    "newton-cholesky",
    "sag",
    "saga",
)
PENALTIES = ("auto", "l2", "l1", "elasticnet", "none")
# These defaults apply to models that were pickled before the parameters existed.
COMMON_DEFAULTS = {
    "penalty": "auto",
    "n_jobs": None,
    "dual": False,
    "intercept_scaling": 1.0,
    "multi_class": "auto",
}
ESTIMATOR_DEFAULTS = {"alpha": None, **COMMON_DEFAULTS}
CV_ESTIMATOR_DEFAULTS = {
    "alphas": None,
    "refit": True,
    "use_legacy_attributes": False,
    **COMMON_DEFAULTS,
}


class SearchOptions(NamedTuple):
    """The hyperparameter grid of a cross-validation, and its refit and output options."""

    Cs: int | FloatArray
    alphas: FloatArray | None
    """The alphas as the user passed them, because 1 / (1 / alpha) may have a rounding error."""
    l1_ratios: list[float]
    refit: bool
    is_legacy: bool


def resolve_placeholder(value: Any, default: Any) -> Any:
    """Return `default` if `value` is one of scikit-learn's sentinels, and otherwise `value`."""
    return default if isinstance(value, str) and value in PLACEHOLDERS else value


def read_solver(solver: Any) -> Any:
    """Return "auto" if `solver` names a scikit-learn solver, and otherwise `solver`."""
    return "auto" if isinstance(solver, str) and solver in SKLEARN_SOLVERS else solver


def check_liblinear_options(model: Any) -> None:
    """Validate `model.dual` and `model.intercept_scaling`, which do not affect the fit.

    The dual problem has the same optimum, and an unpenalized intercept needs no scaling.
    """
    if model.dual is not False or model.intercept_scaling != 1:
        options.read_flag("dual", resolve_placeholder(model.dual, False))
        options.read_number(
            "intercept_scaling", resolve_placeholder(model.intercept_scaling, 1.0), positive=True
        )


def resolve_n_jobs(n_threads: Any, n_jobs: Any) -> Any:
    """Return the thread count for `n_jobs`, as in joblib but capped at the default thread count."""
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise options.make_parameter_error("n_jobs", n_jobs, "None or an integer other than 0")
    max_threads = get_default_thread_count()
    requested_thread_count = int(n_jobs)
    thread_count = (
        min(requested_thread_count, max_threads)
        if requested_thread_count > 0
        else max(1, max_threads + 1 + requested_thread_count)
    )
    if n_threads is None:
        return thread_count
    if n_threads != n_jobs and options.read_thread_count(n_threads) != thread_count:
        raise _make_conflict_error(
            f"n_jobs={n_jobs}", f"n_threads={n_threads}", "Set only n_threads."
        )
    return n_threads


def read_penalty(model: Any) -> tuple[Any, float]:
    """Return C and the L1 ratio that `model.C`, `alpha`, `penalty` and `l1_ratio` specify."""
    if isinstance(model.C, str) and model.C in PENALTIES:
        raise ValueError(
            f"The 'C' parameter, the first positional argument, must be a number; got {model.C!r}. "
            f"Pass penalty={model.C!r} by name."
        )
    if model.alpha is None and model.penalty == "auto" and model.l1_ratio is not None:
        return resolve_placeholder(model.C, 1.0), options.read_number("l1_ratio", model.l1_ratio, 1)
    C = resolve_placeholder(model.C, 1.0)
    ratio = model.l1_ratio
    if model.alpha is not None:
        C = options.read_number("C", C, positive=True)
        alpha = options.read_number("alpha", model.alpha)
        if math.isinf(alpha):
            raise options.make_parameter_error("alpha", alpha, "finite")
        if C == 1:
            C = 1 / alpha if alpha else math.inf
        elif alpha != 1 and not math.isclose(alpha, 1 / C):
            raise _make_conflict_error(
                f"alpha={alpha:g}", f"C={C:g}", "Set only one: alpha is 1 / C."
            )
    penalty = _read_penalty_name(model.penalty)
    if penalty == "none":
        if options.read_number("C", C, positive=True) not in (1, math.inf):
            conflicting_setting = (
                f"C={C:g}" if model.alpha in (None, 1) else f"alpha={model.alpha:g}"
            )
            raise _make_conflict_error(
                "penalty=None", conflicting_setting, "For no penalty, set only C=np.inf."
            )
        C = math.inf
    ratios = None if ratio is None else [options.read_number("l1_ratio", ratio, 1)]
    return C, _resolve_l1_ratios(penalty, ratios, "l1_ratio")[0]


def read_search_options(model: Any) -> SearchOptions:
    Cs, alphas = _read_grid(resolve_placeholder(model.Cs, 10), model.alphas)
    if (penalty := _read_penalty_name(model.penalty)) == "none":
        raise ValueError(
            "Cross-validation of C requires a penalty; got penalty=None. Use "
            "LogisticRegression(C=np.inf)."
        )
    ratios = resolve_placeholder(model.l1_ratios, None)
    ratios = None if ratios is None else options.read_l1_ratios(ratios)
    refit = options.read_flag("refit", model.refit)
    if not refit and model.one_standard_error:
        hint = "With refit=False each fold selects its own best C, so set only one of them."
        raise _make_conflict_error("refit=False", "one_standard_error=True", hint)
    is_legacy = options.read_flag(
        "use_legacy_attributes", resolve_placeholder(model.use_legacy_attributes, False)
    )
    return SearchOptions(
        Cs, alphas, _resolve_l1_ratios(penalty, ratios, "l1_ratios"), refit, is_legacy
    )


def _read_grid(raw_Cs: Any, raw_alphas: Any) -> tuple[int | FloatArray, FloatArray | None]:
    """Return the grid size or the values of C, and the values of alpha if the user listed them."""
    Cs = options.read_Cs(raw_Cs)
    if raw_alphas is None:
        return Cs, None
    implied_Cs: int | FloatArray
    if isinstance(raw_alphas, Integral) and int(raw_alphas) > 0:
        if raw_alphas == 10:
            return Cs, None
        alphas, implied_Cs = None, int(raw_alphas)
    else:
        alphas = read_float_array(raw_alphas, "alphas").copy()
        if alphas.ndim != 1 or not alphas.size or not ((alphas >= 0) & (alphas < 1e300)).all():
            constraint = "a positive integer, or a list of finite non-negative numbers"
            raise options.make_parameter_error("alphas", raw_alphas, constraint)
        implied_Cs = np.divide(1, alphas, out=np.full(len(alphas), np.inf), where=alphas > 0)
    is_default = isinstance(Cs, int) and Cs == 10
    if not (
        is_default or (np.shape(Cs) == np.shape(implied_Cs) and np.allclose(Cs, implied_Cs, atol=0))
    ):
        hint = "Set only one: alphas are 1 / Cs."
        raise _make_conflict_error(f"alphas={raw_alphas!r}", f"Cs={raw_Cs!r}", hint)
    return implied_Cs, alphas


def _read_penalty_name(penalty: Any) -> str:
    if penalty is None:
        return "none"
    return options.read_choice("penalty", resolve_placeholder(penalty, "auto"), PENALTIES)


def _resolve_l1_ratios(penalty: str, ratios: list[float] | None, name: str) -> list[float]:
    """Return the L1 ratios that `penalty` implies, or raise if `ratios` conflicts with it."""
    if penalty in ("l1", "l2"):
        implied_ratios = [float(penalty == "l1")]
        if ratios not in (None, [0.0], implied_ratios):
            formatted_ratios = ", ".join(f"{ratio:g}" for ratio in ratios or ())
            hint = (
                f"Set only {name}: 0 for ridge, 1 for lasso, or a value in (0, 1) for elastic net."
            )
            raise _make_conflict_error(f"penalty={penalty!r}", f"{name}={formatted_ratios}", hint)
        return implied_ratios
    if ratios is None and penalty == "elasticnet":
        raise ValueError(f"{name} must be specified when penalty is elasticnet; got {name}=None.")
    return ratios or [0.0]


def _make_conflict_error(first: str, second: str, hint: str) -> ValueError:
    return ValueError(f"{first} contradicts {second}. {hint}")


def make_penalized_problem(model: Any, data: TrainingData, l1_ratio: float) -> Problem:
    """Return `data.problem` with the penalty for `l1_ratio` and `model.multi_class`."""
    if (multi_class := model.multi_class) != "auto":
        multi_class = options.read_choice(
            "multi_class", resolve_placeholder(multi_class, "auto"), ("auto", "multinomial", "ovr")
        )
    problem, is_binary = data.problem, len(data.classes) == 2
    if multi_class == "ovr" and not is_binary:
        raise ValueError(
            f"multi_class='ovr' requires exactly 2 classes; got {len(data.classes)}. Omit "
            "multi_class for the multinomial model, or wrap this estimator in "
            "sklearn.multiclass.OneVsRestClassifier."
        )
    if multi_class == "multinomial" and is_binary:
        # The multinomial penalty applies to the two rows (-w/2, w/2) instead of w.
        l1_scale = l1_ratio * (math.sqrt(0.5) if model.grouped else 1.0)
        total_scale = l1_scale + (1 - l1_ratio) / 2
        problem = problem.with_penalty_divided(1 / total_scale)
        l1_ratio = l1_scale / total_scale
    return with_l1_ratio(problem, l1_ratio, model.grouped, data.encoding)


def compute_mean_strength(
    search: SearchOptions, Cs: FloatArray, alphas: FloatArray
) -> tuple[float, float]:
    """Return one C and alpha from the selected `Cs` and `alphas`.

    Multiple values are averaged as alphas if the user listed alphas, and otherwise as Cs.
    """
    if len(Cs) == 1:
        return float(Cs[0]), float(alphas[0])
    if search.alphas is None:
        C = float(Cs.mean())
        return C, 1 / C
    alpha = float(alphas.mean())
    return (1 / alpha if alpha else math.inf), alpha


def make_legacy_attributes(model: Any) -> dict[str, Any]:
    """Return the results of `model` in scikit-learn's legacy shapes: by class, C, then L1 ratio."""
    labels: Array = model.classes_[-len(model.coef_) :]
    paths = map_leading_axes(methodcaller("swapaxes", 1, 2), vars(model)["coefs_paths_"])
    return {
        **{name: np.full(len(labels), vars(model)[name]) for name in ("C_", "alpha_", "l1_ratio_")},
        "scores_": {label: model.scores_.swapaxes(1, 2) for label in labels},
        "coefs_paths_": {
            label: map_leading_axes(itemgetter(np.s_[..., k, :]), paths)
            for k, label in enumerate(labels)
        },
        "n_iter_": model.n_iter_.swapaxes(1, 2)[None],
    }
