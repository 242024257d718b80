"""Tests of the trace that records the phases of a fit."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import reference

import softlogit as sl
from softlogit.kernels.runtime.tracing import capture_trace


def fit_model(row_count=6000, **parameters):
    X, y = reference.make_dataset(row_count, 30, 8)
    return sl.LogisticRegression(n_threads=1, **parameters).fit(X, y)


def test_trace_lists_phases_in_order():
    with capture_trace() as trace:
        fit_model()
        fit_model(solver="newton")

    assert trace.list_names("solver") == ["L-BFGS", "Newton"]
    assert trace.list_names("number format") == ["float32", "float64"]


def test_trace_includes_other_threads_and_ends_with_its_context():
    with capture_trace() as trace, ThreadPoolExecutor(1) as worker:
        worker.submit(fit_model, 200, l1_ratio=1).result()
    fit_model(200, solver="newton")

    assert trace.list_names("solver") == ["working set"]


def test_tracing_leaves_pickle_unchanged():
    with capture_trace():
        traced_model = fit_model()

    assert pickle.dumps(traced_model) == pickle.dumps(fit_model())
