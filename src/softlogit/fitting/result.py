"""The public result types of a fit."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.fitting.compact_result import (
    PACKED_FIELDS,
    PackedField,
    get_result_state,
    set_result_state,
)
from softlogit.fitting.existence_result import Existence
from softlogit.fitting.options import Status


class Iterate(NamedTuple):
    """The state after an iteration, as passed to a callback, in the terms of `FitResult`.

    It is a named tuple of `iteration`, `coef`, `intercept`, `objective`, `gradient_norm` and, in a
    search for features, `support`.
    """

    iteration: int
    coef: FloatArray
    intercept: FloatArray
    objective: float
    gradient_norm: float
    support: IndexArray | None = None


@dataclass(frozen=True, eq=False)
class History:
    """The solver's history: one entry for the starting point, and one for each iteration.

    Attributes
    ----------
    objective : ndarray
        F, as in `FitResult.objective`.
    gradient_norm : ndarray
        The Euclidean norm of F's gradient, in the solver's coordinates; for gradient descent, in
        the user's. In a search for features it is on the support, in the units of the ridge.
    residual : ndarray or None
        In a search, the distance from stationarity: the norm of the gradient on the support and on
        the next features to enter.
    support : tuple of ndarray, or None
        In a search, the indices of the selected columns.
    """

    objective: FloatArray
    gradient_norm: FloatArray
    residual: FloatArray | None = None
    support: tuple[IndexArray, ...] | None = None

    def __repr__(self) -> str:
        return f"History({len(self.objective)} points)"


@dataclass(frozen=True, eq=False)
class FitResult:
    """The estimate, and the evidence that it is the optimum.

    Attributes
    ----------
    coef : ndarray of shape (n_classes, n_features)
        A row for every class, for two classes too.
    intercept : ndarray of shape (n_classes,)
        The intercept of each class.
    fit_intercept : bool
        Whether the intercept was fitted.
    ridge : ndarray of shape (n_features,)
        The penalty is ``sum(ridge * coef**2) / 2``.
    lasso : ndarray of shape (n_features,), or None
        The strength of each feature's lasso penalty.
    grouped : bool
        The penalty also has ``sum(lasso * abs(coef))`` or, if grouped, the same with the
        Euclidean norms of `coef`'s columns.
    groups : ndarray of shape (n_features,), or None
        If a group lasso has factors, each column's group. A group then has one norm, over all
        its columns, and they share their `lasso`.
    status : str
        "converged": the gap is shown to be at most `tol`. "max_iter": `max_iter` was reached.
        "stalled": rounding stopped progress short of `tol`. "unverified": no bound on the gap
        could be computed, or existence is undecided. "separated": there is no optimum.
        "collinear": it is the optimum only if the columns in `collinear` are exactly collinear.
        "stopped": a callback asked to stop.
    objective : float
        F: the summed cross-entropy plus the penalty. It is scikit-learn's objective over C.
    gap : float
        An upper bound on ``(F - F*) / min(F*, F0 - F*)``, where F0 is the intercept-only fit.
        Infinite if there is none. Under separation, it is that of the limit model.
    solver : str
        The method that ran.
    n_iter, n_passes : int
        The number of iterations, and of passes over the rows.
    history : History
        The objective and the gradient's norm at each iteration.
    existence : Existence or None
        The separation test of the unpenalized features; None if there are none, or if gradient
        descent stopped early and the test would have cost more than the run.
    step_rule, step, predicted_rate, observed_rate : str, float, float, float, or None
        For gradient descent: the rule that ran ("fixed" for a number), its step, and the factor by
        which an iteration shrinks the error, from the spectrum at the optimum and as measured.
    support, tau : ndarray and float, or None
        For a search: the indices of the selected columns, and the largest step tau for which they
        are the largest of ``coef - tau * gradient``. `status` and `gap` are for the fit on them.
    collinear : ndarray or None
        If `status` is "collinear", the indices of the columns that are collinear up to rounding.
    coef_names : ndarray of shape (n_features,), or None
        If X has factors, the name of each column of `coef`, such as "area[rural]".
    is_bounded : bool
        Whether the fit had a finite value in `lower_bounds` or `upper_bounds`.
    """

    coef: FloatArray
    intercept: FloatArray
    fit_intercept: bool
    ridge: FloatArray
    status: Status
    objective: float
    gap: float
    solver: str
    n_iter: int
    n_passes: int
    history: History
    # Results that were stored without these fields read the defaults from the class.
    existence: Existence | None = None
    step_rule: str | None = None
    step: float | None = None
    predicted_rate: float | None = None
    observed_rate: float | None = None
    lasso: FloatArray | None = None
    grouped: bool = False
    support: IndexArray | None = None
    tau: float | None = None
    collinear: IndexArray | None = None
    coef_names: Array | None = None
    groups: IndexArray | None = None
    is_bounded: bool = False

    @property
    def rows(self) -> FloatArray:
        """`coef`, with `intercept` as its last column."""
        return np.concatenate([self.coef, self.intercept[:, None]], axis=1)

    __getstate__ = get_result_state
    __setstate__ = set_result_state

    def __repr__(self) -> str:
        rates = {"predicted_rate": self.predicted_rate, "observed_rate": self.observed_rate}
        rate_text = "".join(
            f", {name}={rate:.6g}" for name, rate in rates.items() if rate is not None
        )
        return (
            f"FitResult(status={self.status!r}, objective={self.objective:.10g}, "
            f"gap={self.gap:.2g}, solver={self.solver!r}, n_iter={self.n_iter}, "
            f"n_passes={self.n_passes}, fit_intercept={self.fit_intercept}{rate_text})"
        )


# The descriptors are set after the class body, where `dataclass` would treat them as defaults.
for _name in PACKED_FIELDS:
    setattr(FitResult, _name, PackedField(_name))
