"""Many small things: tensors, strings, slices, and the start of a process."""

import itertools
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy as safetensors
import tensorflow as tf
import torch
from models import Tensors, tiny, write_parts
from peers import restore_v2, save_v2
from timing import MIB, OURS, Row, against, expect_equal, fresh_folder, race

import bundle

quick_race = partial(race, warm=200 * MIB)


def many_tensors() -> Iterator[Row]:
    tensors = tiny(50_000)
    contenders = {
        OURS: partial(bundle.save, "out/m", tensors, durable=False),
        "SaveV2": save_v2("out/m", tensors),
    }
    times = quick_race(
        contenders, partial(fresh_folder, "out"), lambda *_: expect_equal(bundle.load("out/m"), tensors)
    )
    yield from against("Save 50,000 small tensors, not durable", times, {"SaveV2": 0.8})
    safetensors.save_file(tensors, "out/m.safetensors")
    contenders = {
        OURS: partial(bundle.load, "out/m"),
        "safetensors": partial(safetensors.load_file, "out/m.safetensors"),
    }
    times = quick_race(contenders, check=lambda _, found: expect_equal(found, tensors))
    yield from against("Load 50,000 small tensors", times, {"safetensors": 1.0})
    key = list(tensors)[31_234]
    contenders = {
        OURS: lambda: {key: bundle.open("out/m")[key]},
        "load_checkpoint": lambda: {key: tf.train.load_checkpoint("out/m").get_tensor(key)},
    }
    times = quick_race(contenders, check=lambda _, found: expect_equal(found, {key: tensors[key]}))
    yield from against("Open those and read one", times, {"load_checkpoint": 0.1})


def many_strings() -> Iterator[Row]:
    words: Tensors = {"words": np.array([b"token-%d" % n for n in range(1_000_000)], object)}
    contenders = {
        OURS: partial(bundle.save, "out/m", words, durable=False),
        "constant() and SaveV2": lambda: save_v2("out/m", words)(),
    }
    times = quick_race(contenders, partial(fresh_folder, "out"))
    yield from against("Save a million strings", times, {"constant() and SaveV2": 1})
    restore = restore_v2("out/m", words, tf.string)
    contenders = {
        OURS: partial(bundle.load, "out/m"),
        "RestoreV2 and numpy()": lambda: {"words": restore()["words"].numpy()},
    }
    yield from against(
        "Load a million strings",
        quick_race(contenders, check=lambda _, found: expect_equal(found, words)),
        {"RestoreV2 and numpy()": 1},
    )


def merging() -> Iterator[Row]:
    parts = [part.replace("originals", "out") for part in write_parts("originals", 32, 1000)]

    def lay_out() -> None:  # TensorFlow's merge consumes its inputs.
        fresh_folder("out")
        shutil.copytree("originals", "out", dirs_exist_ok=True)

    contenders = {
        OURS: partial(bundle.merge, parts, "out/m", durable=False),
        "MergeV2Checkpoints": lambda: tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix="out/m", delete_old_dirs=False
        ),
    }
    expected = {f"layer_{n}/w": np.arange(32.0).repeat(16).reshape(32, 16) for n in range(1000)}
    times = quick_race(contenders, lay_out, lambda *_: expect_equal(bundle.load("out/m"), expected))
    yield from against("Merge 32 workers x 1,000 sliced tensors", times, {"MergeV2Checkpoints": 1.2})
    contenders = {OURS: partial(bundle.load, "out/m"), "RestoreV2": restore_v2("out/m", expected)}
    times = quick_race(contenders, check=lambda _, found: expect_equal(found, expected))
    yield from against("Load those 32,000 slices", times, {"RestoreV2": 1.0})


def many_slices() -> Iterator[Row]:
    row, places = np.ones((1, 16), np.float32), [(f"layer_{n}/w", n % 20) for n in range(20_000)]
    calls = [(key, (20, 16), np.s_[at : at + 1], row) for key, at in places]

    def write() -> None:
        with bundle.BundleWriter("out/m", durable=False) as writer:
            for arguments in calls:
                writer.add_slice(*arguments)

    theirs = {
        "tensor_names": tf.constant([key for key, _ in places]),
        "shape_and_slices": tf.constant([f"20 16 {at},1:-" for _, at in places]),
        "tensors": [tf.constant(row)] * len(places),
    }
    contenders = {OURS: write, "SaveV2": partial(tf.raw_ops.SaveV2, prefix="out/m", **theirs)}

    def check(*_: object) -> None:
        with bundle.BundleReader("out/m") as reader:
            found = {key: reader.lookup_slice(key, region) for key, _, region, _ in calls}
        expect_equal(found, dict.fromkeys(found, row))

    times = quick_race(contenders, partial(fresh_folder, "out"), check)
    yield from against("20,000 `add_slice` calls on as many keys, not durable", times, {"SaveV2": 1.2})


def every_consumer() -> Iterator[Row]:
    tensors = tiny(20_000)
    target = {key: np.zeros_like(array) for key, array in tensors.items()}
    for name in "ab":
        bundle.save(f"out/{name}", tensors)
    jobs = {
        "`into=`": (lambda: bundle.load("out/a", into=target), 1.5),
        "`verify`": (lambda: bundle.ops.verify("out/a").ok and tensors, 1),
        "`diff`": (lambda: bundle.ops.diff("out/a", "out/b").equal and tensors, 2.5),
        "`average`": (lambda: bundle.load(bundle.ops.average(["out/a", "out/b"])), 3),
    }
    for work, (job, most) in jobs.items():
        contenders = {OURS: job, "our load": partial(bundle.load, "out/a")}
        times = quick_race(contenders, check=lambda _, found: expect_equal(found, tensors))
        yield from against(f"20,000 small tensors: {work}", times, {"our load": most})
    state, steps = {key: torch.from_numpy(array).clone() for key, array in tensors.items()}, itertools.count()
    with bundle.CheckpointManager("out/run", max_to_keep=1) as manager:
        contenders = {
            OURS: lambda: manager.save(next(steps), state),
            "cloning them in torch": lambda: [tensor.clone() for tensor in state.values()],
        }
        times = quick_race(contenders, manager.wait)
    expect_equal(bundle.load("out/run"), tensors)
    yield from against("20,000 small tensors: the manager's stall", times, {"cloning them in torch": 2})


def starting() -> Iterator[Row]:
    bundle.save("out/small", tiny(20))
    commands = {
        OURS: [str(Path(sys.executable).with_name("tensorbundle")), "ls", "out/small"],
        "import numpy": [sys.executable, "-c", "import numpy"],
    }
    times = quick_race(
        {name: partial(subprocess.check_output, command) for name, command in commands.items()}
    )
    yield from against("`tensorbundle ls`, whole process", times, {"import numpy": 2})


def run() -> Iterator[Row]:
    for part in (many_tensors, many_strings, merging, many_slices, every_consumer, starting):
        yield from part()
