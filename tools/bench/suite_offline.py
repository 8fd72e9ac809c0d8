"""Averaging and converting: time, and the peak memory of the whole process."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import tensorflow as tf
from models import transformer
from peers import restore_v2, save_v2
from timing import OURS, Row, against, fresh_folder, peak_mib, race, verb

import bundle

INPUTS = [f"in/m{seed}" for seed in range(4)]


def average_in_tensorflow(keys: list[str]) -> None:
    """Its import is not timed."""
    models = [restore_v2(prefix, keys)() for prefix in INPUTS]
    save_v2("out/m", {key: tf.add_n([model[key] for model in models]) / len(models) for key in keys})()


def run() -> Iterator[Row]:
    for seed, prefix in enumerate(INPUTS):
        bundle.save(prefix, transformer(seed))
    keys = list(bundle.open(INPUTS[0]))
    expected = np.mean([bundle.open(prefix)["embedding"] for prefix in INPUTS], 0)
    contenders = {
        OURS: lambda: bundle.save("out/m", bundle.ops.average(INPUTS), durable=False),
        "TensorFlow": partial(average_in_tensorflow, keys),
    }

    def check(*_: object) -> None:
        np.testing.assert_allclose(bundle.open("out/m")["embedding"], expected, rtol=1e-6)

    times = race(contenders, partial(fresh_folder, "out"), check, runs=5, warm=3300 << 20)
    yield from against("Average four of 512 MB, not durable", times, {"TensorFlow": 0.5})

    suffixes = ("", ".pt", ".safetensors")
    for suffix in suffixes[1:]:
        bundle.save(INPUTS[0] + suffix, bundle.open(INPUTS[0]), durable=False)
    pairs = itertools.product(suffixes, repeat=2)
    worst = max(peak_mib(verb("convert", INPUTS[0] + a, "-o", f"out/c{b}", "--force")) for a, b in pairs)
    yield Row("Peak memory: convert 512 MB, worst pair of formats", "MiB", worst, target=256)

    fresh_folder("in")
    bundle.save(
        "in/huge", {"w": np.broadcast_to(np.linspace(0, 1, 1 << 15, dtype=np.float32), (1 << 15, 1 << 15))}
    )
    for work, arguments in (
        ("average", ["average", "in/huge", "in/huge", "-o", "out/m"]),
        (
            "cast and reshard",
            ["convert", "in/huge", "-o", "out/m", "--cast", "bfloat16", "--max-shard-size", "500MB"],
        ),
        ("diff", ["diff", "in/huge", "in/huge"]),
    ):
        fresh_folder("out")
        yield Row(f"Peak memory: {work}, one 4 GiB tensor", "MiB", peak_mib(verb(*arguments)), target=256)
