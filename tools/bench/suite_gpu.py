"""State on a CUDA device: the stall of a background save, and a restore."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from models import transformer
from timing import OURS, Row, against, expect_equal, race

import bundle


def run() -> Iterator[Row]:
    if not torch.cuda.is_available():
        return
    warnings.filterwarnings("ignore", "torch.distributed is")
    model = {f"{n}.{key}": array for n in range(4) for key, array in transformer(n).items()}
    state = {key: torch.from_numpy(array).cuda() for key, array in model.items()}
    steps, futures = itertools.count(), list[Any]()
    manager = bundle.CheckpointManager("ours", max_to_keep=1)
    pinning = dcp.FileSystemWriter("pinned", cache_staged_state_dict=True)

    def finish_all() -> None:
        manager.wait()
        while futures:
            futures.pop().result()

    contenders = {
        OURS: lambda: manager.save(next(steps), state),
        "async_save": lambda: futures.append(dcp.async_save(state, checkpoint_id="dcp")),
        "async_save with cached buffers": lambda: futures.append(
            dcp.async_save(state, storage_writer=pinning)
        ),
    }
    yield from against("Stall for 2 GB on a GPU", race(contenders, finish_all, runs=3), {"async_save": 1})
    finish_all()
    contenders = {
        OURS: lambda: (manager.restore(into=state), torch.cuda.synchronize()),
        "dcp.load": lambda: (dcp.load(state, checkpoint_id="dcp"), torch.cuda.synchronize()),
    }
    times = race(
        contenders,
        lambda: [tensor.zero_() for tensor in state.values()],
        lambda *_: expect_equal({key: tensor.cpu() for key, tensor in state.items()}, model),
        runs=3,
    )
    yield from against("Restore 2 GB to a GPU", times, {})
