"""The docs' examples run, their links lead somewhere, and their figures are the recorded ones."""

import re
import runpy

import pytest

from bench import report
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def _complete_examples():
    for page in PAGES:
        for code in re.findall(r"```python\n(import .*?)```", page.read_text(), flags=re.DOTALL):
            yield pytest.param(code, id=page.name)


@pytest.mark.parametrize("code", list(_complete_examples()))
def test_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(code)
    assert "myop" in runpy.run_path("example.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^):#]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_tables_are_those_of_the_results():
    assert report.PAGE.read_text() == report.page(), "run python -m bench.report"
