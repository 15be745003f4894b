"""The pages' links are valid, and the generated pages are current."""

import re
import runpy

import pytest

from support import ROOT

README = ROOT / "README.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "examples/README.md", *MANUAL_PAGES]


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def find_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        yield (page.parent / file).resolve() if file else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_exist(page):
    for target, anchor in find_links(page):
        assert target.exists()
        assert not anchor or anchor in find_anchors(target), f"{target}#{anchor}"


def test_readme_links_to_every_page():
    linked_paths = {target for target, _ in find_links(README)}
    assert {page for page in MANUAL_PAGES if page.parent.name != "measured"} <= linked_paths


def test_generated_pages_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/tools")
    for page, text in runpy.run_path(str(ROOT / "docs/tools/reference.py"))[
        "generate_pages"
    ]().items():
        assert page.read_text(encoding="utf-8") == text, "Run `make reference`."
        assert "|  |" not in text, f"An entry on {page.name} has no description."
