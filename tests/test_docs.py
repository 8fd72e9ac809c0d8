"""The docs' examples run, and the docs name everything that is public."""

import os
import re
from pathlib import Path

import pytest

import bundle
from bundle._cli import command
from tests.support import pages
from tests.support.oracles import ROOT
from tests.support.samples import python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_INPUTS = ["translating.md"]  # tests/ops/test_translate.py makes their inputs, and runs them.


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if pages.blocks(page) and page.name not in WITH_INPUTS],
    ids=lambda page: page.name,
)
def test_examples(page, here, request):
    pages.run(page, request)
    assert os.listdir()


def test_the_example():
    assert python(ROOT / "tools" / "example.py").stdout.count("they are equal") == 3


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            path = Path(page.parent, target) if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], (
                anchor
            )


def test_every_public_name_and_flag_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    flags = [
        option
        for verb in command.list_commands(None)
        for parameter in command.get_command(None, verb).params
        for option in parameter.opts
        if option.startswith("-")
    ]
    names = [*bundle.__all__, *bundle.ops.__all__, *bundle.pytorch.__all__, *flags]
    assert [name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", text)] == []
