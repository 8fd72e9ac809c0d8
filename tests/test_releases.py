"""The two promises, held against each release as git has it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bundle
from tests.support import pages
from tests.support.oracles import RELEASES, ROOT, absent, need_program
from tests.support.samples import assert_same, child_environment, files

PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("api", "cli", "distributed", "editing", "other-formats", "training")),
]

# Run by a release and by today's code alike.
STORE = """
import sys, numpy as np, bundle
from tests.support.samples import BUNDLE_DTYPES, random_array, save_sliced
from tests.support.stored_state import METRICS, TENSORS_ONLY, every_node
assert bundle.__file__.startswith(sys.argv[1])
rng = np.random.default_rng(0)
flat = {name: random_array(rng, name, (3, 4)) for name in BUNDLE_DTYPES}
flat |= {"large": rng.random(200_000), **{f"t{n}": rng.random(3) for n in range(300)}}
numbers = {key: array for key, array in flat.items() if array.dtype == np.float64}
bundle.save("flat", flat)
bundle.save("sharded", flat, max_shard_size=100_000)
save_sliced("sliced", flat, rng)
bundle.merge(["sliced"], "merged")
for name in ("nested", "nested.pt"):
    bundle.save(name, every_node())
bundle.save("nested-shards", every_node(), max_shard_size=16)
bundle.save("graph", TENSORS_ONLY | {"step": 3}, object_graph=True)
bundle.save("flat.pt", numbers)
bundle.save("flat.safetensors", numbers)
bundle.save("shards.safetensors", numbers, max_shard_size=2 << 20 >> 11)
bundle.save("mean", bundle.ops.cast(bundle.ops.average(["flat.pt", "flat.safetensors"]), "bfloat16"))
with bundle.CheckpointManager("run") as manager:
    for step in (1, 2):
        manager.save(step, TENSORS_ONLY, METRICS)
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run([need_program("git"), "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        absent(f"the commit {request.param}")
    subprocess.run([need_program("tar"), "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def run_in(tree, folder, script):
    folder.mkdir(exist_ok=True)
    environment = child_environment() | {"PYTHONPATH": str(tree)}
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script, tree], cwd=folder, env=environment, check=True
    )


@pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore::DeprecationWarning", "ignore::bundle.Notice"
)
@pytest.mark.parametrize("page", PAGES)
def test_its_examples_run_on_todays_code(release, page, here, request):
    pages.run(release / page, request)
    assert list(here.iterdir())


def test_what_it_stores_opens_and_is_what_todays_code_writes(release, here):
    run_in(release, here / "old", STORE)
    run_in(ROOT, here / "new", STORE)
    assert files("old") == files("new")
    assert all(bundle.ops.verify(folder).ok for folder in ("old", "old/run"))
    with bundle.CheckpointManager("old/run", max_to_keep=1) as manager:
        assert manager.restore().step == 2
        manager.save(3, {})
        assert manager.steps() == [3]


def test_it_reads_todays_steps_or_asks_for_an_upgrade(release, here):
    large = np.arange(100_000.0)
    with bundle.CheckpointManager("run", incremental=True) as manager:
        for step in range(5):
            manager.save(step, {"frozen": large, "step": step})
    bundle.save("tied", {"model": {"a": large, "b": large}})
    bundle.save("set", {"tags": {1}})
    script = """
import pytest, bundle
found = bundle.CheckpointManager("run").restore()
assert found.state["step"] == 4 and found.state["frozen"][-1] == 99_999
for name in ("tied", "set"):
    with pytest.raises(bundle.UnsupportedError, match="upgrade"):
        bundle.load(name)
"""
    run_in(release, Path(), script)
    assert_same(bundle.load("tied"), {"model": {"a": large, "b": large}})
