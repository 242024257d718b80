"""The text above and below the numbers in the summary of a fit."""

import math

from scipy.special import chdtrc

from softlogit.inference import formatting
lazy from softlogit.inference.coefficient_table import CoefficientTable

COVARIANCE_NAMES = {"model": "model-based", "cluster": "clustered", "design": "design-based"}
WEIGHT_DESCRIPTIONS = {
    "frequency": "Weights are read as frequencies: each counts as so many observations.",
    "sampling": "Weights are read as sampling weights: each row is one observation, and their "
    "scale has no effect.",
    "trials": "Weights are read as numbers of trials, so the proportions are counts.",
}
# The summary reports overdispersion if Pearson's test has a smaller p value than this.
OVERDISPERSION_PVALUE = 0.01


def make_header_lines(
    table: CoefficientTable, overall_test: tuple[str, tuple[object, ...]] | None
) -> list[str]:
    """Return the lines above the table. `overall_test` is the name and result of a test."""
    method = "Firth's estimate" if table.is_firth else "maximum likelihood"
    errors = COVARIANCE_NAMES.get(table.cov_type, table.cov_type)
    lines = [f"Multinomial logit by {method}, with {errors} standard errors"]
    if table.formula is not None:
        lines.append(formatting.format_label(" ".join(table.formula.split())))
    lines.append(_describe_sizes(table))
    if table.weight_type is not None:
        lines.append(WEIGHT_DESCRIPTIONS[table.weight_type])
    lines.append(_describe_fit(table))
    if not math.isnan(table.dispersion):
        lines.append(
            f"Deviance {table.deviance:.4f} on {table._deviance_df:,.0f} degrees of freedom, "
            f"dispersion {table.dispersion:.4f}"
        )
    if overall_test is not None:
        name, test = overall_test
        lines.append(f"{name} against the intercept alone: {formatting.format_test_result(test)}")
    return lines


def _describe_sizes(table: CoefficientTable) -> str:
    text = f"{table.n_observations:,.10g} observations"
    if table.n_clusters is not None:
        text += f" in {table.n_clusters:,} clusters"
    if table.n_strata is not None:
        text += f" in {table.n_strata:,} strata"
    if table.n_dropped:
        text += f" ({table.n_dropped:,} incomplete row{'s' * (table.n_dropped > 1)} dropped)"
    text += f", {table.n_parameters} parameters"
    if table.df_method == "residual" and table.df_residual < math.inf:
        text += f", {table.df_residual:,} degrees of freedom"
    return text


def _describe_fit(table: CoefficientTable) -> str:
    pseudo_r2 = f"McFadden's R² {table.pseudo_r2:.4f}"
    if table.cov_type == "design" or table.weight_type == "sampling":
        return pseudo_r2
    criteria = "" if math.isnan(table.aic) else f", AIC {table.aic:.2f}, BIC {table.bic:.2f}"
    return f"Log-likelihood {table.loglik:.4f}{criteria}, {pseudo_r2}"


def _is_overdispersed(table: CoefficientTable) -> bool:
    df = table._deviance_df
    return table.dispersion > 1 and float(chdtrc(df, table.dispersion * df)) < OVERDISPERSION_PVALUE


def make_notes(table: CoefficientTable, is_profile: bool) -> list[str]:
    """Return the lines below the table."""
    lines = []
    if is_profile:
        likelihood = "penalized likelihood" if table.is_firth else "likelihood"
        lines.append(
            f"Intervals and p values are from the profile {likelihood}, and z is the signed root "
            "of its ratio."
        )
    elif table.is_firth:
        lines.append(
            "Intervals and p values are Wald's, which are too cautious where events are rare. "
            'method="profile" gives those of the penalized likelihood.'
        )
    if table.cov_type == "model" and _is_overdispersed(table):
        lines.append(
            "The counts are overdispersed, so these errors are too small. "
            'cov_type="HC0" allows for that.'
        )
    if table.separation == "undecided":
        lines.append("The classes are within rounding of separated: the estimate may not exist.")
    elif table.separation != "none":
        hint = "FirthLogisticRegression" if table.formula is None else "firth=True"
        lines += [
            f"There is {table.separation} separation, so some coefficients are not finite.",
            f"The others are the limit model's. {hint} makes all of them finite.",
        ]
    return lines
