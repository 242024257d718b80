"""Firth's estimator, which is finite under separation without a ridge penalty."""

from typing import Any

from softlogit.estimators.base import FitOutput, LinearClassifier
from softlogit.fitting.preprocessing.result_builder import fit_single_class
from softlogit.fitting.unpenalized.firth import fit_firth
from softlogit.inputs import options


class FirthLogisticRegression(LinearClassifier):
    """Multinomial logistic regression with Jeffreys' penalty: Firth's bias-reduced estimate.

    It minimizes ``cross-entropy - log(det(Hessian)) / 2``. The estimate is finite under
    separation, and does not depend on units. Weights and counts are frequencies, so scaling them
    changes it. Aliased features get the coefficient 0.

    The objective is not convex: the fit is the local minimum that the solver finds from 0, and its
    gap is a Newton decrement, not a bound.

    Parameters
    ----------
    targets : {"auto", "probabilities", "counts"}, default="auto"
        How to interpret a matrix y.
    fit_intercept : bool, default=True
        Whether to fit an intercept for each class.
    tol : float, default=1e-12
        The convergence tolerance on the gap.
    max_iter : int, default=1000
        The maximum number of iterations.
    n_threads : int, optional
        The number of threads. By default, it is OpenMP's thread count.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels, or the column names or indices of a matrix y.
    coef_, intercept_ : ndarray of shapes (n_classes, n_coefs) and (n_classes,)
        The coefficients and intercepts, in the units of X. A binary model has one row, for the log
        odds of the second class.
    coef_names_ : ndarray of shape (n_coefs,)
        The name of each column of `coef_`: a feature name, or a level name such as "area[rural]".
    coef_norms_ : ndarray of shape (n_features_in_,)
        The Euclidean norm of the coefficients of each column of X, over its classes and levels.
    levels_ : dict
        The levels of each text or categorical column of X, keyed by column name.
    existence_ : None
        The estimate always exists.
    requires_offset_ : bool
        Whether the model was fitted with an offset, in which case predictions require one.
    result_ : FitResult
        The status, objective, gap and history of the fit.
    n_features_in_, feature_names_in_ : int and ndarray of str
        The number of columns of X, and their names if those are strings.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.

    Examples
    --------
    >>> from softlogit import FirthLogisticRegression
    >>> model = FirthLogisticRegression().fit([[0], [0], [1], [1]], [0, 0, 1, 1])
    >>> model.predict_proba([[1]]).round(4).tolist()
    [[0.1667, 0.8333]]
    """

    def __init__(
        self,
        *,
        targets: str = "auto",
        fit_intercept: bool = True,
        tol: float = 1e-12,
        max_iter: int = 1000,
        n_threads: int | None = None,
    ) -> None:
        self.targets = targets
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.n_threads = n_threads

    def _fit(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> FitOutput:
        settings = options.read_settings("auto", self.tol, self.max_iter, 0)
        data = self._read_data(X, y, sample_weight, offset)
        problem = data.problem
        # The penalty gives an all-zero column of a matrix y a finite estimate, so only a vector of
        # labels can reduce to a single class.
        single_class_result = None if problem.targets.labels is None else fit_single_class(problem)
        return data, single_class_result or fit_firth(problem, settings), settings
