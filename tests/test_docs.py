"""The manual's examples, links and tables, and the demo."""

import re

import pytest
from support import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
@pytest.mark.usefixtures("only_listed_kernels")
def test_examples_run(page):
    exec("\n".join(examples(page)), {})


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub("[,.`]", "", h).replace(" ", "-") for h in headings], (
                    anchor
                )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_have_a_header_and_even_rows(page):
    for table in re.findall(r"(?:^\|.*\n)+", page.read_text("utf-8"), re.MULTILINE):
        rows = table.splitlines()
        assert set(rows[1]) == set("| -"), rows[0]
        assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1, rows[0]


@pytest.mark.slow
def test_the_demo_scores_every_rule():
    output = run_python("-m", "fastproto.demo")
    assert len(re.findall(r"\d% +[\d.]+%", output)) == 11
    assert float(re.search(r"same neighbours +([\d.]+)%", output)[1]) > 99.9
