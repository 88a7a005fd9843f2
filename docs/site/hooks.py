"""Turns pages that are written for a git host into a site that stands alone.

The README becomes the home page. Any other file or folder outside docs/ that a page links to
becomes a page under source/. On an API page, each name in a table gets its docstring below it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
TOP_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
LANGUAGES = {
    ".cmake": "cmake",
    ".cpp": "cpp",
    ".h": "cpp",
    ".md": "markdown",
    ".py": "python",
    ".toml": "toml",
    ".txt": "text",
}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[#)])")
API_NAME = re.compile(r"^\| \[`(\w+)`\]\(\S+\.py\)", re.MULTILINE)
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages from outside docs/, and points all links at the site's own pages."""
    waiting = [*TOP_PAGES, *(f"docs/{file.src_uri}" for file in files.documentation_pages())]
    known = set(waiting)
    while waiting:
        path = waiting.pop()
        text, targets = _with_site_links(_markdown_of(path), path)
        outside = {target for target in targets if not target.startswith("docs/")}
        waiting += sorted(outside - known)
        known |= outside
        if file := files.get_file_from_path(_page_of(path)):
            file.content_string = text
        else:
            files.append(File.generated(config, _page_of(path), content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Keeps source files out of the search."""
    if page.file.src_uri.startswith("source/"):
        page.meta["search"] = {"exclude": True}
    return markdown


def _page_of(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return TOP_PAGES.get(path, f"source/{path}.md")


def _markdown_of(path: str) -> str:
    if path.startswith("docs/api/"):
        return _with_docstrings((ROOT / path).read_text())
    if path.startswith("docs/") or path in TOP_PAGES:
        return (ROOT / path).read_text()
    if (ROOT / path).is_file():
        language = LANGUAGES.get(Path(path).suffix, "text")
        return f"# `{path}`\n\n````{language}\n{(ROOT / path).read_text()}\n````\n"
    shown = (each for each in (ROOT / path).rglob("*") if each.suffix in LANGUAGES)
    names = sorted(each.relative_to(ROOT / path).as_posix() for each in shown)
    links = (f"- [`{name}`]({Path(path).name}/{name})\n" for name in names)
    return f"# `{path}`\n\n{''.join(links)}"


def _with_site_links(text: str, path: str) -> tuple[str, set[str]]:
    """Also returns where the links lead, as paths in the repository. Code is left alone."""
    targets = set()

    def relinked(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        if not (ROOT / target).exists():
            return link[0]  # for MkDocs to report
        targets.add(target)
        return posixpath.relpath(_page_of(target), posixpath.dirname(_page_of(path)) or ".")

    pieces = re.split(r"(?ms)(^ *(`{3,})\w*$.*?^ *\2$)", text)
    pieces[::3] = [LINK.sub(relinked, prose) for prose in pieces[::3]]
    del pieces[2::3]  # the fence, which the pattern captures a second time
    return "".join(pieces), targets


def _with_docstrings(text: str) -> str:
    module = text.partition("\n")[0].strip("# `")

    def expanded(table: re.Match[str]) -> str:
        directives = (f"\n::: {module}.{name}\n" for name in API_NAME.findall(table[0]))
        return API_NAME.sub(rf"| [`\1`][{module}.\1]", table[0]) + "".join(directives)

    return TABLE.sub(expanded, text)
