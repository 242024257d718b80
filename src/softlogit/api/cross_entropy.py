"""The loss and its derivatives, for use in custom solvers."""

from typing import Any

import numpy as np

from softlogit.array_types import FloatArray
from softlogit.inputs import options
from softlogit.inputs.coefficients import read_coefficients
from softlogit.inputs.frames.categorical_detection import check_no_categoricals
from softlogit.inputs.problem_builder import read_problem
from softlogit.kernels.runtime.matrix_view import is_narrow_float
from softlogit.kernels.runtime.resources import enforce_memory_limit
from softlogit.objective.hessian import compute_dense_hessian, compute_hessian_block


class CrossEntropy:
    """The softmax cross-entropy loss of a data set, with its gradient and Hessian.

    The loss is L(W) = -sum_n s_n sum_k t_nk log softmax(W x_n)_k, for row weights s and targets t,
    with no intercept and no penalty. W and V have shape (n_classes, n_features), for two classes
    too. Results are float64. The value, gradient and Hessian product compute their tiles in float32
    if X is float32.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        It is not copied: do not modify it while this object is in use.
    y : array-like of shape (n_samples,) or (n_samples, n_classes)
        Labels, probabilities or counts.
    sample_weight : array-like of shape (n_samples,), optional
        A row of weight w counts as w rows.
    offset : array-like of shape (n_samples, n_classes) or, for two classes, (n_samples,), optional
        Added to the logits.
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a two-dimensional y.
    n_threads : int, optional
        The number of threads. The default is OpenMP's.

    Attributes
    ----------
    classes : ndarray of shape (n_classes,)
        The class of each row of W.
    """

    @enforce_memory_limit
    def __init__(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        targets: str = "auto",
        n_threads: int | None = None,
    ) -> None:
        check_no_categoricals(X)
        self.classes, problem = read_problem(
            X, y, sample_weight, offset, targets=targets, n_threads=n_threads, allow_dask=True
        )
        self._problem = problem.with_all_classes()
        self._dtype = np.float32 if is_narrow_float(problem.design.dtype) else np.float64

    def _read_coefficients(self, W: Any, dtype: Any, name: str = "W") -> FloatArray:
        return read_coefficients(W, self._problem, dtype, name)

    def value(self, W: Any) -> float:
        """Return the loss L(`W`)."""
        return self._problem.compute_loss(self._read_coefficients(W, self._dtype))

    def value_and_gradient(self, W: Any) -> tuple[float, FloatArray]:
        """Return the loss L(`W`) and its gradient, from one pass over X."""
        point = self._problem.evaluate(self._read_coefficients(W, self._dtype))
        return point.value, _to_class_major(point.gradient)

    def hessian_product(self, W: Any, V: Any) -> FloatArray:
        """Return the Hessian at `W` times `V`, in the shape of `V`, from one pass over X."""
        W = self._read_coefficients(W, self._dtype)
        V = self._read_coefficients(V, self._dtype, "V")
        return _to_class_major(self._problem.compute_loss_hessian_product(W, V)[0])

    @enforce_memory_limit
    def hessian_block(self, W: Any, k: int, j: int) -> FloatArray:
        """Return the (n_features, n_features) Hessian block for rows `k` and `j` of `W`."""
        if max(options.read_count("k", k), options.read_count("j", j)) >= len(self.classes):
            raise ValueError(
                f"k and j must be below the number of classes, {len(self.classes)}; "
                f"got k={k}, j={j}."
            )
        return compute_hessian_block(self._problem, self._read_coefficients(W, np.float64), k, j)

    @enforce_memory_limit
    def hessian(self, W: Any) -> FloatArray:
        """Return the (K D, K D) Hessian at `W`, ordered as ``W.ravel()``."""
        return compute_dense_hessian(self._problem, self._read_coefficients(W, np.float64))


def _to_class_major(derivative: FloatArray) -> FloatArray:
    """Convert `derivative` from (n_features + 1, n_classes) to (n_classes, n_features)."""
    return np.asarray(derivative[:-1].T, np.float64)
