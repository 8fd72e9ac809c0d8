"""Many tensors in a torch file, many plain values, and many steps."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from models import tiny
from timing import MIB, OURS, Row, against, expect_equal, fresh_folder, peak_mib, race, verb

import bundle

quick_race = partial(race, warm=200 * MIB)


def torch_files() -> Iterator[Row]:
    arrays = tiny(20_000)
    state = {key: torch.from_numpy(array).clone() for key, array in arrays.items()}
    contenders = {
        OURS: partial(bundle.save, "out/m.pt", state, durable=False),
        "torch.save": partial(torch.save, state, "out/m.pt"),
    }
    times = quick_race(
        contenders, partial(fresh_folder, "out"), lambda *_: expect_equal(torch.load("out/m.pt"), arrays)
    )
    yield from against("Write 20,000 small tensors to a .pt", times, {"torch.save": 0.8})
    contenders = {OURS: partial(bundle.load, "out/m.pt"), "torch.load": partial(torch.load, "out/m.pt")}
    times = quick_race(contenders, check=lambda _, found: expect_equal(found, arrays), runs=5)
    yield from against("Read 20,000 small tensors from a .pt", times, {"torch.load": 0.5})


def converting() -> Iterator[Row]:
    arrays = tiny(200_000)
    bundle.save("in/m", arrays)
    torch.save({key: torch.from_numpy(array) for key, array in arrays.items()}, "in/m.pt")
    lines = {
        name: ["convert", source, "-o", result, "--cast", "float16"]
        for name, source, result in (
            (OURS, "in/m.pt", "out/m.safetensors"),
            ("between bundles", "in/m", "out/m"),
        )
    }
    contenders = {
        name: partial(subprocess.check_output, [sys.executable, "-m", "bundle", *line])
        for name, line in lines.items()
    }
    expected = {key: array.astype("f2") for key, array in arrays.items()}
    times = quick_race(
        contenders,
        partial(fresh_folder, "out"),
        lambda name, _: expect_equal(bundle.load(lines[name][3]), expected),
        runs=2,
    )
    yield from against("Cast 200,000 small tensors from .pt to safetensors", times, {})
    fresh_folder("out")
    peak = peak_mib(verb(*lines[OURS]))
    yield Row("Peak memory: cast 200,000 small tensors from .pt", "MiB", peak, target=200)
    peak = peak_mib(verb(*lines["between bundles"]))
    yield Row("Peak memory: cast 200,000 small tensors between bundles", "MiB", peak, target=200)


def plain_values() -> Iterator[Row]:
    state = {"losses": [n / 2 for n in range(500_000)], "seen": {f"sample-{n}": n for n in range(500_000)}}
    bundle.save("out/plain", state | {"w": np.ones(4)})
    template = {"losses": [0.0] * 500_000, "seen": dict.fromkeys(state["seen"], 0), "w": np.zeros(4)}
    contenders = {
        OURS: partial(bundle.load, "out/plain", into=template),
        "our load": partial(bundle.load, "out/plain"),
    }

    def check(_: str, found: dict[str, object]) -> None:
        if any(found[name] != state[name] for name in state):
            raise AssertionError("a contender returned the wrong values")

    yield from against(
        "A million plain values: `into=`", quick_race(contenders, check=check, runs=3), {"our load": 2}
    )


def pruning() -> Iterator[Row]:
    with bundle.CheckpointManager("run", max_to_keep=5000, blocking=True) as manager:
        for step in range(5000):
            manager.save(step, {"w": np.ones(4)})

    def lay_out() -> None:
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("run", "out")
        os.sync()

    def save() -> None:
        with bundle.CheckpointManager("out", max_to_keep=101, blocking=True) as manager:
            manager.save(5000, {"w": np.ones(4)})

    def remove() -> None:
        for step in range(4900):
            for suffix in ("index", "data-00000-of-00001"):
                os.remove(f"out/ckpt-{step}.{suffix}")

    def check(name: str, _: object) -> None:
        if len(os.listdir("out")) != 201 + 2 * (name == OURS):
            raise AssertionError("the wrong files are left")

    times = quick_race({OURS: save, "removing their files": remove}, lay_out, check, runs=3)
    yield from against("One save that prunes 4,900 steps", times, {"removing their files": 3})


def run() -> Iterator[Row]:
    for part in (torch_files, converting, plain_values, pruning):
        yield from part()
