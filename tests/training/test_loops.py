"""Real training loops, alone and on several ranks."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import bundle
from tests.support.oracles import need, need_installed
from tests.support.samples import assert_same, flip, python, start_python, torchrun
from tests.support.servers import free_ports

LOOPS = Path(__file__).with_name("loops.py")


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_loop_killed_mid_save_ends_bit_identical(here, framework):
    need("optax" if framework == "jax" else framework)
    python(LOOPS, f"{framework}_alone", "straight", "never")
    python(LOOPS, f"{framework}_alone", "broken", 5, exits=-signal.SIGKILL)
    assert any(name.startswith(".ckpt-5") for name in os.listdir("broken"))
    assert python(LOOPS, f"{framework}_alone", "broken", "never").stdout == "resumed 4\n"
    assert_same(
        bundle.load("broken/ckpt-8", framework="numpy"), bundle.load("straight/ckpt-8", framework="numpy")
    )
    assert sorted(os.listdir("broken")) == sorted(os.listdir("straight"))


@pytest.mark.parametrize(
    ("loop", "module", "fatal_step"),
    [
        ("torch", "torchdata", 8),
        ("torch", "torchdata", 6),  # The step before it ends an epoch.
        ("accelerate", "accelerate", 9),
        ("accelerate", "accelerate", 6),
        ("lightning", "lightning", 8),
        ("flax", "flax", 8),
        ("nnx", "flax", 8),
        ("equinox", "equinox", 8),
        ("tensorflow", "tensorflow", 8),
        ("fit", "tensorflow", 13),
        ("fit", "torch", 13),
        ("fit", "jax", 13),
    ],
)
def test_live_objects_resume_with_every_loss_equal(here, monkeypatch, loop, module, fatal_step):
    need_installed(module)
    monkeypatch.setenv("FATAL_STEP", str(fatal_step))
    if loop == "fit":
        need_installed("keras")
        monkeypatch.setenv("KERAS_BACKEND", module)
    python(LOOPS.with_name("resuming.py"), loop, "straight", "broken", exits=-signal.SIGKILL)
    before = Path("broken.losses").read_text().splitlines()
    python(LOOPS.with_name("resuming.py"), loop, "broken")
    straight = Path("straight.losses").read_text().splitlines()
    after = Path("broken.losses").read_text().splitlines()[len(before) :]
    assert before == straight[: len(before)] and after == straight[-len(after) :]
    assert len(straight) <= len(before) + len(after) <= len(straight) + 7 and len(after) < len(straight)


def test_fsdp_saves_on_two_ranks_and_resumes_on_three(torch, here):
    assert "SIGKILL" in torchrun(2, LOOPS, "fsdp", here, "save", exits=1).stderr
    assert bundle.CheckpointManager("steps").steps() == [1, 2]
    saved = torch.load("saved.pt")
    for name, key in (("sync", "model.0.weight"), ("async", "model.0.weight"), ("steps", "model/0.weight")):
        assert_same(bundle.load(name), saved)
        with bundle.open(name) as source:
            assert (
                source.info(key).slices == (np.s_[0:4, :], np.s_[4:7, :])
                and not source.info("replicated").slices
            )
    stored = sum(path.stat().st_size for path in here.glob("sync.data*"))
    assert stored == sum(bundle.open("sync").info(key).nbytes for key in bundle.open("sync"))
    script = (
        "import sys; sys.modules['torch'] = None; import bundle; print(bundle.load('sync')['columns'].sum())"
    )
    assert python("-c", script).stdout == "190.0\n"

    flip("steps/ckpt-2.data-00001-of-00003", 0)
    assert torchrun(3, LOOPS, "fsdp", here, "load").stdout == "resumed 1\n" * 3
    for name in ("sync", "async", "steps"):
        assert_same(torch.load(f"loaded-{name}.pt"), saved)
        torch.testing.assert_close(torch.load(f"next-{name}.pt"), torch.load("next.pt"))


def test_live_objects_and_each_ranks_own_state_on_two_ranks_and_then_three(torch, here):
    torchrun(2, LOOPS.with_name("ranked.py"), here, "save")
    torchrun(3, LOOPS.with_name("ranked.py"), here, "resume")
    assert bundle.load("own")["cursor"] == {0: {"at": 10}, 1: {"at": 11}}


def test_jax_saves_on_two_processes_and_resumes_on_three(jax, here):
    def start(action, size):
        (port,) = free_ports(1)
        return [start_python(LOOPS, "jax_ranks", "d", action, port, size, rank) for rank in range(size)]

    leader, other = start("save", 2)
    with leader, other:
        try:
            assert other.wait(300) == -signal.SIGKILL
        finally:
            leader.kill()
            other.kill()
    with bundle.open("d") as source:
        assert source.info("w").slices == (np.s_[0:3, :], np.s_[3:6, :]) and source["w"][0, 0] == 2
    ranks = start("load", 3)
    try:
        assert [rank.communicate(timeout=300)[0].splitlines()[-1] for rank in ranks] == ["resumed 2"] * 3
    finally:
        for rank in ranks:
            rank.kill()
