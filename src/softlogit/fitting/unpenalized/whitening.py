"""Whitening of X to rank(X) uncorrelated columns, for methods that invert the Hessian."""

import math
from functools import partial
from typing import Any

import numpy as np

from softlogit import limits
from softlogit.analysis.existence.row_space import (
    SIZE_LIMIT_MESSAGE,
    RowSpace,
    compute_row_space,
    count_initial_rows,
    get_max_rank,
    is_rank_expensive,
)
from softlogit.array_types import FloatArray, IndexArray
from softlogit.designs.dense import DenseDesign
from softlogit.designs.protocol import InMemoryDesign
from softlogit.designs.shard import LazyValue
from softlogit.fitting.preprocessing.class_mapping import drop_zero_weights
from softlogit.fitting.preprocessing.decorrelation import decorrelate_columns
from softlogit.fitting.preprocessing.scaling import CoordinateTransform
from softlogit.kernels.linalg.equilibration import compute_cholesky_whitening
from softlogit.kernels.linalg.lapack import compute_cholesky, compute_r_factor, invert_cholesky
from softlogit.kernels.linalg.vector_ops import center_rows
from softlogit.objective.hessian import compute_gram_matrix
from softlogit.objective.penalties import make_zero_penalty
from softlogit.objective.problem import Problem, compute_logits

# With a unit diagonal and pivots above this, a Gram matrix's factor is accurate to four digits.
MIN_CHOLESKY_PIVOT = 1e-12
# Below this condition number of X with unit-norm columns, no column is nearly aliased, and the
# Cholesky factor of X'SX whitens X to ten digits.
MAX_CHOLESKY_CONDITION = 1e3


class ObservedData:
    """The rows of positive weight. A zero-weight class is dropped only if y holds labels."""

    def __init__(self, original: Problem) -> None:
        if original.targets.labels is None:
            self.weighted_problem = original.drop_zero_weight_rows()
            self.active_classes: IndexArray = np.arange(original.targets.n_classes)
        else:
            self.weighted_problem, self.active_classes = drop_zero_weights(original)
        _check_limits_before_rank(self.weighted_problem)


class WhitenedProblem:
    """The base class of problems whose columns are transformed to condition the Hessian.

    `problem` has the design [X 1] @ `to_user`, the user's weights and one output per class.
    The rows of `to_user` are 0 for aliased features, and for an intercept that is not fitted.
    """

    space: RowSpace | None
    """The row space of X. It is None only if no column is aliased."""

    def __init__(
        self, weighted_problem: Problem, coordinates: CoordinateTransform, transform: FloatArray
    ) -> None:
        """Apply `transform`, which whitens the columns of `coordinates`, to `weighted_problem`."""
        self.coordinates = coordinates
        self.transform = transform
        targets = weighted_problem.targets
        if targets.offset is not None:
            targets = weighted_problem.with_all_classes().targets
        self.to_user = coordinates.to_user(transform)
        penalty = make_zero_penalty(transform.shape[1])
        design: Any = coordinates.problem.design
        if weighted_problem.in_memory:
            design = _multiply_design(transform, design)
        else:
            design = design.with_lazy_value(
                LazyValue(partial(_multiply_design, transform), design.lazy_value)
            )
        self.problem = type(weighted_problem)(design, targets, targets.n_classes, penalty, False)

    @property
    def X(self) -> FloatArray:
        """The whitened columns, if they are in memory."""
        X: FloatArray = self.problem.design.to_stored_matrix()
        return X

    def from_model(self, model: FloatArray) -> FloatArray:
        """Return the W with the logits of `model`, of shape (n_classes, n_features + 1)."""
        W = np.zeros(self.problem.shape)
        W[:-1] = self.from_solver(self.coordinates.to_solver(model.T))
        return center_rows(W)

    def from_solver(self, W: FloatArray) -> FloatArray:
        """Return the whitened coefficients for a `W` in `coordinates`."""
        raise NotImplementedError


def _multiply_design(transform: FloatArray, design: InMemoryDesign) -> DenseDesign:
    return DenseDesign(compute_logits(design, transform), design.n_threads)


class ScaledProblem(WhitenedProblem):
    """Columns scaled to a maximum magnitude of 1, which suffices for a well-conditioned Hessian."""

    def __init__(self, weighted_problem: Problem) -> None:
        coordinates = CoordinateTransform(weighted_problem)
        self.space = None
        max_abs = coordinates.problem.design.column_max_abs.tolist()
        self.column_max_abs = np.array([*max_abs, 1.0] if weighted_problem.intercept else max_abs)
        super().__init__(
            weighted_problem,
            coordinates,
            np.eye(weighted_problem.shape[0], len(self.column_max_abs)) / self.column_max_abs,
        )

    def from_solver(self, W: FloatArray) -> FloatArray:
        return np.asarray(W[: len(self.column_max_abs)] * self.column_max_abs[:, None])


class WhitenedForLikelihood(WhitenedProblem):
    """Whitening with rows scaled to unit norm, since outliers have no curvature at the optimum."""

    space: RowSpace

    def __init__(
        self, weighted_problem: Problem, coordinates: CoordinateTransform, space: RowSpace | None
    ) -> None:
        space = _validate_row_space(weighted_problem, space)
        self.space = space
        transform = space.unscale_coefficients(space.eliminate_aliased_columns(space.transform))
        super().__init__(weighted_problem, coordinates, transform)

    def from_solver(self, W: FloatArray) -> FloatArray:
        return self.space.whiten_coefficients(W)


class WhitenedForFirth(WhitenedProblem):
    """Whitening with unscaled rows, since Jeffreys' term preserves the curvature of outliers."""

    log_gram: float
    """log det X'SX of `problem`."""
    log_volume: float
    """log |det `to_user`| on the independent columns. Centering and decorrelation preserve it."""

    def __init__(self, weighted_problem: Problem) -> None:
        coordinates = CoordinateTransform(weighted_problem)
        n_terms = weighted_problem.design.n_features + weighted_problem.intercept
        whitening = None
        self.space = None
        if n_terms <= weighted_problem.design.n_rows and is_within_limits(
            weighted_problem, n_terms
        ):
            whitening = compute_cholesky_whitening(
                compute_gram_matrix(coordinates.problem), n_terms
            )
        if whitening is not None and whitening[2] < MAX_CHOLESKY_CONDITION:
            transform, self.gram_factor, _ = whitening
            scales = coordinates.scale
            factor_diagonal = self.gram_factor.diagonal()
        else:
            coordinates = decorrelate_columns(weighted_problem, coordinates)
            self.space = _validate_row_space(
                weighted_problem, compute_row_space(coordinates.problem)
            )
            columns = self.space.independent_columns
            r_factor = _factorize_gram(coordinates.problem, columns)
            transform, self.gram_factor = np.zeros((2, weighted_problem.shape[0], len(columns)))
            transform[columns] = invert_cholesky(r_factor.T, False).T
            self.gram_factor[columns] = r_factor.T
            scales = coordinates.scale[columns[weighted_problem.intercept :]]
            factor_diagonal = abs(r_factor.diagonal())
        super().__init__(weighted_problem, coordinates, transform)
        self.log_volume = sum(map(math.log, scales.tolist())) - sum(
            map(math.log, factor_diagonal.tolist())
        )
        if self.space is None:
            self.log_gram = n_terms * math.log(coordinates.objective_scale)
        else:
            self.log_gram = float(np.linalg.slogdet(compute_gram_matrix(self.problem)[:-1, :-1])[1])

    def from_solver(self, W: FloatArray) -> FloatArray:
        W_whitened: FloatArray = self.gram_factor.T @ W
        return W_whitened


def _count_copied_rows(problem: Problem) -> int:
    """Return the row count of the largest whitened array: all of X, or one chunk of a Dask X."""
    design: Any = problem.design
    return int(design.n_rows if problem.in_memory else design.max_shard_rows)


def is_within_limits(problem: Problem, rank: int) -> bool:
    """Return whether the Hessian and the whitened copy of X at `rank` fit the size limits."""
    n_unknowns = rank * (problem.targets.n_classes - 1)
    n_entries = rank * _count_copied_rows(problem)
    return n_unknowns <= limits.MAX_FACTORIZATION_ORDER and n_entries <= limits.MAX_WHITENED_ENTRIES


def check_size_limits(problem: Problem, rank: int) -> None:
    if not is_within_limits(problem, rank):
        raise ValueError(
            f"X is too large to whiten. The limits are {limits.MAX_FACTORIZATION_ORDER:,} for the "
            f"Hessian order, rank * (n_classes - 1), and {limits.MAX_WHITENED_ENTRIES:,} for the "
            f"dense entry count, rank * n_rows; got {rank * (problem.targets.n_classes - 1):,} "
            f"and {_count_copied_rows(problem) * rank:,}. Use fewer features"
            f"{'' if problem.in_memory else ' or smaller chunks'}."
        )


def _check_limits_before_rank(problem: Problem) -> None:
    """Apply the size limits to an upper bound on the rank, if the rank is expensive to find."""
    if is_rank_expensive(problem, count_initial_rows(problem)):
        check_size_limits(problem, get_max_rank(problem))


def _validate_row_space(problem: Problem, space: RowSpace | None) -> RowSpace:
    """Return `space`. Raise ValueError if it is None, has rank 0 or exceeds the size limits."""
    if space is None:
        raise ValueError(
            f"{SIZE_LIMIT_MESSAGE} for computing its rank; got {problem.design.n_rows:,} rows and "
            f"{problem.design.n_features:,} columns."
        )
    if not space.rank:
        raise ValueError("X must have a nonzero entry if there is no intercept; got all zeros.")
    check_size_limits(problem, space.rank)
    return space


def _factorize_gram(problem: Problem, columns: IndexArray) -> FloatArray:
    """Return R with R'R = X'SX on `columns` of [X 1], by QR if X'SX is ill conditioned."""
    gram = compute_gram_matrix(problem)[np.ix_(columns, columns)]
    if (cholesky_factor := compute_cholesky(gram, MIN_CHOLESKY_PIVOT)) is not None:
        return cholesky_factor.T
    X = problem.sample_dense_rows(None, problem.design.n_rows)[:, columns]
    X *= np.sqrt(problem.targets.get_row_weights(len(X)))[:, None]
    return compute_r_factor(X)
