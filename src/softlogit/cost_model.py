"""Estimates of the cost of each part of a fit, in approximate CPU cycles at float32.

Methods are chosen from these estimates and never from measured times, so that a fit is
reproducible. The coefficients were fitted to the timings of `bench/run.py kernels hessian` on
AVX-512. A method that does not apply to a problem, or exceeds its memory limit, has infinite cost.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from softlogit import limits
from softlogit.array_types import FloatArray
from softlogit.kernels.hessian.gram import MAX_SHARED_PRODUCT_ORDER, MIN_SHARED_PRODUCT_MATRICES
from softlogit.kernels.runtime.parallel import HAS_INT16_KERNELS

type Layout = Literal["dense", "sparse", "sharded"]

# The interpreter overhead of one iteration, and of building one preconditioner.
ITERATION_OVERHEAD_CYCLES = 2e5
BUILD_OVERHEAD_CYCLES = 1e6
# The time that each Dask worker is idle during one network round trip (about 10 ms).
ROUND_TRIP_CYCLES = 3e7
# The maximum n_rows * n_unknowns of a small problem, whose fit is cheap enough to run in float64
# and to be refined beyond the tolerance.
MAX_SMALL_PROBLEM_SIZE = 2**20
# The minimum number of sampled rows per unknown of a Hessian.
MIN_OVERSAMPLING = 4.0
# The rank of the diagonal-plus-low-rank preconditioner, and the size of its row sample.
N_SHARED_FACTORS = 32
SHARED_FACTOR_SAMPLE_ROWS = 512
# The number of rank-one terms of the Hessian in the sparse low-rank preconditioner.
MAX_PRECONDITIONER_RANK = 1000
# The number of random probe vectors for each block of the class-cluster preconditioner.
N_PROBES = 8
# The ratio of a row's inclusion probability to its leverage, in the sample for one block of the
# class-cluster preconditioner, and in the sample that approximates Hessian-vector products.
CLUSTER_OVERSAMPLING = 8.0
PRODUCT_OVERSAMPLING = 20.0


class DesignSize(NamedTuple):
    """The properties of X on which the cost estimates depend."""

    layout: Layout
    n_rows: int
    n_features: int
    n_entries: float
    """The number of stored entries."""
    pass_base_cycles: float
    """The cost of the two matrix products of a pass that is independent of `n_outputs`."""
    pass_cycles_per_class: float
    """The additional cost of those products for each column of W."""
    gram_row_cycles: float
    """The mean cost of adding one row to one Gram matrix."""

    def stack_rows(self, other: DesignSize) -> DesignSize:
        """Return the size of this shard and the shard `other`, concatenated by rows."""
        n_rows = self.n_rows + other.n_rows
        gram_cycles = self.n_rows * self.gram_row_cycles + other.n_rows * other.gram_row_cycles
        return self._replace(
            n_rows=n_rows,
            n_entries=self.n_entries + other.n_entries,
            pass_base_cycles=self.pass_base_cycles + other.pass_base_cycles,
            pass_cycles_per_class=self.pass_cycles_per_class + other.pass_cycles_per_class,
            gram_row_cycles=gram_cycles / n_rows,
        )


def compute_dense_size(n_rows: int, n_features: int) -> DesignSize:
    n_entries = n_rows * n_features
    n_padded = n_rows * (n_features + 4)
    gram_row_cycles = (n_features + 4) * (n_features + 20) / 50
    return DesignSize(
        "dense", n_rows, n_features, n_entries, n_padded / 2, n_padded / 14, gram_row_cycles
    )


def compute_sparse_size(nnz_per_row: FloatArray, n_features: int) -> DesignSize:
    n_rows = len(nnz_per_row)
    n_entries = float(nnz_per_row.sum())
    gram_row_cycles = float(np.mean((nnz_per_row + 2) ** 2))
    n_accesses = n_entries + 2 * n_rows + 2 * n_features
    return DesignSize(
        "sparse", n_rows, n_features, n_entries, 4 * n_accesses, n_accesses / 3, gram_row_cycles
    )


def estimate_cholesky_cycles(order: float, is_float64: bool = False) -> float:
    return order**3 / (45 if is_float64 else 90) + 8 * order**2


def should_use_int16(n_features: int, n_outputs: int) -> bool:
    """Return whether passes over a quantized X should use integer arithmetic.

    The int16 pass stores 8 bytes per row and output, which must not exceed the size of the
    quantized copy of X.
    """
    return HAS_INT16_KERNELS and n_features >= max(64, 4 * n_outputs)


def compute_break_even_iterations(
    n_features: int, n_outputs: int, is_column_major: bool, has_copy: bool
) -> float:
    """Return the iteration count that amortizes an int16 copy of X and its accuracy checks.

    `has_copy` is True if the copy already exists. The result is infinite unless the copy reduces
    the cost of a pass by more than 20%.
    """
    # The unit of cost is the arithmetic of one pass for one output.
    exact_pass_cost = n_outputs + (14 if is_column_major else 7)
    if should_use_int16(n_features, n_outputs):
        quantized_pass_cost = 0.65 * n_outputs + 1
    else:
        quantized_pass_cost = n_outputs + 1.5
    if quantized_pass_cost >= 0.8 * exact_pass_cost:
        return math.inf
    copy_cost = 0 if has_copy else 30
    setup_cost = exact_pass_cost + 2 * quantized_pass_cost + copy_cost
    return setup_cost / (exact_pass_cost - quantized_pass_cost)


class PreconditionerCost(NamedTuple):
    """The cost of building a preconditioner, and of applying it once."""

    build_cycles: float
    solve_cycles: float = 0.0
    oversampling: float | None = None
    """The number of rows to sample per unknown, or None to use all rows."""


INFINITE_COST = PreconditionerCost(math.inf)


class CostModel:
    """Cost estimates for one problem, whose W has shape (`n_terms`, `n_outputs`)."""

    def __init__(self, design_size: DesignSize, n_classes: int, n_outputs: int) -> None:
        self.design_size = design_size
        self.n_classes = n_classes
        self.n_outputs = n_outputs
        self.n_terms = design_size.n_features + 1
        self.n_unknowns = self.n_terms * n_outputs
        self.is_small = design_size.n_rows * self.n_unknowns <= MAX_SMALL_PROBLEM_SIZE
        self.max_matrix_entries = limits.get_max_matrix_entries()
        n_row_values = design_size.n_rows * (n_classes + 2)
        self.pass_cycles = (
            design_size.pass_base_cycles
            + n_outputs * design_size.pass_cycles_per_class
            + 2 * n_row_values
        )
        self.iteration_cycles = self.pass_cycles + 10 * self.n_unknowns + ITERATION_OVERHEAD_CYCLES
        self.sampling_cycles = 3 * self.pass_cycles + 4 * n_row_values + BUILD_OVERHEAD_CYCLES

    def choose_lbfgs_history_size(self) -> int:
        """Return the number of correction pairs for L-BFGS, from 4 to 12.

        With many unknowns and cheap passes, as on sparse text, the two-loop recursion over a long
        history would dominate the cost of an iteration.
        """
        return int(min(max(self.iteration_cycles / (6 * self.n_unknowns), 4), 12))

    def _estimate_gram_row_cycles(self, n_terms: float) -> float:
        """Return the cost of adding one row to a Gram matrix of order `n_terms`."""
        return self.design_size.gram_row_cycles * (n_terms / self.n_terms) ** 2

    def estimate_diagonal_cost(self) -> PreconditionerCost:
        return PreconditionerCost(2 * self.iteration_cycles)

    def estimate_shared_factors_cost(self) -> PreconditionerCost:
        """Return the cost of the diagonal-plus-low-rank preconditioner, which needs a dense X."""
        n_sample_entries = min(SHARED_FACTOR_SAMPLE_ROWS, self.design_size.n_rows) * self.n_terms
        if self.design_size.layout != "dense" or 4 * n_sample_entries > self.max_matrix_entries:
            return INFINITE_COST
        build_cycles = 3 * self.iteration_cycles + 15 * n_sample_entries + BUILD_OVERHEAD_CYCLES
        cycles_per_term = 8 * self.n_outputs + N_SHARED_FACTORS * (0.5 + self.n_outputs / 8)
        return PreconditionerCost(build_cycles, 2e4 + self.n_terms * cycles_per_term)

    def estimate_class_blocks_cost(self) -> PreconditionerCost:
        """Return the cost of the block Jacobi preconditioner, which has one block per output."""
        if self.n_outputs * self.n_terms**2 > self.max_matrix_entries:
            return INFINITE_COST
        gram_cycles, oversampling = self._choose_gram_sampling(self.n_outputs, self.n_terms)
        cholesky_cycles = self.n_outputs * estimate_cholesky_cycles(self.n_terms)
        build_cycles = gram_cycles + cholesky_cycles + BUILD_OVERHEAD_CYCLES / 2
        return PreconditionerCost(build_cycles, 0.4 * self.n_unknowns * self.n_terms, oversampling)

    def estimate_full_hessian_cost(self) -> PreconditionerCost:
        n_pairs = math.comb(self.n_classes, 2)
        gram_cycles, oversampling = self._choose_gram_sampling(n_pairs, self.n_unknowns)
        build_cycles = gram_cycles + self._estimate_factorization_cycles(self.n_terms)
        return PreconditionerCost(build_cycles, 0.4 * self.n_unknowns**2, oversampling)

    def estimate_exact_hessian_cycles(self, n_features: int | None = None) -> float:
        """Return the cost of computing the Hessian from all rows and factorizing it.

        The Hessian covers the intercept and `n_features` features, by default all of them.
        """
        n_terms = self.n_terms if n_features is None else n_features + 1
        row_cycles = self._estimate_stack_row_cycles(math.comb(self.n_classes, 2), n_terms)
        gram_cycles = self.design_size.n_rows * row_cycles
        return self.pass_cycles + gram_cycles + self._estimate_factorization_cycles(n_terms)

    def estimate_float64_hessian_cost(self) -> PreconditionerCost:
        """Return the cost of the exact Hessian in float64, which is twice that in float32.

        `solve_cycles` includes the extra cost of running each pass in float64.
        """
        return PreconditionerCost(
            2 * self.estimate_exact_hessian_cycles(),
            self.iteration_cycles + 0.8 * self.n_unknowns**2,
        )

    def estimate_cluster_blocks_cost(self) -> PreconditionerCost:
        """Return the cost of the preconditioner that has one block per cluster of classes."""
        size = self.design_size
        n_blocks = max(1, 2 * self.n_classes - 3)
        if n_blocks * self.n_terms**2 > self.max_matrix_entries:
            return INFINITE_COST
        # A row has a significant weight in only about four clusters.
        n_sampled_rows = min(
            n_blocks * CLUSTER_OVERSAMPLING * self.n_terms, min(n_blocks, 4) * size.n_rows
        )
        gram_cycles = n_sampled_rows * size.gram_row_cycles
        probe_cycles = N_PROBES * n_blocks * (size.pass_cycles_per_class / 2 + 2 * size.n_rows)
        block_cycles = estimate_cholesky_cycles(self.n_terms) + BUILD_OVERHEAD_CYCLES / 5
        build_cycles = gram_cycles + probe_cycles + n_blocks * block_cycles + self.sampling_cycles
        return PreconditionerCost(build_cycles, 0.4 * n_blocks * self.n_terms**2)

    def estimate_low_rank_cost(self) -> PreconditionerCost:
        """Return the cost of the low-rank preconditioner for a sparse X."""
        size = self.design_size
        if size.layout != "sparse":
            return INFINITE_COST
        rank = min(MAX_PRECONDITIONER_RANK, size.n_rows * (self.n_classes - 1))
        product_cycles = rank**2 * (50 + math.sqrt(size.gram_row_cycles) / self.n_outputs)
        return PreconditionerCost(
            8 * self.iteration_cycles + product_cycles, self.iteration_cycles / 4 + rank**2
        )

    def estimate_dual_step_cycles(self) -> float:
        """Return the cost of one primal-dual Newton step, excluding its linear solve."""
        n_dual_entries = self.design_size.n_rows * self.n_classes
        if self.design_size.layout == "sharded" or n_dual_entries > limits.get_max_dual_entries():
            return math.inf
        return 6 * self.iteration_cycles + 150 * n_dual_entries + 2 * BUILD_OVERHEAD_CYCLES

    def estimate_row_basis_cycles(self) -> float:
        """Return the cost of factorizing X X', or infinity unless X is dense and wide."""
        n_rows, n_features = self.design_size.n_rows, self.design_size.n_features
        if (
            self.design_size.layout != "dense"
            or n_features < 2 * n_rows + 50
            or n_rows**2 > self.max_matrix_entries
        ):
            return math.inf
        return n_rows**2 * (n_features + 2 * n_rows) / 25 + BUILD_OVERHEAD_CYCLES

    def should_refit_with_newton(self) -> bool:
        """Return whether the exact Hessian is cheap enough for a best-subset search's refits."""
        max_cycles = 6 * self.iteration_cycles + BUILD_OVERHEAD_CYCLES
        return self.estimate_exact_hessian_cycles() <= max_cycles

    def should_drop_empty_columns(self, n_empty: int) -> bool:
        """Return whether dropping `n_empty` all-zero columns saves more than copying X costs."""
        is_saving_large = n_empty * (2 + self.n_outputs) > self.design_size.n_entries / 2
        return is_saving_large and n_empty > self.design_size.n_features / 4

    def _estimate_stack_row_cycles(self, n_matrices: float, n_terms: float) -> float:
        """Return the cost of adding one row to `n_matrices` Gram matrices of order `n_terms`.

        For many small matrices of a dense X, the kernel computes the products x_i x_j only once.
        """
        separate_cycles = n_matrices * self._estimate_gram_row_cycles(n_terms)
        if (
            self.design_size.layout != "dense"
            or n_matrices < MIN_SHARED_PRODUCT_MATRICES
            or n_terms > MAX_SHARED_PRODUCT_ORDER
        ):
            return separate_cycles
        return min(separate_cycles, n_matrices * (n_terms * (n_terms + 1) / 40 + 1))

    def _choose_gram_sampling(self, n_matrices: float, order: float) -> tuple[float, float | None]:
        """Return the cost of `n_matrices` Gram matrices, and the oversampling (None for all rows).

        `order` is the order of the matrix that is factorized, and so its minimum sample size.
        """
        row_cycles = self._estimate_stack_row_cycles(n_matrices, self.n_terms)
        exact_cycles = self.pass_cycles + self.design_size.n_rows * row_cycles
        oversampling = max(MIN_OVERSAMPLING, 2 * self.pass_cycles / (order * row_cycles))
        sampled_cycles = self.sampling_cycles + oversampling * order * row_cycles
        if exact_cycles < 1.5 * sampled_cycles:
            return exact_cycles, None
        return sampled_cycles, oversampling

    def _estimate_factorization_cycles(self, n_terms: int) -> float:
        """Return the cost of assembling and factorizing the Hessian of `n_terms` terms."""
        order = (self.n_classes - 1) * n_terms
        if order**2 > self.max_matrix_entries:
            return math.inf
        return estimate_cholesky_cycles(order) + BUILD_OVERHEAD_CYCLES + 5e4 * self.n_classes
