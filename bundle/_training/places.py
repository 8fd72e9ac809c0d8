"""A manager's folder and its mirror, seen as one ledger."""

import errno
import os
from collections.abc import Mapping

from bundle._checkpoint.run import side_files
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.names import Naming
from bundle._checkpoint.run.step import Holding, Step
from bundle._core.reporting import notify
from bundle._storage import Location
from bundle._storage.base import Listing
from bundle._storage.commit.leases import no_more_readable_than
from bundle._training.place import Place
from bundle._training.transfer import Transfer, joined


class Places:
    def __init__(self, folder: Location, mirror: Location | None) -> None:
        if mirror:
            expect_two_places(folder, mirror)
        self.local, self.far = Place(folder), Place(mirror) if mirror else None
        self._fetching = Transfer(self.far, self.local) if self.far else None
        self._last: Ledger | None = None  # The last survey.
        self._restored_from: Holding | None = None  # The mirror, as the last restore saw it.
        self._is_far_down = False

    def of(self, holding: Holding) -> Place:
        return self.local if holding.location is self.local.location or not self.far else self.far

    def survey(self, naming: Naming = Naming.LIKELY) -> Ledger:
        """The ledger of both places. Another trainer's steps count only if neither place has any other."""
        near, far = self.local.scan(naming=naming), None
        try:
            far = self.far and self.far.scan(naming=None)
            if far and not (far.steps or near.steps):  # A place that cannot be reached may look empty.
                far.location.storage.make_folder(far.location.path, True)
            self._is_far_down = False
        except OSError as error:
            if not near.steps:
                raise
            if not self._is_far_down:
                notify(f"the mirror cannot be reached, so only the local steps count: {error}")
            self._is_far_down = True
        if far and far.steps and near.is_foreign:
            near = self.local.scan(near.listing, None)
        self._last = joined(near, far) if far and not near.is_foreign else Ledger.of(near)
        return self._last

    def survey_for(self, number: int) -> tuple[Ledger, bool]:
        """The last survey, if that has the step and no state file has changed; and whether it is that one.

        So an evaluator's work for one step does not grow with the number of steps.
        """
        last = self._last
        if last and number in last.by_number and all(self.of(p).is_unchanged(p) for p in last.places):
            return last, True
        return self.survey(), False

    def forget_survey(self) -> None:
        self._last = None

    def note_restore(self, ledger: Ledger) -> None:
        self._restored_from = next(iter(ledger.places[1:]), self._restored_from)

    def known(self, listing: Listing | None = None) -> Ledger:
        """What a new step can continue: the folder as it is now, and the mirror if a restore has seen it."""
        return self.known_with(self.local.scan(listing, None))

    def known_with(self, near: Holding) -> Ledger:
        return Ledger.of(near, self._restored_from) if self._restored_from else Ledger.of(near)

    def step(self, ledger: Ledger, number: int) -> Step:
        if (step := ledger.by_number.get(number)) is None:
            raise FileNotFoundError(errno.ENOENT, f"No step {number} in", str(self.local.location))
        return step

    def fetch(self, step: Step) -> Exception | None:
        """Copies a step of the mirror to the local folder. Returns its damage, if it has any."""
        assert self._fetching is not None and self._last is not None
        self._fetching.recall(self._last, 2)
        if damage := self._fetching.copy(self._last, step):
            return damage
        ledger = self.survey()
        if self._fetching.copy_scores(ledger):
            ledger = self.survey()
        with self._fetching.privately():
            self.local.record(ledger)
        self.survey()
        return None

    def add_score(self, ledger: Ledger, step: Step, metrics: Mapping[str, float]) -> list[Place]:
        """Gives it to the step in each place that has that very step, and returns those."""
        name = side_files.new_score_name(step)
        places = [self.of(holding) for holding in ledger.holders(step)]
        places = [place for place in places if place.look(step).step.id == step.id]
        for place in places:
            with no_more_readable_than([place.location / step.name]):
                place.add_score(name, side_files.score_named(name, metrics))
        return places

    def delete(self, numbers: list[int], naming: Naming = Naming.LIKELY) -> None:
        """Deletes whatever step has each number, in both places. Nothing goes unless all of them exist."""
        ledger = self.survey(naming)
        for number in numbers:
            self.step(ledger, number)
        for holding in ledger.places:
            steps = [holding.by_number[number] for number in numbers if number in holding.by_number]
            if steps:
                self.of(holding).remove(Ledger.of(holding), steps, is_asked=True)
        if self._restored_from:
            self._restored_from = next(iter(self.survey().places[1:]), None)
        self._last = None


def expect_two_places(first: Location, second: Location) -> None:
    is_local = not (first.storage.is_store or second.storage.is_store)
    if len({os.path.realpath(place.path) if is_local else place / "" for place in (first, second)}) == 1:
        raise ValueError(f"the copy must go to another place than {second}")
