"""Warnings about fits that are not certified optima, and about model selection."""

import math
import sys
import warnings
from collections.abc import Iterable

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from softlogit.array_types import Array
from softlogit.fitting.existence_result import Existence, format_names
from softlogit.fitting.model_selection.folds import Fold
from softlogit.fitting.model_selection.grid_boundary import GridBoundary
from softlogit.fitting.multilabel.result import MultilabelResult
from softlogit.fitting.options import SolverSettings
from softlogit.fitting.result import FitResult

LABEL_STATUS_HINTS = {
    "max_iter": "Raise max_iter.",
    "stalled": "Rounding error stalled their fits. Raise tol, or use a smaller C.",
    "collinear": "Some columns of X are collinear to within their rounding error. Drop one.",
    "unverified": "Their fits could not be verified. Use a finite C, and no penalty_factor of 0.",
    "separated": "Their estimates do not exist. Use a finite C, and no penalty_factor of 0.",
}


class SeparationWarning(ConvergenceWarning):  # type: ignore[misc]
    """The classes are separated, so the unpenalized estimate does not exist.

    It is a subclass of scikit-learn's `ConvergenceWarning`.
    """


def _emit_warning(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first caller outside this package."""
    frame = sys._getframe()
    stack_level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("softlogit."):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, category, stacklevel=stack_level)


def warn_about_result(result: FitResult, settings: SolverSettings, suffix: str = "") -> None:
    """Warn if `result` is separated or did not converge, appending `suffix` to the message."""
    if result.existence is not None and result.status == "separated":
        message = _describe_separation(result.existence)
        if result.solver != "gd" and not result.gap <= settings.tol:
            message += (
                " The probabilities may not have converged to their limit. "
                f"{_describe_gap(result, settings)}"
            )
        _emit_warning(message + suffix, SeparationWarning)
    elif status_message := _describe_status(result, settings):
        _emit_warning(status_message + suffix, ConvergenceWarning)


def warn_about_statuses(statuses: Iterable[str], context: str) -> None:
    """Warn unless all `statuses` are "converged". `context` is a phrase such as "on the path"."""
    if failed_statuses := sorted(set(statuses) - {"converged"}):
        category = SeparationWarning if failed_statuses == ["separated"] else ConvergenceWarning
        hint = "Raise max_iter." if failed_statuses == ["max_iter"] else "Use a smaller, finite C."
        message = f"Some fits {context} did not converge; got statuses {failed_statuses}. {hint}"
        _emit_warning(message, category)


def warn_about_labels(result: MultilabelResult, names: Array, settings: SolverSettings) -> None:
    """Warn once for each status in `result` but "converged" and "constant", naming its labels."""
    for status in sorted(set(result.status.tolist()) - {"converged", "constant"}):
        has_status = result.status == status
        _emit_warning(
            f"The labels {format_names(names[has_status])} have the status {status!r}. Their "
            f"largest relative gap is {result.gap[has_status].max():.2g}, with tol="
            f"{settings.tol:g}. {LABEL_STATUS_HINTS[status]} See result_.status and result_.gap.",
            SeparationWarning if status == "separated" else ConvergenceWarning,
        )


def warn_about_folds(folds: list[Fold], classes: Array) -> None:
    """Warn about `folds` that were skipped, or whose training rows lack some of `classes`."""
    if missing_classes := _format_missing_classes(folds, classes):
        _emit_warning(
            f"Some training folds have no row of the classes {missing_classes}. The test rows of "
            "those classes are excluded from scores_ in those folds."
        )
    for skip_reason in dict.fromkeys(
        fold.skip_reason for fold in folds if fold.skip_reason is not None
    ):
        fold_indices = np.flatnonzero([fold.skip_reason == skip_reason for fold in folds])
        missing_classes = _format_missing_classes([folds[index] for index in fold_indices], classes)
        missing_note = (
            f" Their training rows lack the classes {missing_classes}." if missing_classes else ""
        )
        _emit_warning(
            "Some folds of cv cannot be scored and are excluded (fold indices from 0: "
            f"{format_names(fold_indices)}). In each, {skip_reason}.{missing_note} "
            "Their rows of scores_ are set to the mean of the scored folds."
        )


def warn_about_grid_boundary(boundary: GridBoundary | None, parameter: str, hint: str) -> None:
    """Warn that the grid of `parameter` should extend beyond `boundary`, unless that is None."""
    if boundary is not None:
        _emit_warning(
            "The search ended at the edge of its grid: the optimal value is probably "
            f"{boundary.side} the {parameter} endpoint {boundary.value:.3g}. {hint}"
        )


def warn_no_effect(option: str, condition: str, hint: str) -> None:
    """Warn that `option`, such as "grouped=True", has no effect under `condition`."""
    _emit_warning(f"{option} has no effect {condition}. {hint}")


def _format_missing_classes(folds: list[Fold], classes: Array) -> str:
    """Return the formatted labels of the classes that any of `folds` lacks, or "" if none."""
    missing_classes = np.unique(np.concatenate([fold.missing_classes for fold in folds]))
    return format_names(classes[missing_classes]) if missing_classes.size else ""


def _describe_separation(existence: Existence) -> str:
    separating_terms = "the intercept"
    if existence.features.size:
        separating_terms = f"the features {format_names(existence.features)}"
    return (
        f"The estimate does not exist: there is {existence.kind} separation of the classes "
        f"{format_names(existence.classes)} by {separating_terms}, in {len(existence.rows):,} "
        "rows. The loss decreases monotonically as some coefficients diverge, so their magnitudes "
        "are arbitrary. Use a finite C (and no penalty_factor of 0), label_smoothing, or "
        "FirthLogisticRegression's estimate."
    )


def _describe_gap(result: FitResult, settings: SolverSettings) -> str:
    gap = f"at most {result.gap:.2g}" if result.gap < math.inf else "unknown"
    return f"The relative gap to the optimum is {gap}; the tolerance is tol={settings.tol:g}."


def _describe_status(result: FitResult, settings: SolverSettings) -> str | None:
    """Return the warning text for `result.status`, or None if the status needs no warning."""
    if result.status == "max_iter":
        progress_text = _describe_progress(result, settings)
        return f"The fit stopped at max_iter={settings.max_iter}. {progress_text} Raise max_iter."
    if result.status == "stalled":
        return (
            f"Rounding error stalled the fit after {result.n_iter} iterations. "
            f"{_describe_progress(result, settings)} Raise tol, use a smaller C, center "
            "features with a large mean, or remove nearly collinear features."
        )
    if result.status == "collinear" and result.collinear is not None:
        return (
            f"The columns numbered {format_names(result.collinear)} are collinear to within their "
            "rounding error, and were fitted as exactly collinear, so the model ignores their "
            "difference. Drop one of these columns from X, or center them before rounding."
        )
    if result.status == "unverified":
        reason = "The Hessian is too large or too ill conditioned to bound the gap."
        existence = result.existence
        if existence is not None and existence.exists is None:
            reason = f"The test for separation of the classes is undecided: {existence.evidence}."
        return (
            f"The fit could not be verified as the optimum to tol={settings.tol:g}. {reason} Use a "
            "finite C, and no penalty_factor of 0."
        )
    return None


def _describe_progress(result: FitResult, settings: SolverSettings) -> str:
    if result.solver == "sqr":
        return "The search for features was not finished."
    return _describe_gap(result, settings)
