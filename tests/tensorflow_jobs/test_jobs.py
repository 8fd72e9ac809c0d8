"""Workers that restart, partitions, templates, and runs that pass between TensorFlow and our manager."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bundle
from bundle import ops
from tests.support.oracles import need, need_installed
from tests.support.samples import python

TABLE = np.arange(48, dtype="float32").reshape(12, 4)


def part(name, start, stop, offset=0):
    with bundle.BundleWriter(name) as writer:
        writer.add_slice("table", TABLE.shape, np.s_[start:stop, :], TABLE[start:stop] + offset)
    return name


def test_a_restarted_worker_replaces_its_part(here, cli):
    parts = [part(f"part-{at}", 4 * at, 4 * at + 4) for at in range(3)]
    again = part("again", 4, 8, 100)
    assert "--prefer-last" in cli("merge", *parts, again, "-o", "out", exits=1).output
    wanted = TABLE + 100 * (np.arange(12) // 4 == 1)[:, None]
    for name in ("out", "out.safetensors"):
        cli("merge", *parts, again, "-o", name, "--prefer-last")
        assert_array_equal(bundle.load(name)["table"], wanted)
    bundle.merge([again, *parts], "first", prefer_last=True)
    assert_array_equal(bundle.load("first")["table"], TABLE)
    with pytest.raises(bundle.SliceError, match="overlaps"):
        bundle.merge([*parts, part("wider", 4, 9)], "bad", prefer_last=True)


def test_a_part_verifies_and_a_gap_names_the_missing_one(here, cli):
    parts = [part(f"part-{at}", 4 * at, 4 * at + 4) for at in (0, 2)]
    cli("verify", parts[0], exits=1)
    cli("verify", parts[0], "--allow-missing")
    assert "part-1 is missing" in cli("merge", *parts, "-o", "out", exits=1).output
    data = Path("part-0.data-00000-of-00001")
    data.write_bytes(b"\xff" + data.read_bytes()[1:])
    assert list(ops.verify(parts[0], allow_missing=True).bad_tensors) == ["table[0:4, 0:4]"]


def test_slices_are_kept_recut_and_joined(here, tf):
    with bundle.BundleWriter("columns") as writer:
        for columns in (np.s_[:, :1], np.s_[:, 1:]):
            writer.add_slice("table", TABLE.shape, columns, TABLE[columns])
    for view, shapes in [
        (ops.cast("columns", "float64"), [(12, 1), (12, 3)]),
        (ops.average(["columns", "columns"]), [(12, 1), (12, 3)]),
        (ops.partition("columns", {"t*": 5}), [(3, 4), (3, 4), (2, 4), (2, 4), (2, 4)]),
        (ops.partition("columns", {"table": 1}), []),
    ]:
        bundle.save("out", view)
        with bundle.open("out") as out:
            assert [TABLE[where].shape for where in out.info("table").slices] == shapes
        assert_array_equal(tf.train.load_variable("out", "table"), TABLE)


@pytest.mark.parametrize(("saved", "restored"), [(3, 2), (1, 5), (4, 4)])
def test_sharded_variables_under_any_number_of_shards(here, tf, saved, restored):
    sharded = need("tensorflow.python.distribute.sharded_variable").ShardedVariable
    ours, theirs, source = (
        sharded([tf.Variable(rows) for rows in np.array_split(values, count)])
        for values, count in [(0 * TABLE, restored), (0 * TABLE, restored), (TABLE, saved)]
    )
    with bundle.CheckpointManager("run") as manager:
        manager.save(1, {"table": source})
        manager.restore(into={"table": ours})
    tf.train.Checkpoint(table=theirs).restore(tf.train.latest_checkpoint("run")).assert_consumed()
    for variable in (ours, theirs):
        assert_array_equal(tf.convert_to_tensor(variable), TABLE)
    with bundle.open("run") as step:
        assert len(step.info("table/.ATTRIBUTES/VARIABLE_VALUE").slices) == saved * (saved > 1)


def test_tensorflows_manager_numbers_its_steps_after_ours(here, tf):
    variable = tf.Variable(0.0)
    with bundle.CheckpointManager("run", keep_every=5) as manager:
        for step in range(1, 9):
            variable.assign(step)
            manager.save(step, {"v": variable})
    checkpoint = tf.train.Checkpoint(v=variable)
    theirs = tf.train.CheckpointManager(checkpoint, "run", max_to_keep=2)
    checkpoint.restore(theirs.latest_checkpoint).assert_consumed()
    assert [theirs.save() for _ in range(6)] == [f"run/ckpt-{step}" for step in range(9, 15)]
    assert bundle.load("run/ckpt-5")["v"] == 5


def test_a_template_is_never_filled_by_a_guess(here, tf, cli):
    def module(**values):
        made = tf.Module()
        for name, value in values.items():
            setattr(made, name, tf.Variable(np.float32([value, value])))
        return made

    tf.saved_model.save(module(w=0, b=0), "served")
    tf.train.Checkpoint(model=module(w=1)).write("short")
    assert "nothing matches" in cli("convert", "short", "--into", "served", "-o", "out/", exits=1).output
    tf.train.Checkpoint(model=module(w=1, b=2), ema=module(w=3, b=4)).write("twice")
    assert "--include" in cli("convert", "twice", "--into", "served", "-o", "out/", exits=1).output
    assert not Path("out").exists()
    cli("convert", "twice", "--include", "ema/*", "--into", "served", "-o", "out/")
    assert tf.saved_model.load("out").b.numpy().tolist() == [4, 4]


def test_update_resizes_and_adds(here, tf):
    tf.train.Checkpoint(table=tf.Variable(TABLE[:8])).write("old")
    bundle.save("new", ops.update("old", {"table": TABLE, "head/bias": np.float32([1, 2])}))
    table, head = tf.Variable(0 * TABLE), tf.train.Checkpoint(bias=tf.Variable([0.0, 0.0]))
    tf.train.Checkpoint(table=table, head=head).read("new").assert_consumed()
    assert_array_equal(table, TABLE)
    assert head.bias.numpy().tolist() == [1, 2]


def test_a_keras_step_warm_starts_a_model_with_other_layers(here):
    keras = need("keras")

    def net(*names):
        return keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(3, name=name) for name in names)])

    old, new = net("first", "last"), net("first", "added", "last")
    bundle.save("step", {"model": old})
    assert len(bundle.warm_start("step", new, fresh="added/*").fresh) == 2
    assert_array_equal(new.get_layer("last").kernel, old.get_layer("last").kernel)


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_an_interrupted_fit_equals_an_unbroken_one(here, monkeypatch, backend):
    need_installed("keras"), need_installed(backend)
    monkeypatch.setenv("KERAS_BACKEND", backend)
    assert python(Path(__file__).with_name("fitting.py")).stdout == f"equal on {backend}"


def named_layers(keras, *names):
    return keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(3, name=name) for name in names)])


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_names_decide_before_positions(here, tf, cli, library):
    keras = need(library)
    old, new = named_layers(keras, "a", "b", "c"), named_layers(keras, "b", "a", "new")
    tf.train.Checkpoint(model=old).write("old")
    assert bundle.warm_start("old", new, fresh="new/*").fresh == ["new/kernel", "new/bias"]
    assert_array_equal(new.get_layer("a").kernel, old.get_layer("a").kernel)
    bundle.warm_start("old", new, rename={"^c/": "new/"})
    assert_array_equal(new.get_layer("new").kernel, old.get_layer("c").kernel)
    tf.train.Checkpoint(model=(served := named_layers(keras, "c", "b"))).write("template")
    cli("convert", "old", "--into", "template", "-o", "out")
    tf.train.Checkpoint(model=served).read("out")
    assert_array_equal(served.get_layer("c").kernel, old.get_layer("c").kernel)
    tf.train.Checkpoint(model=named_layers(keras, "a", "b", "other")).write("other")
    assert "other/kernel" in cli("convert", "old", "--into", "other", "-o", "bad", exits=1).output


@pytest.mark.parametrize("words", [["ash", "elm", "oak"], [10, 200, 30]])
def test_a_template_must_have_the_same_vocabulary(here, tf, cli, words):
    keras, queries = need("keras"), tf.constant(words, "string" if "ash" in words else "int64")

    def net(vocabulary):
        lookup = keras.layers.StringLookup if "ash" in words else keras.layers.IntegerLookup
        layers = [lookup(vocabulary=vocabulary), keras.layers.Embedding(4, 2)]
        return keras.Sequential([keras.Input((), dtype=queries.dtype.name), *layers])

    bundle.save("step", {"model": (trained := net(words))})
    net(words).export("same", verbose=False)
    (other := net(words[::-1])).export("other", verbose=False)
    cli("convert", "step", "--into", "same", "-o", "out/")
    served = tf.saved_model.load("out")
    assert_array_equal(served.serve(queries), trained(queries))
    assert "vocabulary" in cli("convert", "step", "--into", "other", "-o", "bad/", exits=1).output
    with pytest.raises(bundle.MismatchError, match="vocabulary"):
        bundle.warm_start("step", other)
    assert bundle.warm_start(ops.select("step", exclude="*LEARNED*"), other).filled


def test_a_later_slice_wins_however_its_extent_is_spelt(here, tf):
    with bundle.BundleWriter("again") as writer:
        writer.add_slice("table", TABLE.shape, np.s_[6:12, 0:4], TABLE[6:])
    bundle.merge([part("a", 0, 6), part("b", 6, 12, 100), "again"], "out", prefer_last=True)
    assert_array_equal(tf.train.load_variable("out", "table"), TABLE)
    assert ops.verify("out").ok and list(bundle.open("out")) == ["table"]
