"""The API reference is current, and the docstrings that it is made from are complete."""

import re
from pathlib import Path

import pytest

from docs import make_reference

ROOT = Path(__file__).parents[1]
PUBLIC = make_reference.public_objects()


def test_the_page_is_current():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.render(), "run make docs"


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_documented(name):
    tables = [x for x in make_reference.sections(PUBLIC[name]) if x.kind.value != "text"]
    items = [
        x
        for table in tables
        if table.kind.value in ("parameters", "attributes")
        for x in table.value
    ]
    documented = {word.lstrip("*") for item in items for word in item.name.split(", ")}
    assert documented == make_reference.parameters(PUBLIC[name]).keys()


@pytest.mark.parametrize("page", ["README.md", *sorted(x.name for x in ROOT.glob("docs/*.md"))])
def test_the_manual_names_files_and_headings_that_exist(page):
    path = ROOT / page if page == "README.md" else ROOT / "docs" / page
    text = path.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        headings = (
            re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE) if anchor else []
        )
        slugs = {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}
        assert not anchor or anchor in slugs, f"{target}#{anchor}"
    for name in re.findall(r"`((?:normfast|tests|bench|csrc)/[\w/.]+)`", text):
        assert (ROOT / name).exists(), name
