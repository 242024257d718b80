"""Warnings about options that were set but cannot affect the result.

These cases are not errors, because a grid search may combine an option with values that disable it.
"""

import math
from typing import Any

from softlogit.api.fit_warnings import warn_no_effect
from softlogit.fitting.model_selection.cross_validation import GridOptions
from softlogit.fitting.model_selection.folds import Fold, get_usable_fold_indices


def check_penalty_options(
    l1_ratios: list[float],
    grouped: bool,
    penalty: Any = "auto",
    ratio_name: str = "l1_ratio",
    C: float = 1.0,
) -> None:
    """Warn if an option requests a sparse model, but no fit has a lasso term.

    `ratio_name` is the name of the caller's parameter that holds `l1_ratios`.
    """
    if any(l1_ratios):
        if math.inf == C:
            option = f"{ratio_name}={max(l1_ratios):g}"
            warn_no_effect(option, "without a penalty (C=inf)", "Set a finite C.")
        return
    condition = f"with {ratio_name}=0, which is a ridge penalty"
    if grouped:
        warn_no_effect("grouped=True", condition, f"Set {ratio_name}=1 for a group lasso.")
    if penalty == "elasticnet":
        warn_no_effect("penalty='elasticnet'", condition, f"Set {ratio_name} between 0 and 1.")


def check_search_options(grid: GridOptions, default_eps: float, folds: list[Fold]) -> None:
    """Warn about the options in `grid` that cannot affect a search for C on `folds`."""
    if not isinstance(grid.Cs, int) and grid.eps != default_eps:
        warn_no_effect(f"eps={grid.eps:g}", "when Cs or alphas is a list", "Remove eps.")
    if not grid.one_standard_error:
        return
    option = "one_standard_error=True"
    if len(get_usable_fold_indices(folds)) < 2:
        condition = "with one scored fold, which gives no standard error"
        warn_no_effect(option, condition, "Set cv to at least 2 splits.")
    elif not isinstance(grid.Cs, int) and grid.Cs.min() == grid.Cs.max():
        warn_no_effect(
            option, f"with the single value C={grid.Cs[0]:g}", "Pass at least 2 distinct Cs."
        )
