"""The closed-form estimate, and conversion between class parameterizations."""

from typing import Any

from softlogit.analysis.existence.closed_form import compute_closed_form
from softlogit.array_types import FloatArray
from softlogit.inputs import options
from softlogit.inputs.data.numeric_arrays import read_finite_array
from softlogit.inputs.frames.categorical_detection import check_no_categoricals
from softlogit.inputs.problem_builder import read_problem
from softlogit.kernels.runtime.blas_threads import single_threaded_blas
from softlogit.kernels.runtime.resources import enforce_memory_limit
from softlogit.objective.class_bases import COORDINATE_NAMES, from_sum_to_zero, to_sum_to_zero


@enforce_memory_limit
def closed_form_estimate(
    X: Any, y: Any, *, label_smoothing: float = 0.0, targets: str = "auto"
) -> FloatArray:
    """Return the minimum-norm unpenalized estimate for independent rows and positive targets.

    It is ``(pinv(X) @ log(T)).T``, centered over the classes, and its probabilities equal T. The
    shape is (n_classes, n_features), and there is no intercept. T is y, interpreted according to
    `targets`, with the fraction `label_smoothing` of each row distributed uniformly over the
    classes.
    """
    check_no_categoricals(X)
    _, problem = read_problem(X, y, targets=targets, label_smoothing=label_smoothing)
    with single_threaded_blas():
        return compute_closed_form(problem)


@enforce_memory_limit
def convert_coefficients(W: Any, source: str, target: str, *, reference: int = 0) -> FloatArray:
    """Convert the coefficients `W` from the coordinates `source` to the coordinates `target`.

    Parameters
    ----------
    W : array-like with one or two axes
        Coefficients, or a vector of intercepts, with the classes along the first axis.
    source, target : {"sum-to-zero", "orthonormal", "deviation", "reference"}
        "sum-to-zero" has a row for each of the K classes, and as a source it is centered first.
        The others have K - 1 rows. "orthonormal" is in Helmert's basis, "deviation" omits the last
        sum-to-zero row, and "reference" is each other class minus the reference class. A binary
        model's `coef_` is in "reference" coordinates.
    reference : int, default=0
        The index of the reference class.

    Examples
    --------
    >>> from softlogit import convert_coefficients
    >>> convert_coefficients([[2.0, -4.0]], "reference", "sum-to-zero").tolist()
    [[-1.0, 2.0], [1.0, -2.0]]
    """
    source = options.read_choice("source", source, COORDINATE_NAMES)
    target = options.read_choice("target", target, COORDINATE_NAMES)
    W = read_finite_array(W, "W")
    min_rows = 2 if source == "sum-to-zero" else 1
    if W.ndim not in (1, 2) or len(W) < min_rows:
        raise ValueError(
            f"W must have 1 or 2 dimensions and hold {source} coordinates of 2 or more classes; "
            f"got shape {W.shape}."
        )
    n_classes = len(W) if source == "sum-to-zero" else len(W) + 1
    if options.read_count("reference", reference) >= n_classes:
        raise ValueError(
            f"reference must be below the number of classes, {n_classes}; got {reference}."
        )
    return from_sum_to_zero(to_sum_to_zero(W, source, reference), target, reference)
