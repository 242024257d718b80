"""The state of an `Inference`: its coefficients and fit statistics, their summary and pickle."""

import copy
import math
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import chdtrc

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.fitting.result import FitResult
from softlogit.inference import formatting, hypothesis_tests, summary_text, table_state
from softlogit.inference.class_order import ClassOrder
from softlogit.inference.estimates import (
    Estimates,
    add_odds_ratios,
    make_label_array,
    mask_covariance,
)
from softlogit.inference.fit_state import Estimate
from softlogit.inference.fit_statistics import compute_count_statistics
from softlogit.inference.formatting import Summary
from softlogit.inference.hypothesis_results import ChiSquare, FTest
from softlogit.inference.linear_hypotheses import make_hypothesis
from softlogit.inference.matrix_variables import MatrixVariables, Variables
from softlogit.inference.profile_cache import OLD_FORMAT_MESSAGE, Profiles, is_within_profile_budget
from softlogit.inference.row_labels import RowLabels
from softlogit.inference.sampling_design import SamplingDesign
from softlogit.inputs import options
from softlogit.inputs.data.labels import find_label_indices, to_label_list
from softlogit.inputs.frames.one_hot_encoding import Encoding
from softlogit.kernels.linalg.matrix_product import multiply_matrices
from softlogit.kernels.runtime.resources import enforce_memory_limit
from softlogit.objective.class_bases import flatten_coefficients
lazy from softlogit.inference.formula_variables import FormulaVariables
lazy from softlogit.inputs.formula.design import Formula

METHODS = ("auto", "wald", "profile")


class CoefficientTable(Estimates):
    """The base class of `Inference`, whose docstring describes the attributes."""

    # Defaults for the attributes that tables pickled in earlier formats lack.
    weight_type: str | None = None
    n_clusters: int | None = None
    n_strata: int | None = None
    formula: str | None = None
    n_dropped = 0
    df_method = "residual"
    deviance = math.nan
    dispersion = math.nan
    store_data = True
    _deviance_df = math.nan
    _design_df = math.inf
    _targets = "auto"
    _vector_offset_index = 1
    _requires_named_offset = False
    # The stored form of a frame's `Encoding`.
    _encoding: Any = None
    # A `Formula`, or its stored form, which needs formulaic only when it is used.
    _formula: Any = None
    # In format 4, the indices of the formula's rows with positive weight. None selects all rows.
    _weighted_rows: IndexArray | None = None
    # None if the table was pickled without its rows, or before format 6.
    _row_labels: RowLabels | None = None
    # It is not pickled. None selects the default thread count.
    _n_threads: int | None = None

    def __init__(
        self,
        estimate: Estimate,
        feature_names: Array | None,
        order: ClassOrder,
        sampling: SamplingDesign,
        fit: FitResult,
        n_threads: int,
    ) -> None:
        n_rows, rank = estimate.n_rows, len(estimate.W)
        self._estimate = estimate
        self._features = feature_names
        self._n_threads = n_threads
        self._has_soft_labels = sampling.has_soft_labels
        self._vector_offset_index = order.vector_offset_index
        self._requires_named_offset = order.requires_named_offset
        self._column_arguments: dict[str, str] = {}
        self._profile_results: dict[Any, Any] = {}
        self.all_classes = order.classes
        self.reference = to_label_list(order.classes)[order.reference_index]
        self.cov_type = sampling.cov_type
        self.df_method = sampling.df_method
        self.weight_type = sampling.weight_type
        self.n_clusters = sampling.n_clusters
        self.n_strata = sampling.n_strata if sampling.n_strata > 1 else None
        self.fit_intercept = fit.fit_intercept
        self.is_firth = fit.solver == "firth"
        self.separation = estimate.separation
        self.df_residual = sampling.compute_residual_df(n_rows, rank)
        if sampling.samples_covariates:
            self._design_df = sampling.compute_design_df(n_rows)
        self._set_coefficients(order.reference_index, n_threads)
        self._set_fit_statistics(sampling)
        self._profiles_by_default = (
            self.is_firth and self._supports_ratio_tests and is_within_profile_budget(estimate)
        )

    @property
    def z(self) -> FloatArray:
        return self._compute_profile_tests()[0] if self._profiles_by_default else super().z

    @property
    def pvalues(self) -> FloatArray:
        return self._compute_profile_tests()[1] if self._profiles_by_default else super().pvalues

    @enforce_memory_limit
    def conf_int(self, level: float = 0.95, method: str = "auto") -> FloatArray:
        """Return confidence intervals, with the lower and the upper bound along the last axis.

        `method` is "wald", "profile" or "auto". "auto" selects "profile" for a small Firth fit, and
        "wald" otherwise.
        """
        if not self._should_profile(method):
            return super().conf_int(level)
        return self._profiles.compute_intervals(level).reshape(*self.coef.shape, 2)

    def to_frame(self, level: float = 0.95, method: str = "auto") -> Any:
        """Return a pandas frame with a row for each class and term. See `conf_int` for `method`."""
        return self._make_frame(self._compute_table_columns(level, self._should_profile(method)))

    @enforce_memory_limit
    def summary(self, level: float = 0.95, method: str = "auto") -> Summary:
        """Return the table as text, which a notebook shows as HTML. See `conf_int` for `method`."""
        is_profile = self._should_profile(method)
        columns = self._compute_table_columns(level, is_profile)
        header_lines = summary_text.make_header_lines(self, self._test_all_slopes(is_profile))
        notes = summary_text.make_notes(self, is_profile) + self._get_notes()
        return self._make_summary(columns, level, header_lines, notes)

    def __getstate__(self) -> dict[str, Any]:
        if self._profiles_by_default and not self.store_data:
            self.summary()  # This caches the profiles, which cannot be computed without the rows.
        return table_state.to_state(vars(self), self.store_data)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(table_state.from_state(state))
        if "_profiles_by_default" not in state:
            is_eligible = self.is_firth and self._supports_ratio_tests
            self._profiles_by_default = is_eligible and is_within_profile_budget(self._estimate)

    def __copy__(self) -> Self:
        """Return a shallow copy that keeps the training rows, which `__getstate__` may omit."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = copy.copy(self)
        # The formula and its variables are never modified, and may refer to modules.
        for name in vars(self).keys() - {"_formula", "_variables"}:
            vars(duplicate)[name] = copy.deepcopy(vars(self)[name], memo)
        return duplicate

    def _set_coefficients(self, reference_index: int, n_threads: int) -> None:
        estimate = self._estimate
        if self._features is None:
            terms = [f"x{index}" for index in range(estimate.n_features)]
        else:
            terms = self._features.tolist()
        if self.fit_intercept:
            terms.insert(0, "intercept")
        class_indices = [k for k in range(len(self.all_classes)) if k != reference_index]
        shape = len(class_indices), len(terms)

        product = multiply_matrices(estimate.contrasts, estimate.covariance, n_threads)
        self.cov = multiply_matrices(product, estimate.contrasts.T, n_threads)
        df = None if estimate.moments is None else self._tester.compute_df(estimate.contrasts)
        super().__init__(
            self.all_classes.take(class_indices),
            make_label_array(terms),
            estimate.contrasts.dot(flatten_coefficients(estimate.W)).reshape(shape),
            np.sqrt(np.maximum(self.cov.diagonal(), 0.0)).reshape(shape),
            estimate.kinds.reshape(shape),
            self.df_residual,
            None if df is None else df.reshape(shape),
        )
        mask_covariance(self.cov, self.status)
        # The caller's `single_threaded_blas` context allows overflow.
        self.odds_ratios = np.exp(self.coef)

    def _set_fit_statistics(self, sampling: SamplingDesign) -> None:
        estimate = self._estimate
        n_rows = estimate.n_rows
        total_weight = estimate.sum_over_rows(lambda part: float(part.rows.weights.sum()))
        self.n_parameters = len(estimate.covariance)
        self.n_observations = float(n_rows) if self.weight_type == "sampling" else total_weight
        scale = self.n_observations / total_weight
        self.loglik = scale * estimate.loglik + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        self.null_loglik = scale * estimate.null_loglik
        self.pseudo_r2 = 1 - self.loglik / self.null_loglik

        is_likelihood = not (self._has_soft_labels or self._is_survey)
        self.deviance = -2 * self.loglik if is_likelihood else math.nan
        self.aic = self.deviance + 2 * self.n_parameters
        self.bic = self.deviance + math.log(self.n_observations) * self.n_parameters
        if is_likelihood and sampling.has_counts:
            self.deviance, pearson_statistic, self._deviance_df = compute_count_statistics(
                estimate, sampling.count_observations(n_rows)
            )
            self.dispersion = pearson_statistic / self._deviance_df

    def _get_formula(self) -> Formula:
        if isinstance(self._formula, dict):
            self._formula = Formula.from_state(self._formula)
        formula: Formula = self._formula
        return formula

    @cached_property
    def _variables(self) -> Variables:
        if self._formula is not None:
            return FormulaVariables(self._estimate, self._get_formula(), self._weighted_rows)
        encoding = self._encoding and Encoding.from_state(self._encoding)
        has_names = self._features is not None
        return MatrixVariables(self._estimate, self._feature_terms, has_names, encoding)

    @property
    def _feature_terms(self) -> list[Any]:
        return list(self.terms[int(self.fit_intercept) :].tolist())

    @property
    def _class_order(self) -> ClassOrder:
        reference_index = int(find_label_indices(self.classes, self.all_classes).argmin())
        return ClassOrder(
            self.all_classes,
            reference_index,
            self._vector_offset_index,
            self._requires_named_offset,
        )

    @property
    def _tester(self) -> hypothesis_tests.WaldTester:
        return hypothesis_tests.WaldTester(
            self._estimate, self.df_method, self.df_residual, self._design_df
        )

    @property
    def _profiles(self) -> Profiles:
        return Profiles(self._estimate, self.is_firth, self._profile_results)

    @property
    def _is_survey(self) -> bool:
        return self.cov_type == "design" or self.weight_type == "sampling"

    @property
    def _has_likelihood(self) -> bool:
        return not (self._has_soft_labels or self._is_survey or self.cov_type == "cluster")

    @property
    def _supports_ratio_tests(self) -> bool:
        return self.cov_type == "model" and self._has_likelihood

    def _format_sampling_options(self) -> str:
        """Return the settings that determine whether there is a likelihood, for error messages."""
        suffix = " and soft labels in y" if self._has_soft_labels else ""
        return f"cov_type={self.cov_type!r}, weight_type={self.weight_type!r}{suffix}"

    def _check_has_limit_model(self) -> None:
        """Raise ValueError for a separated table whose format (before 4) has no limit model."""
        rows = self._estimate.training_rows
        is_old = rows is not None and rows.outcomes is None
        if is_old and not set(self.status.ravel().tolist()) <= {"finite", "aliased"}:
            raise ValueError(OLD_FORMAT_MESSAGE)

    def _should_profile(self, method: Any) -> bool:
        if options.read_choice("method", method, METHODS) == "auto":
            return self._profiles_by_default
        if method == "profile":
            self._estimate.require_rows_in_memory("method='profile'")
        if method == "profile" and not self._supports_ratio_tests:
            raise ValueError(
                "method='profile' requires independent labels or counts, cov_type='model' and no "
                f"sampling weights; got {self._format_sampling_options()}. Use method='wald'."
            )
        return bool(method == "profile")

    def _compute_profile_tests(self) -> tuple[FloatArray, FloatArray]:
        """Return the signed root of each coefficient's likelihood ratio, and its p value."""
        ratios = self._profiles.compute_coefficient_ratios().reshape(self.coef.shape)
        return np.sign(self.coef) * np.sqrt(ratios), chdtrc(1, ratios)

    def _compute_table_columns(self, level: float, is_profile: bool) -> dict[str, Array]:
        columns = self._compute_columns(level)
        if is_profile:
            columns["low"], columns["high"] = np.moveaxis(self.conf_int(level, "profile"), -1, 0)
            columns["z"], columns["p"] = self._compute_profile_tests()
        return add_odds_ratios(columns)

    def _test_all_slopes(self, is_profile: bool) -> tuple[str, ChiSquare | FTest] | None:
        """Return the name and the result of the test that no feature has an effect."""
        estimate, df = self._estimate, self.n_parameters - len(self.classes)
        if not (self.fit_intercept and df):
            return None
        if self._supports_ratio_tests and not self.is_firth:
            ratio = max(2 * (self.loglik - self.null_loglik), 0.0)
            return "Likelihood ratio", ChiSquare.from_statistic(ratio, df)
        if self.separation != "none":
            return None
        is_slope = np.arange(self.coef.size) % len(self.terms) > 0
        hypothesis = make_hypothesis(estimate.contrasts[is_slope & (estimate.kinds != "aliased")])
        if is_profile:
            ratio = self._profiles.compute_overall_ratio(hypothesis)
            return "Penalized likelihood ratio", ChiSquare.from_statistic(ratio, df)
        test = self._tester.test_hypothesis(hypothesis, is_overall=True)
        name = "Adjusted Wald test" if isinstance(test, FTest) else "Wald test"
        return None if math.isnan(test.statistic) else (name, test)

    def _get_section_titles(self) -> list[str]:
        reference = formatting.format_label(self.reference)
        return [f"{formatting.format_label(label)} against {reference}" for label in self.classes]
