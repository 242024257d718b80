"""Replace the AttributeError with which scikit-learn's searches fail on a Dask frame."""

import sys
from types import FrameType

from softlogit.inputs.frames.dataframes import is_dask_frame_or_series

# The number of callers that are inspected, which allows for a few nested meta-estimators.
MAX_INSPECTED_FRAMES = 10


def check_not_splitting_dask_frame() -> None:
    """Raise an error if scikit-learn is about to select rows of a Dask frame by position.

    `GridSearchCV` and `cross_validate` fail on such a frame before they call `fit`. The only method
    of the estimator that runs first is `__sklearn_tags__`, which does not receive X, so X is read
    from the caller's frame.
    """
    if "dask.dataframe" not in sys.modules:
        return
    frame: FrameType | None = sys._getframe(1)
    for _ in range(MAX_INSPECTED_FRAMES):
        if frame is None:
            return
        if frame.f_code.co_name == "_safe_split" and any(
            is_dask_frame_or_series(frame.f_locals.get(name)) for name in ("X", "y")
        ):
            # The tags of a Pipeline would suppress a ValueError or a TypeError.
            raise NotImplementedError(
                "GridSearchCV, cross_validate and scikit-learn's other searches select rows by "
                "position, which a Dask frame does not support. Use softlogit.LogisticRegressionCV"
                ", which tunes C and l1_ratio on Dask data. If X fits in memory, use "
                "X, y = dask.compute(X, y)."
            )
        frame = frame.f_back
