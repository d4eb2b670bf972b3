"""The manual points only at things that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FOLDERS = "cosmos3|pipelines|quant|tests|benchmarks|training|samples|docs"
SOURCES = [path.as_posix() for folder in FOLDERS.split("|") for path in (ROOT / folder).rglob("*.py")]
TARGETS = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), flags=re.MULTILINE)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def missing_names(page):
    """Paths from the repository's root, source files by any name, modules to run, and make's targets."""
    text = page.read_text()
    paths = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./-]*[\w/]", text)
    paths += [f"{name.replace('.', '/')}.py" for name in re.findall(r"python -m (\w+(?:\.\w+)+)", text)]
    yield from (path for path in paths if not (ROOT / path).exists())
    for name in re.findall(r"`([\w/]+\.py)`", text):
        if not any(source.endswith(f"/{name}") for source in SOURCES):
            yield name
    yield from set(re.findall(r"(?:`|^)make ([\w-]+)(?:`|$| +#)", text, flags=re.MULTILINE)).difference(TARGETS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_name_resolves(page):
    assert [*broken_links(page), *missing_names(page)] == []


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", prose(ROOT / "README.md")))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES} - linked == {"README.md"}


def test_each_kind_of_fault_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `real` heading\n[a](#a-real-heading) [b](#gone) [c](gone.md) [d](page.md#gone)\n"
        "`quant/ops.py` `quant/gone` `gone.py` `python -m benchmarks.gone` `make test` `make gone`\n"
    )
    assert list(broken_links(page)) == ["#gone", "gone.md", "page.md#gone"]
    assert list(missing_names(page)) == ["quant/gone", "benchmarks/gone.py", "gone.py", "gone"]
