"""The scikit-learn estimators, which validate the input, run a fit and store its result."""

from softlogit.estimators.path_estimator import build_path_estimator
from softlogit.fitting.regularization_path import RegularizationPath

RegularizationPath._build_estimator = build_path_estimator
