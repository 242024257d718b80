"""Run scikit-learn's tests of logistic regression against softlogit's estimators.

Usage: python bench/scikit_learn_suite.py [pytest's arguments]

The tests run from scikit-learn's installation directory.
"""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from sklearn import linear_model

import softlogit as sl

TEST_FILE = Path(linear_model.__file__).parent / "tests" / "test_logistic.py"
REPLACEMENT_CLASSES = {
    name: getattr(sl, name) for name in ("LogisticRegression", "LogisticRegressionCV")
}


class ImportPatchPlugin:
    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self):
        with patch.multiple(linear_model, **REPLACEMENT_CLASSES):
            return (yield)


if __name__ == "__main__":
    # These options load scikit-learn's fixtures and ignore this project's pytest configuration.
    config_options = [
        "-c",
        os.devnull,
        f"--rootdir={TEST_FILE.parents[2]}",
        f"--confcutdir={TEST_FILE.parents[2]}",
    ]
    arguments = [str(TEST_FILE), *config_options, "-p", "no:cacheprovider", *sys.argv[1:]]
    sys.exit(pytest.main(arguments, plugins=[ImportPatchPlugin()]))
