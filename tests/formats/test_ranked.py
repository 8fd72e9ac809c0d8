"""Checkpoints that several ranks of DeepSpeed or torch wrote."""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import ops
from bundle._core import region
from tests.support.oracles import need, need_installed
from tests.support.samples import assert_same, flip, python, torchrun

WRITERS = Path(__file__).with_name("ranked_writers.py")


def expect_missing_files_to_raise(folder, pattern, but=None):
    for path in sorted(Path(folder).rglob(pattern))[:but]:
        path.rename("aside")
        with pytest.raises((FileNotFoundError, bundle.CorruptError), match="missing"):
            bundle.load(folder)
        assert not ops.verify(folder).ok
        Path("aside").rename(path)


def test_zero_gives_the_whole_model(torch, here, cli):
    need_installed("deepspeed")
    torchrun(3, WRITERS, "zero")
    for name in ("zero1", "zero2", "zero3"):
        assert_same(dict(bundle.load(name)), torch.load(f"{name}.pt"))
        cli("convert", name, "-o", f"{name}.safetensors")
        bundle.save("untied", ops.select(name, exclude="out.weight"))
        assert "out.weight" not in cli("convert", name, "--like", "untied", "-o", "x", "--dry-run").output
        assert ops.diff(f"{name}.safetensors", f"{name}.pt").equal and ops.verify(name).ok
        expect_missing_files_to_raise(name, "*_states.pt")
    script = "import sys; sys.modules['torch'] = None; import bundle; print(bundle.load('zero3')['seen'])"
    assert python("-c", script).stdout == f"{2**40 + 1}\n"

    rank = Path("zero3/mine/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt")
    for key, is_model in (("optimizer_state_dict/state/0/exp_avg", False), ("fp32_flat_groups/0", True)):
        flip(rank, rank.read_bytes().index(bundle.open(rank)[f"optimizer_state_dict/{key}"].tobytes()))
        report = ops.verify("zero3")
        assert report.problems and bool(report.bad_tensors) == is_model
    with pytest.warns(bundle.Notice):
        stale = bundle.load(other := Path("zero2/mine", rank.name))
    stale["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] += 1
    kept = ("base_optimizer_state", "single_partition_of_fp32_groups", "partition_count")
    bundle.save(other, {"optimizer_state_dict": {name: stale["optimizer_state_dict"][name] for name in kept}})
    with pytest.raises(bundle.CorruptError, match="several saves"):
        bundle.open("zero2")
    shutil.copy("zero1/mine/mp_rank_00_model_states.pt", "zero1/mine/mp_rank_01_model_states.pt")
    with pytest.raises(bundle.UnsupportedError, match="parallelism"):
        bundle.open("zero1")


def test_dtensor_files_and_safetensors_shards(torch, here):
    torchrun(4, WRITERS, "dtensors")
    expected = torch.load("expected.pt")
    for folder, more in (("ranks", {}), ("headers", {}), ("metadata", {"step": 7})):
        assert_same(dict(bundle.load(folder)), expected | more)
        assert ("no checksums" in str(ops.verify(folder).notes)) == (folder != "ranks")
    assert "number of ranks" in str(ops.verify("headers").notes)
    expect_missing_files_to_raise("ranks", "*.pt")
    expect_missing_files_to_raise("metadata", "*.distcp")
    expect_missing_files_to_raise("headers", "*.safetensors", but=-1)
    with pytest.raises(bundle.UnsupportedError, match="Partial"):
        bundle.open("partial")
    with pytest.raises(bundle.UnsupportedError, match="its folder opens the whole"):
        bundle.save("out", bundle.open("ranks/model_world_size_4_rank_0.pt"))

    shutil.copytree("ranks", "verl/global_step_3/actor"), torch.save({"at": 1}, "verl/global_step_3/data.pt")
    Path("verl/latest_checkpointed_iteration.txt").write_text("3")
    os.mkdir(configs := "verl/global_step_3/actor/huggingface"), Path(configs, "config.json").write_text("{}")
    bundle.save("model/", bundle.open("verl"))
    assert ops.diff("model", "expected.pt").equal and os.path.exists("model/config.json")
    expect_missing_files_to_raise("verl", "*rank*.pt")

    for rank in range(4):
        os.rename(f"ranks/model_world_size_4_rank_{rank}.pt", f"ranks/rank{rank}.pt")
    assert_same(dict(bundle.load("ranks")), expected)
    expect_missing_files_to_raise("ranks", "*.pt", but=-1)
    os.remove("ranks/rank3.pt")
    with pytest.raises(bundle.CorruptError, match="no rank's file holds"):
        bundle.open("ranks")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_megatrons_common_values_and_its_latest_step(torch, here):
    for step in (7, 8):
        folder = f"run/iter_{step:07}"
        need("torch.distributed.checkpoint").save({"a.w": torch.full([2], step)}, checkpoint_id=folder)
        torch.save({"args": argparse.Namespace(layers=2), "iteration": step}, f"{folder}/common.pt")
    Path("run/latest_checkpointed_iteration.txt").write_text("7\r\n")
    state = bundle.load("run")
    assert (state["args"].layers, state["iteration"], state["a.w"].tolist()) == (2, 7, [7, 7])


def test_any_run_of_elements_is_a_few_boxes():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(rng.integers(1, 5, rng.integers(0, 5)).tolist())
        array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        start, stop = sorted(rng.integers(0, array.size + 1, 2).tolist())
        runs = [
            (at, array[region.index(box)].ravel().tolist()) for at, box in region.spanning(shape, start, stop)
        ]
        assert [n for _, run in runs for n in run] == [*range(start, stop)] and all(
            at == run[0] for at, run in runs
        )
        assert len(runs) <= max(1, 2 * len(shape) - 1)
