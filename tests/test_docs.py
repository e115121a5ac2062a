"""The manual's examples run, its links lead somewhere, and it lists every public name."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbellman as jb
from jaxbellman import plot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_and_links_resolve(page, tmp_path, monkeypatch, standard_promotion):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for target in re.findall(r"\]\((?!http)([^)#\s]+\.\w+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(compile(example, page.name, "exec"), namespace)


def test_every_export_is_documented():
    api = (ROOT / "docs/api.md").read_text("utf-8")
    for module in (jb, jb.problems):
        for name in module.__all__:
            assert re.search(rf"`(jb\.)?{name}\b", api), name
            assert getattr(module, name).__doc__, name


@pytest.mark.parametrize("module", [jb, jb.problems, plot], ids=lambda module: module.__name__)
def test_docstring_examples_give_their_output(module, tmp_path, monkeypatch, standard_promotion):
    monkeypatch.chdir(tmp_path)
    runner, names = (
        doctest.DocTestRunner(),
        {"jb": jb, "jax": jax, "jnp": jnp, "np": np, "plot": plot},
    )
    for name in module.__all__:
        for test in doctest.DocTestFinder().find(getattr(module, name), name, globs=names):
            runner.run(test)
    assert runner.tries and not runner.failures
