"""Importing softlogit and fitting leave the state of the process unchanged."""

import numpy as np
import pytest
import reference
from subprocess_runner import run_program
from threadpoolctl import threadpool_info, threadpool_limits

import softlogit as sl


def test_failed_fit_restores_thread_pools_and_error_state():
    def raise_error(_):
        raise RuntimeError

    with threadpool_limits(3), np.errstate(all="raise"):
        original_pools = threadpool_info()
        with pytest.raises(RuntimeError):
            sl.gradient_descent(*reference.make_dataset(), callback=raise_error)
        assert threadpool_info() == original_pools
        assert set(np.geterr().values()) == {"raise"}


def test_importing_and_fitting_change_no_global_state():
    program = """
        import gc, logging, os, random, signal, sys, threading, warnings
        import numpy as np, scipy.optimize, sklearn.feature_selection, sklearn.model_selection
        import tqdm.auto
        from threadpoolctl import threadpool_info

        loaded_libraries = {pool["filepath"] for pool in threadpool_info()}

        def get_state():
            return [
                dict(os.environ), list(warnings.filters), list(sys.path), list(sys.meta_path),
                np.geterr(), np.get_printoptions(), np.random.get_state()[1].tolist(),
                random.getstate(), sklearn.get_config(), gc.isenabled(), sys.getrecursionlimit(),
                list(logging.root.handlers), list(map(signal.getsignal, signal.valid_signals())),
                threading.enumerate(), (np.float64(1e-300) * 1e-20).hex(), os.getcwd(),
                sorted(
                    str(pool) for pool in threadpool_info() if pool["filepath"] in loaded_libraries
                ),
            ]

        original_state = get_state()
        import softlogit
        print(get_state() == original_state, {"matplotlib", "dask"}.isdisjoint(sys.modules))
        softlogit.LogisticRegression().fit(np.arange(1e5).reshape(-1, 10), np.arange(10**4) % 3)
        print(get_state() == original_state)
    """
    assert run_program(program) == ["True"] * 3


def test_help_works_without_optional_dependencies():
    program = """
        import pydoc, sys
        sys.modules.update(dask=None, formulaic=None, matplotlib=None, pandas=None)
        import softlogit
        for module, name in [(softlogit, "multinom"), (softlogit.plot, "cv_curve")]:
            print(name in pydoc.render_doc(module, renderer=pydoc.plaintext))
    """
    assert run_program(program) == ["True", "True"]
