"""Keeps a second place up to date with a run's folder, in the background."""

import threading
from typing import NamedTuple

from bundle._checkpoint.run import plan
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.step import Step
from bundle._core.errors import CorruptError, OverwrittenError
from bundle._core.reporting import notify
from bundle._training.background import Background
from bundle._training.commits import LOG
from bundle._training.place import Place, PlaceChanged
from bundle._training.transfer import Refusal, Transfer, expect_no_rivals, joined

_PAUSES = (0.5, 2)  # Seconds before each new attempt.
_PATIENCE = 3  # Saves that may find the mirror still failing before that is raised.
_MAX_RESTARTS = 20
_RECALLED = 2  # Incremental steps take turns in two families of files.


class Request(NamedTuple):
    saved: Step | None = None  # The manager's last step. One that has saved none deletes nothing.
    is_urgent: bool = False  # Whether to copy only what is essential.


class Mirror:
    """A run's second place. Only the first rank copies, on a thread that changes nothing of the manager's."""

    def __init__(self, local: Place, far: Place) -> None:
        self._local, self._far = local, far
        self._outward, self._inward = Transfer(local, far), Transfer(far, local)
        self.copying: frozenset[str] = (
            frozenset()
        )  # The id of a step that the local folder must keep for now.
        self._request = Request()
        self._task: Background | None = None
        self._changing, self._hurried = threading.Lock(), threading.Event()
        self._is_behind = self._is_running = False
        self._failure: Exception | None = None
        self._missing: list[str] = []  # Describes each essential step of which there is no sound copy.
        self._reported: set[str] = set()
        self._failed_saves = 0

    def notice_commit(self, saved: Step | None) -> Exception | None:
        """Starts the copy. Returns a refusal, or a failure that has lasted."""
        failure = self._failure
        self.start(Request(saved))
        self._failed_saves = self._failed_saves + 1 if failure else 0
        if isinstance(failure, Refusal):
            return failure
        if self._failed_saves < _PATIENCE:
            return None
        self._failed_saves = 0
        return OSError(f"the mirror keeps failing, though the local steps are intact: {failure}")

    def start(self, request: Request) -> None:
        with self._changing:
            self._request = request
            is_idle, self._is_behind, self._is_running = not self._is_running, True, True
        if is_idle:
            self.join()
            self._task = Background(self._run)
            self._task.start()

    def join(self) -> None:
        if self._task:
            self._task.wait()

    def catch_up(self, request: Request) -> None:
        """Waits until the mirror has what it should, or raises."""
        self._hurried.set()
        self.start(request)
        self.join()
        self._hurried.clear()
        if failure := self._failure:
            self._failure = None
            raise failure
        if self._missing:
            raise CorruptError(f"{self._missing[0]}. If it cannot be mended, delete the step")

    def _run(self) -> None:
        while True:
            with self._changing:
                if not self._is_behind:
                    self._is_running = False
                    return
            for pause in (*_PAUSES, None):
                self._is_behind = False
                try:
                    self._synchronize()
                    self._failure = None
                    break
                except Refusal as error:
                    self._failure = error
                    break
                except Exception as error:
                    error.add_note(
                        f"while copying to the mirror {self._far.location}; the local steps are intact"
                    )
                    self._failure = error
                    LOG.warning("could not copy to the mirror %s: %s", self._far.location, error)
                    if pause:
                        self._hurried.wait(pause)
                finally:
                    self.copying = frozenset()

    def _synchronize(self) -> None:
        for attempts_left in reversed(range(_MAX_RESTARTS)):
            try:
                return self._copy_and_prune(self._request)
            except (OverwrittenError, PlaceChanged):  # A step has made way for a later one, say.
                if not attempts_left:
                    raise
        return None

    def _survey(self, request: Request) -> Ledger:
        ledger = joined(self._local.scan(naming=None), self._far.scan(naming=None))
        near, far = ledger.places
        expect_no_rivals(ledger, far)
        is_ahead = far.steps and far.tip.serial > near.tip.serial
        if request.saved and is_ahead and not far.tip.covers(request.saved.branch, request.saved.serial):
            raise Refusal(
                f"the mirror {far.location} holds later steps that this manager has not restored; call "
                "restore() first, or use another mirror"
            )
        return ledger

    def _copy_and_prune(self, request: Request) -> None:
        self._missing = []
        if not (request.saved or self._local.scan(naming=None).steps):
            return
        ledger = self._survey(request)
        if self._outward.verify_unrecorded(ledger):
            ledger = self._survey(request)
        essential, optional = plan.wanted(ledger, ledger.policy, ledger.places[1])
        if essential or optional:
            self._outward.recall(ledger, _RECALLED)
        copied = 0
        for at, step in enumerate([*essential, *optional]):
            if at >= len(essential) and (self._is_behind or request.is_urgent):
                break
            self.copying = frozenset([step.id])
            if ledger.places[0].has_sound(step) and not self._outward.copy(ledger, step):
                LOG.info("copied step %d to the mirror %s", step.number, self._far.location)
                copied += 1
                if copied == 1 and at + 1 < len(essential) + len(optional):  # It may be long until the last.
                    ledger = self._settle(request)
        self.copying = frozenset()
        self._report_damage(self._settle(request))

    def _settle(self, request: Request) -> Ledger:
        """Exchanges the scores, and brings the mirror's state file and retention up to date."""
        ledger = self._survey(request)
        if not ledger.places[1].steps:
            return ledger
        if self._outward.copy_scores(ledger) | self._inward.copy_scores(ledger):
            ledger = self._survey(request)
        with self._outward.privately():
            self._far.expect_unchanged()
            if request.saved:
                self._far.prune(ledger, ledger.policy)
            elif ledger.tip != ledger.places[1].tip or ledger.places[1].is_behind:
                self._far.record(ledger)
        return ledger.replacing(ledger.places[1], self._far.scan(naming=None))

    def _report_damage(self, ledger: Ledger) -> None:
        near, far = ledger.places
        if near.damage:
            for step in ledger.alive:
                if step.id in near.damage and not far.has_sound(step) and step.id not in self._reported:
                    self._reported.add(step.id)
                    notify(
                        f"the damaged {near.path(step)} is not copied to the mirror: {near.damage[step.id]}"
                    )
        self._missing = [
            f"step {step.number} is damaged, and the mirror has no sound copy: "
            f"{ledger.holders(step)[0].damage[step.id]}"
            for step in (plan.wanted(ledger, ledger.policy, far).essential if ledger.damaged else ())
            if step.id in ledger.damaged
        ]
