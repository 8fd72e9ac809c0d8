"""Runs each page's `python` and `console` blocks in order. `.ci/run` runs the `sh` ones."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import bundle
from bundle._cli import command
from tests.support.oracles import ROOT, need
from tests.support.samples import child_environment, python
from tests.support.servers import LOOPBACK

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def run_console(block):
    environment = child_environment() | {"PYTHONUTF8": "1", "PYTHON": sys.executable}
    for line, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        script = f'tensorbundle() {{ "$PYTHON" -m bundle "$@"; }}; {line} 2>&1'
        result = subprocess.run(
            ["bash", "-c", script], env=environment, stdout=subprocess.PIPE, encoding="utf-8"
        )
        assert result.stdout == expected if expected else result.returncode == 0, f"{line}\n{result.stdout}"


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore::DeprecationWarning")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples(page, here, request, monkeypatch):
    code, names = "".join(text for _, text in blocks(page)), {}
    for module in {"torch", "jax", "optax", "tensorflow"} & set(
        re.findall(r"^import (\w+)", code, re.MULTILINE)
    ):
        need(module)
    with ExitStack() as stack:
        if "s3://" in code:
            server = request.getfixturevalue("s3_server")
            monkeypatch.setenv("ENDPOINT", server.options["endpoint_url"])
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", server.options["key"])
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", server.options["secret"])
        if "SCHEDULER" in code:
            cluster = need("distributed").LocalCluster(
                n_workers=1, host=LOOPBACK, dashboard_address=f"{LOOPBACK}:0"
            )
            monkeypatch.setenv("SCHEDULER", stack.enter_context(cluster).scheduler_address)
        for language, text in blocks(page):
            if language == "console":
                run_console(text)
            else:
                exec(compile(text, page.name, "exec"), names)
    assert os.listdir()


def test_the_example():
    assert python(ROOT / "tools" / "example.py").stdout.count("they are equal") == 3


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[^)]*\)", page.read_text("utf-8")):
            assert Path(page.parent, target).exists(), f"{page.name}: {target}"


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
