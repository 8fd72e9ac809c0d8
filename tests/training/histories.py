"""Seeded histories of one run with a mirror, judged by a model of what was acknowledged.

A job saves, rolls back and is scored, while its mirror lags or is down. Most jobs are killed at a random call
to a storage. The next job finds its disk kept, wiped, or swapped for an older one.

For a long pass: python -m tests.training.histories KILLS
"""

import errno
import itertools
import random
import re
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np

import bundle
from bundle._core.reporting import listening, on_notice
from bundle._training import mirror
from bundle._training.transfer import Refusal
from tests.support.simulated import Simulated

EVERY = 4
POLICY = {"max_to_keep": 2, "keep_every": EVERY, "keep_best": 1, "best_metric": "score"}
FROZEN = np.arange(3000.0)
DRIFTING = np.random.default_rng(0).random(3000)  # Each save changes one more element, so deltas pay.


@dataclass(eq=False)
class Save:
    """Its `key` is its place in the order of all saves, and is also in its weights."""

    key: int
    number: int
    parent: "Save | None"
    score: float
    is_given_up: bool = False

    def line(self):
        return [self, *(self.parent.line() if self.parent else ())]

    def state(self):
        return {"w": np.full(4, self.key), "frozen": FROZEN, "drifting": DRIFTING + (self.key > FROZEN)}


@dataclass(frozen=True)
class Place:
    """Its files, and what it has acknowledged."""

    folder: str
    kind: str
    image: dict = field(default_factory=dict)
    turn: int = -1  # The last change of the newest step.
    milestones: frozenset = frozenset()
    scored: frozenset = frozenset()
    is_blind: bool = False  # Whether a job went on from this disk, which was an old one, without its mirror.
    is_old: bool = False

    def storage(self):
        return Simulated(self.image, self.kind)

    def manager(self):
        return bundle.CheckpointManager(self.storage() / self.folder)


class Deferred:
    """Stands in for the mirror's thread, and runs when the history says so."""

    def __init__(self, job):
        self._job = job

    def start(self):
        pass

    def wait(self):
        job, self._job = self._job, None
        if job:
            job()


class History:
    def __init__(self, seed):
        self.rng, self.counts = random.Random(seed), Counter()
        self.empty_disk = Place("disk", self.rng.choice(["links", "no links"]))
        style = self.rng.random()
        self.style = {"incremental": style < 0.3, "compress": style < 0.2 or style > 0.9}
        self.saves, self.turns = [], []  # A turn makes a save the newest: it is that save, or a rollback.
        self.disk, self.far, self.old_disks = (
            self.empty_disk,
            Place("far", self.rng.choice(["links", "store"])),
            [],
        )
        self.lowest = None  # The save with the lowest score that was ever given.

    def run(self, jobs):
        with (
            mock.patch.multiple(mirror, Background=Deferred, _PAUSES=()),
            mock.patch.object(mirror.LOG, "disabled", True),
            listening(on_notice, lambda _: None),
        ):
            for _ in range(jobs):
                Job(self).run()
                self.check(self.disk), self.check(self.far)
                self.change_node()
        return self.counts

    def change_node(self):
        self.old_disks.append(self.disk)
        fate = self.rng.choice(["kept", "kept", "wiped", "swapped"])
        self.counts[fate] += 1
        if fate != "kept":
            self.disk = (
                self.empty_disk if fate == "wiped" else replace(self.rng.choice(self.old_disks), is_old=True)
            )

    def contents(self, storage):
        """The save that each number holds, read without the manager."""
        storage, found = Simulated(storage.image(), storage.kind), {}
        for match in filter(None, map(re.compile(r"/(\w+/ckpt-(\d+))\.index").fullmatch, storage.files)):
            save = found[int(match[2])] = self.identify(bundle.load(storage / match[1]))
            assert save.number == int(match[2])
        return found

    def identify(self, state):
        save = self.saves[state["w"][0]]
        assert np.array_equal(state["frozen"], FROZEN) and set(state["w"]) == {save.key}
        assert np.array_equal(state["drifting"], save.state()["drifting"])
        return save

    def check(self, place):
        """Nothing that was acknowledged is lost or replaced, and each score is on its own weights."""
        held, manager, is_far = self.contents(place.storage()), place.manager(), place is self.far
        metrics = manager.metrics()
        for number, scores in metrics.items():
            assert scores.get("score", held[number].score) == held[number].score, number
        found = manager.restore()
        newest = found and self.identify(found.state)
        if place.turn >= 0:
            assert newest in self.turns[place.turn :] or (not is_far and newest in self.turns[-1].line())
        for save in place.milestones:
            is_left = save.is_given_up or (not is_far and save not in newest.line())
            assert held.get(save.number) is save or (is_left and save.number in held), save.number
        if self.lowest in place.scored and self.lowest in newest.line() and not self.lowest.is_given_up:
            assert self.identify(manager.restore("best").state) is self.lowest


class Job:
    """A kill takes a picture of both places. The job then runs on, but nothing that it does counts."""

    def __init__(self, history):
        self.history, self.rng = history, history.rng
        self.local, self.remote = history.disk.storage(), history.far.storage()
        self.calls, self.is_dead, self.is_down = itertools.count(), False, self.rng.random() < 0.2
        self.fatal = self.rng.randrange(self.rng.choice([100, 400, 1200])) if self.rng.random() < 0.9 else -1
        self.local.on_call, self.remote.on_call = self.on_call, self.on_remote_call
        self.head, self.evaluating, self.may_interrupt = None, [], False
        # Once a step has recorded the options, a job need not give them.
        self.options = POLICY if history.disk.turn < 0 or self.rng.random() < 0.5 else {}

    def on_call(self, _):
        if next(self.calls) == self.fatal:
            self.history.counts["kills"] += 1
            self.stop(is_power_loss=self.fatal % 3 == 0)

    def on_remote_call(self, name):
        self.on_call(name)
        if self.is_down:
            raise OSError(errno.EHOSTDOWN, "Host is down")
        is_main = threading.current_thread() is threading.main_thread()
        if self.may_interrupt and is_main and self.rng.random() < 0.01:
            self.may_interrupt = False
            self.history.counts["saves during a copy"] += 1
            self.save()

    def stop(self, is_power_loss=False):
        if not self.is_dead:
            self.is_dead, history = True, self.history
            images = list(self.local.crash_images()) if is_power_loss else [self.local.image()]
            history.disk = replace(history.disk, image=images[self.fatal % len(images)])
            history.far = replace(history.far, image=self.remote.image())

    def manager(self, **options):
        return bundle.CheckpointManager(self.local / "disk", mirror=self.remote / "far", **options)

    def run(self):
        history = self.history
        self.trainer = self.manager(blocking=True, **history.style, **self.options)
        try:
            self.resume()
            actions = [self.save] * 6 + [self.copy] * 3 + [self.evaluate] * 3
            for action in self.rng.choices(
                [*actions, self.roll_back, self.look, self.toggle], k=self.rng.randrange(16)
            ):
                if not self.is_dead:
                    action()
            self.close()
        except Refusal:
            if not self.is_dead:
                self.refused()
        except OSError:
            assert self.is_down or self.is_dead
        self.stop()

    def refused(self):
        """Only for two runs or two branches. The user then takes the advice, and empties the disk."""
        history = self.history
        self.stop()
        held = [*history.contents(self.local).values(), *history.contents(self.remote).values()]
        assert history.disk.is_blind or len({save.line()[-1] for save in held}) > 1
        history.counts["refusals"] += 1
        history.check(history.disk)
        history.disk = history.empty_disk

    def resume(self):
        history, before = self.history, (self.local.image(), self.remote.image())
        try:
            found = self.trainer.restore()
        except Refusal:
            assert (self.local.image(), self.remote.image()) == before
            raise
        self.head = found and history.identify(found.state)
        turn = max(history.disk.turn, -1 if self.is_down else history.far.turn)
        assert turn < 0 or self.head in history.turns[turn:]
        if not self.is_dead:
            disk = history.disk
            is_blind = disk.is_blind or (self.is_down and disk.is_old)
            history.disk = replace(disk, is_blind=is_blind, is_old=disk.is_old and self.is_down)

    def acknowledge(self, **changes):
        if not self.is_dead:
            self.history.disk = replace(self.history.disk, **changes)

    def note_score(self, save):
        history = self.history
        history.lowest = min(history.lowest or save, save, key=lambda own: own.score)

    def save(self, number=None):
        history, rng = self.history, self.rng
        if self.is_dead:
            return
        number = number or (self.head.number if self.head else 0) + rng.randint(1, 2)
        save = Save(len(history.saves), number, self.head, rng.random() * 8 - len(history.saves))
        history.saves.append(save), history.turns.append(save)
        metrics, turn = {"score": save.score} if rng.random() < 0.3 else {}, len(history.turns) - 1
        if metrics:
            self.note_score(save)
        try:
            self.trainer.save(number, save.state(), metrics)
        except OSError as error:  # The step is saved all the same.
            assert "keeps failing" in str(error)
        self.head, disk = save, history.disk
        milestones = disk.milestones | ({save} if number % EVERY == 0 else set())
        self.acknowledge(
            turn=turn, milestones=milestones, scored=disk.scored | ({save} if metrics else set())
        )
        history.counts["saves"] += 1

    def earlier(self):
        """One of the run's own steps that this disk has."""
        held = self.history.contents(self.local).values()
        line = [save for save in (self.head.line()[1:] if self.head else ()) if save in held]
        return self.rng.choice(line) if line else None

    def look(self):
        if save := self.earlier():
            assert self.history.identify(self.trainer.restore(save.number).state) is save
            self.history.identify(self.trainer.restore().state)
            self.save()

    def roll_back(self):
        history, head = self.history, self.head
        if not (target := self.earlier()):
            return
        for save in history.saves[target.key + 1 :]:
            save.is_given_up = True
        history.counts["rollbacks"] += 1
        self.head = target
        if self.rng.random() < 0.5:
            self.trainer.restore(target.number)
            self.save(self.rng.randint(target.number + 1, head.number))
            return
        history.turns.append(target)
        self.trainer.restore(target.number, rollback=True)
        self.acknowledge(turn=len(history.turns) - 1)

    def evaluate(self):
        """An evaluator reads a step at one call, and scores it at the next."""
        history = self.history
        if not self.evaluating:
            if save := self.rng.choice([self.head, self.earlier()]):
                evaluator = self.manager()
                self.evaluating = evaluator, history.identify(evaluator.restore(save.number).state)
            return
        (evaluator, save), self.evaluating = self.evaluating, []
        is_held = save in history.contents(self.local).values()
        self.note_score(save)
        with suppress(FileNotFoundError):
            evaluator.set_metrics(save.number, {"score": save.score})
            self.acknowledge(scored=history.disk.scored | ({save} if is_held else set()))
            history.counts["late scores"] += 1

    def copy(self):
        self.may_interrupt = True
        self.trainer._mirror.join()
        self.may_interrupt = False

    def toggle(self):
        self.is_down = not self.is_down

    def close(self):
        """After it, the mirror alone has the newest step, the milestones and the best."""
        history = self.history
        self.is_down = self.is_down and self.rng.random() < 0.3
        self.trainer.close()
        if self.is_dead or not self.head:
            return
        line, disk, far = set(self.head.line()), history.disk, history.far
        found = replace(far, image=self.remote.image()).manager().restore()
        newest = history.identify(found.state)
        assert newest is self.head or disk.is_blind
        if newest is self.head:
            history.far = replace(
                far,
                turn=max(far.turn, disk.turn),
                milestones=far.milestones | (disk.milestones & line),
                scored=far.scored | (disk.scored & line),
            )
        history.counts["closes"] += 1


if __name__ == "__main__":
    total = Counter()
    for seed in itertools.count(1000):
        try:
            total += History(seed).run(12) + Counter(histories=1)
        except BaseException as error:
            error.add_note(f"in the history of seed {seed}")
            raise
        if total["kills"] >= int(sys.argv[1]):
            break
    print(dict(sorted(total.items())))
