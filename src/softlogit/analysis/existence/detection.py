"""Detection of separation, which determines whether the loss has a minimum, from a row sample.

A direction that separates all rows also separates or ties the rows of any sample. Therefore the
loss has a minimum if a sample of full rank has one. Otherwise, the separating direction of the
sample is checked on all rows, and the rows that violate it are added to the sample. A cell is a
(row, class) pair.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from softlogit import limits
from softlogit.analysis.existence.row_space import (
    SIZE_LIMIT_MESSAGE,
    RowSpace,
    compute_row_space,
    count_initial_rows,
    extend_row_sample,
    extend_to_spanning_sample,
    get_max_rank,
    is_rank_expensive,
)
from softlogit.analysis.existence.separation import (
    STRICT_MARGIN_MULTIPLIER,
    SampleSeparation,
    SeparationSearch,
    compute_logit_margins,
    draw_from_subspace,
)
from softlogit.array_types import FloatArray, IndexArray, Mask
from softlogit.designs.targets import Targets
from softlogit.kernels.data.dense_scan import select_evenly_spaced_rows
from softlogit.kernels.linalg.vector_ops import center_rows
from softlogit.objective.moments import compute_row_sums_of_squares
from softlogit.objective.problem import Problem

type SeparationKind = Literal["none", "quasi-complete", "complete", "undecided"]

ROWS_PER_UNKNOWN = 20
MAX_SAMPLING_ROUNDS = 20
MIN_SAMPLE_ROWS = 500
POSITIVE_TARGETS_EVIDENCE = "every target is positive"
NEWTON_CERTIFICATE_EVIDENCE = "a Newton step certifies a minimum"
ROUNDOFF_EVIDENCE = "the classes are within rounding of separated"
DIRECTION_EVIDENCE = "a separating direction, checked on every row"


@dataclass(frozen=True)
class SeparationResult:
    """The result of `detect_separation`, with any separated cells and their direction."""

    kind: SeparationKind
    evidence: str
    space: RowSpace | None = None
    cells: Mask | None = None
    direction: FloatArray | None = None
    """The separating direction, with shape (D + 1, K) and rows that sum to zero."""
    search: SeparationSearch | None = None
    null_basis: FloatArray | None = None
    is_full_rank: bool = False
    """True if X is certified to have full rank, although `space` was not computed."""

    @property
    def is_too_large(self) -> bool:
        return self.kind == "undecided" and self.evidence != ROUNDOFF_EVIDENCE

    def remove_null_component(self, W: FloatArray) -> FloatArray:
        """Return `W` without the component that affects only the separated cells."""
        if self.space is None or self.search is None or self.null_basis is None:
            return W
        z = self.search.to_flat_vector(self.space.whiten_coefficients(W))
        null_component = self.search.to_coefficient_matrix(
            self.null_basis @ (self.null_basis.T @ z)
        )
        return W - self.space.unscale_coefficients(self.space.transform @ null_component)

    def project_onto_null_space(self, V: FloatArray) -> FloatArray:
        """Return the projection of the coefficients `V` onto the span of `null_basis`.

        The projection has a logit margin of 0 in every cell that is not separated. `V` is returned
        unchanged if `null_basis` was not computed.
        """
        if self.space is None or self.search is None or self.null_basis is None:
            return V
        z = self.search.to_flat_vector(self.space.whiten_coefficients(V))
        range_component = self.search.to_coefficient_matrix(
            z - self.null_basis @ (self.null_basis.T @ z)
        )
        return V - self.space.unscale_coefficients(self.space.transform @ range_component)


class ShardedSeparationError(ValueError):
    """Raised if the classes of an unpenalized fit to Dask data are separated by `direction`."""

    direction: FloatArray


def are_all_targets_positive(targets: Targets) -> bool:
    T = targets.probabilities
    return bool(targets.smoothing or (T is not None and T.all()))


def detect_separation(problem: Problem, ignore_work_limit: bool = False) -> SeparationResult:
    """Return whether the unpenalized loss of `problem` has a minimum, with the evidence.

    All row weights must be positive. `ignore_work_limit` is passed to `compute_row_space`.
    """
    targets = problem.targets
    if not problem.in_memory:
        return _detect_sharded_separation(problem)
    if are_all_targets_positive(targets):
        if _is_too_large_for_rank(problem, count_initial_rows(problem)):
            return SeparationResult("none", POSITIVE_TARGETS_EVIDENCE)
        return SeparationResult(
            "none", POSITIVE_TARGETS_EVIDENCE, compute_row_space(problem, None, ignore_work_limit)
        )
    rows = _select_initial_rows(problem)
    if _is_too_large_for_rank(problem, len(rows)):
        n_unknowns = get_max_rank(problem) * (targets.n_classes - 1)
        return SeparationResult("undecided", f"up to {_format_limit_evidence(n_unknowns)}")
    while space := compute_row_space(problem, rows, ignore_work_limit):
        rows = space.rows
        if not space.rank:
            return SeparationResult("none", "X is zero", space)
        search = SeparationSearch(
            space.whitened,
            targets.take_rows(rows).compute_support_mask(),
            space.tie_tolerance,
            problem.n_threads,
        )
        sample_result = search.run()
        if sample_result and sample_result.direction is None:
            return SeparationResult("none", NEWTON_CERTIFICATE_EVIDENCE, space)
        if sample_result:
            result, ambiguous_rows = _check_all_rows(problem, space, search, sample_result)
            if not ambiguous_rows.size:
                return result
        elif search.n_unknowns > limits.MAX_FACTORIZATION_ORDER:
            return SeparationResult("undecided", _format_limit_evidence(search.n_unknowns), space)
        else:
            ambiguous_rows = np.delete(np.arange(problem.design.n_rows), rows)
            if not ambiguous_rows.size:
                return SeparationResult("undecided", ROUNDOFF_EVIDENCE, space)
        rows = extend_row_sample(rows, ambiguous_rows)
    return SeparationResult("undecided", SIZE_LIMIT_MESSAGE)


def _is_too_large_for_rank(problem: Problem, n_rows: int) -> bool:
    """Return whether to skip the rank computation for a sample with `n_rows` >= n_columns.

    It is skipped if the factorization exceeds `limits.MAX_RANK_FLOPS` and the maximum number of
    unknowns, max_rank * (n_classes - 1), exceeds `limits.MAX_FACTORIZATION_ORDER`. For `n_rows` <
    n_columns, `compute_row_space` enforces `limits.MAX_RANK_FLOPS`.
    """
    return (
        n_rows >= problem.shape[0]
        and is_rank_expensive(problem, n_rows)
        and get_max_rank(problem) * (problem.targets.n_classes - 1) > limits.MAX_FACTORIZATION_ORDER
    )


def _format_limit_evidence(n_unknowns: int) -> str:
    return f"{n_unknowns:,} unknowns are past the limit of {limits.MAX_FACTORIZATION_ORDER:,}"


def _detect_sharded_separation(problem: Problem) -> SeparationResult:
    """Run `detect_separation` on a row sample that is gathered from a sharded `problem`.

    Separation raises ValueError, because the mask of separated cells is not distributed.
    """
    sample_size = min(
        max(MIN_SAMPLE_ROWS, ROWS_PER_UNKNOWN * math.prod(problem.shape)),
        limits.MAX_SUBSAMPLE_COPY_ENTRIES // problem.shape[0],
    )
    row_data = problem.sample_rows(None, sample_size)
    for _ in range(MAX_SAMPLING_ROUNDS):
        row_data, space = extend_to_spanning_sample(problem, row_data)
        result = detect_separation(problem.with_row_data(row_data))
        if result.direction is None or space is None:
            return result
        violating_rows = problem.sample_rows(
            partial(_find_violating_rows, result.direction, space), sample_size
        )
        row_data = violating_rows + row_data
        if not violating_rows:
            error = ShardedSeparationError(
                "The estimate does not exist: the classes of y are separated, and a separated fit "
                f"does not support Dask data; got {result.kind} separation in a row sample. Use a "
                "finite C and no penalty_factor of 0, or set label_smoothing above 0."
            )
            error.direction = result.direction
            raise error
    return SeparationResult(
        "undecided", f"{MAX_SAMPLING_ROUNDS} samples of the shards were inconclusive"
    )


def _find_violating_rows(V: FloatArray, space: RowSpace, block: Problem) -> Mask:
    """Return a mask of the rows of `block` that the direction `V` misclassifies.

    In such a row, the logit of a class with a positive target is below the maximum logit by more
    than the strict margin.
    """
    logits = block.compute_logits(V)
    logit_gaps = (logits.max(axis=1, keepdims=True) - logits) * block.targets.compute_support_mask()
    return np.asarray(
        logit_gaps.max(axis=1)
        > STRICT_MARGIN_MULTIPLIER * space.tie_tolerance * space.compute_row_norms(block)
    )


def verify_separating_direction(problem: Problem, V: FloatArray) -> SeparationResult | None:
    """Return a result of complete separation if `V` strictly ranks each row's label first.

    Return None otherwise. This check has no size limit.
    """
    if problem.targets.labels is None or not problem.in_memory:
        return None
    V = V * [-0.5, 0.5] if V.shape[1] == 1 else V
    # The product |x| |V| bounds the scale of the rounding error of a logit.
    logit_bounds = np.sqrt(
        compute_row_sums_of_squares(problem.design, np.ones(len(V) - 1)) + 1
    ) * np.linalg.norm(V)
    for rows, block in problem.iter_row_blocks():
        support = block.targets.compute_support_mask()
        margins = compute_logit_margins(block.compute_logits(V), support)
        if not (support | (margins > 1e-12 * logit_bounds[rows, None])).all():
            return None
    return SeparationResult(
        "complete", DIRECTION_EVIDENCE, cells=~problem.targets.compute_support_mask(), direction=V
    )


def _select_initial_rows(problem: Problem) -> IndexArray:
    """Return the indices of evenly spaced rows, plus additional rows of each rare class."""
    n_rows = problem.design.n_rows
    n_columns = problem.shape[0]
    targets = problem.targets
    max_entries = limits.get_max_sample_entries()
    max_rows_per_class = max_entries // (4 * n_columns * targets.n_classes)
    rows_per_class = max(min(ROWS_PER_UNKNOWN * n_columns, max_rows_per_class), n_columns)
    sample_size = max(MIN_SAMPLE_ROWS, rows_per_class * targets.n_classes)
    if n_rows <= 2 * sample_size:
        return np.arange(n_rows)
    rows = select_evenly_spaced_rows(n_rows, sample_size)
    class_counts = targets.take_rows(rows).compute_support_mask().sum(axis=0)
    for k in np.flatnonzero(class_counts < rows_per_class // 2):
        T = targets.probabilities
        class_rows = np.flatnonzero(targets.labels == k if T is None else T[:, k])
        rows = np.union1d(
            rows, class_rows[select_evenly_spaced_rows(len(class_rows), rows_per_class // 2)]
        )
    return rows


def _check_all_rows(
    problem: Problem, space: RowSpace, search: SeparationSearch, sample_result: SampleSeparation
) -> tuple[SeparationResult, IndexArray]:
    """Extend `sample_result` to all rows, and return it with the indices of the ambiguous rows.

    A row is ambiguous if it has a cell that is neither separated nor tied in every null direction.
    """
    assert sample_result.direction is not None

    def to_original_coordinates(z: FloatArray) -> FloatArray:
        V_scaled: FloatArray = space.transform @ search.to_coefficient_matrix(z)
        # Aliased columns are not eliminated at full row rank, where nearly all columns are aliased
        # and the choice of independent columns is arbitrary.
        if space.rank < len(space.rows):
            V_scaled = space.eliminate_aliased_columns(V_scaled)
        V_scaled[abs(V_scaled).max(axis=1) < 0.01 * space.tie_tolerance * abs(V_scaled).max()] = 0
        return center_rows(space.unscale_coefficients(V_scaled / np.linalg.norm(V_scaled)))

    V = to_original_coordinates(sample_result.direction)
    cells = np.empty((problem.design.n_rows, V.shape[1]), bool)
    is_ambiguous = np.zeros(len(cells), bool)
    if len(space.rows) < len(cells):
        probe_direction = (
            V
            if sample_result.null_basis is None
            else to_original_coordinates(draw_from_subspace(sample_result.null_basis))
        )
        for rows, block in problem.iter_row_blocks():
            support = block.targets.compute_support_mask()
            tie_tolerances = space.tie_tolerance * space.compute_row_norms(block)[:, None]
            cells[rows] = ~support & (
                compute_logit_margins(block.compute_logits(V), support)
                > STRICT_MARGIN_MULTIPLIER * tie_tolerances
            )
            is_tied = (
                abs(compute_logit_margins(block.compute_logits(probe_direction), support))
                <= tie_tolerances
            )
            if sample_result.null_basis is None:
                is_tied &= support
            is_ambiguous[rows][np.flatnonzero(~(cells[rows] | is_tied)) // V.shape[1]] = True
    cells[space.rows] = sample_result.cells
    is_ambiguous[space.rows] = False
    is_complete = np.count_nonzero(cells) == np.count_nonzero(
        ~problem.targets.compute_support_mask()
    )
    kind: SeparationKind = "complete" if is_complete else "quasi-complete"
    result = SeparationResult(
        kind, DIRECTION_EVIDENCE, space, cells, V, search, sample_result.null_basis
    )
    return result, np.flatnonzero(is_ambiguous)
