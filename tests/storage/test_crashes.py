"""Every way of writing, stopped at every storage call: by a kill, a power loss, an error or Ctrl-C."""

import errno
import itertools
from contextlib import suppress

import numpy as np
import pytest

import bundle
from bundle._core.reporting import listening, on_notice
from tests.support.samples import fingerprint
from tests.support.simulated import Simulated

OLD = {"a": np.full((4, 2), 1.0), "b": np.full(4, 1)}
NEW = {"a": np.full((4, 2), 2.0), "b": np.full(4, 2)}
ONE, THREE = {}, {"max_shard_size": 32}
TWO = {"max_shard_size": 64}


def halves(storage, names):
    for name, rows in zip(names, (np.s_[:2], np.s_[2:]), strict=True):
        with bundle.BundleWriter(storage / name) as writer:
            for key, array in NEW.items():
                writer.add_slice(key, array.shape, rows, array[rows])


class Save:
    inputs = ()

    def __init__(self, before, after, target="d/m"):
        self.before, self.after, self.target = before, after, target

    def prepare(self, storage):
        if self.before is not None:
            bundle.save(storage / self.target, OLD, **self.before)

    def run(self, storage):
        bundle.save(storage / self.target, NEW, **self.after)


class Merge(Save):
    def __init__(self, before, move, inputs=("d/p0", "e/p1")):
        super().__init__(before, ONE)
        self.move, self.inputs = move, inputs

    def prepare(self, storage):
        super().prepare(storage)
        halves(storage, self.inputs)

    def run(self, storage):
        bundle.merge([storage / name for name in self.inputs], storage / self.target, move=self.move)


SCENARIOS = {
    "first save": Save(None, ONE),
    "first sharded save": Save(None, THREE),
    "one over one": Save(ONE, ONE),
    "three over three": Save(THREE, THREE),
    "one over two": Save(TWO, ONE),
    "two over one": Save(ONE, TWO),
    "merge": Merge(None, move=False),
    "merge over two": Merge(TWO, move=False),
    "move": Merge(None, move=True),
    "move over two": Merge(TWO, move=True),
    "move onto an input": Merge(None, move=True, inputs=("d/m", "e/p1")),
    "torch": Save(ONE, ONE, "d/m.pt"),
    "safetensors shards over shards": Save(TWO, TWO, "d/m.safetensors"),
    "safetensors shards over one": Save(ONE, TWO, "d/m.safetensors"),
    "safetensors one over shards": Save(TWO, ONE, "d/m.safetensors"),
}
every_scenario = pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
every_kind = pytest.mark.parametrize("kind", ["links", "no links", "store"])


def held(storage, name):
    """What is stored there, or None. Any damage raises."""
    if not any((storage / name + suffix).exists() for suffix in ("", ".index", ".index.json")):
        return None
    with bundle.open(storage / name) as source:
        regions = {key: source.info(key).slices for key in source}
        # A merge's input holds one slice of each tensor.
        return {
            key: fingerprint(source.lookup_slice(key, slices[0] if len(slices) == 1 else ...))
            for key, slices in regions.items()
        }


def prepared(scenario, kind):
    storage = Simulated(kind=kind)
    scenario.prepare(storage)
    return Simulated(storage.image(), kind)


def outcomes(scenario, kind):
    """The state before, the state after, and every distinct image that a crash could leave."""
    storage, images = prepared(scenario, kind), {}
    before = Simulated(storage.image(), kind)

    def record(_):
        for image in (storage.image(), *storage.crash_images()):
            images[frozenset(image.items())] = image

    storage.on_call = record
    scenario.run(storage)
    storage.on_call = lambda _: None
    return before, storage, list(images.values())


def check_and_recover(scenario, storage, before, after):
    new = {key: fingerprint(array) for key, array in NEW.items()}
    found = held(storage, scenario.target)
    assert found in (held(before, scenario.target), new)
    if found != new:
        assert all(held(storage, name) == held(before, name) for name in scenario.inputs)
    # With every input gone and the result in place, the move was complete.
    others = [name for name in scenario.inputs if name != scenario.target]
    if not (
        others
        and found == new
        and not any("/p" in path or path.endswith(".moving") for path in storage.files)
    ):
        scenario.run(storage)
    assert held(storage, scenario.target) == new
    if not storage.is_store:  # A store has no locks, so its debris is cleared only by age.
        for later in (storage, after := Simulated(after.image())):
            bundle.save(later / scenario.target, OLD, **scenario.after)
        # An input's empty lock file stays if its own removal is the call that fails.
        assert {path for path in storage.files if "/.p" not in path} == set(after.files)


@every_kind
@every_scenario
def test_a_kill_or_power_loss_leaves_the_old_or_the_new(scenario, kind):
    before, after, images = outcomes(scenario, kind)
    assert len(images) > (kind != "store")
    for image in images:
        check_and_recover(scenario, Simulated(image, kind), before, after)


@every_kind
@every_scenario
def test_what_has_returned_survives_a_power_loss(scenario, kind):
    _, after, _ = outcomes(scenario, kind)
    for image in after.crash_images():
        assert held(Simulated(image, kind), scenario.target) == held(after, scenario.target) is not None


def test_the_simulation_notices_a_missing_sync():
    storage = Simulated()
    bundle.save(storage / "d/m", NEW, durable=False)
    with pytest.raises(bundle.CorruptError):
        for image in storage.crash_images():
            held(Simulated(image), "d/m")


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr
)
@every_kind
@every_scenario
def test_a_failure_at_any_call_loses_nothing(scenario, kind, error):
    before, after, _ = outcomes(scenario, kind)
    for failing in itertools.count():
        storage, calls = Simulated(before.image(), kind), []

        def fail(name, calls=calls, failing=failing):
            calls.append(name)
            if len(calls) == failing + 1:
                raise error.with_traceback(None)

        storage.on_call, returned = fail, False
        with suppress(type(error)), listening(on_notice, lambda _: None):
            scenario.run(storage)
            returned = True
        storage.on_call = lambda _: None
        if len(calls) <= failing:
            break
        if held(storage, scenario.target) == held(before, scenario.target):
            assert not returned
            assert storage.is_store or storage.image() == before.image(), (
                f"litter after {calls[: failing + 1]}"
            )
        check_and_recover(scenario, storage, before, after)
    assert failing > 3


@pytest.mark.parametrize("name", ["one over one", "three over three", "one over two", "move over two"])
def test_tensorflow_reads_whatever_a_crash_leaves(tf, tmp_path, name):
    images = outcomes(SCENARIOS[name], "links")[2]
    visible = {
        frozenset((path, data) for path, data in image.items() if path.startswith("/d/m")) for image in images
    }
    seen = set()
    for number, image in enumerate(visible):
        for path, data in image:
            (tmp_path / f"{number}{path.removeprefix('/d/m')}").write_bytes(data)
        reader = tf.train.load_checkpoint(str(tmp_path / str(number)))
        values = {float(value) for key in NEW for value in reader.get_tensor(key).ravel()}
        assert len(values) == 1
        seen |= values
    assert seen == {1.0, 2.0}


@every_kind
@pytest.mark.parametrize("options", [ONE, {"max_shard_size": 8}], ids=["one shard", "more than stay open"])
def test_a_reader_overtaken_at_any_call_never_mixes_versions(kind, options):
    start = prepared(Save(options, options), kind).image()
    for overtaken in itertools.count():
        storage, calls = Simulated(start, kind), []

        def overwrite(name, storage=storage, calls=calls, overtaken=overtaken):
            calls.append(name)
            if len(calls) == overtaken + 1:
                bundle.save(storage / "d/m", NEW, **options)

        storage.on_call = overwrite
        try:
            assert fingerprint(bundle.load(storage / "d/m")) in (fingerprint(OLD), fingerprint(NEW))
        except bundle.BundleError as error:
            assert "overwritten" in str(error)
        if len(calls) <= overtaken:
            break
