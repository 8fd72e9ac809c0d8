"""Runs whose state is sharded over real CPU ranks. The scripts kill them, and compare the results."""

from pathlib import Path

import pytest

from tests.support.oracles import need_installed
from tests.support.samples import posix_only, python

HERE = Path(__file__).parent
pytestmark = posix_only


@pytest.mark.parametrize(
    "job",
    [
        "killed 1",
        "killed 2",
        "killed 3",
        "moved",
        "settings",
        "inside_an_accelerator",
        "troubles",
        "changed_and_exported",
    ],
)
def test_a_deepspeed_engine(here, job):
    need_installed("deepspeed")
    python(HERE / "engines.py", *job.split())


@pytest.mark.parametrize("strategy", ["zero2", "zero3", "FULL_STATE_DICT", "SHARDED_STATE_DICT", "tensor"])
def test_the_trainer(here, strategy):
    need_installed("deepspeed"), need_installed("transformers")
    python(HERE / "sharded_trainers.py", strategy)


def test_a_pipeline(here):
    need_installed("torch")
    python(HERE / "stages.py")
