"""Time one bounded fit: python bounds_glum.py DIRECTORY C L1_RATIO TOLERANCE

bounds.py describes the files in DIRECTORY.
"""

import os
import sys

import numpy as np
from glum import GeneralizedLinearRegressor
from scipy import io
from timing import measure_best_over_threads


def main():
    os.chdir(sys.argv[1])
    C, l1_ratio, tolerance = map(float, sys.argv[2:])
    y = np.fromfile("y")
    X = (
        np.fromfile("X").reshape(-1, len(y)).T
        if os.path.exists("X")
        else io.mmread("X.mtx").tocsc()
    )
    model = GeneralizedLinearRegressor(
        family="binomial",
        alpha=1 / (C * len(y)),
        l1_ratio=l1_ratio,
        lower_bounds=np.fromfile("lower"),
        upper_bounds=np.fromfile("upper"),
        gradient_tol=tolerance,
    )
    seconds = measure_best_over_threads(lambda: model.fit(X, y), {1, os.cpu_count()}, 0.3)
    np.r_[seconds, model.coef_, model.intercept_].tofile("out")


if __name__ == "__main__":
    main()
