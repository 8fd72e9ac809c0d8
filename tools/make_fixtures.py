"""Write tests/fixtures/NAME, with a file of each format version that is written today: make_fixtures.py NAME

A folder that exists stands for what users have stored, so it is never written again.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import jax
import keras
import numpy as np
import torch

import bundle
from bundle._checkpoint import checksums
from bundle._checkpoint.run import side_files
from bundle._storage import resolve
from bundle._training.trainer_run import TrainerRun

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))
from tests.support.stored_state import METRICS, TENSORS_ONLY, drifting, every_node, nodes_of_version_2  # noqa: E402


def write_records(folder: Path) -> None:
    bundle.save(folder / "nested", every_node())
    bundle.save(folder / "nested.pt", every_node())
    bundle.save(folder / "nested.safetensors", TENSORS_ONLY)
    bundle.save(folder / "graph", TENSORS_ONLY | {"step": 3}, object_graph=True)
    bundle.save(folder / "later", nodes_of_version_2())
    bundle.save(folder / "later.pt", nodes_of_version_2() | {"tied": None, "stream": None})
    named = [torch.float16, torch.device("cuda:1"), torch.Size([2, 3])]
    bundle.save(folder / "kinds", {"named": named, "weak": jax.numpy.asarray(1.0), "bytes": bytes(1 << 20)})


def write_variables(folder: Path) -> None:
    layers = [keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones", name="head")]
    with bundle.CheckpointManager(folder / "variables") as manager:
        manager.save(1, {"model": keras.Sequential(layers, name="net")})


def write_runs(folder: Path) -> None:
    with bundle.CheckpointManager(folder / "steps") as manager:
        manager.save(7, TENSORS_ONLY, METRICS)
    with bundle.CheckpointManager(folder / "rolled-back", incremental=True, max_to_keep=4) as manager:
        for step in (1, 2, 3, 9):
            manager.save(step, TENSORS_ONLY | {"step": step})
        manager.save(4, manager.restore(3).state)
    with bundle.CheckpointManager(folder / "milestones", keep_every=2, max_to_keep=1) as manager:
        for step in (2, 3):
            manager.save(step, TENSORS_ONLY)


def write_compressed(folder: Path) -> None:
    """Between them, these have a chunk of each mode, a packed file and a step's full copy."""
    bundle.save(folder / "model/model.safetensors", drifting(0))
    (folder / "model/config.json").write_text('{"model_type": "tiny"}')
    bundle.save(folder / "compressed", bundle.open(folder / "model"), compress=True)
    bundle.save(folder / "delta", drifting(1), against=folder / "compressed")
    with bundle.CheckpointManager(
        folder / "deltas", incremental=True, compress=True, max_to_keep=2
    ) as manager:
        for step in range(4):
            manager.save(step, {"sparse": drifting(step)["sparse"]})


def write_side_files(folder: Path) -> None:
    with bundle.CheckpointManager(folder / "scored") as manager:
        manager.save(1, TENSORS_ONLY)
        manager.set_metrics(1, {"score": 0.5})
    # As a follower leaves its file when it is killed.
    side_files.write_hold(resolve(folder / "scored/follower-0123456789abcdef.json"), side_files.EVERY_STEP)
    bundle.save(folder / "checkpoint-1/model.safetensors", TENSORS_ONLY)
    checksums.record(folder / "checkpoint-1")


def write_trainers_run(folder: Path) -> None:
    """Its step 1 goes on from no other, and so abandons step 2."""
    for number in (2, 1):
        run, step = TrainerRun(folder / "trainer", None), folder / f"trainer/checkpoint-{number}"
        note = run.next_note(number, None, METRICS, 0)
        bundle.save(step / "model.safetensors", TENSORS_ONLY)
        (step / "trainer_state.json").write_text(json.dumps({"global_step": number}))
        checksums.record(step, note=note.fields())


def write_as_rank(rank: int, folder: Path, meeting: str) -> None:
    torch.distributed.init_process_group("gloo", f"file://{meeting}", world_size=2, rank=rank)
    with bundle.CheckpointManager(folder / "ranks") as manager:
        manager.save(1, {"w": np.ones(2), "cursor": np.full(2, rank)})
    torch.distributed.destroy_process_group()


def write_as_stage(rank: int, folder: Path, meeting: str) -> None:
    torch.distributed.init_process_group("gloo", f"file://{meeting}", world_size=2, rank=rank)
    model = torch.nn.ParameterDict({f"layer{rank}": torch.ones(2)})
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    ((rank + 1) * model[f"layer{rank}"]).sum().backward()
    optimizer.step()
    with bundle.CheckpointManager(folder / "stages") as manager:
        manager.save(1, {"model": model, "optimizer": optimizer})
    torch.distributed.destroy_process_group()


def write_folds(folder: Path) -> None:
    factors = {"lora_A": np.ones((1, 2)), "lora_B": np.ones((2, 1))}
    adapter = {f"base_model.model.fc.{name}.weight": factor for name, factor in factors.items()}
    bundle.save(folder / "adapter/adapter_model.safetensors", adapter)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config))
    for name in ("folded", "folded.pt", "folded.safetensors"):
        bundle.save(folder / name, bundle.ops.fold_lora({"fc.weight": np.zeros((2, 2))}, folder / "adapter"))


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    (target := ROOT / "tests" / "fixtures" / sys.argv[1]).mkdir()
    write_records(target)
    write_variables(target)
    write_runs(target)
    write_folds(target)
    write_compressed(target)
    write_side_files(target)
    write_trainers_run(target)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(write_as_rank, (target, f"{scratch}/meeting"), 2)
        torch.multiprocessing.spawn(write_as_stage, (target, f"{scratch}/stages"), 2)
