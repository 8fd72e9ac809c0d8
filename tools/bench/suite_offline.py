"""Averaging and converting: time, and the peak memory of the whole process."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from models import recipes, transformer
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


def write_huge_inputs() -> None:
    row = np.linspace(0, 1, 1 << 15, dtype=np.float32)
    for name, values in (("huge", row), ("base", row[::-1].copy()), ("other", row * row)):
        bundle.save(f"in/{name}", {"w.weight": np.broadcast_to(values, (len(row), len(row)))})
    factors = {"w.lora_A.weight": row[None], "w.lora_B.weight": row[:, None], "w.lora_magnitude_vector": row}
    bundle.save("in/adapter/adapter_model.safetensors", factors)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "use_dora": True}
    Path("in/adapter/adapter_config.json").write_text(json.dumps(config))
    script = "import torch, torch.distributed.checkpoint as dcp\n"
    script += "dcp.save({'w': torch.ones(1 << 30)}, checkpoint_id='in/dcp')"
    subprocess.check_call([sys.executable, "-W", "ignore", "-c", script])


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
    write_huge_inputs()
    for work, arguments in (
        ("average", ["average", "in/huge", "in/huge", "-o", "out/m"]),
        (
            "cast and reshard",
            ["convert", "in/huge", "-o", "out/m", "--cast", "bfloat16", "--max-shard-size", "500MB"],
        ),
        ("diff", ["diff", "in/huge", "in/huge"]),
        ("fold DoRA", ["convert", "in/huge", "--lora", "in/adapter", "-o", "out/m"]),
        ("concat", ["merge", "in/huge", "in/base", "--concat", "*=1", "-o", "out/m"]),
        ("convert a DCP folder", ["convert", "in/dcp", "-o", "out/m.safetensors"]),
    ):
        fresh_folder("out")
        yield Row(f"Peak memory: {work}, one 4 GiB tensor", "MiB", peak_mib(verb(*arguments)), target=256)
    fresh_folder("out")
    mapping = "bundle.save('out/m', bundle.ops.map(lambda _, w: -w, 'in/huge', elementwise=True))"
    yield Row("Peak memory: map, one 4 GiB tensor", "MiB", peak_mib(mapping), target=256)
    peaks = {}
    for method, recipe in recipes("in/base", "in/huge", "in/other").items():
        fresh_folder("out")
        peaks[method] = peak_mib(f"bundle.save('out/m', bundle.ops.recipe({recipe!r}), durable=False)")
        yield Row(f"Peak memory: `{method}`, one 4 GiB tensor", "MiB", peaks[method], target=256)
    yield Row(
        "Peak memory: the worst method of blending, one 4 GiB tensor", "MiB", max(peaks.values()), target=256
    )
