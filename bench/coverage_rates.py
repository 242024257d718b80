"""Coverage of 95% confidence intervals in seeded simulations."""

import warnings

import numpy as np
from scipy import special
from timing import print_header, print_row

import softlogit as sl

N_SURVEY_SAMPLES = 2000
N_PROFILE_SAMPLES = 1000
# There is one row per class, with the intercept first. The last two features have no effect.
TRUE_COEF = np.array([[0, 0, 0, 0], [-0.5, 0.8, 0, 0], [0.3, -0.5, 0, 0]])


def draw_labels(rng, X, coef):
    logits = coef[:, 0] + X @ coef[:, 1:].T
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def draw_weighted_sample(rng, coef):
    """Return X, y and weights for about 600 rows, whose inclusion depends on y and on a feature."""
    X = rng.standard_normal((2000, 3))
    y = draw_labels(rng, X, coef)
    inclusion_probabilities = np.where(y == 1, 0.9, 0.3) * special.expit(1 + X[:, 1])
    is_sampled = rng.random(len(y)) < inclusion_probabilities
    return X[is_sampled], y[is_sampled], 1 / inclusion_probabilities[is_sampled]


def is_covered(intervals, coef):
    """Return True where an interval contains `coef`. An interval with a NaN bound does not."""
    return (intervals[..., 0] <= coef[1:]) & (coef[1:] <= intervals[..., 1])


def format_coverage(coverage_masks):
    """Return the mean and the range of the coefficients' coverage rates over the samples."""
    rates = np.mean(coverage_masks, axis=0)
    return f"{rates.mean():.1%} ({rates.min():.1%} to {rates.max():.1%})"


def print_survey_table():
    print_header("Sampling weights", "classes", "as sampling weights", "as frequencies")
    for coef in (TRUE_COEF[:2], TRUE_COEF):
        rng = np.random.default_rng(0)
        masks_by_weight_type = {"sampling": [], "frequency": []}
        for _ in range(N_SURVEY_SAMPLES):
            X, y, weights = draw_weighted_sample(rng, coef)
            model = sl.LogisticRegression(np.inf).fit(X, y, weights)
            for weight_type, masks in masks_by_weight_type.items():
                inference = sl.infer(model, X, y, weights, weight_type=weight_type)
                masks.append(is_covered(inference.conf_int(), coef))
        print_row(len(coef), *map(format_coverage, masks_by_weight_type.values()))


def print_profile_table():
    print_header("Profile likelihood", "sample", "estimate", "profile", "Wald", "separated")
    cases = {
        "100 rows, 2 classes, rare events": (100, np.array([[0, 0, 0], [-3, 0.7, 2]])),
        "80 rows, 3 classes": (80, np.array([[0, 0, 0], [-1, 0.8, 1.5], [0, -0.5, 0]])),
    }
    for name, (n_rows, coef) in cases.items():
        for model in (sl.LogisticRegression(np.inf), sl.FirthLogisticRegression()):
            rng = np.random.default_rng(0)
            masks_by_method = {"profile": [], "wald": []}
            n_separated = 0
            while len(masks_by_method["wald"]) < N_PROFILE_SAMPLES:
                X = np.c_[rng.standard_normal(n_rows), np.arange(n_rows) < n_rows / 4]
                y = draw_labels(rng, X, coef)
                if len(set(y)) < len(coef):
                    continue
                with warnings.catch_warnings(action="ignore", category=sl.SeparationWarning):
                    inference = sl.infer(model.fit(X, y), X, y)
                if not sl.check_existence(X, y).exists:
                    n_separated += 1
                for method, masks in masks_by_method.items():
                    masks.append(is_covered(inference.conf_int(method=method), coef))
            print_row(
                name,
                "Firth's" if inference.is_firth else "maximum likelihood",
                *map(format_coverage, masks_by_method.values()),
                f"{n_separated / N_PROFILE_SAMPLES:.1%}",
            )


def print_tables():
    print_survey_table()
    print_profile_table()
