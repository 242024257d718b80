"""Pickle public objects by their public names, so that modules can move between releases.

Instances are stored through `restore`, and functions as attributes of `softlogit`. A class that is
stored as a value is always named by its defining module, so `STORED_MODULE_PATHS` keeps every such
path importable.
"""

import copyreg
import sys
from collections.abc import Iterable
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from softlogit.fitting.compact_array import CompactArray
from softlogit.inference.fit_state import Estimate

# The module paths that pickles may contain, and the class names in each. Never remove or rename an
# entry. When a public class moves, add its new path.
STORED_MODULE_PATHS = {
    "softlogit.analysis.estimate": ("Estimate",),
    "softlogit.analysis.inference.estimate": ("Estimate",),
    "softlogit.analysis.spectrum": ("Interval",),
    "softlogit.analysis.spectrum.intervals": ("Interval", "SpectralBounds", "StepRange"),
    "softlogit.api.alerts": ("SeparationWarning",),
    "softlogit.api.cross_entropy": ("CrossEntropy",),
    "softlogit.api.estimates": ("ChiSquare", "Contrasts", "Estimates", "FTest", "Probabilities"),
    "softlogit.api.fit_warnings": ("SeparationWarning",),
    "softlogit.api.inference": ("Inference",),
    "softlogit.api.tables": ("Summary",),
    "softlogit.estimators.firth": ("FirthLogisticRegression",),
    "softlogit.estimators.group_sparse": ("GroupSparseLogisticRegression",),
    "softlogit.estimators.group_sparse_cv": ("GroupSparseLogisticRegressionCV",),
    "softlogit.estimators.logistic": ("LogisticRegression",),
    "softlogit.estimators.logistic_cv": ("LogisticRegressionCV",),
    "softlogit.estimators.multilabel": ("MultilabelLogisticRegression",),
    "softlogit.fitting.best_subset.size_selection": ("SizePath",),
    "softlogit.fitting.existence_result": ("Existence",),
    "softlogit.fitting.multilabel.result": ("MultilabelResult",),
    "softlogit.fitting.paths.path_solver": ("RegularizationPath",),
    "softlogit.fitting.regularization_path": ("RegularizationPath",),
    "softlogit.fitting.result": ("FitResult", "History", "Iterate"),
    "softlogit.fitting.subsets.sizes": ("SizePath",),
    "softlogit.inference.estimates": ("Contrasts", "Estimates", "Probabilities"),
    "softlogit.inference.formatting": ("Summary",),
    "softlogit.inference.hypothesis_results": ("ChiSquare", "FTest"),
    "softlogit.inference.result": ("Inference",),
    "softlogit.kernels.machine": ("MemoryLimitError",),
    "softlogit.kernels.runtime.resources": ("MemoryLimitError",),
}
# The keys are the names in pickles. `register_public_objects` adds the public classes.
_classes_by_stored_name: dict[str, Any] = {"CompactArray": CompactArray, "Estimate": Estimate}


def restore(name: str, *arguments: Any) -> Any:
    """Return a new instance of the public class called `name`, whose state pickle then sets.

    This is the only function of softlogit that a pickle names. An unpickler with a list of allowed
    names needs it on that list, and there is no other reason to call it.
    """
    if (cls := _classes_by_stored_name.get(name)) is None:
        raise ValueError(
            f"A pickled class name must be registered in this release of softlogit; got {name!r}, "
            "probably from a later release. Upgrade softlogit."
        )
    return cls.__new__(cls, *arguments)


def _reduce_instance(instance: Any) -> Any:
    if isinstance(instance, Exception):
        return restore, (type(instance).__name__, *instance.args), vars(instance)
    _, (cls, *arguments), *state = instance.__reduce_ex__(2)
    return restore, (cls.__name__, *arguments), *state


def register_public_objects(public_objects: Iterable[Any]) -> None:
    """Make the functions and classes in `public_objects` pickle by their public names."""
    copyreg.pickle(CompactArray, _reduce_instance)
    for public_object in public_objects:
        if isinstance(public_object, FunctionType):
            # Classes keep their __module__, because inspect.getsource needs it.
            public_object.__module__ = "softlogit"
        elif isinstance(public_object, type):
            _classes_by_stored_name[public_object.__name__] = public_object
            copyreg.pickle(public_object, _reduce_instance)
    for module_path, class_names in STORED_MODULE_PATHS.items():
        module = _import_or_create_module(module_path)
        for name in class_names:
            setattr(module, name, _classes_by_stored_name[name])


def _import_or_create_module(module_path: str) -> ModuleType:
    """Return the module or package at `module_path`, or register an empty one if none exists.

    The import comes first, so that an empty module never shadows one that is not loaded yet.
    """
    try:
        return import_module(module_path)
    except ModuleNotFoundError as error:
        if not f"{module_path}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        return sys.modules.setdefault(module_path, ModuleType(module_path))
