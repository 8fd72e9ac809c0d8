"""State on torch's accelerator. With none, it measures nothing."""

import itertools
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import safetensors.torch as safetensors
import torch
import torch.distributed.checkpoint as dcp
from models import transformer
from timing import OURS, Row, against, expect_equal, race

import bundle


def finished(job: Callable[[], Any]) -> Any:
    result = job()
    torch.accelerator.synchronize()
    return result


def run() -> Iterator[Row]:
    if not torch.accelerator.is_available():
        print("the gpu suite is skipped, as there is no GPU", file=sys.stderr)
        return
    warnings.filterwarnings("ignore", "torch.distributed is")
    model, device = transformer(), torch.accelerator.current_accelerator()
    state = {key: torch.from_numpy(array).to(device) for key, array in model.items()}
    pinned = {key: torch.empty(array.shape, pin_memory=True) for key, array in model.items()}
    steps, futures = itertools.count(), list[Any]()
    with bundle.CheckpointManager("run", max_to_keep=1) as manager:

        def finish_all() -> None:
            manager.wait()
            while futures:
                futures.pop().result()
            shutil.rmtree("dcp", ignore_errors=True)

        contenders = {
            OURS: lambda: manager.save(next(steps), state),
            "one pinned copy": partial(
                finished, lambda: [pinned[key].copy_(own, non_blocking=True) for key, own in state.items()]
            ),
            "async_save": lambda: futures.append(dcp.async_save(state, checkpoint_id="dcp")),
        }
        times = race(contenders, finish_all)
        finish_all()
    expect_equal(bundle.load("run", framework="numpy"), model)
    yield from against("Stall for 512 MB on a GPU", times, {"one pinned copy": 1.2, "async_save": 1})
    safetensors.save_file(state, "m.safetensors")
    loads = {
        OURS: partial(bundle.load, "run", into=state),
        "safetensors": partial(safetensors.load_file, "m.safetensors", device=str(device)),
    }
    times = race(
        {name: partial(finished, load) for name, load in loads.items()},
        partial(finished, lambda: [tensor.zero_() for tensor in state.values()]),
        lambda _, found: expect_equal({key: tensor.cpu() for key, tensor in found.items()}, model),
    )
    yield from against("Load 512 MB to a GPU", times, {"safetensors": 0.5})
