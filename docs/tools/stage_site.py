"""Copies the site's sources to build/manual, from which `make docs` builds the site.

The pages use the repository's relative paths, so that they also work as plain Markdown. A site
has a single source directory, so this adds the README and each linked file outside docs/, and
rewrites the links.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
DOCS_DIRECTORY = ROOT / "docs"
_LINK_PATTERN = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")
_CODE_PATTERN = re.compile(r"(```.*?```|`[^`\n]+`)", re.DOTALL)
_EXTERNAL_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "examples/README.md": "examples.md",
}


def stage_site(output_directory: Path) -> None:
    """Replace the contents of `output_directory` with the site's sources."""
    shutil.rmtree(output_directory, ignore_errors=True)
    shutil.copytree(DOCS_DIRECTORY, output_directory, ignore=shutil.ignore_patterns("tools"))
    linked_paths: set[Path] = set()
    for page in _list_pages():
        text = _rewrite_links(page, linked_paths)
        (output_directory / _get_site_path(page)).write_text(text, encoding="utf-8")
    for path in linked_paths - _EXTERNAL_PAGES.keys():
        # Zensical reports the link to a file that does not exist.
        if path.is_file() and not path.is_relative_to(DOCS_DIRECTORY):
            listing = output_directory / _get_site_path(path)
            listing.parent.mkdir(parents=True, exist_ok=True)
            listing.write_text(_format_listing(path), encoding="utf-8")


def check_navigation(navigation: object) -> None:
    """Exit unless `navigation` lists exactly the manual's pages. Zensical does not check this."""
    listed_pages = set(re.findall(r"[\w/-]+\.md", str(navigation)))
    pages = {_get_site_path(page) for page in _list_pages() if page.parent.name != "measured"}
    if omitted_pages := pages - listed_pages:
        sys.exit(f"error: the nav of mkdocs.yml omits {', '.join(sorted(omitted_pages))}.")
    if unknown_pages := listed_pages - pages:
        sys.exit(f"error: the nav of mkdocs.yml has no file {', '.join(sorted(unknown_pages))}.")


def _list_pages() -> list[Path]:
    return [*_EXTERNAL_PAGES, *DOCS_DIRECTORY.rglob("*.md")]


def _rewrite_links(page: Path, linked_paths: set[Path]) -> str:
    """Return the text of `page` with site paths in its links. Add the targets to `linked_paths`."""

    def rewrite_link(link: re.Match[str]) -> str:
        target = (page.parent / link[0]).resolve()
        linked_paths.add(target)
        page_directory = Path(_get_site_path(page)).parent
        return Path(os.path.relpath(_get_site_path(target), page_directory)).as_posix()

    segments = _CODE_PATTERN.split(page.read_text(encoding="utf-8"))
    segments[::2] = [_LINK_PATTERN.sub(rewrite_link, prose) for prose in segments[::2]]
    return "".join(segments)


def _format_listing(path: Path) -> str:
    title = path.relative_to(ROOT).as_posix()
    return f"# `{title}`\n\n````{path.suffix[1:].lower()}\n{path.read_text('utf-8')}````\n"


def _get_site_path(path: Path) -> str:
    if path.is_relative_to(DOCS_DIRECTORY):
        return path.relative_to(DOCS_DIRECTORY).as_posix()
    return _EXTERNAL_PAGES.get(path) or f"source/{path.relative_to(ROOT).as_posix().lstrip('.')}.md"


if __name__ == "__main__":
    config = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))
    check_navigation(config["nav"])
    stage_site(ROOT / config["docs_dir"])
