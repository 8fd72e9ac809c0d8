"""Copies steps from one place to another as they are, file by file, and verifies them there."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import islice

from bundle._checkpoint import state_file
from bundle._checkpoint.damage import damage_in
from bundle._checkpoint.run.ledger import Ledger, is_one_run
from bundle._checkpoint.run.step import Holding, Step
from bundle._core.errors import BundleError, OverwrittenError
from bundle._core.reporting import listed, notify
from bundle._formats.bundle.index import BundleFiles, Index
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.table import build_table
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._storage.commit import stage
from bundle._storage.commit.leases import no_more_readable_than
from bundle._storage.commit.staging import Data, run_requests
from bundle._training.families import versions_of
from bundle._training.place import Place, PlaceChanged


class Refusal(BundleError):
    """Two places do not hold one history, so neither may change the other."""


def joined(near: Holding, far: Holding) -> Ledger:
    if not is_one_run(near, far):
        newest = Ledger.of(far).resume_order()[0].number
        raise Refusal(
            f"{far.location} holds another run, at step {newest}, whose steps {near.location} has not "
            f"restored. To go on from that run, use an empty folder in place of {near.location}; to go on "
            "from this one, use another mirror or destination"
        )
    return Ledger.of(near, far)


def expect_no_rivals(ledger: Ledger, far: Holding) -> None:
    """A run that went on from an old disk, while it could not see its mirror, must not displace that."""
    if rivals := ledger.rivals(far):
        near, numbers = ledger.places[0].location, sorted(step.number for step in rivals)
        newest = ledger.head.number if ledger.head else "N"
        raise Refusal(
            f"the run has two branches: {far.location} holds the steps {listed(numbers)}, which {near} has "
            f"not restored, and it went on to step {newest} without them. To go on from those steps, use an "
            f"empty folder in place of {near}; to give them up, call restore({newest}, rollback=True)"
        )


class Transfer:
    def __init__(self, source: Place, target: Place) -> None:
        self.source, self.target = source, target
        self._copies: dict[Version, list[tuple[Location, Version]]] = {}  # Each data file's last two.
        self._recalled: set[str] = set()

    def privately(self) -> AbstractContextManager[None]:
        """What is written inside the block is no more readable than the source."""
        return no_more_readable_than([self.source.location, self.source.location / state_file.NAME])

    def recall(self, ledger: Ledger, most: int | None = None) -> None:
        """Notes which files the newest steps have in both places, so that they are not copied again."""
        here, there = self.source.holding_in(ledger), self.target.holding_in(ledger)
        for step in [step for step in ledger.steps if here.has_sound(step) and there.has_sound(step)][:most]:
            if step.id not in self._recalled:
                self._recalled.add(step.id)
                with suppress(BundleError, OSError):
                    ours, theirs = (Index(place.path(step)).data_files() for place in (here, there))
                    self._note_copies([file.version() for file in ours], theirs)

    def verify_unrecorded(self, ledger: Ledger) -> bool:
        """A kill may have come between a copy and its verification. Returns whether there was any."""
        there = self.target.holding_in(ledger)
        steps = [step for step in there.steps if step.id in there.unrecorded and there.has_sound(step)]
        for step in steps:
            if damage := damage_in(partial(BundleTensors, there.path(step))):
                self.target.note_damage(step, damage)
                notify(f"{there.path(step)} is damaged: {damage}")
        return bool(steps)

    def copy(self, ledger: Ledger, step: Step) -> Exception | None:
        """Returns the damage, if the source has any. Raises OverwrittenError if the step has left it."""
        prefix, there = self.source.location / step.name, self.target.holding_in(ledger)
        occupant = there.by_number.get(step.number)
        try:
            # What is there is replaced only by a step that is known to be sound.
            damage = damage_in(partial(BundleTensors, prefix)) if occupant else None
            if not damage:
                if occupant and occupant.id == step.id:  # It is being mended, so its own files will not do.
                    self._forget_copies()
                may_share, damage = bool(self._copies), self._put(ledger, step, occupant)
                if damage and may_share:  # A file that it shared there may have rotted.
                    damage = self._put(ledger, step, None)
        except (FileNotFoundError, BundleError) as error:
            if isinstance(error, PlaceChanged) or not (damage := damage_in(partial(BundleTensors, prefix))):
                raise
        if damage is None:
            return None
        source_damage = damage_in(partial(BundleTensors, prefix))
        if not self.source.scan(naming=None).has(step):
            raise OverwrittenError.at(prefix)
        if source_damage is None:  # It was damaged on its way.
            raise damage
        self.source.note_damage(step, source_damage)
        return source_damage

    def _put(self, ledger: Ledger, step: Step, occupant: Step | None) -> Exception | None:
        """Returns the damage that the copy had, in which case that is removed."""
        index, target = Index(self.source.location / step.name), self.target.location / step.name
        look = self.source.look(step, index)
        if look.step.id != step.id:
            raise OverwrittenError.at(index.location)
        files = index.data_files()
        with self.privately(), no_more_readable_than([index.location, *files]):
            committed = self._write(
                ledger, step, index, target, partial(self._make_way, ledger, target, occupant)
            )
        if not target.storage.is_store:
            for file in Index(target).data_files():
                target.storage.evict(file.path)
        if damage := damage_in(partial(BundleTensors, target)):
            self._forget_copies()
            with stage(target, True, BundleFiles) as staging:
                staging.exclusively(lambda: staging.remove(committed or (target + ".index").version()))
            return damage
        self._recalled.add(step.id)
        self.target.remember(step, look.note, committed)
        return None

    def _write(
        self,
        ledger: Ledger,
        step: Step,
        index: Index,
        target: Location,
        make_way: Callable[[], Version | None],
    ) -> Version | None:
        """Returns the version of the new index. `make_way` gives that of the one to replace."""
        files, table, final = index.data_files(), index.table.records(), list[str]()
        versions = run_requests(index.prefix, [file.version for file in files])
        apart = self._apart(ledger, step)

        def make_index(names: list[str]) -> bytes:
            final[:] = names
            return build_table({**table, b"": index.header_for(len(names))})

        def confirm() -> None:
            if index.location.version() != index.file.version:
                raise OverwrittenError.at(index.location)
            if (target + ".index").version() != replaced:
                raise PlaceChanged(f"another process has written {target} meanwhile")

        with stage(target, True, BundleFiles) as staging:
            replaced, data = make_way(), []
            for file, version in zip(files, versions, strict=True):
                known = self._copies.get(version or (), ())
                shared = (old for old, was in known if was not in apart and old.version() == was)
                if old := next(shared, None):
                    staging.restrict(old)
                    data.append(Data(old, False))
                    continue
                if len(files) == 1:
                    name, copy = staging.create_sole()
                else:
                    copy = (lease := staging.share()).create(name := lease.fresh_name())
                file.copy_to(copy)
                data.append(Data(name, True))
            committed = staging.exclusively(lambda: staging.commit(data, make_index, confirm))
        self._note_copies(versions, [target.folder / name for name in final])
        return committed

    def _forget_copies(self) -> None:
        self._copies.clear()

    def _make_way(self, ledger: Ledger, target: Location, occupant: Step | None) -> Version | None:
        """Checks that the place is still the one that was planned for. Returns the version to replace."""
        self.target.expect_unchanged()
        version = (target + ".index").version()
        found = self.target.look(occupant, version=version).step if occupant and version else None
        if version and not (occupant and found and (found.is_unread or found.id == occupant.id)):
            raise PlaceChanged(f"another process has written {target} meanwhile")
        if occupant:
            self.target.record(Ledger.of(self.target.scan(naming=None)), unsure=occupant)
        return version

    def _apart(self, ledger: Ledger, step: Step) -> Collection[Version]:
        """The two newest steps share no file, even if every step between them was skipped."""
        there = self.target.holding_in(ledger)
        if not (self._copies and there.location.storage.has_links and ledger.policy.max_to_keep != 1):
            return ()
        copied = (other for other in ledger.alive if there.has_sound(other) or other.id in self._recalled)
        others = list(islice((other for other in copied if other.id != step.id), 2))
        is_among_newest = others and not any(other.order > step.order for other in others[1:])
        return versions_of(there.path(others[0])) if is_among_newest else ()

    def _note_copies(self, versions: Iterable[Version | None], placed: Iterable[Location]) -> None:
        for version, file in zip(versions, placed, strict=False):
            if version and (copied := file.version()):
                older = [old for old in self._copies.get(version, ()) if old[1] != copied]
                self._copies[version] = [(file, copied), *older][:2]

    def copy_scores(self, ledger: Ledger) -> bool:
        """Returns whether the target lacked any for its steps."""
        here, there = self.source.holding_in(ledger), self.target.holding_in(ledger)
        lacking = {
            name: score
            for name, score in here.scores.items()
            if not score.is_damaged
            if name not in there.scores and (step := there.by_number.get(score.number)) and score.is_for(step)
        }
        for name, score in lacking.items():
            with self.privately(), no_more_readable_than([here.location / name]):
                self.target.add_score(name, score)
        return bool(lacking)
