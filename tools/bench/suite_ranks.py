"""Two ranks save the model, sharded, through torch.distributed.checkpoint. Both writers sync."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import transformer
from timing import OURS, Row, against, expect_equal, fresh_folder, race
from torch.distributed.tensor import Shard, distribute_tensor

import bundle


def on_rank(rank: int) -> None:
    dist.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
    model, mesh = transformer(), dist.init_device_mesh("cpu", (2,))
    state = {
        key: distribute_tensor(torch.from_numpy(a), mesh, [Shard(0)], src_data_rank=None)
        for key, a in model.items()
    }

    def clear() -> None:
        dist.barrier()
        if rank == 0:
            fresh_folder("out")
        dist.barrier()

    def check(name: str, _: Any) -> None:
        if name == OURS:
            expect_equal(bundle.load("out/m", framework="numpy"), model)

    contenders = {
        OURS: lambda: dcp.save(state, storage_writer=bundle.dcp.StorageWriter("out/m")),
        "FileSystemWriter": lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter("out/dcp")),
    }
    Path(f"times-{rank}").write_text(json.dumps(race(contenders, clear, check, warm=600 << 20)))
    with bundle.CheckpointManager("run", save_seconds=3600) as manager:
        contenders = {
            OURS: lambda: [manager.save(step, {}) for step in range(1000)],
            "1,000 barriers": lambda: [dist.barrier() for _ in range(1000)],
        }
        Path(f"skips-{rank}").write_text(json.dumps(race(contenders, runs=3, warm=1)))
    dist.destroy_process_group()


def run() -> Iterator[Row]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(on_rank, nprocs=2, start_method="fork")
    yield from against(
        "Save 512 MB on two ranks", json.loads(Path("times-0").read_text()), {"FileSystemWriter": 1.0}
    )
    yield from against(
        "1,000 skipped saves on two ranks, by clock", json.loads(Path("skips-0").read_text()), {}
    )
