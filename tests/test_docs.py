"""Test the examples, links and API reference of the manual against the code.

The `python` blocks of a page run in order, in one namespace. A `text` block directly after one is
its expected output, where "..." matches any text. Run this file as a script to regenerate the
figures of the tutorials.
"""

import contextlib
import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import matplotlib
import pytest
from matplotlib import pyplot

import softlogit as sl

matplotlib.use("agg")
ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n.*?^```$", re.DOTALL | re.MULTILINE)
EXAMPLE_PATTERN = re.compile(
    r"^```python\n(.*?)^```$(?:\s*```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE
)
OUTPUT_MATCH_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE

PUBLIC_OBJECTS = {name: getattr(sl, name) for name in sl.__all__} | {
    f"plot.{name}": getattr(sl.plot, name) for name in sl.plot.__all__
}
DOCUMENTED_NAMES = re.findall(r"^::: (\S+)", PAGES["docs/api.md"], re.MULTILINE)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_examples_print_documented_output(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = PAGES[page], {"__name__": "__main__"}
    examples = list(EXAMPLE_PATTERN.finditer(text))
    assert len(examples) == text.count("```python")
    with mock.patch.dict(os.environ):
        for example in examples:
            code, expected_output = example.groups()
            # The padding makes line numbers in a traceback match those of the page.
            padding = "\n" * text.count("\n", 0, example.start(1))
            exec(compile(padding + code, ROOT / page, "exec"), namespace)
            output = capsys.readouterr().out
            if expected_output is not None:
                assert doctest.OutputChecker().check_output(
                    expected_output, output, OUTPUT_MATCH_FLAGS
                ), output
    pyplot.close("all")
    if page.startswith("docs/tutorials/"):
        linked_images = {path.name for path, _ in find_links(page) if path.suffix == ".png"}
        assert linked_images == {path.name for path in tmp_path.glob("*.png")}


def test_python_code_blocks_use_python_language_tag():
    languages = {
        language for text in PAGES.values() for language in CODE_BLOCK_PATTERN.findall(text)
    }
    assert {language for language in languages if language.lower().startswith("py")} == {"python"}


def find_docstring_examples():
    finder = doctest.DocTestFinder()
    public_objects = {
        name: public_object
        for name, public_object in PUBLIC_OBJECTS.items()
        if public_object is not sl.plot
    }
    doctests = [
        test
        for name, public_object in public_objects.items()
        for test in finder.find(public_object, name, False, {})
    ]
    return {test.name: test for test in doctests if test.examples}


@pytest.mark.parametrize("name", find_docstring_examples())
def test_docstring_examples_pass(name):
    report = []
    result = doctest.DocTestRunner(verbose=False).run(
        find_docstring_examples()[name], out=report.append
    )
    assert not result.failed, "".join(report)


def test_all_docstring_examples_are_collected():
    source_paths = Path(sl.__file__).parent.rglob("*.py")
    n_prompts = sum(path.read_text(encoding="utf-8").count(">>> ") for path in source_paths)
    assert n_prompts == sum(len(test.examples) for test in find_docstring_examples().values())


def test_convergence_example_prints_medians_and_saves_figure(tmp_path):
    command = [sys.executable, ROOT / "examples" / "convergence.py", tmp_path / "picture.png"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    medians = [float(median) for median in re.findall(r"median (.*)", output)]
    assert medians[::5] == pytest.approx([1.5, 1.05], abs=0.04)
    assert (tmp_path / "picture.png").stat().st_size > 10_000


def find_anchors(path):
    """Return the anchors that GitHub derives from headings, and mkdocstrings from API names."""
    prose = CODE_BLOCK_PATTERN.sub("", path.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    slugs = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return slugs.union(DOCUMENTED_NAMES) if path.name == "api.md" else slugs


def find_links(page):
    """Yield the path and the anchor of each relative link or image in `page`."""
    prose = re.sub(r"`[^`]*`", "", CODE_BLOCK_PATTERN.sub("", PAGES[page]))
    for target in re.findall(r'(?:\]\(|\b(?:src|href)=")([^\s)"]+)', prose):
        if ":" not in target:
            file, _, anchor = target.partition("#")
            yield ((ROOT / page).parent / file if file else ROOT / page), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken_links = [
        f"{path.name}#{anchor}"
        for path, anchor in find_links(page)
        if not path.exists() or (anchor and anchor not in find_anchors(path))
    ]
    assert broken_links == []


@pytest.mark.skipif(not (ROOT / "mkdocs.yml").exists(), reason="The wheel tests lack mkdocs.yml.")
def test_navigation_lists_every_page():
    config = (ROOT / "mkdocs.yml").read_text(encoding="utf-8")
    listed_pages = {f"docs/{path}" for path in re.findall(r"\S+\.md$", config, re.MULTILINE)}
    assert listed_pages == {page for page in PAGES if page.startswith("docs/")}


def test_api_reference_lists_every_public_name():
    assert sorted(DOCUMENTED_NAMES) == sorted(f"softlogit.{name}" for name in sl.__all__)


def takes_user_arguments(public_object):
    """Return False for modules, exceptions and the result classes that users do not construct."""
    is_estimator = inspect.isclass(public_object) and hasattr(public_object, "fit")
    return is_estimator or public_object is sl.CrossEntropy or inspect.isroutine(public_object)


@pytest.mark.parametrize(
    "name", [name for name in PUBLIC_OBJECTS if takes_user_arguments(PUBLIC_OBJECTS[name])]
)
def test_docstring_names_every_parameter(name):
    """A short function may name its parameters in prose, and `plot` documents the common ones."""
    docstring = inspect.getdoc(PUBLIC_OBJECTS[name])
    parameters = inspect.signature(PUBLIC_OBJECTS[name]).parameters.values()
    expected = [
        parameter.name for parameter in parameters if parameter.kind != parameter.VAR_POSITIONAL
    ]

    section = re.search(r"^Parameters\n-+\n(.*?)(\n\n|\Z)", docstring, re.DOTALL | re.MULTILINE)
    if section:
        actual = ", ".join(re.findall(r"^(\w.*?) : ", section[1], re.MULTILINE)).split(", ")
    else:
        prose = docstring + (sl.plot.__doc__ if name.startswith("plot.") else "")
        actual = set(re.findall(r"\w+", prose)).intersection(expected)

    assert section or inspect.isroutine(PUBLIC_OBJECTS[name])
    assert sorted(actual) == sorted(expected)


if __name__ == "__main__":
    with contextlib.chdir(ROOT / "docs" / "tutorials"):
        for page in PAGES:
            if page.startswith("docs/tutorials/"):
                namespace = {}
                for code, _ in EXAMPLE_PATTERN.findall(PAGES[page]):
                    exec(code, namespace)
