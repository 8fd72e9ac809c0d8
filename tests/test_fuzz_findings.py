"""Inputs with which tools/fuzz.py once broke a parser."""

from pathlib import Path

import pytest

from tests.support import fuzzing

FINDINGS = sorted((Path(__file__).with_name("fixtures") / "fuzz").iterdir())


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_it_gets_a_clear_error(path):
    assert fuzzing.run(path.read_bytes())
