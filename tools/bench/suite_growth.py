"""The verbs and calls at one and ten times their tensors, slices, inputs and rules; and scattered rows."""

import json
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from models import varied, write_parts
from timing import MIB, OURS, Row, against, fresh_folder, race

import bundle
from bundle import ops
from bundle._cli import command

TENTH = "a tenth of the work"
Jobs = dict[str, Callable[[], object]]


def verb(line: str) -> Callable[[], object]:
    def call() -> None:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            command(line.split(), standalone_mode=False)

    return call


def verbs(*lines: str, **names: str) -> Jobs:
    return {f"`{line}`".replace("{", "").replace("}", ""): verb(line.format(**names)) for line in lines}


def refused(job: Callable[[], object]) -> None:
    with suppress(bundle.BundleError):
        job()
        raise AssertionError("it was not refused")


def by_tensors(count: int, top: str) -> Jobs:
    arrays = {key.replace("/", ".") + ".weight": array for key, array in varied(count, 0).items()}
    names = {name: f"{top}/{name}" for name in ("a", "b", "c")} | {"pt": f"{top}/m.pt", "npz": f"{top}/m.npz"}
    for at, path in enumerate(names.values()):
        bundle.save(path, {key: array + at for key, array in arrays.items()})
    bundle.save(f"{top}/other", {f"x{key}": array for key, array in arrays.items()})
    factors = {"lora_A": lambda shape: (2, shape[1]), "lora_B": lambda shape: (shape[0], 2)}
    adapter = {
        f"base_model.model.{key[:-7]}.{name}.weight": np.ones(shape_of(array.shape), np.float32)
        for key, array in arrays.items()
        for name, shape_of in factors.items()
    }
    bundle.save(f"{top}/lora/adapter_model.safetensors", adapter)
    Path(top, "lora/adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2})
    )
    rules = [{"from": key, "to": f"new.{at}"} for at, key in enumerate(arrays)]
    blanks = [{"from": key[:-6] + "{last}", "to": f"new.{at}.{{last}}"} for at, key in enumerate(arrays)]
    nested, a = {"layers": [{"w": array} for array in arrays.values()]}, names["a"]
    half = {key if at % 2 else f"y{key}z": array for at, (key, array) in enumerate(arrays.items())}
    return verbs(
        "ls {a} --stats",
        "ls {pt} --json",
        "verify {a} --finite",
        "verify {npz}",
        "diff {a} {a}",
        "convert {a} -o out/m.pt",
        "convert {pt} --cast float16 --rename model=net -o out/m.safetensors",
        "convert {a} --max-shard-size 20KB --strip-optimizer -o out/m",
        "convert {a} -o out/m.npz",
        "convert {a} --lora {lora} -o out/m",
        "merge {a} {other} -o out/m",
        "merge {a} {other} -o out/m.safetensors",
        "merge {a} {b} --concat *=0 -o out/m",
        "average {a} {b} {c} -o out/m",
        "combine {a} {b} --base {c} --method dare_ties --density 0.5 -o out/m",
        **names,
        other=f"{top}/other",
        lora=f"{top}/lora",
    ) | {
        "`save` of nested state, with a graph": lambda: bundle.save("out/m", nested, object_graph=True),
        "`load` with `into=`": lambda: bundle.load(a, into={key: own.copy() for key, own in arrays.items()}),
        "`diff` of unequal tensors": lambda: ops.diff(a, names["b"]),
        "`select` by each key": lambda: bundle.load(ops.select(a, include=list(arrays))),
        "`map`": lambda: bundle.load(ops.map(lambda _, array: -array, a)),
        "`translate`, with a rule for each": lambda: bundle.load(ops.translate(a, rules)),
        "`translate`, with a blank in each rule": lambda: bundle.load(ops.translate(a, blanks)),
        "`warm_start`": lambda: bundle.warm_start(a, {key: own.astype("f8") for key, own in arrays.items()}),
        "a refused `warm_start`": partial(refused, lambda: bundle.warm_start(a, half)),
        "a refused `into=`": partial(refused, lambda: bundle.load(a, into=half)),
    }


def by_slices(count: int, top: str) -> Jobs:
    rng, path = np.random.default_rng(0), f"{top}/sliced"

    def write(prefix: str) -> None:
        with bundle.BundleWriter(prefix, durable=False) as writer:
            for at in rng.permutation(count).tolist():
                writer.add_slice("rows", (count, 8), np.s_[at : at + 1], np.ones((1, 8)))
                writer.add_slice("grid", (count // 10, 10), np.s_[at // 10, at % 10], 1.0)

    write(path)
    lines = (
        "ls {m}",
        "show {m} grid",
        "verify {m}",
        "diff {m} {m}",
        "convert {m} -o out/m.pt",
        "merge {m} -o out/m",
    )

    def regions() -> None:
        with bundle.open(path) as source:
            for at in range(count):
                source.lookup_slice("rows", at)

    return verbs(*lines, m=path) | {
        "`add_slice` in no order": partial(write, "out/m"),
        "`lookup_slice` of each row": regions,
        "`take`": lambda: bundle.open(path).take("rows", range(0, count, 2)),
    }


def by_inputs(count: int, top: str) -> Jobs:
    parts, models = " ".join(write_parts(top, count, 20)), [f"{top}/model{at:04}" for at in range(count)]
    for at, path in enumerate(models):
        bundle.save(path, {key: array + at for key, array in varied(20, 0).items()}, durable=False)
    return verbs(
        "merge {parts} -o out/m",
        "merge {parts} -o out/m.safetensors",
        "merge {models} --concat *=0 -o out/m",
        "average {models} -o out/m",
        "combine {models} --method linear -o out/m",
        "verify {models}",
        parts=parts,
        models=" ".join(models),
    )


def growth() -> Iterator[Row]:
    kinds: list[tuple[str, Any, int]] = [
        ("tensors", by_tensors, 5000),
        ("slices", by_slices, 5000),
        ("inputs", by_inputs, 200),
    ]
    for kind, make, count in kinds:
        many, few = make(count, f"{kind}-many"), make(count // 10, f"{kind}-few")
        for work in many:
            times = race({OURS: many[work], TENTH: few[work]}, partial(fresh_folder, "out"), runs=2, warm=MIB)
            yield from against(f"{count:,} {kind}: {work}", times, {TENTH: 13})


def scattered_rows() -> Iterator[Row]:
    table, rng = np.arange(1 << 28, dtype=np.int32).reshape(-1, 256), np.random.default_rng(0)
    rows = rng.integers(len(table), size=10_000)

    def check(name: str, found: Any) -> None:
        if not (np.array_equal(found, table[rows]) if name == OURS else found.ok):
            raise AssertionError(f"{name} gave the wrong result")

    for name, path, options in (
        ("one checksum", "out/m", {}),
        ("block checksums", "out/m", {"block_checksums": True}),
        ("16 slices", "out/m", {"max_shard_size": 64 * MIB}),
        ("a torch file", "out/m.pt", {}),
    ):
        fresh_folder("out")
        bundle.save(path, {"table": table}, durable=False, **options)
        contenders = {
            OURS: lambda path=path: bundle.open(path).take("table", rows),
            "`verify`": partial(ops.verify, path),
        }
        yield from against(
            f"`take` 10,000 rows of 1 GiB, in {name}", race(contenders, check=check), {"`verify`": 1.5}
        )


def run() -> Iterator[Row]:
    yield from growth()
    yield from scattered_rows()
