"""The table of an unpenalized or Firth fit, with its tests, effects and predictions."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import expit
lazy import pandas as pd

from softlogit.array_types import FloatArray
from softlogit.fitting.preprocessing.class_mapping import to_class_rows
from softlogit.inference import diagnostics, formatting, hypothesis_tests
from softlogit.inference.arguments import read_contrasts, read_tested_columns
from softlogit.inference.average_tables import tabulate_effects, tabulate_margins
from softlogit.inference.coefficient_table import CoefficientTable
from softlogit.inference.estimates import (
    Contrasts,
    Estimates,
    Probabilities,
    compute_quantile,
    make_label_array,
)
from softlogit.inference.hypothesis_results import ChiSquare, FTest
from softlogit.inference.linear_hypotheses import make_hypothesis
from softlogit.inference.model_checks import check_offset_presence
from softlogit.inference.prediction_intervals import LogOdds, predict_log_odds
from softlogit.inference.variance_inflation import tabulate_variance_inflation
from softlogit.inputs import options
from softlogit.inputs.data.labels import to_label_list
from softlogit.inputs.data.row_alignment import check_row_order
from softlogit.inputs.frames.dataframes import get_row_index, is_dask
from softlogit.kernels.runtime.blas_threads import single_threaded_blas
from softlogit.kernels.runtime.resources import enforce_memory_limit
lazy from softlogit.inference.reattachment import refit_table
lazy from softlogit.inputs.formula.model_frame import read_offset_column


class Inference(CoefficientTable):
    """A coefficient table, with one row per non-reference class and the intercept column first.

    Attributes
    ----------
    classes, terms : ndarray
        The labels of the table's rows and columns.
    coef, se, z, df, pvalues : ndarray of shape (n_classes - 1, n_terms)
        The estimates, with the standard errors, test statistics, degrees of freedom and two-sided
        p values that `summary` shows.
    status : ndarray of str
        "finite", "+inf", "-inf", "undetermined", "aliased", "not finite" or "unreplicated", for
        each estimate.
    odds_ratios : ndarray
        exp(`coef`).
    cov : ndarray
        The covariance matrix of ``coef.ravel()``, with NaN where `status` is not "finite".
    reference, all_classes : label and ndarray
        The reference class, and every class in the order of the columns of predictions and offsets.
    cov_type, df_method, weight_type : str
        The kind of covariance, its degrees of freedom, and how the weights were read: "frequency",
        "sampling", "trials", or None if there are no weights.
    n_clusters, n_strata, df_residual : int
        `n_clusters` and `n_strata` are None without clusters and strata, respectively.
        `df_residual` is the degrees of freedom for ``df_method="residual"``, and is infinite
        without clusters or a survey design.
    formula, n_dropped : str and int
        The formula of `multinom`, and the number of incomplete rows that it dropped. For other
        tables, `formula` is None and `n_dropped` is 0.
    fit_intercept, is_firth : bool
        Whether the model has an intercept, and whether it is Firth's estimate.
    separation : str
        The kind of separation, as in `Existence`; "none" for Firth's estimate.
    loglik, null_loglik : float
        The unpenalized log-likelihoods of the fit (its limit under separation) and of the
        intercept-only model. Counts are treated as expanded rows, and sampling weights are
        normalized to a mean of 1.
    aic, bic, pseudo_r2 : float
        `pseudo_r2` is McFadden's R². `aic` and `bic` are NaN for a survey design or soft labels.
    deviance, dispersion : float
        Twice the log-likelihood of the saturated model minus the fit's, and Pearson's statistic
        divided by its degrees of freedom. `deviance` is NaN if `aic` is NaN, and `dispersion` is
        NaN unless y holds counts.
    store_data : bool
        Whether a pickle holds the training rows.
    n_observations, n_parameters : float and int
        The total weight or, for sampling weights, the number of rows; and the number of
        coefficients that were fitted.
    """

    def wald_test(self, features: Any) -> ChiSquare | FTest:
        """Return the Wald test that `features`, by name or index, have no effect on any class.

        The name of a factor or of a formula term selects all of its columns, but not its
        interactions or transforms. The result's `terms` lists the tested columns. The result is a
        `ChiSquare` under a model-based covariance, and an `FTest` under a sandwich covariance.
        """
        variables, n_classes = self._variables, len(self.all_classes)
        columns = read_tested_columns(
            features, self._feature_terms, variables.terms, variables.find_terms, n_classes
        )
        is_tested = np.zeros(self.coef.shape, bool)
        is_tested[:, columns + self.fit_intercept] = True
        is_tested &= self.status != "aliased"
        terms = self.terms[is_tested.any(axis=0)].tolist()
        if not (terms and np.isfinite(self.coef[is_tested]).all()):
            raise ValueError(
                f"features must have finite coefficients for a Wald test; got {features!r}, with "
                "aliased, infinite or undetermined coefficients. Use anova, lr_test, or Firth's "
                "estimate."
            )
        test = self._tester.test_hypothesis(
            make_hypothesis(self._estimate.contrasts[is_tested.ravel()])
        )
        if math.isnan(test.statistic):
            raise ValueError(
                f"features must have a nonsingular covariance; got {features!r}, whose "
                f"{np.count_nonzero(is_tested)} coefficients have a singular one. They outnumber "
                "the clusters, or a single cluster or row determines a linear combination of "
                "them. Test fewer coefficients."
            )
        return test.with_terms(terms)

    def lr_test(self, other: Inference) -> ChiSquare:
        """Return the likelihood-ratio test between this table and `other`.

        The two models must be nested, and fitted to the same rows in the same order.
        """
        if not isinstance(other, Inference):
            raise ValueError(
                f"other must be the result of infer or multinom; got {type(other).__name__}."
            )
        for table in (self, other):
            table._estimate.require_rows_in_memory("lr_test")
            if table.is_firth or not table._has_likelihood:
                raise ValueError(
                    "lr_test requires maximum-likelihood fits to independent labels or counts, "
                    f"with no sampling weights; got is_firth={table.is_firth}, "
                    f"{table._format_sampling_options()}. Use anova or wald_test."
                )
        inner_table, outer_table = sorted((self, other), key=lambda table: table.n_parameters)
        hint = (
            "" if self.n_dropped == other.n_dropped else " They dropped different incomplete rows."
        )
        hypothesis_tests.check_nested(inner_table._estimate, outer_table._estimate, hint)
        statistic = max(2 * (outer_table.loglik - inner_table.loglik), 0.0)
        return ChiSquare.from_statistic(
            statistic, outer_table.n_parameters - inner_table.n_parameters
        )

    @enforce_memory_limit
    def anova(self) -> Any:
        """Return a pandas frame of Type II tests by term, with the columns statistic, df and p.

        They are likelihood-ratio tests under model-based errors, and else Wald tests. An F test
        has its denominator's degrees of freedom in the column df_residual.
        """
        self._check_has_limit_model()
        if self._supports_ratio_tests:
            self._estimate.require_rows_in_memory("anova with cov_type='model'")
            task = partial(hypothesis_tests.run_type_ii_ratio_tests, variables=self._variables)
            return self._profiles.refit(task)
        return hypothesis_tests.run_type_ii_wald_tests(self._tester, self._variables)

    def contrast(self, weights: Any) -> Contrasts:
        """Return linear combinations of the coefficients, with their odds ratios and a joint test.

        `weights` is one contrast or a list of contrasts. A contrast is a dict from terms to
        weights, or a sequence with one weight per entry of `terms`, and is evaluated within each
        class. For a contrast across classes, use (class, term) keys, or one weight per entry of
        ``coef.ravel()``.
        """
        self._check_has_limit_model()
        classes, terms = to_label_list(self.classes), self.terms.tolist()
        contrast_weights, is_within_classes = read_contrasts(weights, classes, terms)
        rows, names = contrast_weights.reshape(len(contrast_weights), -1), list(map(str, terms))
        if is_within_classes:
            labels, titles = self.classes, self._get_section_titles()
            full_weights = np.kron(np.eye(len(classes)), rows)
        else:
            labels, titles = make_label_array(["all"]), ["Across classes"]
            full_weights = rows
            names = [f"({label}: {name})" for label in classes for name in names]
        values, errors, status, df, test = hypothesis_tests.evaluate_contrasts(
            self._tester, full_weights, self._class_order.reference_index
        )
        shape = len(labels), len(rows)
        return Contrasts(
            labels,
            make_label_array([formatting.format_linear_combination(row, names) for row in rows]),
            values.reshape(shape),
            errors.reshape(shape),
            status.reshape(shape),
            self.df_residual,
            None if df is None else df.reshape(shape),
            titles=titles,
            test=test,
        )

    @enforce_memory_limit
    def marginal_effects(
        self, at: Any = None, by: Any = None, *, discrete: bool = True, factors: Any = ()
    ) -> Estimates:
        """Return each variable's effect on each class's probability, averaged over the rows.

        The effect of a numeric variable is the derivative through every term that contains it. The
        effect of a factor level is the change from the base level. The effect of a 0/1 column is
        the change from 0 to 1, unless `discrete` is False. Several 0/1 columns are treated as the
        levels of one factor if they are mutually exclusive, or if `factors` lists them together.

        `at` and `by` are as in `margins`. The result's `compare` gives the differences between the
        effects in different settings or subgroups.
        """
        return tabulate_effects(self, at, by, options.read_flag("discrete", discrete), factors)

    @enforce_memory_limit
    def margins(self, at: Any = None, by: Any = None) -> Probabilities:
        """Return the probabilities averaged over the rows, or over each subgroup of them.

        Parameters
        ----------
        at : dict, optional
            Maps each variable to a value or a list of values, which it is set to in every row.
            Every combination is evaluated.
        by : label, array-like, list or dict, optional
            Defines the subgroups, whose rows keep their own values: a variable of the model, a
            series or array with a label for each row of the data, a list of those, or a dict from
            names to such labels.

        Returns
        -------
        Probabilities
            A term for each combination and subgroup. Its `compare` gives risk differences and
            ratios, and its `cov` is their joint covariance.
        """
        return tabulate_margins(self, at, by)

    @enforce_memory_limit
    def predict(self, X: Any, offset: Any = None) -> Probabilities:
        """Return the probability of each of `all_classes` in each row of `X`, with its interval.

        The result is NaN for a row that is incomplete, is separated, or violates the linear
        dependencies of the aliased columns.
        """
        log_odds, errors, df, status = self._predict_log_odds(X, offset)
        index = get_row_index(X)
        return Probabilities(
            self.all_classes,
            np.arange(len(log_odds)) if index is None else index.to_numpy(),
            log_odds.T,
            errors.T,
            np.tile(status, (len(self.all_classes), 1)),
            self.df_residual,
            None if df is None else df.T,
            title="Predicted probabilities",
        )

    @enforce_memory_limit
    def predict_intervals(
        self, X: Any, offset: Any = None, level: float = 0.95
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the probabilities, lower bounds and upper bounds of `predict` as arrays.

        Each array has shape (n_rows, n_classes).
        """
        log_odds, errors, df, _ = self._predict_log_odds(X, offset)
        errors *= compute_quantile(level, self.df_residual if df is None else df)
        return expit(log_odds), expit(log_odds - errors), expit(log_odds + errors)

    @enforce_memory_limit
    def get_residuals(self, kind: str = "pearson") -> Any:
        """Return the residuals of the fitted rows, with the index of the data.

        Parameters
        ----------
        kind : {"pearson", "deviance", "response"}, default="pearson"
            "response" is the observed proportion minus the fitted probability. The squares of all
            "pearson" or "deviance" residuals sum to that statistic.

        Returns
        -------
        pandas Series or DataFrame
            With two classes, a series that is positive where the class in `classes` exceeds its
            expectation. With more, a frame with a column for each of `all_classes`.
        """
        kind = options.read_choice("kind", kind, diagnostics.RESIDUAL_KINDS)
        with single_threaded_blas():
            residuals = diagnostics.compute_residuals(self._estimate, kind, self._weight_scale)
        classes, reference_index = (
            to_label_list(self.all_classes),
            self._class_order.reference_index,
        )
        return diagnostics.make_residual_table(
            residuals, kind, self._make_row_index(), classes, reference_index
        )

    @enforce_memory_limit
    def get_influence(self) -> Any:
        """Return a pandas frame of each fitted row's leverage and Cook's distance.

        The column `leverage` is the trace of the row's block of the hat matrix, and sums to
        `n_parameters`. The column `cooks_distance` is the squared length of the Newton step after
        the row is deleted, in the metric of the Hessian, divided by `n_parameters`. It is NaN if
        the row alone determines a coefficient. Neither depends on `cov_type`.
        """
        n_threads = options.read_thread_count(self._n_threads)
        with single_threaded_blas():
            columns = diagnostics.compute_influence(self._estimate, self._weight_scale, n_threads)
        return pd.DataFrame(columns, self._make_row_index(), copy=False)

    @enforce_memory_limit
    def get_vif(self) -> Any:
        """Return a pandas frame of each term's generalized variance inflation factor, from `cov`.

        The column `gvif` is the factor, and `df` is the term's coefficient count over all classes.
        `se_inflation` is gvif ** (1 / (2 * df)), which is comparable between terms. A term that is
        part of an exact linear dependence has an infinite factor.
        """
        return tabulate_variance_inflation(self._estimate, self._variables.terms)

    @enforce_memory_limit
    def attach_data(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        weights: Any = None,
        offset: Any = None,
        clusters: Any = None,
        strata: Any = None,
    ) -> Self:
        """Reattach the training rows to an unpickled table, and return the table.

        The model is refitted to them, and ValueError is raised unless its results are the same.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The `X` of `infer`, or the `data` of `multinom`. The rows may be in any order.
        y : array-like, optional
            The `y` of `infer`.
        sample_weight, weights, offset, clusters, strata : optional
            The original arguments of `infer` or `multinom`. Column names need not be passed again.
        """
        if weights is not None and sample_weight is not None:
            raise ValueError(
                "Only one of weights and its alias sample_weight may be passed; got both."
            )
        row_arguments = {
            "weights": sample_weight if weights is None else weights,
            "offset": offset,
            "clusters": clusters,
            "strata": strata,
        }
        refitted_table = refit_table(self, X, y, row_arguments)
        self._estimate, self._formula = refitted_table._estimate, refitted_table._formula
        self._row_labels, self._weighted_rows = refitted_table._row_labels, None
        vars(self).pop("_variables", None)
        return self

    @property
    def _weight_scale(self) -> float:
        """The multiplier that normalizes sampling weights to a mean of 1. It is 1 otherwise."""
        return self.n_observations / float(self._estimate.rows.weights.sum())

    def _make_row_index(self) -> Any:
        n_rows = len(self._estimate.X)
        if self._row_labels is None:
            # Earlier formats did not store which rows of the data were fitted.
            return pd.RangeIndex(n_rows, name="fitted row")
        return self._row_labels.make_fitted_index(n_rows)

    def _predict_log_odds(self, X: Any, offset: Any) -> LogOdds:
        if is_dask(X):
            raise ValueError(
                f"X must be in memory for predictions with intervals; got a Dask {type(X).__name__}"
                ". Compute the rows of interest, or use the model's predict_proba, which is lazy."
            )
        self._check_has_limit_model()
        design, is_missing = self._variables.build_design(X)
        check_row_order(X, offset=offset)
        if offset is None and "offset" in self._column_arguments:
            offset, lacks_offset = read_offset_column(X, self._column_arguments["offset"])
            is_missing = lacks_offset if is_missing is None else lacks_offset | is_missing
        check_offset_presence(offset, self._estimate.has_offset)
        offset = self._class_order.read_offset(offset, design.n_rows)
        offset = None if offset is None else to_class_rows(offset.T).T
        log_odds, errors, df, status = predict_log_odds(self._estimate, design, offset)
        if is_missing is not None:
            log_odds[is_missing] = np.nan
            errors[is_missing] = np.nan
            status[is_missing] = "missing"
        return LogOdds(log_odds, errors, self._tester.apply_df_method(df), status)
