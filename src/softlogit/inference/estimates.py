"""Tables of estimates with their standard errors, by class and term."""

import math
import operator
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit, ndtr, ndtri, stdtr, stdtrit
lazy import pandas as pd

from softlogit.array_types import Array, FloatArray
from softlogit.inference import formatting
from softlogit.inference.comparisons import (
    COMPARISON_KINDS,
    RATIO_KINDS,
    Averages,
    compare_averages,
)
from softlogit.inference.formatting import Summary
from softlogit.inference.hypothesis_results import ChiSquare, FTest
from softlogit.inputs import options
from softlogit.inputs.data.labels import to_label_list
from softlogit.kernels.runtime.blas_threads import ignore_float_errors, single_threaded_blas
from softlogit.kernels.runtime.resources import enforce_memory_limit

# The notes that a summary prints if one of these statuses occurs.
STATUS_NOTES = {
    "aliased": "Aliased terms are combinations of those before them, and are left out.",
    "separated": "A separated estimate depends on coefficients that are not finite. Use Firth's "
    "estimate for a finite value.",
    "unreplicated": "An unreplicated estimate depends on a single cluster or row, so a sandwich "
    "cannot estimate its error.",
}
AVERAGES_REQUIREMENT = (
    "requires a result of margins, marginal_effects or compare; got another table, or one that an "
    "earlier release stored."
)
# The maximum number of rows in the repr of predictions. `summary` shows all rows.
MAX_ROWS_IN_REPR = 20


def compute_quantile(level: Any, df: FloatArray | float = math.inf) -> Any:
    """Return the half-width, in standard errors, of a t interval with coverage `level`."""
    if options.read_number("level", level, 1, positive=True) == 1:
        raise ValueError(f"level must be below 1; got {level!r}.")
    probability = (1 + level) / 2
    if isinstance(df, np.ndarray):
        return stdtrit(df, probability)
    return float(ndtri(probability) if df == math.inf else stdtrit(df, probability))


def select_df(
    satterthwaite_df: FloatArray | None, df_method: str, df_residual: float
) -> FloatArray | None:
    """Return the df per entry under `df_method`, or None if `df_residual` applies to all.

    With either method, NaN marks an unreplicated entry.
    """
    if satterthwaite_df is None or df_method == "satterthwaite":
        return satterthwaite_df
    is_unreplicated = np.isnan(satterthwaite_df)
    return np.where(is_unreplicated, np.nan, df_residual) if is_unreplicated.any() else None


def are_all_finite(status: Array) -> bool:
    return bool(status.ravel().tolist().count("finite") == status.size)


def mask_covariance(covariance: FloatArray, status: Array) -> FloatArray:
    """Overwrite the rows and columns whose `status` is not "finite" with NaN, and return it."""
    if not are_all_finite(status):
        lacks_error = status.ravel() != "finite"
        covariance[lacks_error] = np.nan
        covariance[:, lacks_error] = np.nan
    return covariance


def make_label_array(labels: Any) -> Array:
    """Return a 1-D object array of `labels`, which may be tuples."""
    return np.fromiter(labels, object, len(labels))


class Estimates:
    """A table whose arrays have a row for each of `classes` and a column for each of `terms`.

    Attributes
    ----------
    classes, terms : ndarray
        The labels of those rows and columns.
    coef, se, z, pvalues : ndarray
        All but `coef` are NaN unless the status is "finite". p values are two-sided.
    status : ndarray of str
        "finite", or the reason why there is no standard error.
    df : ndarray
        The degrees of freedom of each entry's t distribution. They are infinite for model-based
        errors.
    df_residual : float
        The degrees of freedom that every entry has with ``df_method="residual"``.
    """

    df_residual = math.inf
    _remarks: tuple[str, ...] = ()
    _entry_df: FloatArray | None = None
    # It is set for margins, marginal effects and their comparisons, from format 6.
    _averages: Averages | None = None

    def __init__(
        self,
        classes: Array,
        terms: Array,
        coef: FloatArray,
        se: FloatArray,
        status: Array,
        df_residual: float = math.inf,
        entry_df: FloatArray | None = None,
        remarks: tuple[str, ...] = (),
    ) -> None:
        """Store the estimates, and mask `coef` and `se` according to `status`.

        `entry_df` overrides `df_residual` for each entry. NaN in `entry_df` marks an unreplicated
        entry.
        """
        if entry_df is not None:
            status = np.where(np.isnan(entry_df) & (status == "finite"), "unreplicated", status)
            self._entry_df = np.where(status == "finite", entry_df, np.nan)
        if not are_all_finite(status):
            is_finite = status == "finite"
            conditions = [
                is_finite | (status == "unreplicated"),
                status == "+inf",
                status == "-inf",
            ]
            coef = np.select(conditions, [coef, np.inf, -np.inf], np.nan)
            se = np.where(is_finite, se, np.nan)
        self.classes = classes
        self.terms = terms
        self.coef = coef
        self.se = se
        self.status = status
        self.df_residual = df_residual
        self._remarks = remarks

    @property
    def df(self) -> FloatArray:
        return np.broadcast_to(self._get_df(), self.coef.shape).astype(np.float64)

    @property
    def z(self) -> FloatArray:
        return self._compute_wald_z()

    @property
    def pvalues(self) -> FloatArray:
        return self._compute_pvalues(self._compute_wald_z())

    @cached_property
    def cov(self) -> FloatArray:
        """The covariance matrix of ``coef.ravel()``, with NaN where `status` is not "finite".

        Only fits, margins, marginal effects and their comparisons have one.
        """
        if self._averages is None:
            raise AttributeError(f"cov {AVERAGES_REQUIREMENT}")
        return mask_covariance(self._averages.covariance.compute_matrix(), self.status)

    @property
    def settings(self) -> Any:
        """A pandas frame of the values of `at` and `by` for each of `terms`.

        For marginal effects, its index holds the name of each term's effect.
        """
        if self._averages is None:
            raise AttributeError(f"settings {AVERAGES_REQUIREMENT}")
        terms = self._averages.terms
        labels = [term.make_label() if term.effect is None else term.effect for term in terms]
        index = pd.Index(labels, name="term", tupleize_cols=False)
        return pd.DataFrame([term.get_settings() for term in terms], index)

    @enforce_memory_limit
    def compare(
        self, variable: Any = None, *, reference: Any = None, kind: str = "difference"
    ) -> Estimates:
        """Compare the margins or marginal effects at each value of `variable` with a reference.

        Terms are compared within each class, at equal values of the other keys of `at` and `by`.
        The result can be compared again along another key, for a difference of differences.

        Parameters
        ----------
        variable : label, optional
            A key of `at` or `by`. The default is the only key that has several values.
        reference : optional
            The value of `variable` that the others are compared with. The default is the first.
        kind : {"difference", "ratio", "odds_ratio"}, default="difference"
            Ratios require margins. Their intervals and tests are computed on the log scale, with
            the null hypothesis that the ratio is 1.

        Returns
        -------
        Estimates
            The differences or ratios, in `coef`, with their errors and covariance.
        """
        if self._averages is None:
            raise ValueError(f"compare {AVERAGES_REQUIREMENT} For coefficients, use contrast.")
        kind = options.read_choice("kind", kind, COMPARISON_KINDS)
        with single_threaded_blas():
            averages, values, status = compare_averages(
                self._averages, self.coef, self.status, variable, reference, kind
            )
            errors, df = averages.covariance.compute_errors()
        comparisons = Estimates(
            self.classes,
            make_label_array([term.make_label() for term in averages.terms]),
            values,
            errors,
            status,
            self.df_residual,
            select_df(df, averages.df_method, self.df_residual),
            self._remarks,
        )
        comparisons._averages = averages
        return comparisons

    def conf_int(self, level: float = 0.95) -> FloatArray:
        """Return Wald intervals, with the lower and the upper bound along a last axis."""
        return self._compute_intervals(level)

    def to_frame(self, level: float = 0.95) -> Any:
        """Return a pandas frame with a row for each class and term."""
        return self._make_frame(self._compute_columns(level))

    def summary(self, level: float = 0.95) -> Summary:
        """Return the table as text, which a notebook shows as HTML."""
        columns = self._compute_columns(level)
        return self._make_summary(columns, level, self._get_header_lines(), self._get_notes())

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if self._averages is not None:
            state["_averages"] = self._averages.to_state()
            state.pop("cov", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_averages" in state:
            self._averages = Averages.from_state(state["_averages"])

    def __repr__(self) -> str:
        return repr(self._make_preview())

    def _repr_html_(self) -> str:
        return self._make_preview().html

    def _get_df(self) -> FloatArray | float:
        return self.df_residual if self._entry_df is None else self._entry_df

    def _is_normal(self) -> bool:
        return self._entry_df is None and self.df_residual == math.inf

    def _is_ratio(self) -> bool:
        return self._averages is not None and self._averages.kind in RATIO_KINDS

    def _compute_wald_z(self) -> FloatArray:
        coef, se = self.coef, self.se
        if self._is_ratio():
            coef, se = np.log(coef), se / coef
        has_zero_error = np.count_nonzero(se) < se.size
        return coef / (np.where(se > 0, se, np.nan) if has_zero_error else se)

    def _compute_pvalues(self, z: FloatArray) -> FloatArray:
        tail = np.copysign(z, -1.0)
        one_sided = ndtr(tail) if self._is_normal() else stdtr(self._get_df(), tail)
        return np.asarray(one_sided + one_sided)

    def _compute_intervals(self, level: float) -> FloatArray:
        half_width = self.se * compute_quantile(level, self._get_df())
        if self._is_ratio():
            with ignore_float_errors():
                multiplier = np.exp(half_width / self.coef)
            return np.stack([self.coef / multiplier, self.coef * multiplier], axis=-1)
        return np.stack([self.coef - half_width, self.coef + half_width], axis=-1)

    def _compute_columns(self, level: float) -> dict[str, Array]:
        intervals, z = self._compute_intervals(level), self._compute_wald_z()
        lower_bounds, upper_bounds = intervals[..., 0], intervals[..., 1]
        is_comparison = self._averages is not None and self._averages.kind in COMPARISON_KINDS
        title = self._averages.kind if self._averages and is_comparison else "coef"
        columns = {title: self.coef, "se": self.se, "z": z}
        if self._get_df() is self._entry_df:
            columns["df"] = self.df
        return columns | {"p": self._compute_pvalues(z), "low": lower_bounds, "high": upper_bounds}

    def _make_frame(self, columns: dict[str, Array]) -> Any:
        axes = [to_label_list(self.classes), self.terms.tolist()]
        index = pd.MultiIndex.from_product(axes, names=["class", "term"])
        columns = {**columns, "status": self.status}
        return pd.DataFrame({title: values.ravel() for title, values in columns.items()}, index)

    def _make_summary(
        self,
        columns: dict[str, Array],
        level: float,
        header_lines: list[str],
        notes: list[str],
        max_terms: int | None = None,
    ) -> Summary:
        special_formats = {"p": formatting.format_pvalue, "df": formatting.format_df}
        ratio_keys = [key for key in columns if key.startswith(RATIO_KINDS)]
        ratio_keys += ["low", "high"] if self._is_ratio() else []

        formatters = [special_formats.get(key, formatting.format_number) for key in columns]
        ratio_indices = [index for index, key in enumerate(columns) if key in ratio_keys]
        low_index = list(columns).index("low")

        def format_row(term: Any, status: str, values: list[float]) -> list[str]:
            cells = list(map(operator.call, formatters, values, strict=True))
            ratios = [values[index] for index in ratio_indices]
            if n_decimals := formatting.count_ratio_decimals(ratios):
                for index, ratio in zip(ratio_indices, ratios, strict=True):
                    cells[index] = f"{ratio:.{n_decimals}f}" if 0.1 < ratio < 10 else cells[index]
            if status == "unreplicated":
                cells[1] = status
            elif status != "finite":
                has_interval = not math.isnan(values[low_index])
                cells = [status, *(cells[1:] if has_interval else [""] * len(cells[1:]))]
            return [term, *cells]

        # Python floats are formatted faster than NumPy scalars.
        rows_by_class = np.stack(
            [values[:, :max_terms] for values in columns.values()], -1
        ).tolist()
        terms = list(map(formatting.format_label, self.terms[:max_terms]))
        sections = {
            title: list(
                map(
                    format_row,
                    terms,
                    self.status[class_index],
                    rows_by_class[class_index],
                    strict=True,
                )
            )
            for class_index, title in enumerate(self._get_section_titles())
        }
        bounds = {"low": f"{50 - 50 * level:.4g}%", "high": f"{50 + 50 * level:.4g}%"}
        titles = bounds | {f"odds_ratio_{key}": title for key, title in bounds.items()}
        titles["z"] = "z" if self._is_normal() else "t"
        header = [titles.get(key, key.replace("_", " ")) for key in columns]
        return Summary.from_sections(header_lines, ["", *header], sections, notes)

    def _make_preview(self) -> Summary:
        return self.summary()

    def _get_section_titles(self) -> list[str]:
        return [f"Probability of {formatting.format_label(label)}" for label in self.classes]

    def _get_header_lines(self) -> list[str]:
        return ["Average marginal effects" if self._averages is None else self._averages.title]

    def _get_notes(self) -> list[str]:
        present_statuses = set(self.status.ravel().tolist())
        notes = [note for status, note in STATUS_NOTES.items() if status in present_statuses]
        return notes + [formatting.format_label(remark) for remark in self._remarks]


def add_odds_ratios(columns: dict[str, Array]) -> dict[str, Array]:
    """Return `columns` with the exponentials of the coefficient and of its interval."""
    titles = {"coef": "odds_ratio", "low": "odds_ratio_low", "high": "odds_ratio_high"}
    with ignore_float_errors():
        return columns | {title: np.exp(columns[key]) for key, title in titles.items()}


class Contrasts(Estimates):
    """Linear combinations of a table's coefficients, which are log odds.

    Attributes
    ----------
    test : ChiSquare or FTest
        The Wald test that all of them are 0. It holds NaN unless all are finite.
    """

    def __init__(self, *table: Any, titles: list[str], test: ChiSquare | FTest) -> None:
        super().__init__(*table)
        self._sections = titles
        self.test = test

    def _compute_columns(self, level: float) -> dict[str, Array]:
        return add_odds_ratios(super()._compute_columns(level))

    def _get_section_titles(self) -> list[str]:
        return self._sections

    def _get_header_lines(self) -> list[str]:
        if self.coef.size == 1 or math.isnan(self.test.pvalue):
            return ["Linear contrasts"]
        return [
            "Linear contrasts",
            f"Wald test that all are 0: {formatting.format_test_result(self.test)}",
        ]


class Probabilities(Estimates):
    """A table of class probabilities, in `coef`, with one term per new row or margin setting.

    Intervals are computed on the log odds of each class against the other classes, so their bounds
    lie in [0, 1]. `z` and `pvalues` test the probability against 0, which is rarely useful, so
    `summary` and `to_frame` omit them.
    """

    def __init__(
        self,
        classes: Array,
        terms: Array,
        log_odds: FloatArray,
        log_odds_errors: FloatArray,
        *table: Any,
        title: str,
    ) -> None:
        """Convert `log_odds` and `log_odds_errors` to probabilities and their standard errors.

        `table` contains the positional arguments of `Estimates`, starting at `status`.
        """
        probabilities = expit(log_odds)
        errors = log_odds_errors * probabilities * expit(-log_odds)
        super().__init__(classes, terms, probabilities, errors, *table)
        self._odds = log_odds
        self._errors = np.where(np.isnan(self.se), np.nan, log_odds_errors)
        self._title = title

    def _compute_intervals(self, level: float) -> FloatArray:
        half_width = self._errors * compute_quantile(level, self._get_df())
        return np.asarray(expit(np.stack([self._odds - half_width, self._odds + half_width], -1)))

    def _compute_columns(self, level: float) -> dict[str, Array]:
        lower_bounds, upper_bounds = np.moveaxis(self._compute_intervals(level), -1, 0)
        return {"probability": self.coef, "se": self.se, "low": lower_bounds, "high": upper_bounds}

    def _get_header_lines(self) -> list[str]:
        return [self._title]

    def _make_preview(self) -> Summary:
        notes = self._get_notes()
        if len(self.terms) > MAX_ROWS_IN_REPR:
            notes.append(f"These are the first {MAX_ROWS_IN_REPR} of {len(self.terms):,}.")
        columns = self._compute_columns(0.95)
        return self._make_summary(columns, 0.95, self._get_header_lines(), notes, MAX_ROWS_IN_REPR)
