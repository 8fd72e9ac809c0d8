"""Every producer against every edit. The judge is the program that should restore the result."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bundle
from bundle import ops
from tests.tensorflow_jobs import programs as p

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`build..` was called")]
KINDS = p.Saver, p.Modules, p.Keras2, p.Keras3, p.ManagedModules, p.ManagedKeras2, p.ManagedKeras3
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def two_saves(case, folder):
    kind, extras, optimizer = case
    program, made = kind(extras, optimizer), SimpleNamespace(has_optimizer=optimizer, kind=kind)
    made.path, made.values = program.scramble(1).save(f"{folder}/one/ckpt"), program.values()
    made.other, made.other_values = program.scramble(2).save(f"{folder}/two/ckpt"), program.values()
    made.fresh = lambda optimizer=optimizer, **changes: kind(extras, optimizer, **changes)
    made.sliced = program.sliced
    return made


@pytest.fixture(scope="module", params=p.crossed(*KINDS), ids=p.label)
def saved(request, tmp_path_factory):
    return two_saves(request.param, tmp_path_factory.mktemp("saved"))


def expect(program, values, prefix="out"):
    found = program.restore(prefix).values()
    assert found.keys() >= program.variables.keys()
    for label in found:
        assert_array_equal(found[label], values[label], label)
    expect_true_graph(program.tf, prefix)


def expect_true_graph(tf, prefix):
    """It names each tensor that TensorFlow tracks, and nothing else."""
    keys = {key for key, _ in tf.train.list_variables(prefix)}
    if GRAPH in keys:
        graph = p.need("tensorflow.python.checkpoint.checkpoint")
        named = {
            own.checkpoint_key for node in graph.object_metadata(prefix).nodes for own in node.attributes
        }
        owners = {key: [name for name in named if key.startswith(name)] for key in keys - {GRAPH}}
        assert [
            key for key in owners if not (owners[key] or re.search("^_TENSORBUNDLE|UNTRACKED", key))
        ] == []
        assert named == {name for names in owners.values() for name in names}


def slice_counts(prefix):
    with bundle.open(prefix) as source:
        return sorted(len(source.info(key).slices) for key in source if source.info(key).slices)


@pytest.mark.parametrize(
    "flags",
    [[], ["--max-shard-size", "64"], ["--slices", "*embedding*=1"], ["--slices", "model/head/*kernel*=3"]],
    ids=["copy", "shards", "joined", "cut"],
)
def test_edits_that_keep_everything(saved, here, cli, flags):
    cli("convert", saved.path, "-o", "out", *flags)
    expect(saved.fresh(), saved.values)
    if not flags:
        assert slice_counts("out") == [3] * len(saved.sliced) * (
            1 + 2 * (saved.kind is p.Saver) * saved.has_optimizer
        )


@pytest.mark.parametrize("flags", [["--strip-optimizer"], ["--include", "model/*"]], ids=["strip", "include"])
def test_the_model_alone(saved, here, cli, flags):
    cli("convert", saved.path, "-o", "out", *flags)
    expect(saved.fresh(optimizer=False), saved.values)
    if "--strip-optimizer" in flags:
        with bundle.open("out") as source:
            assert sum(source.info(key).shape == (4, 2) for key in source) == 1


def test_both_programs_restore_a_renamed_layer(saved, here, cli):
    cli("convert", saved.path, "-o", "out", "--rename", "^model/head/=model/classifier/")
    expect(saved.fresh(head="classifier"), saved.values)
    if saved.kind is not p.Saver:
        expect(saved.fresh(), saved.values)


def test_a_cast(saved, here, cli):
    cli("convert", saved.path, "-o", "out", "--strip-optimizer", "--cast", "float16")
    if issubclass(saved.kind, p.Keras3) and "norm 0" in saved.values:  # Keras keeps those in float32.
        cli("convert", "out", "-o", "out", "--force", "--cast", "float32")
        return expect(saved.fresh(optimizer=False), saved.values)
    assert slice_counts("out") == [3] * len(saved.sliced)
    return expect(saved.fresh(optimizer=False, dtype="float16"), saved.values)


def test_a_mean(saved, here, cli):
    cli("average", saved.path, saved.other, "-o", "out")
    expect(saved.fresh(), {key: (own + saved.other_values[key]) / 2 for key, own in saved.values.items()})


def test_an_update(saved, here):
    kernel = np.arange(8.0).reshape(4, 2)
    name = "model/head/_kernel" if saved.kind.__name__.endswith("Keras3") else "model/head/kernel"
    bundle.save("out", ops.update(saved.path, {name: kernel}))
    expect(saved.fresh(), saved.values | {"head": kernel})


def test_two_halves_merge(saved, here, cli):
    cli("convert", saved.path, "-o", "weights", "--strip-optimizer")
    cli("convert", "weights", "-o", "head", "--include", "model/head/*")
    with bundle.open("head") as head:
        taken = [f"--exclude={key}" for key in head if key[0] != "_"]
    cli("convert", "weights", "-o", "body", *taken)
    with pytest.raises((AssertionError, saved.fresh().tf.errors.NotFoundError)):
        saved.fresh(optimizer=False).restore("body")
    cli("merge", "body", "head", "-o", "out")
    expect(saved.fresh(optimizer=False), saved.values)


def test_restoring_and_warm_starting_live_objects(saved):
    if saved.kind is p.Saver:
        return assert_array_equal(bundle.load(saved.path)["model/embedding"], saved.values["embedding"])
    program = saved.fresh()
    if saved.kind is p.Modules and saved.has_optimizer:
        with pytest.raises(bundle.MismatchError, match="the slots of a Adam"):
            bundle.load(saved.path, into=program.objects)
    else:
        bundle.load(saved.path, into=program.objects)
        np.testing.assert_equal(program.values(), saved.values)
    program = saved.fresh(optimizer=True).scramble(3)
    moment = program.values()["moment"]
    bundle.warm_start(saved.path, program.objects["model"])
    return np.testing.assert_equal(program.values(), saved.values | {"moment": moment})


@pytest.mark.parametrize("case", p.crossed(*KINDS[1:]), ids=p.label)
def test_saved_models(case, here, cli):
    saved = two_saves(case, here)
    template, judge = saved.fresh().scramble(5), saved.fresh()
    template.export("served")

    def expect_served(path, values):
        judge.scramble(0)
        for label, variable in judge.variables.items():
            judge.assign(variable, values[label])
        for found, wanted in zip(judge.served(path), judge.answers(), strict=True):
            assert_allclose(found, wanted, rtol=1e-5)

    mean = {key: (own + saved.other_values[key]) / 2 for key, own in saved.values.items()}
    cli("average", saved.path, saved.other, "--into", "served", "-o", "mean/")
    expect_served("mean", mean)
    cli("convert", saved.path, "--into", "served", "-o", "first/")
    cli("convert", saved.other, "--into", "served", "-o", "second/")
    cli("average", "first", "second", "-o", "again/", "--max-shard-size", "64")
    expect_served("again", mean)
    if saved.kind is not p.ManagedKeras3:  # Its export has no name that tells the step's layers apart.
        cli("convert", "mean", "--into", saved.path, "-o", "out")
        expect(saved.fresh(), saved.values | {label: mean[label] for label in judge.variables})
    for flags in (["--cast", "float16"], ["--rename", "^=net/"]):
        assert "could not load" in cli("convert", "first", "-o", "first/", "--force", *flags, exits=1).output
    cli("convert", "first", "-o", "first/", "--force", "--slices", "*=2")
    expect_served("first", saved.values)
