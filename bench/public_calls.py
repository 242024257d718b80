"""Time of every public function and method, compared with a peer and as the row count grows."""

import pickle
import warnings
from functools import cached_property, partial

import numpy as np
from cases import generate_dataset
from existence import check_existence_with_highs
from kernels import make_coefficients
from scipy.linalg import eigvalsh
from scipy.special import softmax
from sklearn import linear_model, metrics
from sklearn._loss import HalfMultinomialLoss
from sklearn.linear_model._linear_loss import LinearModelLoss
from timing import (
    format_duration,
    measure_best_over_threads,
    measure_max_allocated_bytes,
    measure_seconds_after_idle,
    print_header,
    print_row,
)

import softlogit as sl

SHAPES = [(50, 4, 2), (700, 12, 3), (60_000, 35, 6)]
GROWTH_SHAPE = (1_000_000, 16, 4)
# Above this row count, some peers would take minutes or run out of memory, so they are skipped.
MAX_SLOW_PEER_ROWS = 1000


def copy_by_pickling(model):
    return pickle.loads(pickle.dumps(model))


class PublicCalls:
    """Factories for the timed calls, named after the functions that `--calls` selects.

    Each public method returns softlogit's call, followed by the name and the call of the peer
    library, if there is one.
    """

    def __init__(self, n_rows, n_features, n_classes, max_rows=None):
        self.X, self.y = (
            array[:max_rows] for array in generate_dataset(n_rows, n_features, n_classes, seed=8)
        )
        self.data = self.X, self.y
        self.W = make_coefficients(self.X, self.y)
        self.subset_size = n_features // 2

    @cached_property
    def _models(self):
        estimator_classes = sl.LogisticRegression, linear_model.LogisticRegression
        return [cls().fit(*self.data) for cls in estimator_classes]

    @cached_property
    def _inferences(self):
        return self._fit_and_infer(), self._fit_mnlogit()

    def _fit_and_infer(self):
        return sl.infer(sl.LogisticRegression(np.inf).fit(*self.data), *self.data)

    def _fit_mnlogit(self):
        from statsmodels.api import MNLogit

        result = MNLogit(self.y, np.c_[np.ones(len(self.X)), self.X]).fit(disp=0)
        result.bse  # noqa: B018  # The attribute is computed on first access.
        return result

    def _make_method_calls(self, method_name, *arguments):
        call, peer_call = (
            partial(getattr(model, method_name), *arguments) for model in self._models
        )
        return call, "scikit-learn", peer_call

    def _make_peer_loss_call(self, method_name):
        loss = LinearModelLoss(HalfMultinomialLoss(n_classes=len(self.W)), fit_intercept=False)
        return partial(getattr(loss, method_name), np.asfortranarray(self.W), self.X, 1.0 * self.y)

    def _make_abess_call(self, sizes, **options):
        from abess import MultinomialRegression

        return "abess", partial(
            MultinomialRegression(support_size=sizes, **options).fit, *self.data
        )

    def _skip_on_large_data(self, *peer):
        return peer if len(self.X) <= MAX_SLOW_PEER_ROWS else ()

    def _compute_peer_eigenvalues(self):
        return eigvalsh(self._make_peer_loss_call("gradient_hessian")()[1])

    def fit(self):
        return self._make_method_calls("fit", *self.data)

    def fit_lasso(self):
        C = 10 * sl.regularization_path(*self.data, 1).Cs[0]
        peer_model = linear_model.LogisticRegression(alpha=1 / C, l1_ratio=1)
        model = sl.LogisticRegression(C, l1_ratio=1)
        return partial(model.fit, *self.data), "scikit-learn", partial(peer_model.fit, *self.data)

    def fit_unpenalized(self):
        estimator_classes = sl.LogisticRegression, linear_model.LogisticRegression
        call, peer_call = (partial(cls(C=np.inf).fit, *self.data) for cls in estimator_classes)
        return call, "scikit-learn", peer_call

    def predict(self):
        return self._make_method_calls("predict", self.X)

    def predict_proba(self):
        return self._make_method_calls("predict_proba", self.X)

    def predict_log_proba(self):
        return self._make_method_calls("predict_log_proba", self.X)

    def decision_function(self):
        return self._make_method_calls("decision_function", self.X)

    def score(self):
        return self._make_method_calls("score", *self.data)

    def pickle_and_load(self):
        call, peer_call = (partial(copy_by_pickling, model) for model in self._models)
        return call, "scikit-learn", peer_call

    def log_loss(self):
        arguments = self.y, self._models[0].predict_proba(self.X)
        return (
            partial(sl.log_loss, *arguments),
            "scikit-learn",
            partial(metrics.log_loss, *arguments),
        )

    def neg_log_loss_scorer(self):
        peer_call = partial(metrics.get_scorer("neg_log_loss"), self._models[1], *self.data)
        return (
            partial(sl.neg_log_loss_scorer, self._models[0], *self.data),
            "scikit-learn",
            peer_call,
        )

    def LogisticRegressionCV(self):
        estimator_classes = sl.LogisticRegressionCV, linear_model.LogisticRegressionCV
        call, peer_call = (partial(cls().fit, *self.data) for cls in estimator_classes)
        return call, "scikit-learn", peer_call

    def regularization_path(self):
        return (partial(sl.regularization_path, *self.data),)

    def GroupSparseLogisticRegression(self):
        model = sl.GroupSparseLogisticRegression(self.subset_size)
        return partial(model.fit, *self.data), *self._make_abess_call([self.subset_size])

    def GroupSparseLogisticRegressionCV(self):
        model = sl.GroupSparseLogisticRegressionCV(self.subset_size)
        return partial(model.fit, *self.data), *self._make_abess_call(
            range(1, self.subset_size + 1), cv=5
        )

    def group_sparse_path(self):
        call = partial(sl.group_sparse_path, *self.data, self.subset_size)
        return call, *self._make_abess_call(range(1, self.subset_size + 1))

    def sqr(self):
        return partial(sl.sqr, *self.data, self.subset_size), *self._make_abess_call(
            [self.subset_size]
        )

    def FirthLogisticRegression(self):
        return (partial(sl.FirthLogisticRegression().fit, *self.data),)

    def fit_and_infer(self):
        return self._fit_and_infer, "statsmodels", self._fit_mnlogit

    def summary(self):
        inference, peer_result = self._inferences
        return inference.summary, "statsmodels", lambda: str(peer_result.summary())

    def wald_test(self):
        inference, peer_result = self._inferences
        constraint_matrix = np.eye(inference.coef.size)[1 :: len(inference.terms)]
        return (
            partial(inference.wald_test, [0]),
            "statsmodels",
            partial(peer_result.wald_test, constraint_matrix),
        )

    def marginal_effects(self):
        inference, peer_result = self._inferences
        return inference.marginal_effects, *self._skip_on_large_data(
            "statsmodels", peer_result.get_margeff
        )

    def predict_intervals(self):
        return (partial(self._fit_and_infer().predict_intervals, self.X),)

    def value(self):
        call = partial(sl.CrossEntropy(*self.data).value, self.W)
        return call, "scikit-learn", self._make_peer_loss_call("loss")

    def value_and_gradient(self):
        call = partial(sl.CrossEntropy(*self.data).value_and_gradient, self.W)
        return call, "scikit-learn", self._make_peer_loss_call("loss_gradient")

    def hessian_product(self):
        call = partial(sl.CrossEntropy(*self.data).hessian_product, self.W, self.W)
        compute_gradient_and_product = self._make_peer_loss_call("gradient_hessian_product")
        return call, "scikit-learn", lambda: compute_gradient_and_product()[1](self.W)

    def hessian(self):
        call = partial(sl.CrossEntropy(*self.data).hessian, self.W)
        return call, "scikit-learn", self._make_peer_loss_call("gradient_hessian")

    def hessian_block(self):
        def compute_block_in_numpy():
            P = softmax(self.X @ self.W.T, axis=1)
            return -self.X.T * (P[:, 0] * P[:, 1]) @ self.X

        return (
            partial(sl.CrossEntropy(*self.data).hessian_block, self.W, 0, 1),
            "NumPy",
            compute_block_in_numpy,
        )

    def gradient_descent(self):
        def run_descent_in_numpy():
            W = np.zeros_like(self.W)
            T = np.eye(len(self.W))[self.y]
            step = 2 / eigvalsh(self.X.T @ self.X)[-1]
            for _ in range(30):
                W -= step * (softmax(self.X @ W.T, axis=1) - T).T @ self.X

        return partial(sl.gradient_descent, *self.data, max_iter=30), "NumPy", run_descent_in_numpy

    def check_existence(self):
        peer = self._skip_on_large_data("HiGHS", partial(check_existence_with_highs, *self.data))
        return partial(sl.check_existence, *self.data), *peer

    def spectral_bounds(self):
        return (partial(sl.spectral_bounds, self.X, self.W),)

    def hessian_extremes(self):
        return (
            partial(sl.hessian_extremes, self.X, self.W),
            "scikit-learn",
            self._compute_peer_eigenvalues,
        )

    def bohning_bound(self):
        return (partial(sl.bohning_bound, self.X),)


CALL_NAMES = [name for name in vars(PublicCalls) if not name.startswith("_")]


def print_table(thread_counts, names):
    warnings.simplefilter("ignore")
    problems = [PublicCalls(*shape) for shape in SHAPES]
    print_header("Every call", "call", "peer", *(f"{N} x {D}, K = {K}" for N, D, K in SHAPES))
    for name in names:
        cells = []
        peer_name = ""
        for problem in problems:
            call, *peer = getattr(problem, name)()
            seconds = measure_seconds_after_idle(call, 0.3)
            cells.append(format_duration(seconds))
            if peer:
                peer_name, peer_call = peer
                peer_seconds = measure_best_over_threads(peer_call, thread_counts, 0.3)
                cells[-1] += f", {peer_seconds / seconds:.1f}x"
        print_row(name, peer_name, *cells)


def print_growth_table(names):
    warnings.simplefilter("ignore")
    problems = [PublicCalls(*GROWTH_SHAPE, GROWTH_SHAPE[0] // 10), PublicCalls(*GROWTH_SHAPE)]
    print_header("Ten times the rows", "call", "time", "growth", "memory", "growth")
    calls_by_name = {name: [getattr(problem, name)()[0] for problem in problems] for name in names}
    calls_by_name["NumPy's X @ W.T"] = [
        partial(np.matmul, problem.X, problem.W.T) for problem in problems
    ]
    for name, calls in calls_by_name.items():
        small_seconds, large_seconds = map(measure_seconds_after_idle, calls)
        small_bytes, large_bytes = map(measure_max_allocated_bytes, calls)
        time_cells = format_duration(large_seconds), f"{large_seconds / small_seconds:.1f}"
        memory_cells = f"{large_bytes / 1e6:.0f} MB", f"{large_bytes / small_bytes:.1f}"
        print_row(name, *time_cells, *memory_cells)
