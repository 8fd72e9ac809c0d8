"""Runs the public scripts that each show a fault which was found with the real tools."""

import pytest

from tests.support.oracles import CORPUS, absent, need_installed
from tests.support.samples import python

CASES = CORPUS.with_name("cases")
NEEDS = {"command": "click", "tensorflow": "tensorflow", "huggingface": "peft", "trainers": "lightning"}
SCRIPTS = [path for kind in NEEDS for path in sorted((CASES / kind).glob("*.py"))]


@pytest.mark.parametrize("script", SCRIPTS or [None], ids=lambda path: path and path.stem)
def test_the_fault_is_gone(script, here):
    need_installed(NEEDS[script.parent.name]) if script else absent(CASES)
    python(script)
