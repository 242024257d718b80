"""Run the benchmarks and print their tables: python bench/run.py [section ...]

Real data is read from the directory in SOFTLOGIT_DATA. If that is unset, the data is generated.
"""

import argparse
import os
import sys

# These would restrict the peers' BLAS to an older instruction set.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import accuracy
import bounds
import categorical_columns
import coverage_rates
import dask_calls
import descent
import error_rates
import existence
import fits
import inference
import kernels
import large_inputs
import lasso
import memory
import memory_limit
import multilabel
import out_of_core
import paths
import pixels
import public_calls
import responsiveness
import scaling
import selection
import shapes
import small
import two_classes
import weak_ridge
from cases import FIT_CASES, generate_dataset, get_data_directory, load_dataset
from peers import PEERS

import softlogit as sl

FALLBACK_SHAPE_BY_DATASET = {"fashion_mnist": "two classes", "news20": "sparse"}


def generate_case(name):
    """Return (label, X, y, C) for the entry `name` of `shapes.SHAPES`."""
    N, D, K, density, C = shapes.SHAPES[name]
    return f"{name}, {N} x {D}, K = {K}", *generate_dataset(N, D, K, density), C


def load_case(name):
    """Return (label, X, y, C) for the data set `name`, or for a generated substitute."""
    if get_data_directory() is None:
        return generate_case(FALLBACK_SHAPE_BY_DATASET.get(name, "medium"))
    preparation, C = FIT_CASES[name]
    return name, *load_dataset(name, preparation), C


def main():
    max_threads = sl.build_info()["n_threads"]
    all_thread_counts = sorted(
        {max_threads, *(2**exponent for exponent in range(max_threads.bit_length()))}
    )
    thread_counts = sorted({1, max_threads})

    sections = {
        "kernels": lambda: kernels.print_gradient_table(thread_counts),
        "hessian": lambda: kernels.print_hessian_table(
            map(load_case, ["letter", "covtype93k"]), thread_counts
        ),
        "threads": lambda: kernels.print_thread_table(
            *map(load_case, ["fashion_mnist", "news20", "covtype93k"]), all_thread_counts
        ),
        "scaling": lambda: scaling.print_table(all_thread_counts),
        "memory": lambda: memory.print_table([load_case("fashion_mnist")]),
        "memory-limit": memory_limit.print_table,
        "large-inputs": large_inputs.print_tables,
        "existence": existence.print_tables,
        "descent": descent.print_tables,
        "paths": lambda: paths.print_path_tables(arguments.adelie_python, arguments.rscript),
        "bounds": lambda: bounds.print_table(arguments.glum_python, arguments.rscript),
        "bounds-agreement": lambda: bounds.print_agreement_table(
            arguments.glum_python, arguments.rscript
        ),
        "lasso": lambda: paths.print_single_fit_table(thread_counts),
        "cv": lambda: paths.print_cv_table(thread_counts),
        "inference": lambda: inference.print_table(thread_counts),
        "factors": categorical_columns.print_table,
        "effects": inference.print_effects_table,
        "diagnostics": inference.print_diagnostics_table,
        "coverage": coverage_rates.print_tables,
        "error-rates": error_rates.print_tables,
        "dask": dask_calls.print_calls_table,
        "spilling": dask_calls.print_beyond_memory_table,
        "memmap": out_of_core.print_memmap_table,
        "multilabel": lambda: multilabel.print_tables(thread_counts, arguments.data),
        "selection": lambda: selection.print_tables(thread_counts),
        "calls": lambda: public_calls.print_table(thread_counts, arguments.calls),
        "small": lambda: small.print_tables(thread_counts),
        "growth": lambda: public_calls.print_growth_table(arguments.calls),
        "surroundings": responsiveness.print_tables,
        "shapes": lambda: shapes.print_table(arguments.shapes, python_by_peer, thread_counts),
    }
    if get_data_directory() is not None:
        sections["fits"] = lambda: fits.print_table(
            map(load_case, arguments.data or FIT_CASES), python_by_peer, thread_counts
        )
        sections["weak-ridge"] = lambda: weak_ridge.print_table(arguments.data, thread_counts)
        sections["weak-lasso"] = lasso.print_ridge_table
        sections["multicore"] = lambda: lasso.print_liblinear_table(thread_counts)
        sections["two-classes"] = lambda: two_classes.print_table(thread_counts)
        sections["pixels"] = pixels.print_table
        sections["accuracy"] = lambda: accuracy.print_table(arguments.data)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; all by default")
    parser.add_argument("--data", nargs="+", help="the data sets for fits, weak-ridge or accuracy")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--shapes", nargs="+", choices=shapes.SHAPES, default=shapes.SHAPES)
    parser.add_argument(
        "--calls", nargs="+", choices=public_calls.CALL_NAMES, default=public_calls.CALL_NAMES
    )
    parser.add_argument("--adelie-python", help="a Python that has adelie, which needs NumPy 1")
    parser.add_argument("--glum-python", help="a Python that has glum, for bounds")
    parser.add_argument("--intelex-python", help="a Python that has scikit-learn-intelex")
    parser.add_argument("--rscript", help="an Rscript that has glmnet")
    arguments = parser.parse_args()
    if unknown_names := sorted(set(arguments.sections) - set(sections)):
        parser.error(
            f"sections must be among {list(sections)}; got {unknown_names}. "
            "Set SOFTLOGIT_DATA to enable the sections that load data sets."
        )
    python_by_peer = {
        name: python_path
        for name in arguments.peers
        if (python_path := arguments.intelex_python if "intelex" in name else sys.executable)
    }
    print(sl.build_info(), "Peers of the ridge:", ", ".join(python_by_peer))
    for name in arguments.sections or sections:
        sections[name]()


if __name__ == "__main__":
    main()
