"""Two ranks save the model, sharded, through torch.distributed.checkpoint. Both writers sync."""

import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator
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
    Path(f"engine-{rank}").write_text(json.dumps(engine_stalls(model, clear)))
    dist.destroy_process_group()


def engine_stalls(model: dict[str, Any], clear: Callable[[], None]) -> dict[str, tuple[float, float]]:
    """Three of the model's layers under ZeRO's stage 2, in bfloat16 with Adam. DeepSpeed does not sync."""
    os.environ.update(
        DS_ACCELERATOR="cpu", RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2"
    )
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would run a compiler.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    weights = torch.nn.ParameterList(
        torch.from_numpy(a) for k, a in model.items() if k.startswith(("layer_0", "layer_1", "layer_2"))
    )
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2},
    }
    engine = deepspeed.initialize(
        model=weights, optimizer=torch.optim.Adam(weights.parameters()), config=config
    )[0]
    engine.backward(sum(weight.sum() for weight in weights))
    engine.step()
    steps = itertools.count()
    with bundle.CheckpointManager("engine-run", max_to_keep=1) as manager:
        contenders = {
            OURS: lambda: manager.save(next(steps), {"engine": engine}),
            "save_checkpoint": lambda: engine.save_checkpoint("out"),
        }
        return race(contenders, lambda: (manager.wait(), clear()), warm=600 << 20)


def run() -> Iterator[Row]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(on_rank, nprocs=2, start_method="fork")
    yield from against(
        "Save 512 MB on two ranks", json.loads(Path("times-0").read_text()), {"FileSystemWriter": 1.0}
    )
    yield from against(
        "1,000 skipped saves on two ranks, by clock", json.loads(Path("skips-0").read_text()), {}
    )
    times = json.loads(Path("engine-0").read_text())
    yield from against("Stall for a DeepSpeed engine on two ranks", times, {"save_checkpoint": 0.5})
