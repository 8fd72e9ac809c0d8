"""Runs a page's `python` and `console` blocks in order. `.ci/run` runs the `sh` ones."""

import os
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

from click.testing import CliRunner

from bundle._cli import command
from tests.support.oracles import need
from tests.support.servers import LOOPBACK

_ORACLES = {
    "torch",
    "jax",
    "optax",
    "flax",
    "tensorflow",
    "keras",
    "lightning",
    "accelerate",
    "transformers",
    "peft",
    "torchdata",
}


def blocks(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def _run_console(block):
    for line, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        program, *arguments = shlex.split(re.sub(r"\$(\w+)", lambda name: os.environ[name[1]], line))
        assert program == "tensorbundle"
        result = CliRunner().invoke(command, arguments, prog_name=program, catch_exceptions=False)
        found, wanted = (
            re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "TIME", text) for text in (result.output, expected)
        )
        assert found == wanted if expected else result.exit_code == 0, f"{line}\n{result.output}"


def run(page, request):
    code, names = "".join(text for _, text in blocks(page)), {"__name__": "__main__"}
    for module in _ORACLES & set(re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)):
        need(module)
    monkeypatch = request.getfixturevalue("monkeypatch")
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
        for name, text in re.findall(
            r"^```yaml (\S+)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
        ):
            Path(name).write_text(text, "utf-8")
        for language, text in blocks(page):
            if language == "console":
                _run_console(text)
            else:
                exec(compile(text, page.name, "exec"), names)
    return names
