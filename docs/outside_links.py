"""An MkDocs hook that makes a page of the README, and of each other file that the docs link to.

So the same relative links work in a checkout and on the site.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).parent.resolve()
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files, config):
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *DOCS.rglob("*.md")]
    linked = {(page.parent / link).resolve() for page in pages for link in LINK.findall(page.read_text())}
    for path in sorted(linked | {ROOT / "README.md"}):
        if path.is_file() and not path.is_relative_to(DOCS):
            files.append(File.generated(config, _place_of(path), content=_page_of(path)))


def on_page_markdown(markdown, page, **_):
    return _relinked(markdown, Path(page.file.abs_src_path)) if page.file.abs_src_path else markdown


def _place_of(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix()
    return {"README.md": "index.md", "CONTRIBUTING.md": name, "CHANGELOG.md": name}.get(
        name, f"source/{name.lstrip('.')}.md"
    )


def _page_of(path):
    if path.suffix == ".md":
        return _relinked(path.read_text(), path)
    return f"# {path.relative_to(ROOT).as_posix()}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"


def _relinked(markdown, path):
    def on_site(link):
        return os.path.relpath(_place_of((path.parent / link[0]).resolve()), Path(_place_of(path)).parent)

    return LINK.sub(on_site, markdown)
