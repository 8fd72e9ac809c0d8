"""Reading what other trainers write, beside their own tools."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import torch
from models import transformer
from timing import OURS, Row, against, expect_equal, fresh_folder, peak_mib, race, verb
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import bundle

RANKS, SIDE = 4, 4096
SHAPES = {f"layers.{at}.weight": torch.Size([SIDE, SIDE]) for at in range(64)}  # 4 GiB.


def write_zero() -> None:
    """As stage 3 lays it out, less the optimizer's moments, which neither contender reads."""
    os.makedirs("in/global_step1")
    Path("in/latest").write_text("global_step1")
    module = dict.fromkeys(SHAPES, torch.empty(0))
    for rank in range(RANKS):
        flat = torch.full([len(SHAPES) * SIDE * SIDE // RANKS], float(rank))
        stem = f"in/global_step1/zero_pp_rank_{rank}_mp_rank_00"
        state = {"zero_stage": 3, "partition_count": RANKS, "fp32_flat_groups": [flat]}
        torch.save({"optimizer_state_dict": state}, f"{stem}_optim_states.pt")
        model = {"module": module, "buffer_names": [], "param_shapes": [SHAPES], "shared_params": {}}
        torch.save(model, f"{stem}_model_states.pt")


def write_rank_files() -> None:
    for rank in range(RANKS):
        torch.distributed.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
        mesh, part = init_device_mesh("cpu", (RANKS,)), torch.full([SIDE // RANKS, SIDE], float(rank))
        state = {key: DTensor.from_local(part.clone(), mesh, [Shard(0)]) for key in SHAPES}
        torch.save(state, f"ranks/model_world_size_{RANKS}_rank_{rank}.pt")
        torch.distributed.destroy_process_group()


def run() -> Iterator[Row]:
    write_zero(), fresh_folder("ranks"), write_rank_files()
    script = Path(find_spec("deepspeed").origin).with_name("utils") / "zero_to_fp32.py"
    commands = {
        OURS: ["-m", "bundle", "convert", "in", "-o", "out/"],
        "zero_to_fp32.py": ["-P", script, "in", "out", "--safe_serialization"],
        "rank files": ["-m", "bundle", "convert", "ranks", "-o", "out/"],
    }
    execute = partial(
        subprocess.check_output, env=os.environ | {"DS_ACCELERATOR": "cpu"}, stderr=subprocess.STDOUT
    )

    def check(*_: object) -> None:
        np.testing.assert_equal(
            bundle.open("out")["layers.63.weight"][:, 9], np.arange(SIDE) // (SIDE // RANKS)
        )

    contenders = {name: partial(execute, [sys.executable, *line]) for name, line in commands.items()}
    times = race(contenders, partial(fresh_folder, "out"), check, runs=2, warm=8 << 30)
    of_ranks = times.pop("rank files")
    for work, ours in (("ZeRO", times[OURS]), ("rank files", of_ranks)):
        yield from against(
            f"Convert 4 GiB of {work}, whole process", times | {OURS: ours}, {"zero_to_fp32.py": 0.5}
        )
    for work, folder in (("ZeRO", "in"), ("rank files", "ranks")):
        fresh_folder("out")
        yield Row(
            f"Peak memory: convert 4 GiB of {work}",
            "MiB",
            peak_mib(verb("convert", folder, "-o", "out/")),
            target=256,
        )

    state, checkpointer, folder = transformer(0), ocp.PyTreeCheckpointer(), Path("orbax").absolute()
    checkpointer.save(folder, state)
    contenders = {OURS: partial(bundle.load, folder), "orbax": partial(checkpointer.restore, folder)}
    times = race(contenders, check=lambda _, found: expect_equal(found, state))
    yield from against("Load 512 MB from an orbax folder", times, {"orbax": 1})
