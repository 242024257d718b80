"""Steps on the 16-bit copy of X must end at the optimum of X itself."""

from types import SimpleNamespace

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import softlogit as sl
from softlogit import limits
from softlogit.designs import quantization
from softlogit.designs.dense import DenseDesign
from softlogit.designs.targets import Targets
from softlogit.fitting.smooth.policy import SolverPolicy, override_policy
from softlogit.fitting.smooth.quantized_loss import QuantizedLoss
from softlogit.objective.penalties import make_zero_penalty
from softlogit.objective.problem import Problem

ROW_COUNT = 1500


@pytest.fixture
def quantized_copies(monkeypatch):
    """The list of all 16-bit copies that the test creates."""
    instances = []
    original_init = quantization.QuantizedCopy.__init__

    def record_instance(self, *arguments):
        instances.append(self)
        original_init(self, *arguments)

    monkeypatch.setattr(quantization.QuantizedCopy, "__init__", record_instance)
    return instances


@pytest.fixture
def forced_quantization(monkeypatch):
    """Make a fit to an X of any size try the 16-bit copy after its first step."""
    monkeypatch.setattr(limits, "MAX_FLOAT32_COPY_ENTRIES", 0)
    with override_policy(use_small_problem_path=False, force_quantized_copy=True):
        yield


def make_quantized_loss(X, y):
    problem = Problem(DenseDesign(X, 1), Targets(3, y), 3, make_zero_penalty(X.shape[1]), True)
    return QuantizedLoss(problem, problem.design.to_quantized(), SolverPolicy())


def compute_reference_gradient(loss, y, W):
    """Return the float64 gradient at `W` on the 16-bit copy that `loss` reads."""
    X = np.c_[loss.design.to_array(), np.ones(len(y))]
    return reference.compute_loss_and_gradient(X, np.eye(3)[y], W.T.astype(float))[1].T


@pytest.mark.parametrize("order", ["C", "F"])
def test_quantization_error_is_within_one_step_of_the_column(order):
    rng = np.random.default_rng(0)
    column_scales = 2.0 ** rng.integers(-200, 200, 37)
    X = np.asarray((rng.standard_normal((500, 37)) + 1e9) * column_scales, order=order)
    X[:, 0] = X[0, 0]
    X[0, 1] = (1e9 + 16 - 1e-5) * column_scales[1]
    rows = rng.permutation(500)[:400]
    design = DenseDesign(X, 2).center_and_scale(
        np.r_[X[0, 0], 1e9 * column_scales[1:]], 1 / column_scales
    )
    fold = design.take_rows(rows).center_and_scale(X[7].copy(), 4 / column_scales)

    for view, step in ((design, 2.0**-14), (fold, 4 * 2.0**-14)):
        errors = abs(view.to_quantized().to_array() - view.to_array()).max(axis=0)
        assert (errors <= step * abs(design.to_array()).max(axis=0)).all()
    assert fold.to_quantized().array is design.to_quantized().array


def make_problem(kind, D=20):
    X, y = reference.make_dataset(ROW_COUNT, D, 3 if kind == "standard" else 2, seed=1, signal=2)
    if kind == "large mean":
        X += 1e3
    elif kind == "outlier":
        X[5, :10] *= 1e7
    elif kind == "collinear":
        X[:, 1] = 1e3 * X[:, 0] + 1e-2 * (y + X[:, 1])
        X[:, 0] *= 1e3
    elif kind == "column rounded to zero":
        X[:, 0] = 0
        X[np.flatnonzero(y)[:3], 0] = 1e8, 30, 30
    return X, y


@pytest.mark.parametrize(
    "kind", ["standard", "large mean", "outlier", "collinear", "column rounded to zero"]
)
@pytest.mark.parametrize("D", [20, 70], ids=["in float32", "in integers"])
def test_reported_gap_holds_for_unquantized_X(kind, D, quantized_copies, forced_quantization):
    X, y = make_problem(kind, D)

    model = sl.LogisticRegression().fit(np.asfortranarray(X) if kind == "large mean" else X, y)

    assert len(quantized_copies) == 1
    assert model.result_.status == "converged"
    assert reference.Objective(X, y, 1.0).compute_gap(model) <= model.result_.gap + 1e-12 <= 1.1e-6


@pytest.mark.filterwarnings("ignore:The search ended at the edge")
@pytest.mark.parametrize("D", [20, 70], ids=["in float32", "in integers"])
def test_folds_reuse_one_copy(D, quantized_copies, forced_quantization):
    X, y = make_problem("large mean", D)
    models = [sl.LogisticRegressionCV(Cs=[0.01, 0.1], cv=3).fit(X, y)]
    assert len(quantized_copies) <= 2  # The folds share one copy, and the refit has another.
    models.append(sl.LogisticRegressionCV(Cs=[0.01, 0.1], cv=3).fit((X - 1e3).astype("f4"), y))
    assert_array_equal(models[0].C_, models[1].C_)
    assert_allclose(models[0].coef_, models[1].coef_, atol=1e-3)


@pytest.mark.parametrize("intercept", [True, False])
def test_path_reuses_one_copy_and_every_fit_converges(
    intercept, quantized_copies, forced_quantization
):
    X, y = make_problem("standard", 70)
    X = X + 2
    Cs = [1e-3, 1e-2, 1e-1, 1.0]

    path = sl.regularization_path(X, y, Cs, l1_ratio=0, fit_intercept=intercept)

    assert len(quantized_copies) == 1
    assert intercept or not path.intercepts.any()
    for C, coef, intercepts in zip(Cs, path.coefs, path.intercepts, strict=True):
        model = SimpleNamespace(coef_=coef, intercept_=intercepts)
        assert reference.Objective(X, y, C, intercept=intercept).compute_gap(model) <= 1e-6


def test_gradient_remains_accurate_as_loss_decreases_by_many_decades():
    rng = np.random.default_rng(0)
    class_means = rng.standard_normal((3, 70))
    y = np.arange(300) % 3
    loss = make_quantized_loss(class_means[y] + rng.standard_normal((300, 70)), y)

    for scale in [*np.linspace(0, 0.8, 20), np.inf, 0.8]:
        W = np.ascontiguousarray(scale * np.r_[class_means.T, np.ones((1, 3))], np.float32)
        with np.errstate(all="ignore"):
            value, gradient = loss.compute_loss_and_gradient(W)
        if scale < np.inf:
            expected = compute_reference_gradient(loss, y, W)
            assert_allclose(gradient, expected, rtol=0, atol=5e-3 * abs(expected).max())
    assert value < 1e-6


def test_gradient_remains_accurate_after_long_step_on_nearly_equal_columns():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 1)) + 1e-3 * rng.standard_normal((300, 70))
    y = np.arange(300) % 3
    loss = make_quantized_loss(X, y)
    loss.compute_loss_and_gradient(np.zeros((71, 3), np.float32))
    step = 20 * rng.standard_normal((70, 3))
    W = np.r_[step - step.mean(axis=0), np.zeros((1, 3))].astype(np.float32)

    _, gradient = loss.compute_loss_and_gradient(W)

    assert_allclose(gradient, compute_reference_gradient(loss, y, W), atol=1e-2)


def test_no_copy_for_memory_map_float32_or_low_memory_limit(
    quantized_copies, forced_quantization, tmp_path, monkeypatch
):
    X, y = make_problem("standard")
    np.save(tmp_path / "X.npy", X)
    model = sl.LogisticRegression(1e-3)

    model.fit(np.load(tmp_path / "X.npy", mmap_mode="r")[1:], y[1:])
    model.fit(X.astype(np.float32), y)
    monkeypatch.setattr(quantization, "get_memory_limit", lambda: X.nbytes / 2)
    model.fit(X, y)

    assert not quantized_copies
