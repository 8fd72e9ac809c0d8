"""How long a training loop stalls for a background save."""

import itertools
import os
import shutil
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import orbax.checkpoint as orbax
import torch
import torch.distributed.checkpoint as dcp
from models import transformer
from timing import OURS, Row, against, expect_equal, peak_mib, race

import bundle


def run() -> Iterator[Row]:
    warnings.filterwarnings("ignore", "torch.distributed is")
    model = {key.replace("/", "."): array for key, array in transformer().items()}
    copies = {key: array.copy() for key, array in model.items()}
    tensors = {key: torch.from_numpy(array) for key, array in model.items()}
    steps, futures = itertools.count(), list[Any]()
    ours = bundle.CheckpointManager("ours", max_to_keep=1)
    theirs = orbax.CheckpointManager(
        os.path.abspath("orbax"), options=orbax.CheckpointManagerOptions(max_to_keep=1)
    )

    def finish_all() -> None:
        ours.wait()
        theirs.wait_until_finished()
        while futures:
            futures.pop().result()
        shutil.rmtree("dcp", ignore_errors=True)

    contenders = {
        OURS: lambda: ours.save(next(steps), tensors),
        "a copy into warm memory": lambda: [np.copyto(copies[key], array) for key, array in model.items()],
        "async_save": lambda: futures.append(dcp.async_save(tensors, checkpoint_id="dcp")),
        "orbax": lambda: theirs.save(next(steps), args=orbax.args.StandardSave(model)),
    }
    times = race(contenders, finish_all)
    finish_all()
    expect_equal(bundle.load("ours", framework="numpy"), model)
    yield from against(
        "Stall for 512 MB of state", times, {"a copy into warm memory": 1.2, "async_save": 1, "orbax": 1}
    )
    loop = "with bundle.CheckpointManager('memory', max_to_keep=1) as m: [m.save(n, state) for n in range(3)]"
    size = sum(array.nbytes for array in model.values()) / (1 << 20)
    extra = peak_mib(loop, "state = bundle.load('ours', framework='numpy')")
    yield Row("Extra memory of a manager", "MiB", extra, "the state", (size, size))
