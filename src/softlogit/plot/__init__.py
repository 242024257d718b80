"""Plot results. Each function draws on `ax`, or on a new figure, and returns the Axes.

The functions require matplotlib, which the extra `plot` installs.
"""

from softlogit.plot.calibration_curves import calibration
from softlogit.plot.fits import coefficient_paths, convergence, cv_curve, selected_features
from softlogit.plot.forest import odds_ratios
from softlogit.plot.margin_curves import probabilities

__all__ = [
    "calibration",
    "coefficient_paths",
    "convergence",
    "cv_curve",
    "odds_ratios",
    "probabilities",
    "selected_features",
]


def __dir__() -> list[str]:
    """Return only the public names, so that `help` does not trigger the matplotlib imports."""
    return __all__
