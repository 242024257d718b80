"""Multinomial logistic regression for multicore CPUs."""

import sys as _sys
from importlib import import_module as _import_module
from importlib.metadata import version as _version

# Importing scikit-learn sets KMP_DUPLICATE_LIB_OK, without which our libomp aborts if PyTorch has
# initialized its own. On Linux, our OpenMP runtime must load first instead: under OMP_PROC_BIND,
# scikit-learn's libgomp would restrict it to one CPU. `import_module` is used because an import
# statement would be deferred under `-X lazy_imports=all`.
if _sys.platform == "linux":
    _import_module("softlogit.kernels.runtime.parallel")
else:
    _import_module("sklearn")

from softlogit import plot, serialization
from softlogit.analysis.spectrum.intervals import Interval, SpectralBounds, StepRange
from softlogit.api.build_info import build_info
from softlogit.api.coefficients import closed_form_estimate, convert_coefficients
from softlogit.api.cross_entropy import CrossEntropy
from softlogit.api.existence import check_existence
from softlogit.api.feature_selection import group_sparse_path, sqr
from softlogit.api.fit_warnings import SeparationWarning
from softlogit.api.gradient_descent import gradient_descent
from softlogit.api.infer import infer, multinom
from softlogit.api.metrics import log_loss, neg_log_loss_scorer
from softlogit.api.regularization_path import regularization_path
from softlogit.api.spectrum import bohning_bound, hessian_extremes, spectral_bounds, steps_for_rate
from softlogit.estimators.firth import FirthLogisticRegression
from softlogit.estimators.group_sparse import GroupSparseLogisticRegression
from softlogit.estimators.group_sparse_cv import GroupSparseLogisticRegressionCV
from softlogit.estimators.logistic import LogisticRegression
from softlogit.estimators.logistic_cv import LogisticRegressionCV
from softlogit.estimators.multilabel import MultilabelLogisticRegression
from softlogit.fitting.best_subset.size_selection import SizePath
from softlogit.fitting.existence_result import Existence
from softlogit.fitting.multilabel.result import MultilabelResult
from softlogit.fitting.regularization_path import RegularizationPath
from softlogit.fitting.result import FitResult, History, Iterate
from softlogit.inference.estimates import Contrasts, Estimates, Probabilities
from softlogit.inference.formatting import Summary
from softlogit.inference.hypothesis_results import ChiSquare, FTest
from softlogit.inference.result import Inference
from softlogit.kernels.runtime.resources import MemoryLimitError
from softlogit.serialization import restore

__version__ = _version("softlogit")

__all__ = [
    "ChiSquare",
    "Contrasts",
    "CrossEntropy",
    "Estimates",
    "Existence",
    "FTest",
    "FirthLogisticRegression",
    "FitResult",
    "GroupSparseLogisticRegression",
    "GroupSparseLogisticRegressionCV",
    "History",
    "Inference",
    "Interval",
    "Iterate",
    "LogisticRegression",
    "LogisticRegressionCV",
    "MemoryLimitError",
    "MultilabelLogisticRegression",
    "MultilabelResult",
    "Probabilities",
    "RegularizationPath",
    "SeparationWarning",
    "SizePath",
    "SpectralBounds",
    "StepRange",
    "Summary",
    "bohning_bound",
    "build_info",
    "check_existence",
    "closed_form_estimate",
    "convert_coefficients",
    "gradient_descent",
    "group_sparse_path",
    "hessian_extremes",
    "infer",
    "log_loss",
    "multinom",
    "neg_log_loss_scorer",
    "plot",
    "regularization_path",
    "restore",
    "spectral_bounds",
    "sqr",
    "steps_for_rate",
]

# Unlike globals(), getattr resolves lazy imports.
serialization.register_public_objects(getattr(_sys.modules[__name__], name) for name in __all__)
