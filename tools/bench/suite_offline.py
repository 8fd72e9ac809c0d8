"""Averaging and converting: time, and the peak memory of the whole process."""

import itertools
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
from models import transformer
from timing import OURS, Row, against, fresh_folder, peak_mib, race, verb

import bundle

INPUTS = [f"in/m{seed}" for seed in range(4)]


TENSORFLOW_SCRIPT = f"""
import tensorflow as tf
keys = [key for key, _ in tf.train.list_variables({INPUTS[0]!r})]
names = dict(tensor_names=keys, shape_and_slices=[""] * len(keys))
models = [tf.raw_ops.RestoreV2(prefix=p, dtypes=[tf.float32] * len(keys), **names) for p in {INPUTS!r}]
means = [tf.add_n(tensors) / len(tensors) for tensors in zip(*models)]
tf.raw_ops.SaveV2(prefix="out/m", tensors=means, **names)
"""


def run() -> Iterator[Row]:
    for seed, prefix in enumerate(INPUTS):
        bundle.save(prefix, transformer(seed))
    expected = np.mean([bundle.open(prefix)["embedding"] for prefix in INPUTS], 0)
    contenders = {
        OURS: lambda: bundle.save("out/m", bundle.ops.average(INPUTS), durable=False),
        "a TensorFlow script": lambda: exec(TENSORFLOW_SCRIPT, {}),
    }

    def check(*_: object) -> None:
        np.testing.assert_allclose(bundle.open("out/m")["embedding"], expected, rtol=1e-6)

    times = race(contenders, partial(fresh_folder, "out"), check, runs=5, warm=3300 << 20)
    yield from against(
        "Average four of 512 MB, imports aside, not durable", times, {"a TensorFlow script": 0.5}
    )
    commands = {
        OURS: ["-m", "bundle", "average", *INPUTS, "-o", "out/m"],
        "a TensorFlow script": ["-c", TENSORFLOW_SCRIPT],
    }
    contenders = {
        name: partial(subprocess.check_output, [sys.executable, *line]) for name, line in commands.items()
    }
    times = race(contenders, partial(fresh_folder, "out"), check, runs=2, warm=3300 << 20)
    yield from against("Average four of 512 MB, whole process", times, {"a TensorFlow script": 0.5})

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
