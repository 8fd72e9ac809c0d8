"""A folder that holds a run's steps. It carries out what the plan decides, and keeps the state file."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

from bundle._checkpoint import folders, state_file
from bundle._checkpoint.damage import DAMAGE
from bundle._checkpoint.run import plan, side_files, summary
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.names import LIGHTNINGS_LAST, OWN_SERIES, Naming
from bundle._checkpoint.run.plan import Reason
from bundle._checkpoint.run.policy import Policy
from bundle._checkpoint.run.scan import Recorded, Scanner
from bundle._checkpoint.run.step import Holding, Score, Step
from bundle._checkpoint.state_file import State
from bundle._core.errors import BundleError
from bundle._core.finite import Finiteness
from bundle._core.parallel import run_off_main_thread
from bundle._core.reporting import listed, notify
from bundle._formats.bundle.index import BundleFiles, data_files_among
from bundle._formats.bundle.reader import BundleTensors
from bundle._storage.base import Version
from bundle._storage.commit import claiming_all, stage
from bundle._storage.commit.staging import run_requests
from bundle._training import foreign_steps
from bundle._transfer.divergence import nonfinite_in

_MANY = 8
_CONFIRMED = 3  # Before any step is deleted, the indexes of this many of the newest are read.
_LEAST_TIME = 10**12  # A lower serial is a count, not a time.


class Place(Scanner):
    def holding_in(self, ledger: Ledger) -> Holding:
        return next(place for place in ledger.places if place.location is self.location)

    def with_steps(self) -> Holding:
        """Scans a folder that the user has called a run."""
        if not (holding := self.scan(naming=Naming.ANY)).steps:
            place, names = self.location, holding.listing.names
            if place.exists() or (place + ".index").exists() or folders.checkpoints_in(place, names):
                advice = "it is one checkpoint, and a run is the folder that holds such steps"
            elif inner := folders.folders_of_checkpoints(place, names):
                advice = f"name one of its folders, such as {listed(inner)}"
            else:
                advice = "it holds no checkpoint" if names else "there is no such folder, or it is empty"
            raise BundleError(f"there are no steps in {place}: {advice}")
        return holding

    def size_of(self, name: str) -> int:
        listing, files = self.location.listing(), BundleFiles(self.location / name)
        names = [files.index.name, *files.among(listing.names)]
        return sum(
            (listing.versions.get(file) or (self.location / file).version() or (0,))[0] for file in names
        )

    def prune(self, ledger: Ledger, policy: Policy, spared: Collection[str] = ()) -> Ledger:
        """Deletes the steps that have expired, but for those whose ids are `spared`. Returns what is left."""
        ledger = self.examined(ledger, policy)
        holding = self.holding_in(ledger)
        followers = [self.location / name for name in side_files.follower_files(holding.listing.names)]
        if len(followers) > len(holding.holds):
            for file in followers:
                if side_files.read_hold(file) is None:
                    with suppress(OSError):
                        file.remove()
        steps = [step for step in plan.expired(ledger, policy, holding) if step.id not in spared]
        return self.remove(ledger, steps, is_asked=False)

    def examined(self, ledger: Ledger, policy: Policy) -> Ledger:
        """The ledger, with whatever must be read from the steps themselves before any is deleted."""
        holding = self.holding_in(ledger)
        steps = [step for step in ledger.alive if step.is_ours and holding.has_sound(step)]
        if holding.is_foreign or policy.max_to_keep is None or len(steps) <= policy.max_to_keep:
            return ledger
        is_stale = False
        for step in steps[: min(_CONFIRMED, policy.max_to_keep)]:
            look = self.look(step, version=holding.listing.versions.get(f"{step.name}.index"))
            is_stale = is_stale or look.step.id != step.id
            if look.damage:
                self.note_damage(step, look.damage)
        if policy.keep_finite:
            for step in steps:
                if (nonfinite := step.nonfinite) is None:
                    nonfinite, is_stale = self._examine(step), True
                if nonfinite == {}:
                    break
        return ledger.replacing(holding, self.scan(holding.listing, None)) if is_stale else ledger

    def _examine(self, step: Step) -> Mapping[str, Finiteness] | None:
        try:
            with BundleTensors(self.location / step.name) as tensors:
                self._nonfinite[step.id] = nonfinite_in(tensors)
        except DAMAGE as error:
            self.note_damage(step, error)
            notify(f"step {step.number} is damaged: {error}")
        return self._nonfinite.get(step.id)

    def record(self, ledger: Ledger, deleting: Collection[int] = (), unsure: Step | None = None) -> None:
        """Brings the state file up to date. A step that is about to be replaced is `unsure`."""
        holding = self.holding_in(ledger)
        if holding.is_foreign:
            return
        if (
            state_file.NAME in holding.listing.names
            and self._recorded.error
            and state_file.is_foreign(self.location)
        ):
            name = self.location / state_file.NAME
            notify(f"{name} is not a state file, so it stays, and TensorFlow will not find the latest step")
            return
        lasting, steps = plan.lasting(ledger, ledger.policy), []
        for step in filter(holding.has, ledger.steps):
            # A best step that is lost stays on record, so that no other silently takes its place.
            if step.id in holding.lost and Reason.BEST not in lasting.get(step.id, ()):
                notify(f"{holding.damage[step.id]}, so it is taken off that list")
            elif step.id != (unsure and unsure.id):
                steps.append(step)
        text, known = summary.encoded(ledger.tip, steps, _scores_in_use(holding))
        sound = [step for step in ledger.alive if holding.has_sound(step)]
        times, preserved = _times(sound, lasting, holding.state)
        abandoned = {step.number for step in ledger.abandoned if holding.has(step)}
        deleting = {*deleting, *_unfinished(holding)}
        state = State([step.name for step in sound], abandoned, deleting, times, preserved, text)
        if state != self._recorded.state or state_file.NAME not in holding.listing.names:
            self._recorded = Recorded(state_file.write(self.location, state, holding.listing), state, known)
        self._doubted -= known.steps.keys()

    def remove(self, ledger: Ledger, steps: Sequence[Step], is_asked: bool) -> Ledger:
        """Unless the user has asked, a step stays if another has taken its name, and a failure is a notice.

        It also finishes any deletion that was interrupted. Returns what is left.
        """
        holding = self.holding_in(ledger)
        rest = ledger.without(holding, steps)
        # First, so that the state file never names a step that is gone, and a later save can finish the job.
        self.record(rest, [step.number for step in steps])
        jobs = [partial(self._version_to_remove, step, holding, is_asked) for step in steps]
        versions = dict(zip((step.name for step in steps), run_requests(self.location, jobs), strict=True))
        bundles = {name: version for name, version in versions.items() if version}
        if len(bundles) >= _MANY and not self.location.storage.is_store:
            with suppress(OSError):  # Whatever it leaves is tried again by itself, and reported.
                for name in run_off_main_thread(partial(self._delete_many, bundles, holding)):
                    del versions[name]
        versions |= {f"{OWN_SERIES}{number}": () for number in _unfinished(holding)}
        for name, version in versions.items():
            try:
                if version is not None:
                    self._delete(name, version, holding)
            except OSError as error:
                if is_asked:
                    raise
                notify(f"could not delete the old checkpoint {self.location / name}: {error}")
        for step in steps:
            self.forget(step)
        if holding.is_foreign and LIGHTNINGS_LAST in holding.listing.names:
            foreign_steps.remove_if_dangling(self.location / LIGHTNINGS_LAST)
        in_use, present = _scores_in_use(self.holding_in(rest)), set(holding.listing.names)
        stale = [name for name in holding.scores if name not in in_use and name in present]
        stale += [name for step in steps if (name := f"{step.name}.meta") in present and is_asked]
        with suppress(OSError):
            run_requests(self.location, [(self.location / name).remove for name in stale])
        return rest

    def _version_to_remove(self, step: Step, holding: Holding, is_asked: bool) -> Version | None:
        """That of the step's index; () if it has none; None if the step is to stay."""
        index = self.location / f"{step.name}.index"
        if not (version := holding.listing.versions.get(index.name) or index.version()):
            return ()
        if is_asked:
            return version
        look = self.look(step, version=version)
        return version if look.step.id == step.id or look.step.is_unread else None

    def _delete_many(self, versions: Mapping[str, Version], holding: Holding) -> list[str]:
        """Under one claim, since each claim takes a listing. Returns the names of those that it deleted."""
        with claiming_all(self.location, holding.listing) as claim:
            data, removed = data_files_among(claim.names), []
            for name, version in versions.items():
                if (index := self.location / f"{name}.index").version() == version:
                    claim.confirm()
                    index.remove()
                    removed.append(name)
            self.location.storage.sync_folder(self.location.path)  # No index may outlast its data.
            for name in removed:
                claim.confirm()
                for file in data[name]:
                    (self.location / file).remove()
        return removed

    def _delete(self, name: str, version: Version, holding: Holding) -> None:
        if not version and name in holding.listing.names:
            foreign_steps.delete(self.location / name)
            return
        with stage(self.location / name, True, BundleFiles, holding.listing) as staging:
            staging.exclusively(lambda: staging.remove(version or None))

    def add_score(self, name: str, score: Score) -> None:
        side_files.write_score(self.location / name, score.metrics)

    def expect_unchanged(self) -> None:
        """Raises unless the state file is as it was last read or written here."""
        if (self.location / state_file.NAME).version() != self._recorded.version:
            raise PlaceChanged(f"{self.location} changed while it was being brought up to date")


class PlaceChanged(BundleError):
    """Another process has written to the place, or another volume has been mounted there."""


def _unfinished(holding: Holding) -> list[int]:
    """The steps whose deletion was interrupted after their index had gone."""
    numbers = [number for number in holding.state.deleting if number not in holding.by_number]
    names = holding.listing.names
    if len(numbers) >= _MANY:
        data = data_files_among(names)
        return [number for number in numbers if f"{OWN_SERIES}{number}" in data]
    return [
        number for number in numbers if BundleFiles(holding.location / f"{OWN_SERIES}{number}").among(names)
    ]


def _scores_in_use(holding: Holding) -> dict[str, Score]:
    """The scores of this place's steps. An unreadable step keeps any score that has its number."""
    steps = holding.by_number
    return {
        name: score
        for name, score in holding.scores.items()
        if (step := steps.get(score.number)) and (step.is_unread or score.is_for(step))
    }


def _times(steps: Sequence[Step], lasting: Collection[str], old: State) -> tuple[dict[str, float], float]:
    """The time of each step, and the time up to which TensorFlow's manager leaves steps alone.

    That manager may then delete our ordinary steps, but none that is kept for good, by us or by itself.
    """
    times = {}
    for step in steps:
        if step.id in lasting:
            continue
        if step.serial >= _LEAST_TIME and (step.is_ours or step.name not in old.times):
            times[step.name] = step.serial / 1e6
        elif old.times.get(step.name, 0) > old.preserved:
            times[step.name] = old.times[step.name]
    newest = max(step.serial for step in steps) / 1e6 if steps else 0
    preserved = max(1.0, min([old.preserved or newest, *(seconds - 1 for seconds in times.values())]))
    return {
        step.name: times.get(step.name, preserved + 0.5 * (step.is_ours and step.id not in lasting))
        for step in steps
    }, preserved
