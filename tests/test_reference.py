"""docs/api.md lists exactly the public names, and each has a docstring with an example that works."""

import ast
import doctest
import importlib
import inspect
import re
import runpy
import textwrap
from functools import cache

import numpy as np
import pytest
from make_corpus import make_corpus
from support import ROOT

import feedline as fl

PUBLIC = runpy.run_path(ROOT / "docs/reference.py")["public_names"]()
# Their libraries are installed only for tests/frameworks, so these modules are parsed and not imported.
FRAMEWORKS = {f"feedline.integrations.{name}" for name in ("accelerate", "lightning", "torchtitan", "transformers")}


@cache
def statements(module):
    return ast.parse((ROOT / "src" / f"{module.replace('.', '/')}.py").read_text()).body


def definition(module, name):
    for node in statements(module):
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return definition(node.module, name)
        if getattr(node, "name", None) == name:
            return node
    raise LookupError(f"{module} has no {name}")


def docstrings(module):
    """Yields each public name and member, with its own docstring: one from a base class does not count."""
    for name, members in PUBLIC[module].items():
        if module in FRAMEWORKS:
            node = definition(module, name)
            yield name, ast.get_docstring(node)
            inner = {getattr(each, "name", None): each for each in node.body}
            yield from ((f"{name}.{member}", ast.get_docstring(inner[member])) for member in members)
            continue
        value = getattr(importlib.import_module(module), name)
        yield name, value.__doc__
        for member in members:
            yield f"{name}.{member}", getattr(value, member).__doc__


def exported(module):
    if module in FRAMEWORKS:
        (line,) = [node for node in statements(module) if ast.unparse(node).startswith("__all__ =")]
        return set(ast.literal_eval(line.value))
    imported = importlib.import_module(module)
    return {name for name in getattr(imported, "__all__", dir(imported)) if f"{module}.{name}" not in PUBLIC}


@pytest.mark.parametrize("module", PUBLIC)
def test_the_page_lists_what_the_module_exports(module):
    assert set(PUBLIC[module]) == exported(module)


def test_the_page_lists_every_integration():
    files = (ROOT / "src/feedline/integrations").glob("[!_]*.py")
    assert {f"feedline.integrations.{file.stem}" for file in files} <= PUBLIC.keys()


@pytest.mark.parametrize("kind", [fl.Dataset, fl.Loader, fl.EvalLoader])
def test_the_page_lists_every_member(kind):
    assert set(PUBLIC["feedline"][kind.__name__]) == {name for name in dir(kind) if not name.startswith("_")}


@pytest.mark.parametrize("module", PUBLIC)
def test_every_name_has_a_docstring_with_an_example_that_works(module, tmp_path, monkeypatch):
    """Examples after `>>>` are run. Those in fences need a model or outside data, and are only compiled."""
    monkeypatch.chdir(tmp_path)
    make_corpus(tmp_path / "data/web", 600)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for name, docstring in docstrings(module):
        text, _, examples = inspect.cleandoc(docstring or "").partition("\n\nExamples:\n")
        test = doctest.DocTestParser().get_doctest(examples, {"fl": fl, "np": np, "__name__": name}, name, module, 0)
        fenced = re.findall(r"```python\n(.*?)```", textwrap.dedent(examples), re.DOTALL)
        assert text and (test.examples or fenced), f"{name} needs a docstring with a section 'Examples:'"
        for code in fenced:
            compile(code, name, "exec")
        assert not runner.run(test).failed, name
