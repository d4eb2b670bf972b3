"""The manual's examples run, its reference is current, and its site builds."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack

import datasets
import nbformat
import pytest
from engine_rig import serving
from helpers import ROOT
from nbclient import NotebookClient

from docs import build_reference

GUIDES = ("first-clip", "faster", "datasets", "robots", "serving", "many-gpus", "checkpoints")
PAGES = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in GUIDES)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore")
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    assert blocks
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    with ExitStack() as stack:
        if any("8000" in block for block in blocks):
            server = stack.enter_context(serving(None, tmp_path / "jobs"))
            blocks = [block.replace("8000", server.url.rpartition(":")[2]) for block in blocks]
        names = {}
        for block in blocks:
            exec(compile(block, os.fspath(page), "exec"), names)


@pytest.fixture(scope="module")
def reference():
    return build_reference.pages()


def test_the_reference_is_current(reference):
    stored = {page.name: page.read_text() for page in build_reference.FOLDER.glob("*.md")}
    assert stored == reference, "Run `make reference`."


def test_every_field_flag_and_route_is_described(reference):
    from cosmos3.request.sources import FIELDS

    assert set(FIELDS) <= set(re.findall(r"^\| `(\w+)` \|", reference["request-fields.md"], flags=re.MULTILINE))
    for page in ("commands.md", "routes.md"):
        assert re.findall(r"^\| `[^`]*` \|  \|$", reference[page], flags=re.MULTILINE) == []


def words(page):
    return len(page.read_text().split())


def test_the_manual_stays_short():
    benchmarks = ROOT / "docs" / "benchmarks.md"
    written = {*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")} - {benchmarks, ROOT / "CHANGELOG.md"}
    assert sum(map(words, written)) <= 13_000
    assert words(benchmarks) <= 3_000


def test_the_site_builds_with_search():
    subprocess.run(["make", "--old-file", "install-dev", "docs", f"BIN={sys.prefix}/bin"], cwd=ROOT, check=True)
    assert "guidance_rounding" in (ROOT / "build" / "site" / "search" / "search_index.json").read_text()


def test_the_notebook_runs_and_shows_its_clips(tmp_path):
    notebook = nbformat.read(ROOT / "samples" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    assert sum("<video" in data.get("text/html", "") for data in shown) == 3
    assert "image/png" in shown[-1]
