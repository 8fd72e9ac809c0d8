"""What a training loop pays: the stall, the write behind it, and the room that its steps take."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import orbax.checkpoint as orbax
import torch
import torch.distributed.checkpoint as dcp
import transformers
from models import Tensors, lora_model, transformer
from timing import MIB, OURS, Row, against, expect_equal, peak_mib, race, summary, warm_memory

import bundle

FULL = "a full step"


def stalling() -> Iterator[Row]:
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


def durable_steps(
    state: Any, train: Callable[[], object], peer: str, **options: Any
) -> dict[str, tuple[float, float]]:
    """The time until a step is durable, with these options and without."""
    steps, managers = itertools.count(), dict[str, bundle.CheckpointManager]()
    for name, own in ((OURS, options), (peer, {})):
        shutil.rmtree(name, ignore_errors=True)
        managers[name] = bundle.CheckpointManager(name, max_to_keep=8, **own)

    def save(manager: bundle.CheckpointManager) -> None:
        manager.save(next(steps), state)
        manager.wait()

    contenders = {name: partial(save, manager) for name, manager in managers.items()}
    race(contenders, train, runs=7, warm=1)  # Until each save also deletes a step.
    times = race(contenders, train)
    save(managers[OURS]), save(managers[peer])
    if not bundle.ops.diff(OURS, peer).equal:
        raise AssertionError("the two managers saved different states")
    return times


def room(work: str) -> Row:
    ours, full = (
        {entry.inode(): entry.stat().st_size / (1 << 20) for entry in os.scandir(name)}
        for name in (OURS, FULL)
    )
    return Row(work, "MiB", (sum(ours.values()),) * 2, "one full step", (sum(full.values()) / 8,) * 2, 2.6)


def writing() -> Iterator[Row]:
    model = transformer()

    def change(arrays: Tensors) -> None:
        for array in arrays.values():
            array += 1

    moving = {key: model[key] for key in ("layer_0/up", "layer_0/q", "layer_0/k")}
    times = durable_steps(model, partial(change, moving), FULL, incremental=True)
    yield from against("An incremental step of 512 MB, 95% frozen", times, {FULL: 0.4})
    yield room("Room for eight such steps")
    times = durable_steps(model, partial(change, model), FULL, incremental=True)
    yield from against("An incremental step of 512 MB, nothing frozen", times, {FULL: 1.15})


def restarting() -> Iterator[Row]:
    setup = "state = {f'w{n}': np.full(1_000_000, n, 'f4') for n in range(100)}"
    loop = """
import os
manager = bundle.CheckpointManager("restarted", incremental=True)
found, written = manager.restore(into=state), []
sizes = lambda: {{own.inode(): own.stat().st_size for own in os.scandir("restarted")}} if found else {{}}
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
start = resident()
for step in range(found.step + 1 if found else 0, {last}):
    before = sizes()
    state["w0"] += 1
    manager.save(step, state), manager.wait()
    written.append(sum(size for inode, size in sizes().items() if inode not in before))
print(max(written), resident() - start)"""
    for last in (4, 8):
        script = f"import bundle, numpy as np\n{setup}{loop.format(last=last)}"
        written, held = (
            int(own) / MIB for own in subprocess.check_output([sys.executable, "-c", script]).split()
        )
    size = (400e6 / MIB,) * 2
    yield Row("Largest step after a restart, 1% changing", "MiB", (written,) * 2, "the state", size, 0.02)
    yield Row("Held between incremental steps, 1% changing", "MiB", (held,) * 2, "the state", size, 0.17)


def fine_tuning() -> Iterator[Row]:
    model, words = lora_model(), torch.arange(16)[None]
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])

    def train() -> None:
        model(words, labels=words).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    times = durable_steps({"model": model, "optimizer": optimizer}, train, FULL, incremental=True)
    yield from against("An incremental step of LoRA on distilgpt2", times, {FULL: 0.4})
    yield room("Room for eight steps of that")


def mirroring() -> Iterator[Row]:
    model, steps = transformer(), itertools.count()
    managers = {
        OURS: bundle.CheckpointManager("near", max_to_keep=1, mirror="far"),
        "no mirror": bundle.CheckpointManager("alone", max_to_keep=1),
    }

    def finish_all() -> None:
        for manager in managers.values():
            manager.wait()
        managers[OURS]._mirror.join()

    contenders = {name: lambda own=own: own.save(next(steps), model) for name, own in managers.items()}
    times = race(contenders, finish_all, runs=11)
    finish_all()
    expect_equal(bundle.load("far"), model)
    yield from against("Stall for 512 MB, with a mirror", times, {"no mirror": 1.05})


def with_trainer() -> Iterator[Row]:
    """The time that a save takes from the loop, when no earlier save is still being written."""
    stalls: dict[str, list[float]] = {}

    def timed(cls: type, name: str) -> None:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())  # 500 MB.
        args = transformers.TrainingArguments(
            folder := f"trainers/{name}", max_steps=7, save_steps=1, save_total_limit=1, use_cpu=True
        )
        rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 64
        trainer = cls(model, args, train_dataset=rows)
        save = trainer._save_checkpoint

        def timed_save(*given: Any) -> None:
            trainer._get_output_dir(None), os.sync(), warm_memory(2000 << 20)
            start = time.perf_counter()
            save(*given)
            stalls.setdefault(name, []).append(1000 * (time.perf_counter() - start))

        trainer._save_checkpoint = timed_save
        trainer.train()
        expect_equal(
            bundle.load(folder), {k: v for k, v in model.state_dict().items() if k != "lm_head.weight"}
        )

    timed(type("Ours", (bundle.transformers.TrainerMixin, transformers.Trainer), {}), OURS)
    timed(transformers.Trainer, "the stock Trainer")
    times = {name: summary(own[1:]) for name, own in stalls.items()}
    yield from against("The Trainer's stall for 500 MB with Adam", times, {"the stock Trainer": 0.4})


def skipping() -> Iterator[Row]:
    with (
        bundle.CheckpointManager("a", save_seconds=3600, save_on=[signal.SIGTERM]) as ours,
        bundle.CheckpointManager("b", save_interval=1 << 30) as plain,
    ):
        contenders = {
            name: partial(lambda manager: [manager.save(step, {}) for step in range(1, 1001)], manager)
            for name, manager in ((OURS, ours), ("by interval", plain))
        }
        yield from against("1,000 skipped saves, by clock and signal", race(contenders, warm=1), {})


def run() -> Iterator[Row]:
    for part in (stalling, writing, restarting, fine_tuning, mirroring, with_trainer, skipping):
        yield from part()
