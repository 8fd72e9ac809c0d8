"""Many small things: tensors, strings, slices, and the start of a process."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
from models import Tensors, tiny
from peers import restore_v2, save_v2
from timing import MIB, OURS, Row, against, expect_equal, fresh_folder, race

import bundle

quick_race = partial(race, warm=200 * MIB)


def reading_one() -> Iterator[Row]:
    bundle.save("out/m", tensors := tiny(50_000))
    key = list(tensors)[31_234]
    contenders = {
        OURS: lambda: {key: bundle.open("out/m")[key]},
        "load_checkpoint": lambda: {key: tf.train.load_checkpoint("out/m").get_tensor(key)},
    }
    times = quick_race(contenders, check=lambda _, found: expect_equal(found, {key: tensors[key]}))
    yield from against("Open 50,000 small tensors and read one", times, {"load_checkpoint": 0.1})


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


def every_consumer() -> Iterator[Row]:
    tensors = tiny(20_000)
    for name in "ab":
        bundle.save(f"out/{name}", tensors)
    jobs = {
        "`verify`": (lambda: bundle.ops.verify("out/a").ok and tensors, 1),
        "`diff`": (lambda: bundle.ops.diff("out/a", "out/b").equal and tensors, 2.5),
        "`average`": (lambda: bundle.load(bundle.ops.average(["out/a", "out/b"])), 3),
    }
    for work, (job, most) in jobs.items():
        contenders = {OURS: job, "our load": partial(bundle.load, "out/a")}
        times = quick_race(contenders, check=lambda _, found: expect_equal(found, tensors))
        yield from against(f"20,000 small tensors: {work}", times, {"our load": most})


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
    for part in (reading_one, many_strings, every_consumer, starting):
        yield from part()
