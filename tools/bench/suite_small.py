"""Many small things: tensors, strings, slices, and the start of a process."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy as safetensors
import tensorflow as tf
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
    yield from against("Save 50,000 small tensors, not durable", times, {"SaveV2": 1.0})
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
        "SaveV2": save_v2("out/m", words),
    }
    yield from against("Save a million strings", quick_race(contenders, partial(fresh_folder, "out")), {})
    restore = restore_v2("out/m", words, tf.string)
    contenders = {
        OURS: partial(bundle.load, "out/m"),
        "RestoreV2 and numpy()": lambda: {"words": restore()["words"].numpy()},
    }
    yield from against(
        "Load a million strings",
        quick_race(contenders, check=lambda _, found: expect_equal(found, words)),
        {},
    )


def merging() -> Iterator[Row]:
    parts = [part.replace("originals", "out") for part in write_parts("originals", 32, 1000)]

    def lay_out() -> None:  # TensorFlow's merge consumes its inputs.
        fresh_folder("out")
        shutil.copytree("originals", "out", dirs_exist_ok=True)

    contenders = {
        OURS: partial(bundle.merge, parts, "out/m", durable=False),
        "MergeV2Checkpoints": lambda: tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix="out/m"
        ),
    }
    expected = {f"layer_{n}/w": np.arange(32.0).repeat(16).reshape(32, 16) for n in range(1000)}
    times = quick_race(contenders, lay_out, lambda *_: expect_equal(bundle.load("out/m"), expected))
    yield from against("Merge 32 workers x 1,000 sliced tensors", times, {"MergeV2Checkpoints": 4})


def starting() -> Iterator[Row]:
    bundle.save("out/small", tiny(20))
    commands = {
        OURS: [str(Path(sys.executable).with_name("tensorbundle")), "ls", "out/small"],
        "import numpy": [sys.executable, "-c", "import numpy"],
    }
    times = quick_race(
        {name: partial(subprocess.check_output, command) for name, command in commands.items()}
    )
    yield from against("`tensorbundle ls`, whole process", times, {"import numpy": 3})


def run() -> Iterator[Row]:
    for part in (many_tensors, many_strings, merging, starting):
        yield from part()
