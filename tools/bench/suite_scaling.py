"""Memory beyond the caller's arrays, and growth with ten times the work."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from models import tiny, write_parts
from timing import MIB, OURS, Row, against, expect_equal, fresh_folder, peak_mib, race

import bundle

TENTH = "a tenth of the work"


def memory() -> Iterator[Row]:
    for mib in (200, 2000):
        arrays = f"arrays = {{str(n): np.ones(({mib // 8 * 32}, 4096)) for n in range(8)}}"
        sliced = """
with bundle.BundleWriter("out/sliced") as writer:
    for key, array in arrays.items():
        for at in range(0, 4096, 512):
            writer.add_slice(key, array.shape, np.s_[:, at : at + 512], array[:, at : at + 512])"""
        filling = (
            "reader = bundle.BundleReader('out/m'); [reader.lookup(k, out=a) for k, a in arrays.items()]"
        )
        for work, code, result in (
            ("save", "bundle.save('out/m', arrays)", 0),
            ("save as column slices", sliced, 0),
            ("load with `out=`", filling, 0),
            ("load, beyond the result", "bundle.load('out/m')", mib),
            ("load column slices, beyond the result", "bundle.load('out/sliced')", mib),
        ):
            extra = max(0.0, peak_mib(code, arrays)[0] - result)
            yield Row(f"Extra memory, {mib:,} MiB: {work}", "MiB", (extra, extra), target=64)
        fresh_folder("out")


def growth() -> Iterator[Row]:
    block = np.ones(25 * MIB // 8)
    for work, sizes in (
        ("2,000 MiB", [dict.fromkeys(map(str, range(count)), block) for count in (80, 8)]),
        ("200,000 small tensors", [tiny(200_000), tiny(20_000)]),
    ):
        inputs, options = dict(zip((OURS, TENTH), sizes, strict=True)), {"runs": 3, "warm": 2200 * MIB}
        saves = {name: partial(bundle.save, "out/m", state, durable=False) for name, state in inputs.items()}
        yield from against(f"Save {work}", race(saves, partial(fresh_folder, "out"), **options), {TENTH: 11})
        for name, state in inputs.items():
            bundle.save(f"out/{name}", state)
        loads = {name: partial(bundle.load, f"out/{name}") for name in inputs}
        times = race(
            loads, check=lambda name, found, inputs=inputs: expect_equal(found, inputs[name]), **options
        )
        yield from against(f"Load {work}", times, {TENTH: 11})
    ours, tenth = (peak_mib(f"bundle.load('out/{name}')", "pass") for name in (OURS, TENTH))
    yield Row("Memory to load 200,000 small tensors, with the result", "MiB", ours, TENTH, tenth)
    setup = "state = {{f'layer_{{n}}/weight': np.ones(64, 'f4') for n in range({})}}"
    ours, tenth = (
        peak_mib("bundle.save('out/m', state)", setup.format(count)) for count in (200_000, 20_000)
    )
    yield Row("Extra memory to save 200,000 small tensors", "MiB", ours, TENTH, tenth)


def committing() -> Iterator[Row]:
    """A commit is a merge of the ranks' parts."""
    parts = {OURS: write_parts("many", 1024, 200), "128 ranks": write_parts("few", 128, 200)}
    merges = {name: partial(bundle.merge, inputs, "out/m", durable=False) for name, inputs in parts.items()}
    times = race(merges, partial(fresh_folder, "out"), runs=3, warm=400 * MIB)
    yield from against("Commit 1,024 ranks x 200 tensors", times, {})
    ours, few = (
        peak_mib(f"bundle.merge({inputs!r}, 'out/m', durable=False)", "pass") for inputs in parts.values()
    )
    yield Row("Memory to commit 1,024 ranks x 200 tensors", "MiB", ours, "128 ranks", few)


def run() -> Iterator[Row]:
    for part in (memory, growth, committing):
        yield from part()
