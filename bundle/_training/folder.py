"""The steps in a manager's folder: finding them, and deleting those that are no longer kept."""

import fnmatch
from collections.abc import Mapping

from bundle._bundle.index import BundleFiles, data_files_among
from bundle._bundle.locate import bundles_among, series_and_step
from bundle._bundle.reader import BundleReader
from bundle._core.errors import BundleError, CorruptError
from bundle._core.reporting import notify, some
from bundle._storage import Location
from bundle._storage.staging import Staging, locked
from bundle._tensorflow import state_file
from bundle._training.retention import Retention

_SERIES = "ckpt-"  # TensorFlow's manager uses it too, unless told otherwise.


class StepFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.damaged: set[int] = set()
        self._known_later: set[int] = set()
        self._metrics: dict[str, Mapping[str, float] | None] = {}

    def prefix(self, step: int) -> Location:
        return self.location / f"{_SERIES}{step}"

    def steps(self) -> dict[int, str]:
        """Each step's name, in rising order."""
        files = self.location.names()
        listed = self._listed()
        # Data with no index is a dead writer's debris, unless the state file says that it was committed.
        names = [*bundles_among(files), *data_files_among(files).keys() & listed]
        numbered = {name: found for name in names if (found := series_and_step(name))[1] is not None}
        present = {series for series, _ in numbered.values()}
        wanted = present & {_SERIES, *(series_and_step(name)[0] for name in listed)}
        if not wanted and len(present) > 1:
            raise BundleError(
                f"{self.location} holds several series of checkpoints: {some(sorted(numbered))}"
            )
        ordered = sorted(
            (step or 0, self.prefix(step or 0).name == name, name)
            for name, (series, step) in numbered.items()
            if series in (wanted or present)
        )
        return {step: name for step, _, name in ordered}

    def _listed(self) -> list[str]:
        try:
            return state_file.read(self.location)
        except CorruptError as error:
            notify(f"ignoring {error}")
            return []

    def explain_emptiness(self) -> None:
        """For a folder with no step: a run must not start afresh beside an overlooked checkpoint."""
        files = self.location.names()
        others = bundles_among(files)
        named = [
            name
            for name in self._listed()
            if name in others or fnmatch.filter(files, name.replace("[", "[[]"))
        ]
        if named:
            raise BundleError(
                f"{self.location / named[0]} is not a numbered bundle; read it with `bundle.load`"
            )
        if others:
            notify(f"{self.location} holds no step, only the unnumbered bundles {some(others)}")

    def after_saving(self, saved: int, metrics: Mapping[str, float], retention: Retention) -> None:
        """Called once the step is durable. Later steps stay: they are not this run's past."""
        self.damaged.discard(saved)
        self._metrics[self.prefix(saved).name] = metrics
        steps = self.steps()
        ours = {
            step: found
            for step, name in steps.items()
            if step <= saved and (found := self._own_metrics(name)) is not None
        }
        kept = retention.kept({step: found for step, found in ours.items() if step not in self.damaged})
        expired = ours.keys() - kept - retention.kept(ours) - {saved}  # Damage may pass, or be mended.
        if later := [step for step in steps if step > saved and step not in self.damaged | self._known_later]:
            self._known_later.update(later)
            notify(f"{self.location} holds the later steps {some(later)}, which `restore` prefers to {saved}")
        # First, so that the state file never names a step that is gone.
        state_file.write(
            self.location, [name for step, name in steps.items() if step not in expired | self.damaged]
        )
        for step in sorted(expired):
            self._delete(steps[step])

    def _own_metrics(self, name: str) -> Mapping[str, float] | None:
        """None unless a manager of ours wrote the step. One too damaged to tell is never deleted."""
        if name not in self._metrics:
            try:
                with BundleReader(self.location / name) as reader:
                    found = reader._record() if name.startswith(_SERIES) else None
            except (BundleError, FileNotFoundError):
                return None
            self._metrics[name] = found.metrics if found else None
        return self._metrics[name]

    def _delete(self, name: str) -> None:
        prefix = self.location / name
        try:
            # Under a lease, so that if this process dies here, a later save finishes the job.
            with Staging(prefix, durable=False), locked(prefix):
                del self._metrics[name]  # Someone else may have written over it since.
                if self._own_metrics(name) is not None:
                    files = BundleFiles(prefix)
                    files.remove(files.present(), durable=True)
                    del self._metrics[name]
        except OSError as error:
            notify(f"could not delete the old checkpoint {prefix}: {error}")
