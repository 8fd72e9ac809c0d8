"""What the tests compare against. A user may lack it; CI may not."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CORPUS = ROOT.parent / "shared" / "corpus"
RELEASES = ["cc135bc", "35db6e4", "805280f"]
REQUIRED = bool(os.environ.get("TENSORBUNDLE_REQUIRE_ORACLES"))

takes_long = pytest.mark.skipif(not REQUIRED, reason="it takes long; TENSORBUNDLE_REQUIRE_ORACLES=1 runs it")


def absent(what):
    (pytest.fail if REQUIRED else pytest.skip)(f"needs {what}")


def need(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        absent(module)


def need_installed(module):
    """For one that only a child process imports."""
    return importlib.util.find_spec(module) or absent(module)


def need_program(name):
    return shutil.which(name) or absent(name)


def corpus_cases(kind):
    return sorted(path.parent.name for path in (CORPUS / kind).glob("*/expected.json")) or [None]


def corpus_case(kind, name):
    return CORPUS / kind / name if name else absent(CORPUS)
