"""Tens of thousands of small tensors, of many shapes and in no order. BENCH_SEED changes them."""

import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from subprocess import check_output

import numpy as np
import safetensors.numpy as safetensors
import tensorflow as tf
import torch
from models import Tensors, varied
from peers import restore_v2, save_v2
from timing import MIB, OURS, Row, against, expect_equal, fresh_folder, race

import bundle
from bundle import ops

SEED, COUNT, PARTS = int(os.environ.get("BENCH_SEED", "0")), 25_000, 24
quick_race = partial(race, warm=200 * MIB)
clear = partial(fresh_folder, "out")


def saving_and_loading() -> Iterator[Row]:
    tensors = varied(COUNT, SEED)
    contenders = {
        OURS: partial(bundle.save, "out/m", tensors, durable=False),
        "SaveV2": save_v2("out/m", tensors),
    }
    times = quick_race(contenders, clear, lambda *_: expect_equal(bundle.load("out/m"), tensors))
    yield from against("Save 25,000 small tensors, not durable", times, {"SaveV2": 0.5})

    def check(_: str, found: Tensors) -> None:
        expect_equal(found, tensors)

    # TensorFlow reads many times slower unless the tensors were written, and are asked for, in key order.
    keys = sorted(tensors)
    bundle.save("out/m", {key: tensors[key] for key in keys})

    contenders = {OURS: partial(bundle.load, "out/m"), "RestoreV2": restore_v2("out/m", sorted(tensors))}
    yield from against("Load them", quick_race(contenders, check=check), {"RestoreV2": 0.5})

    def ours(keys: list[str]) -> Tensors:
        with bundle.BundleReader("out/m") as reader:
            return {key: reader[key] for key in keys}

    def theirs(keys: list[str]) -> Tensors:
        reader = tf.train.load_checkpoint("out/m")
        return {key: reader.get_tensor(key) for key in keys}

    for order, own in (("key order", keys), ("no order", list(tensors))):
        times = quick_race(
            {OURS: partial(ours, own), "get_tensor": partial(theirs, own)}, check=check, runs=3
        )
        yield from against(f"`reader[key]` for each of them, in {order}", times, {"get_tensor": 0.3})
    safetensors.save_file(tensors, path := "out/m.safetensors")
    contenders = {OURS: partial(bundle.load, path), "safetensors": partial(safetensors.load_file, path)}
    yield from against(
        "Load them from safetensors", quick_race(contenders, check=check), {"safetensors": 0.8}
    )


def few() -> Iterator[Row]:
    state = {key: torch.from_numpy(array) for key, array in varied(20, SEED).items()}
    contenders = {
        OURS: lambda: [bundle.save("out/m", state, durable=False) for _ in range(50)],
        "torch.save": lambda: [torch.save(state, "out/m.pt") for _ in range(50)],
    }
    yield from against(
        "50 saves of 20 small tensors, not durable", quick_race(contenders, clear), {"torch.save": 1.2}
    )


def adding_slices() -> Iterator[Row]:
    rng, calls = np.random.default_rng(SEED), []
    for key, array in varied(COUNT, SEED).items():
        start = int(rng.integers(PARTS)) * len(array)
        calls.append((key, (PARTS * len(array), array.shape[1]), np.s_[start : start + len(array)], array))

    def write() -> None:
        with bundle.BundleWriter("out/m", durable=False) as writer:
            for arguments in calls:
                writer.add_slice(*arguments)

    theirs = {
        "tensor_names": tf.constant([call[0] for call in calls]),
        "shape_and_slices": tf.constant([f"{a} {b} {rows.start},{len(x)}:-" for _, (a, b), rows, x in calls]),
        "tensors": [tf.constant(call[3]) for call in calls],
    }

    def check(*_: object) -> None:
        with bundle.BundleReader("out/m") as reader:
            found = {key: reader.lookup_slice(key, region) for key, _, region, _ in calls}
        expect_equal(found, {call[0]: call[3] for call in calls})

    times = quick_race(
        {OURS: write, "SaveV2": partial(tf.raw_ops.SaveV2, prefix="out/m", **theirs)}, clear, check
    )
    yield from against("25,000 `add_slice` calls on as many keys, not durable", times, {"SaveV2": 0.9})


def merging() -> Iterator[Row]:
    slices = varied(1300, SEED)
    for part in range(PARTS):
        with bundle.BundleWriter(f"originals/{part}/part", durable=False) as writer:
            for key, array in slices.items():
                rows, columns = array.shape
                region = np.s_[part * rows : (part + 1) * rows]
                writer.add_slice(key, (PARTS * rows, columns), region, array + part)
    expected = {key: np.concatenate([array + part for part in range(PARTS)]) for key, array in slices.items()}
    parts = [f"out/{part}/part" for part in range(PARTS)]

    def lay_out() -> None:  # TensorFlow's merge consumes its inputs.
        clear()
        shutil.copytree("originals", "out", dirs_exist_ok=True)

    contenders = {
        OURS: partial(bundle.merge, parts, "out/m", durable=False),
        "MergeV2Checkpoints": lambda: tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix="out/m", delete_old_dirs=False
        ),
    }
    times = quick_race(contenders, lay_out, lambda *_: expect_equal(bundle.load("out/m"), expected))
    yield from against("Merge 24 parts of 1,300 slices", times, {"MergeV2Checkpoints": 0.7})
    contenders = {OURS: partial(bundle.load, "out/m"), "RestoreV2": restore_v2("out/m", sorted(expected))}
    times = quick_race(contenders, check=lambda _, found: expect_equal(found, expected))
    yield from against("Load those 31,200 slices", times, {"RestoreV2": 0.5})


def editing() -> Iterator[Row]:
    tensors, source, result = varied(COUNT, SEED), "in/m.safetensors", "out/m.safetensors"
    bundle.save(source, tensors)

    def edited(arrays: Tensors) -> Tensors:
        return {re.sub("^model/", "", k): v.astype("f2") for k, v in arrays.items() if not k.endswith("bias")}

    def ours() -> None:
        renamed = ops.rename(ops.select(source, exclude="*bias"), {"^model/": ""})
        bundle.save(result, ops.cast(renamed, "float16"), durable=False)

    contenders = {
        OURS: ours,
        "a script": lambda: safetensors.save_file(edited(safetensors.load_file(source)), result),
    }
    times = quick_race(
        contenders, clear, lambda *_: expect_equal(safetensors.load_file(result), edited(tensors))
    )
    yield from against("Select, rename and cast 25,000 small tensors", times, {"a script": 0.7})


def computing() -> Iterator[Row]:
    eight, rng = "the same bytes in eight tensors", np.random.default_rng(SEED)
    tensors = varied(COUNT, SEED)
    joined = np.concatenate(list(tensors.values()), axis=None)
    for name, arrays in (
        (OURS, tensors),
        (eight, dict(zip("abcdefgh", np.array_split(joined, 8), strict=True))),
    ):
        for model in range(3):
            changed = {key: array + rng.random(array.shape, np.float32) for key, array in arrays.items()}
            bundle.save(f"in/{name}/{model}", changed)

    def blend(name: str, method: str) -> None:
        options = {"base": f"in/{name}/0", "density": 0.5} if method == "ties" else {"t": 0.3}
        merged = ops.combine([f"in/{name}/1", f"in/{name}/2"], method=method, **options)
        bundle.save("out/m", merged, durable=False)

    def measure(name: str) -> None:
        check_output([sys.executable, "-m", "bundle", "ls", f"in/{name}/0", "--stats"])

    for work, job, target in (
        ("`slerp`", partial(blend, method="slerp"), 4),
        ("`ties`", partial(blend, method="ties"), 4),
        ("`ls --stats`, whole process", measure, 2),
    ):
        times = quick_race({name: partial(job, name) for name in (OURS, eight)}, clear, runs=3)
        yield from against(f"25,000 small tensors: {work}", times, {eight: target})


def training() -> Iterator[Row]:
    tensors = varied(COUNT, SEED)
    bundle.save("out/m", tensors)
    target = {key: np.zeros_like(array) for key, array in tensors.items()}
    contenders = {OURS: partial(bundle.load, "out/m", into=target), "our load": partial(bundle.load, "out/m")}
    times = quick_race(contenders, check=lambda _, found: expect_equal(found, tensors))
    yield from against("25,000 small tensors: `into=`", times, {"our load": 1.3})
    state, steps = {key: torch.from_numpy(array).clone() for key, array in tensors.items()}, itertools.count()
    with bundle.CheckpointManager("out/run", max_to_keep=1) as manager:
        contenders = {
            OURS: lambda: manager.save(next(steps), state),
            "cloning them in torch": lambda: [tensor.clone() for tensor in state.values()],
        }
        times = quick_race(contenders, manager.wait)
    expect_equal(bundle.load("out/run"), tensors)
    yield from against("25,000 small tensors: the manager's stall", times, {"cloning them in torch": 1.5})


def run() -> Iterator[Row]:
    for part in (saving_and_loading, few, adding_slices, merging, editing, computing, training):
        yield from part()
