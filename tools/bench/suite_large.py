"""A 512 MB model, sliced tensors, and one tensor of 4 GiB."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import orbax.checkpoint as orbax
import safetensors.numpy as safetensors
import torch
import torch.distributed.checkpoint as dcp
from models import Tensors, transformer
from peers import restore_v2, save_v2
from runai_model_streamer import SafetensorsStreamer
from timing import MIB, OURS, Row, against, expect_equal, fresh_folder, race

import bundle

SAVED = {OURS: "out/m", "SaveV2": "out/m", "safetensors": "out/m.safetensors", "torch.save": "out/m.pt"}


def write_plainly(tensors: Tensors, sync: bool) -> None:
    with open("out/plain", "wb", buffering=0) as file:
        for array in tensors.values():
            view = array.reshape(-1).data.cast("B")
            while view:
                view = view[file.write(view) :]
        if sync:
            os.fsync(file.fileno())


def forget_cached_pages() -> None:
    os.sync()
    for path in Path("in").iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def saving(model: Tensors) -> Iterator[Row]:
    def check(name: str, _: object) -> None:
        if name in SAVED:
            expect_equal(bundle.load(SAVED[name], framework="numpy"), model)

    contenders = {
        OURS: partial(bundle.save, "out/m", model, durable=False),
        "SaveV2": save_v2("out/m", model),
        "safetensors": partial(safetensors.save_file, model, "out/m.safetensors"),
        "torch.save": partial(torch.save, {key: torch.from_numpy(a) for key, a in model.items()}, "out/m.pt"),
        "plain write": partial(write_plainly, model, sync=False),
    }
    times = race(contenders, partial(fresh_folder, "out"), check)
    yield from against("Save 512 MB, not durable", times, {"SaveV2": 0.45, "safetensors": 1.05})
    contenders = {
        OURS: partial(bundle.save, "out/m", model),
        "write and fsync": partial(write_plainly, model, sync=True),
        "orbax": partial(orbax.PyTreeCheckpointer().save, os.path.abspath("out/orbax"), model),
    }
    yield from against(
        "Save 512 MB, durable",
        race(contenders, partial(fresh_folder, "out"), check),
        {"write and fsync": 1.1},
    )


def checksumming_blocks(model: Tensors) -> Iterator[Row]:
    contenders = {
        name: partial(bundle.save, "out/m", model, durable=False, block_checksums=blocks)
        for name, blocks in ((OURS, True), ("a save without", False))
    }
    times = race(contenders, partial(fresh_folder, "out"), runs=41)
    yield from against("Save 512 MB with block checksums", times, {"a save without": 1.03})


def streamed(path: str) -> Tensors:
    """The streamer lends out its own buffer, so a caller who keeps a tensor must copy it."""
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        return {key: tensor.clone() for key, tensor in streamer.get_tensors()}


def filling(model: Tensors) -> Iterator[Row]:
    target = {key: torch.zeros(array.shape) for key, array in model.items()}
    dcp.save({key: torch.from_numpy(array) for key, array in model.items()}, checkpoint_id="dcp")
    for work, ours, peer, theirs, most in (
        (
            "in one pass",
            partial(bundle.load, "in/m", into=target, verify_first=False),
            "our load",
            partial(bundle.load, "in/m"),
            1.15,
        ),
        (
            "from a DCP folder, verifying first",
            partial(bundle.load, "dcp", into=target),
            "dcp.load",
            partial(dcp.load, target, checkpoint_id="dcp"),
            1,
        ),
        (
            "from a DCP folder, in one pass",
            partial(bundle.load, "dcp", into=target, verify_first=False),
            "dcp.load",
            partial(dcp.load, target, checkpoint_id="dcp"),
            1,
        ),
    ):
        times = race(
            {OURS: ours, peer: theirs},
            lambda: [tensor.zero_() for tensor in target.values()],
            lambda _, found: expect_equal(found or target, model),
        )
        yield from against(f"Fill 512 MB {work}", times, {peer: most})


def loading(model: Tensors) -> Iterator[Row]:
    bundle.save("in/m", model)
    safetensors.save_file(model, "in/m.safetensors")
    torch.save({key: torch.from_numpy(array) for key, array in model.items()}, "in/m.pt")
    contenders = {
        OURS: partial(bundle.load, "in/m"),
        "RestoreV2": restore_v2("in/m", model),
        "safetensors": partial(safetensors.load_file, "in/m.safetensors"),
        "torch.load": partial(torch.load, "in/m.pt"),
        "orbax": partial(orbax.PyTreeCheckpointer().restore, os.path.abspath("orbax")),
        "Run:ai streamer": partial(streamed, "in/m.safetensors"),
    }
    orbax.PyTreeCheckpointer().save(os.path.abspath("orbax"), model)
    os.sync()

    def check(_: str, found: Tensors) -> None:
        expect_equal(found, model)

    yield from against("Load 512 MB", race(contenders, check=check), {"RestoreV2": 0.75, "safetensors": 0.4})
    from_torch = {OURS: partial(bundle.load, "in/m.pt"), "torch.load": contenders["torch.load"]}
    yield from against("Load 512 MB from .pt", race(from_torch, check=check), {"torch.load": 1.0})
    del contenders["torch.load"], contenders["orbax"]
    yield from against(
        "Load 512 MB, cold cache",
        race(contenders, forget_cached_pages, check, runs=7),
        {"Run:ai streamer": 0.95},
    )


def joining() -> Iterator[Row]:
    whole = np.random.default_rng(0).random((8192, 8192), np.float32)
    rows = [np.s_[at : at + 512, :] for at in range(0, 8192, 512)]
    columns = [np.s_[:, at : at + 1024] for at in range(0, 8192, 1024)]
    for name, regions, target in (("16 row", rows, 0.45), ("8 column", columns, 0.7)):
        with bundle.BundleWriter("in/sliced") as writer:
            for region in regions:
                writer.add_slice("w", whole.shape, region, whole[region])
        contenders = {OURS: partial(bundle.load, "in/sliced"), "RestoreV2": restore_v2("in/sliced", ["w"])}
        times = race(contenders, check=lambda _, found: expect_equal(found, {"w": whole}))
        yield from against(f"Join 256 MiB from {name} slices", times, {"RestoreV2": target})


def one_huge_tensor() -> Iterator[Row]:
    fresh_folder("in")
    huge = {"w": np.full(1 << 30, 0.5, np.float32)}
    options = {"runs": 4, "warm": 8000 * MIB}
    contenders = {
        OURS: partial(bundle.save, "out/m", huge, durable=False),
        "safetensors": partial(safetensors.save_file, huge, "out/m.safetensors"),
    }
    yield from against(
        "Save one 4 GiB tensor, not durable",
        race(contenders, partial(fresh_folder, "out"), **options),
        {"safetensors": 1},
    )
    fresh_folder("out")
    bundle.save("in/m", huge)
    contenders = {OURS: partial(bundle.load, "in/m"), "RestoreV2": restore_v2("in/m", huge)}
    times = race(contenders, check=lambda _, found: expect_equal(found, huge), **options)
    yield from against("Load one 4 GiB tensor", times, {})


def run() -> Iterator[Row]:
    model = transformer()
    yield from saving(model)
    yield from checksumming_blocks(model)
    yield from loading(model)
    yield from filling(model)
    yield from joining()
    yield from one_huge_tensor()
