"""Build the results of `Inference.margins` and `Inference.marginal_effects`."""

from itertools import islice, product
from typing import Any

import numpy as np

from softlogit.inference.arguments import read_margins_grid
from softlogit.inference.average_errors import AverageCollector
from softlogit.inference.coefficient_table import CoefficientTable
from softlogit.inference.comparisons import Averages, AverageTerm, compute_complements
from softlogit.inference.estimates import Estimates, Probabilities, make_label_array
from softlogit.inference.matrix_variables import MatrixVariables, Variables
from softlogit.inference.row_labels import UNLABELED_ROWS
from softlogit.inference.sharded_averages import ShardedAverageCollector
from softlogit.inference.subgroups import Subgroup, read_subgroups
from softlogit.kernels.runtime.blas_threads import is_below_blas_threshold, single_threaded_blas

CONDITIONAL_ERRORS_NOTE = (
    "This table was stored by an earlier release, so these errors omit the sampling of the "
    "covariates. attach_data includes it."
)
ALL_ROWS = Subgroup({}, slice(None))


def tabulate_effects(
    table: CoefficientTable, at: Any, by: Any, discrete: bool, factors: Any
) -> Estimates:
    """Return the marginal effects, ordered by variable, then by setting, then by subgroup."""
    grid, subgroups = _read_at_and_by(table, at, by)
    variables, collector = _create_collector(table)
    n_rows, rank = table._estimate.n_rows, len(table._estimate.W)
    with single_threaded_blas(is_below_blas_threshold(n_rows, rank, len(table.all_classes))):
        row_sets = [subgroup.rows for subgroup in subgroups]
        effects = variables.compute_effects(discrete, factors, grid, row_sets)
        notes: list[str] = []
        for (rows, _), (names, averages, new_notes) in zip(  # noqa: B007
            product(row_sets, grid), effects, strict=True
        ):
            collector.add_averages(averages, rows)
            notes += new_notes
        indices = np.arange(len(collector.values)).reshape(len(subgroups), len(grid), len(names))
        values, errors, status, df, covariance = collector.build_arrays(indices.T.ravel().tolist())
    terms = [
        AverageTerm(name, setting, subgroup.values)
        for name, setting, subgroup in product(names, grid, subgroups)
    ]
    estimates = Estimates(
        table.all_classes,
        make_label_array([term.make_label() for term in terms]),
        values,
        errors,
        status,
        table.df_residual,
        table._tester.apply_df_method(df),
        (*dict.fromkeys(notes), *_get_notes(table)),
    )
    title = "Average marginal effects"
    estimates._averages = Averages("effect", title, terms, covariance, table.df_method)
    return estimates


def tabulate_margins(table: CoefficientTable, at: Any, by: Any) -> Probabilities:
    """Return the predictive margins, ordered by setting, then by subgroup."""
    grid, subgroups = _read_at_and_by(table, at, by)
    variables, collector = _create_collector(table)
    terms = [
        AverageTerm(None, setting, group.values) for setting, group in product(grid, subgroups)
    ]
    title = "Predictive margins"
    with single_threaded_blas():
        row_sets = [subgroup.rows for subgroup in subgroups]
        averages = variables.compute_margins(grid, row_sets)
        for rows in row_sets:
            collector.add_averages(islice(averages, len(grid)), rows)
        indices = np.arange(len(terms)).reshape(len(subgroups), len(grid))
        P, errors, status, df, covariance = collector.build_arrays(indices.T.ravel().tolist())
        complements = compute_complements(P)
        is_degenerate = P * complements == 0
        if table.separation != "none":
            # The limit model's probability of 0 or 1 has no Wald interval.
            status[is_degenerate & (status == "finite")] = "separated"
        margins = Probabilities(
            table.all_classes,
            make_label_array([term.make_label() for term in terms]),
            np.log(P / complements),
            np.where(is_degenerate, 0, errors / P / complements),
            status,
            table.df_residual,
            table._tester.apply_df_method(df),
            _get_notes(table),
            title=title,
        )
    margins._averages = Averages("probability", title, terms, covariance, table.df_method)
    return margins


def _create_collector(
    table: CoefficientTable,
) -> tuple[Variables | ShardedAverageCollector, AverageCollector]:
    """Return the object that computes the averages of `table`, and the one that collects them."""
    variables, estimate = table._variables, table._estimate
    if estimate.sharded_rows is None:
        return variables, AverageCollector(estimate)
    assert isinstance(variables, MatrixVariables)
    collector = ShardedAverageCollector(estimate, variables)
    return collector, collector


def _read_at_and_by(
    table: CoefficientTable, at: Any, by: Any
) -> tuple[list[dict[Any, Any]], list[Subgroup]]:
    table._check_has_limit_model()
    grid = [{}] if at is None else read_margins_grid(at, table._variables.names)
    if by is None:
        return grid, [ALL_ROWS]
    table._estimate.require_rows_in_memory("The argument by")
    row_labels, n_rows = table._row_labels or UNLABELED_ROWS, len(table._estimate.X)
    return grid, read_subgroups(by, table._variables, row_labels, n_rows, len(grid))


def _get_notes(table: CoefficientTable) -> tuple[str, ...]:
    needs_units = table.cov_type in ("cluster", "design") and table._estimate.sharded_rows is None
    return (CONDITIONAL_ERRORS_NOTE,) if needs_units and not table._estimate.rows.sampling else ()
