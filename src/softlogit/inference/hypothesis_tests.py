"""The tests of a fit: Wald tests, Type II tests by term, contrasts and likelihood ratios."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import orth
lazy import pandas as pd

from softlogit.array_types import Array, FloatArray
from softlogit.inference.estimates import select_df
from softlogit.inference.fit_state import Estimate
from softlogit.inference.hypothesis_results import ChiSquare, FTest
from softlogit.inference.linear_hypotheses import (
    compute_wald_statistic,
    is_estimable,
    make_omission_hypothesis,
    subtract_hypothesis,
)
from softlogit.inference.matrix_variables import Variables
from softlogit.inference.profile_likelihood import ProfileLikelihood
from softlogit.objective.class_bases import flatten_coefficients

type TestResult = ChiSquare | FTest

# The minimum denominator df of a joint test. Hotelling's approximation can give a nonpositive value
# even if the covariance has sufficient rank for the hypothesis.
MIN_DENOMINATOR_DF = 0.5


class WaldTester(NamedTuple):
    """Computes Wald tests and degrees of freedom from a table's covariance and `df_method`."""

    estimate: Estimate
    df_method: str
    df_residual: float
    design_df: float
    """The number of sampling units minus the number of strata."""

    def test_hypothesis(self, hypothesis: FloatArray, is_overall: bool = False) -> TestResult:
        """Return the Wald test of `hypothesis`. The statistic is NaN if no valid test exists."""
        n_constraints, moments = len(hypothesis), self.estimate.moments
        statistic = math.nan
        if n_constraints <= self.design_df and is_estimable(self.estimate, hypothesis):
            statistic = compute_wald_statistic(self.estimate, hypothesis)

        scale, covariance_df = 1.0, math.nan
        if moments is not None and n_constraints == 1:
            covariance_df = float(moments.compute_df(hypothesis)[0])
        elif moments is not None and n_constraints > 1:
            scale, covariance_df = moments.compute_hotelling_parameters(hypothesis)
            if covariance_df < n_constraints - 1 + MIN_DENOMINATOR_DF:
                covariance_df = n_constraints - 1 + MIN_DENOMINATOR_DF
        if moments is not None and math.isnan(covariance_df):
            statistic = math.nan

        if moments is not None and self.df_method == "satterthwaite":
            return FTest.from_hotelling(scale * statistic, n_constraints, covariance_df)
        if self.df_residual == math.inf:
            return ChiSquare.from_statistic(statistic, n_constraints)
        # The F test of R's survey package assumes two classes, and over-rejects with more classes.
        if n_constraints > 1 and (is_overall or self.estimate.W.shape[1] > 2):
            return FTest.from_hotelling(statistic, n_constraints, self.design_df)
        return FTest.from_wald(statistic, n_constraints, self.df_residual)

    def compute_df(self, contrasts: FloatArray) -> FloatArray | None:
        """Return the df of each row of `contrasts`, or None if `df_residual` applies to all."""
        moments = self.estimate.moments
        return None if moments is None else self.apply_df_method(moments.compute_df(contrasts))

    def apply_df_method(self, satterthwaite_df: FloatArray | None) -> FloatArray | None:
        return select_df(satterthwaite_df, self.df_method, self.df_residual)


def run_type_ii_wald_tests(tester: WaldTester, variables: Variables) -> Any:
    """Return the frame of `Inference.anova`, with Wald tests."""
    estimate = tester.estimate
    # Use the bread rather than a sandwich covariance, which may be singular and whose sampling
    # noise would make the hypothesis depend on the outcomes.
    covariance = estimate.covariance if estimate.bread is None else estimate.bread

    def test_term(outer_hypothesis: FloatArray, inner_hypothesis: FloatArray) -> TestResult:
        test = tester.test_hypothesis(
            subtract_hypothesis(outer_hypothesis, inner_hypothesis, covariance)
        )
        if is_estimable(estimate, outer_hypothesis):
            return test
        return test._replace(statistic=math.nan, pvalue=math.nan)

    return _tabulate_terms(estimate, variables, test_term)


def run_type_ii_ratio_tests(likelihood: ProfileLikelihood, variables: Variables) -> Any:
    """Return the frame of `Inference.anova`, with likelihood-ratio tests."""
    ratios: dict[bytes, float] = {}

    def compute_ratio(hypothesis: FloatArray) -> float:
        key = hypothesis.tobytes()
        if key not in ratios:
            ratios[key] = likelihood.compute_ratio(hypothesis)
        return ratios[key]

    def test_term(outer_hypothesis: FloatArray, inner_hypothesis: FloatArray) -> TestResult:
        statistic = float(
            np.maximum(compute_ratio(outer_hypothesis) - compute_ratio(inner_hypothesis), 0)
        )
        return ChiSquare.from_statistic(statistic, len(outer_hypothesis) - len(inner_hypothesis))

    return _tabulate_terms(likelihood.estimate, variables, test_term)


def _tabulate_terms(
    estimate: Estimate,
    variables: Variables,
    test_term: Callable[[FloatArray, FloatArray], TestResult],
) -> Any:
    """Return a frame with the result of `test_term(outer, inner)` for each term of `variables`.

    `inner` is the hypothesis that all interactions containing the term are 0. `outer` is the
    hypothesis that both the term and those interactions are 0.
    """

    @cache
    def omit_terms(terms: frozenset[Any]) -> FloatArray:
        columns = np.array(sorted(j for term in terms for j in variables.terms[term]), np.intp)
        return make_omission_hypothesis(estimate, columns)

    rows: list[tuple[float, ...]] = []
    for term in variables.terms:
        interactions = frozenset(variables.find_interactions(term))
        test = test_term(omit_terms(interactions | {term}), omit_terms(interactions))
        if isinstance(test, FTest):
            rows.append((test.statistic, test.df[0], test.pvalue, test.df[1]))
        else:
            rows.append(test)
    titles = ["statistic", "df", "p", "df_residual"][: len(rows[0]) if rows else 3]
    index = pd.Index(list(variables.terms), name="term", tupleize_cols=False)
    return pd.DataFrame(list(map(tuple, rows)), index, titles)


def evaluate_contrasts(
    tester: WaldTester, weights: FloatArray, reference_index: int
) -> tuple[FloatArray, FloatArray, Array, FloatArray | None, TestResult]:
    """Return the value, error, status and df of each row of `weights`, and their joint test.

    `weights` has a column for each of the table's coefficients.
    """
    estimate = tester.estimate
    contrasts = weights @ estimate.contrasts
    status = np.full(len(contrasts), "finite", object)
    if estimate.drift is not None:
        status[_find_separated_contrasts(estimate.drift, weights, reference_index)] = "separated"
    status[weights[:, estimate.kinds == "aliased"].any(axis=1)] = "aliased"
    variances = np.einsum("ij,ij->i", contrasts @ estimate.covariance, contrasts)

    lengths = np.linalg.norm(contrasts, axis=1, keepdims=True)
    test = tester.test_hypothesis(orth((contrasts / np.where(lengths > 0, lengths, 1)).T, 1e-12).T)
    if (status != "finite").any():
        test = test._replace(statistic=math.nan, pvalue=math.nan)
    values = contrasts @ flatten_coefficients(estimate.W)
    return values, np.sqrt(variances.clip(0)), status, tester.compute_df(contrasts), test


def _find_separated_contrasts(
    drift: FloatArray, weights: FloatArray, reference_index: int
) -> Array:
    n_terms = weights.shape[1] // (drift.shape[1] - 1)

    def to_table_order(values_by_feature: FloatArray) -> FloatArray:
        values_by_feature = np.delete(values_by_feature, reference_index, axis=1)
        return np.asarray(np.roll(values_by_feature, 1, axis=0)[-n_terms:].T.ravel())

    reference = drift[:, [reference_index]]
    changes = to_table_order(drift - reference)
    magnitudes = to_table_order(abs(drift) + abs(reference))
    return np.asarray(abs(weights @ changes) > 1e-7 * (abs(weights) @ magnitudes))


def check_nested(inner_estimate: Estimate, outer_estimate: Estimate, hint: str) -> None:
    """Raise ValueError unless `outer_estimate` extends `inner_estimate` on the same rows.

    `hint` ends the message if their rows differ.
    """
    has_same_weights = np.array_equal(inner_estimate.rows.weights, outer_estimate.rows.weights)
    if not (
        has_same_weights and math.isclose(inner_estimate.null_loglik, outer_estimate.null_loglik)
    ):
        raise ValueError(
            "Both models must be fitted to the same y, weights and offset; got null_loglik "
            f"{inner_estimate.null_loglik:.10g} and {outer_estimate.null_loglik:.10g}, with "
            f"{'equal' if has_same_weights else 'different'} row weights.{hint}"
        )
    probe = inner_estimate.X @ np.random.default_rng(0).standard_normal(inner_estimate.X.shape[1:])
    residual = probe - outer_estimate.X @ np.linalg.lstsq(outer_estimate.X, probe)[0]
    is_spanned = np.linalg.norm(residual) <= 1e-6 * np.linalg.norm(probe)
    if len(inner_estimate.covariance) == len(outer_estimate.covariance) or not is_spanned:
        raise ValueError(
            "The column space of one model must strictly contain that of the other; got models "
            f"that are not nested, with {len(inner_estimate.covariance)} and "
            f"{len(outer_estimate.covariance)} parameters."
        )
