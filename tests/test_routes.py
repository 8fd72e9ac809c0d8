"""One job gives one result, whichever call does it."""

import os
import tracemalloc
from collections.abc import Mapping

import numpy as np
import pytest

import bundle
from bundle import ops
from tests.support.samples import DATA, assert_same
from tests.support.simulated import Simulated


def reads(storage, action):
    calls = []
    storage.on_call = calls.append
    action()
    storage.on_call = lambda _: None
    return calls.count("read")


def test_every_consumer_reads_in_batches():
    storage, state = Simulated(kind="store"), {f"k{n:03}": np.full(100, float(n)) for n in range(200)}
    bundle.save(path := storage / "m", state)
    once = reads(storage, lambda: bundle.load(path))
    for passes, action in (
        (2, lambda: bundle.load(path, into=state)),
        (1, lambda: bundle.load(path, into=state, verify_first=False)),
        (1, lambda: ops.verify(path)),
        (2, lambda: ops.diff(path, path)),
        (2, lambda: bundle.save(storage / "mean", ops.average([path, path]))),
        (1, lambda: bundle.load(ops.cast(path, "float32"))),
    ):
        assert reads(storage, action) <= passes * once < 20


def test_a_string_tensor_is_resharded_in_one_read():
    storage, words = Simulated(), np.array([b"token%d" % n for n in range(3000)], object)
    bundle.save(storage / "a", {"words": words})
    source = bundle.open(storage / "a")
    assert (
        reads(storage, lambda: bundle.save(storage / "b", source, max_shard_size=1000, split_any_dtype=True))
        == 1
    )
    assert len(bundle.open(storage / "b").info("words").slices) > 20
    assert_same(bundle.load(storage / "b"), {"words": words})


def test_load_takes_a_source_and_leaves_it_open_and_unshared(here):
    state = {"w": np.ones(2, np.float16), "step": 3}
    template, view = {"w": np.zeros(2, np.float32), "step": 0}, ops.cast(state, "float32")
    assert_same(bundle.load(view, into=template), {"w": np.ones(2, np.float32), "step": 3})
    assert view["w"].tolist() == [1, 1]
    assert not np.shares_memory(bundle.load(ops.select(state))["w"], state["w"])


@pytest.mark.parametrize("given", [lambda: ops.average(["n", "n"]), lambda: dict(bundle.open("n"))])
def test_the_manager_keeps_a_sources_nesting(here, given):
    bundle.save("n", state := {"model": {"w": np.ones(2)}, "step": 3})
    with bundle.CheckpointManager("run") as manager:
        manager.save(1, given())
        assert_same(manager.restore().state, state)


def test_a_step_that_is_edited_in_place_stays_a_step(here, cli):
    with bundle.CheckpointManager("run", max_to_keep=None) as manager:
        for step in (1, 2):
            manager.save(step, {"w": np.ones(2)}, {"loss": step / 4})
        manager.wait()
        cli(
            "convert",
            "run/ckpt-1",
            "-o",
            "run/ckpt-1",
            "--force",
            "--cast",
            "float32",
            "--max-shard-size",
            "4",
        )
        bundle.save("run/ckpt-2", ops.average(["run/ckpt-2", {"w": np.zeros(2)}]))
        bundle.save("run/ckpt-3", bundle.open("run/ckpt-2"))
        assert manager.metrics() == {1: {"loss": 0.25}, 2: {"loss": 0.5}, 3: {}}


def test_an_input_in_memory_leaves_streaming_on(here):
    bundle.save("big", state := {"w": np.ones(12 << 20, np.float32)})
    tracemalloc.start()
    bundle.save("mean", ops.average(["big", state]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20


@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors"])
def test_a_lazy_mapping_is_evaluated_twice_and_must_not_change(here, name):
    class Lazy(Mapping):
        calls, growth = 0, 0

        def __iter__(self):
            return iter("abc")

        def __len__(self):
            return 3

        def __getitem__(self, key):
            self.calls += 1
            return np.full(100_000 + self.growth * self.calls, ord(key))

    bundle.save(name, lazy := Lazy())
    assert lazy.calls == 6 and [int(array[0]) for array in bundle.load(name).values()] == [97, 98, 99]
    lazy.growth = 1
    with pytest.raises(ValueError, match="has changed"):
        bundle.save(name, lazy)


def test_a_folders_name_is_no_diagnosis(here):
    bundle.save("checksum-run/m", {f"t{n}": np.ones(9) for n in range(4)})
    os.truncate("checksum-run/m" + DATA, 10)
    report = ops.verify("checksum-run/m")
    assert len(report.bad_tensors) == 4 and report.notes == []
