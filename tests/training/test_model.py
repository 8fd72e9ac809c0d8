"""The manager against a model of it, over seeded histories of saves, restarts, rollbacks and accidents."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._core.reporting import listening, on_notice
from tests.support.oracles import takes_long
from tests.support.samples import assert_same, flip
from tests.support.simulated import Simulated
from tests.training.histories import History

POLICIES = [
    {},
    {"max_to_keep": 2},
    {"keep_every": 5},
    {"keep_every": None},
    {"keep_best": 1, "best_metric": "loss"},
]


class Model:
    """What a user may count on."""

    def __init__(self):
        self.saved = {}  # The state of each step.
        self.line = []  # The steps that lead to the present one.
        self.losses, self.promised = {}, set()

    def save(self, step, state, loss):
        self.saved[step], self.losses[step] = {key: own.copy() for key, own in state.items()}, loss
        self.line.append(step)
        self.promised.discard(step)

    def kept_for_good(self, present, policy):
        line = [step for step in self.line if step in present]
        best = {min(line, key=self.losses.get)} if "keep_best" in policy else set()
        return best | {step for step in line if step % 5 == 0 and policy.get("keep_every")}

    def last_finite(self):
        return next(step for step in reversed(self.line) if np.isfinite(self.saved[step]["w"]).all())


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_a_history(here, monkeypatch, seed, incremental):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, model, step, policy = np.random.default_rng(seed), Model(), 0, {}
    state = {"w": np.zeros(4), "frozen": rng.random(2000), "mask": np.array([0, -np.inf])}
    present = set()
    for _ in range(7):
        given = POLICIES[rng.integers(len(POLICIES))]
        earlier, policy = policy, policy | given  # An option that is left out is as the run recorded it.
        if model.line and policy.get("keep_every") != earlier.get("keep_every"):
            model.promised |= model.kept_for_good(present, {"keep_every": earlier.get("keep_every")})
        with bundle.CheckpointManager("run", incremental=incremental, **given) as manager:
            found = manager.restore(into=state)
            assert (found and found.step) == (model.line[-1] if model.line else None)
            if found and rng.random() < 0.5:
                back = int(rng.choice([own for own in model.line if own in present]))
                back = back if np.isfinite(model.saved[back]["w"]).all() else model.last_finite()
                manager.restore(back, into=state, rollback=True)
                del model.line[model.line.index(back) + 1 :]
                step = back if rng.random() < 0.5 else max(present)
            for _ in range(rng.integers(1, 7)):
                step += int(rng.integers(1, 3))
                state["w"] += np.nan if model.line and rng.random() < 0.06 else 1
                before = set(manager.steps())
                if model.line and rng.random() < 0.2:  # Only a look.
                    manager.restore(min(before), into={key: np.zeros_like(own) for key, own in state.items()})
                manager.save(step, state, {"loss": (loss := rng.random())})
                model.save(step, state, loss)
                present = set(manager.steps())
                assert present >= {step, model.last_finite()}
                assert present >= model.kept_for_good(before | {step}, policy)
                assert present >= model.promised
        for kept in present:
            assert_same(bundle.load(f"run/ckpt-{kept}"), model.saved[kept])
        if rng.random() < 0.3:
            os.remove("run/checkpoint")
    sound = present.intersection(model.line)
    for path in Path("run").glob("ckpt-*.data*") if len(sound) > 1 else ():
        if path.stat().st_size:
            flip(path, 0)
            with listening(on_notice, lambda _: None):
                assert bundle.CheckpointManager("run").restore().step in sound
            flip(path, 0)


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(n, n + 10), marks=takes_long if n else ()) for n in range(0, 60, 10)],
    ids=str,
)
def test_kills_rollbacks_evaluators_and_changes_of_node_with_a_mirror(seeds):
    counts = sum((History(seed).run(12) for seed in seeds), Counter())
    assert all(counts[event] for event in ("kills", "rollbacks", "late scores", "closes", "swapped", "wiped"))


@pytest.mark.parametrize("later", [25, 40])
@pytest.mark.parametrize("kind", ["links", "store"])
def test_a_rollback_holds_after_a_kill_at_any_call(kind, later):
    storage, images, state = Simulated(kind=kind), [], {"w": np.zeros(1)}
    with bundle.CheckpointManager(storage / "d", blocking=True) as manager:
        for step in (10, 20, 30):
            manager.save(step, state)
        manager.restore(20, into=state, rollback=later > 30)
        storage.on_call = lambda _: images.append(storage.image())
        manager.save(later, state)
    committed = [image for image in images if f"/d/ckpt-{later}.index" in image]
    assert committed
    for image in committed:
        with bundle.CheckpointManager(Simulated(image, kind) / "d") as manager:
            assert manager.restore().step == later
            manager.delete(later)
            assert manager.restore().step == 20


def test_a_milestone_never_builds_on_a_file_that_has_rotted(here):
    state = {"frozen": np.arange(50_000.0)}
    with bundle.CheckpointManager("d", incremental=True, blocking=True, keep_every=5) as manager:
        for step in range(1, 5):
            manager.save(step, state)
        for path in {path.stat().st_ino: path for path in Path("d").glob("*.data*")}.values():
            if (status := path.stat()).st_size > 100_000:
                flip(path, 5000), os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.warns(bundle.Notice, match="written in full"):
            manager.save(5, state)
    assert_same(bundle.load("d/ckpt-5"), state)


def test_a_misspelt_or_rare_metric_costs_no_step(here):
    for name in ("los", "loss"):
        with bundle.CheckpointManager(name, max_to_keep=1, keep_best=1, best_metric=name) as manager:
            for step, metrics in enumerate([{}, {"loss": 1}, {}, {"loss": 2}, {}]):
                manager.save(step, {"w": np.ones(1)}, metrics)
            assert manager.steps() == [1, 4]
