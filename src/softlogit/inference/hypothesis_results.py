"""The results of hypothesis tests."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from scipy.special import chdtrc, fdtrc


class _ChiSquareFields(NamedTuple):
    statistic: float
    df: int
    pvalue: float


class _FTestFields(NamedTuple):
    statistic: float
    df: tuple[int, float]
    pvalue: float


class _TestedTerms:
    """A mixin that adds `terms` as an attribute, so a result still unpacks into three values."""

    terms: tuple[Any, ...] = ()

    def with_terms(self, terms: Iterable[Any]) -> Self:
        self.terms = tuple(terms)
        return self

    def __repr__(self) -> str:
        text = super().__repr__()
        return f"{text[:-1]}, terms={self.terms!r})" if self.terms else text


class ChiSquare(_TestedTerms, _ChiSquareFields):
    """A chi-square test, as the named tuple (statistic, df, pvalue).

    The attribute `terms` lists the terms of the table that `wald_test` covered.
    """

    @classmethod
    def from_statistic(cls, statistic: float, df: int) -> Self:
        return cls(statistic, df, float(chdtrc(df, statistic)) if df else math.nan)


class FTest(_TestedTerms, _FTestFields):
    """A Wald test under a sandwich covariance, as the named tuple (statistic, df, pvalue).

    `df` holds the numerator's and the denominator's degrees of freedom. The attribute `terms` lists
    the terms of the table that `wald_test` covered.
    """

    @classmethod
    def from_wald(cls, wald_statistic: float, n_constraints: int, denominator_df: float) -> Self:
        """Return the test of F = wald_statistic / n_constraints."""
        is_defined = n_constraints and denominator_df > 0
        statistic = wald_statistic / n_constraints if is_defined else math.nan
        pvalue = float(fdtrc(n_constraints, denominator_df, statistic))
        return cls(statistic, (n_constraints, denominator_df), pvalue)

    @classmethod
    def from_hotelling(cls, t_squared: float, n_constraints: int, covariance_df: float) -> Self:
        """Return the test of Hotelling's T², whose covariance has `covariance_df` df."""
        denominator_df = covariance_df - n_constraints + 1
        rescaled_statistic = t_squared * denominator_df / covariance_df
        return cls.from_wald(rescaled_statistic, n_constraints, denominator_df)
