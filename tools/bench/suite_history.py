"""A run with ten times the kept steps."""

import itertools
import os
import shutil
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
from timing import MIB, OURS, Row, against, race

import bundle

TENTH, COUNTS = "a tenth of the steps", (2000, 200)
STATE = {"w": np.ones(1000)}


def evaluate(folder: str) -> None:
    evaluator, count = bundle.CheckpointManager(folder, mirror=f"{folder}-mirror"), 0
    for step in evaluator.follow(timeout=0):
        evaluator.set_metrics(step, {"error": evaluator.restore(step).state["w"][0]})
        count += 1
    if count not in COUNTS:
        raise AssertionError(f"it saw {count} steps")


def lay_out(folders: dict[str, str]) -> None:
    for folder in folders.values():
        for copy in (f"{folder}-scored", f"{folder}-scored-mirror"):
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(folder, copy)
    os.sync()


def run() -> Iterator[Row]:
    folders, steps = {OURS: "long", TENTH: "short"}, itertools.count(COUNTS[0])
    timed = partial(race, warm=10 * MIB)
    managers = {name: bundle.CheckpointManager(folder, max_to_keep=None) for name, folder in folders.items()}
    with mock.patch("os.fsync"):
        for manager, count in zip(managers.values(), COUNTS, strict=True):
            for step in range(count):
                manager.save(step, STATE, {"loss": step})
            manager.wait()

    passes = {name: partial(evaluate, f"{folder}-scored") for name, folder in folders.items()}
    times = timed(passes, partial(lay_out, folders), runs=2)
    yield from against("An evaluator's pass over 2,000 steps, with a mirror", times, {TENTH: 11})

    restores = {
        name: lambda own=own: bundle.CheckpointManager(own).restore() for name, own in folders.items()
    }
    yield from against("A restore from 2,000 kept steps", timed(restores), {TENTH: 11})

    def save(manager: bundle.CheckpointManager, waits: bool) -> None:
        manager.save(next(steps), STATE)
        if waits:
            manager.wait()

    def settle() -> None:
        for manager in managers.values():
            manager.wait()

    for work, waits, target in (("A whole save", True, 11), ("The stall", False, 1.5)):
        saves = {name: partial(save, manager, waits) for name, manager in managers.items()}
        yield from against(f"{work} beside 2,000 kept steps", timed(saves, settle), {TENTH: target})
    settle()
