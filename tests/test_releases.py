"""The two promises, held against each release as git has it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bundle
from tests.support import pages
from tests.support.oracles import RELEASES, ROOT, absent, need, need_program
from tests.support.samples import assert_same, child_environment, files, flip

PAGES = [
    "README.md",
    "docs/merging.md",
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
mean = bundle.ops.average(["flat.pt", "flat.safetensors"])
bundle.save("mean", bundle.ops.cast(mean, "bfloat16"), allow_loss=True)
with bundle.CheckpointManager("run") as manager:
    for step in (1, 2):
        manager.save(step, TENSORS_ONLY, METRICS)
"""


every_release = pytest.mark.parametrize("release", RELEASES, indirect=True)


@pytest.fixture(scope="module")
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
@pytest.mark.parametrize(
    ("release", "page"),
    [
        (commit, page)
        for commit in RELEASES
        for page in PAGES
        if (commit, page) != ("cc135bc", "docs/merging.md")
    ],
    indirect=["release"],
)
def test_its_examples_run_on_todays_code(release, page, here, request):
    text = (release / page).read_text("utf-8")  # The changelog says that the table of `diff` has changed.
    (release / page).write_text(re.sub(r"(?s)\$ tensorbundle diff .*?(?=```)", "", text), "utf-8")
    pages.run(release / page, request)
    assert list(here.iterdir())


@every_release
def test_what_it_stores_opens_and_is_what_todays_code_writes(release, here):
    run_in(release, here / "old", STORE)
    run_in(ROOT, here / "new", STORE)
    old, new = files("old"), files("new")
    assert old.keys() == new.keys()
    # A run records its history, and since 805280f a NumPy scalar in a torch file is a number.
    changed = {Path(name).name for name in old if old[name] != new[name]}
    assert changed - {"nested.pt"} == {"checkpoint", "ckpt-1.index", "ckpt-2.index"}
    assert_same(bundle.load("old/nested.pt"), bundle.load("new/nested.pt"))
    assert bundle.ops.diff("old/run", "new/run").equal
    assert all(bundle.ops.verify(folder).ok for folder in ("old", "old/run"))
    with bundle.CheckpointManager("old/run", max_to_keep=1) as manager:
        assert manager.restore().step == 2
        manager.save(3, {})
        # The first two releases did not record why step 1 was kept, so it stays.
        assert manager.steps() == ([3] if (release / "bundle/_training/mirror.py").exists() else [1, 3])


OLD_RUN = """
import shutil, numpy as np, bundle
options = {"max_to_keep": 2, "keep_every": 4, "keep_best": 1, "best_metric": "loss"}
with bundle.CheckpointManager("disk", mirror="far", **options) as manager:
    for step in range(1, 12):
        manager.save(step, {"w": np.full(2, step)})
        manager.wait()
        if step == 2:
            manager.set_metrics(2, {"loss": 0.5})
        if step == 5:
            manager._mirror.join()
            shutil.copytree("disk", "older")
    manager.save(9, manager.restore(8).state | {"w": np.full(2, 9)})
"""


@pytest.mark.parametrize("disk", ["disk", "older", "empty"])
@pytest.mark.parametrize("release", ["805280f"], indirect=True)
def test_its_run_and_mirror_go_on(release, here, disk):
    run_in(release, Path(), OLD_RUN)
    for last in (9, 13):
        with bundle.CheckpointManager(disk, mirror="far", max_to_keep=2) as manager:
            assert manager.restore().state["w"][0] == last
            for step in (last + 3, last + 4):
                manager.save(step, {"w": np.full(2, step)})
    far = bundle.CheckpointManager("far")
    assert set(far.steps()) - {10, 11} == {2, 4, 8, 12, 16, 17} and far.restore("best").step == 2
    assert bundle.ops.verify(".", recursive=True).ok


@every_release
def test_a_run_passes_to_it_and_back(release, here):
    script = """
import numpy as np, bundle
with bundle.CheckpointManager("run", max_to_keep=None) as manager:
    found = manager.restore()
    step = found.step + 1 if found else 1
    manager.save(step, {"w": np.full(2, step)})
"""
    for step in (2, 4):
        run_in(release, Path(), script)
        with bundle.CheckpointManager("run", max_to_keep=None) as manager:
            assert manager.restore().step == step - 1 == bundle.load("run")["w"][0]
            manager.save(step, {"w": np.full(2, step)})


@every_release
def test_it_reads_todays_steps_or_asks_for_an_upgrade(release, here):
    large = np.arange(100_000.0)
    with bundle.CheckpointManager("run", incremental=True) as manager:
        for step in range(5):
            manager.save(step, {"frozen": large, "step": step})
    bundle.save("tied", {"model": {"a": large, "b": large}})
    bundle.save("set", {"tags": {1}})
    script = """
import bundle
found = bundle.CheckpointManager("run").restore()
assert found.state["step"] == 4 and found.state["frozen"][-1] == 99_999
for name in ("tied", "set"):
    try:
        assert list(bundle.load(name)) in (["model"], ["tags"])
    except bundle.UnsupportedError as error:
        assert "upgrade" in str(error)
"""
    run_in(release, Path(), script)
    assert_same(bundle.load("tied"), {"model": {"a": large, "b": large}})


@pytest.mark.parametrize("release", ["35db6e4"], indirect=True)
def test_what_its_lightning_plug_in_wrote_opens(release, torch, here):
    need("lightning")
    script = """
import torch, bundle.lightning
bundle.lightning.CheckpointIO().save_checkpoint({"epoch": 3, "state_dict": {"w": torch.ones(2)}}, "old.ckpt")
"""
    run_in(release, Path(), script)
    plug_in, expected = bundle.lightning.CheckpointIO(), {"epoch": 3, "state_dict": {"w": torch.ones(2)}}
    assert_same(plug_in.load_checkpoint("old.ckpt"), expected)
    assert_same(bundle.load("old.ckpt"), expected)
    plug_in.save_checkpoint(expected | {"epoch": 4}, "old.ckpt")
    assert list(files(".")) == ["old.ckpt"] and torch.load("old.ckpt")["epoch"] == 4
    flip("old.ckpt", files(".")["old.ckpt"].index(torch.ones(2).numpy().tobytes()))
    with pytest.raises(bundle.CorruptError):
        plug_in.load_checkpoint("old.ckpt")


REFUSE = """
import sys, bundle
assert bundle.__file__.startswith(sys.argv[1])

def resume():
    with bundle.CheckpointManager("deltas", max_to_keep=1) as manager:
        manager.restore()

jobs = [lambda: bundle.load("compressed"), lambda: bundle.load("delta"), lambda: bundle.merge(["delta"], "m")]
for job in (*jobs, resume):
    try:
        job()
    except bundle.UnsupportedError as error:
        assert "min_consumer 1000" in str(error)
    else:
        sys.exit("it was read")
"""


@every_release
def test_it_refuses_what_is_compressed(release, here):
    before = files(shutil.copytree(ROOT / "tests/fixtures/0.3.0", here / "stored"))
    run_in(release, here / "stored", REFUSE)
    assert files("stored") == before
