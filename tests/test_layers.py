"""Test that the imports follow the layers of docs/architecture.md.

An installed wheel has no Cython sources, so only its Python sources are checked.
"""

import ast
import re
from pathlib import Path

import pytest

import softlogit

PACKAGE_DIRECTORY = Path(softlogit.__file__).parent
SOURCE_DIRECTORY = Path(__file__).parents[1] / "src"
# A layer may import only from itself and from later layers in this list.
LAYERS = [
    "__init__",
    "serialization",
    "plot",
    "estimators",
    "api",
    "inference",
    "inputs",
    "fitting",
    "analysis",
    "solvers",
    "preconditioners",
    "objective",
    "designs",
    "cost_model",
    "limits",
    "kernels",
    "records",
    "array_types",
]
SOURCE_PATHS = sorted(
    path.relative_to(PACKAGE_DIRECTORY)
    for path in PACKAGE_DIRECTORY.rglob("*")
    if path.suffix in {".py", ".pyi", ".pyx", ".pxd"}
)
CYTHON_IMPORT = re.compile(r"^ *(?:from +([\w.]+) +)?c?import +([\w.]*)", re.MULTILINE)


def get_layer_depth(name):
    return LAYERS.index(name) if name in LAYERS else 0


def get_layer(source_path):
    return Path(source_path.parts[0]).stem


def find_imports(source_path):
    """Return the components of each dotted name that `source_path` imports, in any scope."""
    text = (PACKAGE_DIRECTORY / source_path).read_text(encoding="utf-8")
    if source_path.suffix in {".pyx", ".pxd"}:
        names = [".".join(filter(None, groups)) for groups in CYTHON_IMPORT.findall(text)]
    else:
        names = []
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                names += [f"{module}.{alias.name}" for alias in node.names]
    return [name.split(".") for name in names]


IMPORTS = [
    (source_path, name) for source_path in SOURCE_PATHS for name in find_imports(source_path)
]


def list_violations(is_violation):
    return [
        f"{source_path}: {'.'.join(name)}"
        for source_path, name in IMPORTS
        if is_violation(source_path, name)
    ]


def test_every_file_is_in_a_layer():
    assert {get_layer(source_path) for source_path in SOURCE_PATHS} == set(LAYERS)


def test_imports_are_absolute():
    """A relative import would bypass test_no_module_imports_higher_layer."""
    assert list_violations(lambda _, name: not name[0]) == []


def test_no_module_imports_higher_layer():
    def imports_higher_layer(source_path, name):
        return name[0] == "softlogit" and get_layer_depth("".join(name[1:2])) < get_layer_depth(
            get_layer(source_path)
        )

    assert list_violations(imports_higher_layer) == []


@pytest.mark.skipif(not SOURCE_DIRECTORY.exists(), reason="A wheel has no Cython sources.")
def test_blas_callers_cimport_blas_int():
    """A C int also compiles, but only against builds of SciPy with 32-bit BLAS integers."""
    source_texts = [path.read_text("utf-8") for path in SOURCE_DIRECTORY.rglob("*.p[xy][dx]")]
    callers = [text for text in source_texts if re.search("cython_(blas|lapack)", text)]
    assert callers
    assert all(re.search(r"cython_blas cimport \(?\s*blas_int\b", text) for text in callers)


def test_nothing_below_inputs_imports_scikit_learn():
    importing_layers = {
        get_layer(source_path) for source_path, name in IMPORTS if name[0] == "sklearn"
    }
    assert "estimators" in importing_layers
    assert importing_layers <= set(LAYERS[: get_layer_depth("inputs") + 1])


@pytest.mark.parametrize("page", ["architecture.md", "references.md"])
def test_file_paths_in_manual_exist(page):
    root = Path(__file__).parents[1]
    text = (root / "docs" / page).read_text(encoding="utf-8")
    names = re.findall(r"`(\w+/[\w/]+\.\w+)`", text)
    assert names
    directories = (root, root / "src" / "softlogit")
    assert [
        name for name in names if not any((directory / name).exists() for directory in directories)
    ] == []
