"""Test that scikit-learn's searches on a Dask frame raise an error that names the alternative."""

import dask.dataframe as dd
import pandas as pd
import pytest
import reference
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import softlogit as sl


def test_searches_on_a_dask_frame_name_the_cv_estimator():
    X, y = reference.make_dataset(60, 2)
    frame = dd.from_pandas(pd.DataFrame(X, columns=["a", "b"]).assign(y=y), 2)
    message = r"Use softlogit\.LogisticRegressionCV"
    with pytest.raises(NotImplementedError, match=message):
        GridSearchCV(sl.LogisticRegression(), {"C": [1, 2]}).fit(frame[["a", "b"]], frame["y"])
    with pytest.raises(NotImplementedError, match=message):
        cross_val_score(make_pipeline(sl.LogisticRegression()), frame[["a", "b"]], y)
