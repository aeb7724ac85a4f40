"""The manual's Python examples run, each page as one script."""

import re

import pytest
from make_corpus import make_corpus
from pictures import make_media
from support import ROOT

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("web", "code"):
        make_corpus(tmp_path / "data" / name, 600)
    text = page.read_text()
    if page.name == "media.md":
        make_media(tmp_path / "data")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", text, re.DOTALL))


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [title.lower().replace(" ", "-") for title in titles], (page, heading)


def test_the_readme_links_every_page():
    """It does so through the manual's contents. The site's menu has the same pages."""
    assert "(docs/README.md)" in (ROOT / "README.md").read_text()
    pages = {page.name for page in ROOT.glob("docs/*.md")}
    assert {"README.md", *re.findall(r"\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text())} == pages
    assert set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "mkdocs.yml").read_text())) == pages
