"""Compression and deltas, on distilgpt2 and real optimizer steps."""

import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from models import distilgpt2
from timing import OURS, Row, against, fresh_folder, peak_mib, race
from zipnn import ZipNN

import bundle
from bundle._core.parallel import thread_count

Weights = dict[str, Any]
TARGETS = {"bfloat16": (0.675, 0.20), "float32": (0.84, 0.61)}  # Alone, and after 20 steps.


def disk(folder: str) -> int:
    return sum({entry.inode(): entry.stat().st_size for entry in os.scandir(folder)}.values())


def nbytes(weights: Weights) -> int:
    return sum(tensor.nbytes for tensor in weights.values())


def cast(weights: Weights, dtype: str) -> Weights:
    return {key: tensor.detach().to(getattr(torch, dtype), copy=True) for key, tensor in weights.items()}


def trained(steps: int, rate: float) -> Weights:
    """AdamW on float32 weights, as mixed precision keeps them. The text is this project's manual."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2())
    text = (Path(__file__).resolve().parents[2] / "docs" / "format.md").read_text("utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text[:12_000]).input_ids
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for batch in torch.tensor(tokens[: 128 * steps]).view(steps, 2, 64):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_parameters())


def size_row(work: str, size: int, peer: str, theirs: int, target: float | None) -> Row:
    return Row(work, "kB", (size / 1e3,) * 2, peer, (theirs / 1e3,) * 2, target)


def delta_size(old: Weights, new: Weights) -> int:
    fresh_folder("delta")
    bundle.save("base", old)
    bundle.save("delta/m", new, against="base")
    torch.testing.assert_close(bundle.load("delta/m"), new, atol=0, rtol=0)
    return disk("delta")


def alone(weights: Weights, dtype: str) -> Iterator[Row]:
    """Both write a file and read it back. ZipNN changes the bytes that it is given, so it gets a new copy."""
    peer = ZipNN(bytearray_dtype=dtype, threads=thread_count())
    plain = b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in weights.values())
    given = bytearray(plain)

    def prepare() -> None:
        given[:] = plain
        fresh_folder("new")

    def ours(folder: str) -> None:
        bundle.save(f"{folder}/m", weights, compress=True, durable=False)

    def theirs(path: str) -> None:
        Path(path).write_bytes(peer.compress(given))

    times = race({OURS: partial(ours, "new"), "ZipNN": partial(theirs, "new/m.znn")}, prepare)
    yield from against(f"Compress distilgpt2 in {dtype}", times, {"ZipNN": 0.7})
    prepare(), ours("ours"), theirs("m.znn")

    def check(name: str, found: Any) -> None:
        if name == OURS:
            torch.testing.assert_close(found, weights, atol=0, rtol=0)
        elif bytes(found) != plain:
            raise AssertionError("ZipNN returned the wrong bytes")

    loads = {
        OURS: partial(bundle.load, "ours/m"),
        "ZipNN": lambda: peer.decompress(Path("m.znn").read_bytes()),
    }
    yield from against(f"Decompress it in {dtype}", race(loads, check=check), {"ZipNN": 0.7})
    yield size_row(f"Its size in {dtype}", disk("ours"), "uncompressed", len(plain), TARGETS[dtype][0])
    yield size_row(f"Its size in {dtype}", disk("ours"), "ZipNN", os.path.getsize("m.znn"), None)


def embedding() -> Iterator[Row]:
    """Each step of SGD changes 50 rows."""
    torch.manual_seed(0)
    table = torch.nn.Embedding(35_800, 256, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    with bundle.CheckpointManager("run", max_to_keep=None, incremental=True, compress=True) as manager:
        for step in range(20):
            table(torch.randperm(35_800)[:50]).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            manager.save(step, {"table": table})
    yield size_row("Twenty steps of an embedding", disk("run"), "one plain step", table.weight.nbytes, 2.2)


def stall() -> Iterator[Row]:
    """Every tensor changes between two saves."""
    state, steps = cast(trained(0, 0), "float32"), itertools.count()
    managers = {
        name: bundle.CheckpointManager(f"stall-{name}", incremental=True, compress=name == OURS)
        for name in (OURS, "without compression")
    }

    def change() -> None:
        for manager in managers.values():
            manager.wait()
        for tensor in state.values():
            tensor.mul_(1 + 2**-20)

    def save(manager: bundle.CheckpointManager) -> None:
        manager.save(next(steps), state)

    times = race({name: partial(save, manager) for name, manager in managers.items()}, change, runs=4)
    for manager in managers.values():
        manager.close()
    yield from against("The stall of an incremental step", times, {"without compression": 1.1})


def memory() -> Iterator[Row]:
    block = np.random.default_rng(0).normal(size=(1 << 12, 1 << 12)).astype(np.float32)
    with bundle.BundleWriter("parts", durable=False) as writer:
        for at in range(0, 1 << 18, 1 << 12):
            writer.add_slice("w", (1 << 18, 1 << 12), np.s_[at : at + (1 << 12)], block)
    whole = "bundle.ops.partition('parts', {'w': 1})"
    jobs = {
        "compress": f"bundle.save('big', {whole}, compress=True, durable=False)",
        "store as a delta": "bundle.save('small', bundle.open('big'), against='parts', durable=False)",
        "decode": "assert bundle.ops.diff('small', 'big').equal",
    }
    for name, code in jobs.items():
        yield Row(f"Memory to {name} a 4 GiB tensor", "MiB", peak_mib(code), target=256)


def run() -> Iterator[Row]:
    first, tuned = trained(0, 0), trained(20, 5e-5)
    for dtype, (_, target) in TARGETS.items():
        old = cast(first, dtype)
        yield from alone(old, dtype)
        size = delta_size(old, cast(tuned, dtype))
        yield size_row(
            f"A delta after 20 steps at 5e-5, in {dtype}", size, "uncompressed", nbytes(old), target
        )
    old, new = cast(first, "bfloat16"), cast(trained(1, 1e-6), "bfloat16")
    work, size = "A delta after one step at 1e-6, in bfloat16", delta_size(old, new)
    changed = sum(int((old[key] != new[key]).sum()) for key in old)
    yield size_row(work, size, "uncompressed", nbytes(old), 0.005)
    yield size_row(work, size, "int32 positions and values", 6 * changed, 0.5)
    yield from embedding()
    yield from stall()
    yield from memory()
