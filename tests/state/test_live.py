"""Users' own objects and config values, in `save` and `into=`."""

import dataclasses
import enum
import json
import random
import sys
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import bundle
from tests.support.oracles import need
from tests.support.samples import assert_same, fingerprint


class Mode(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


class Name(str):
    pass


class Rate(float):
    pass


@dataclasses.dataclass(frozen=True)
class Config:
    mode: Mode
    name: Name
    rate: Rate
    folder: Path
    tags: frozenset


def version(prefix):
    return json.loads(bundle.open(prefix)["_TENSORBUNDLE_STATE"].item())["version"]


@pytest.mark.parametrize("name", ["m", "m.pt"])
@pytest.mark.usefixtures("either_size")
def test_config_values_come_back_as_the_templates_classes_or_as_plain_data(here, name):
    config = Config(Mode.SLOW, Name("a"), Rate(0.5), Path("x/y"), frozenset({1}))
    bundle.save(name, {"config": config, "args": Namespace(lr=1), "w": np.ones(1)})
    plain = {"mode": "slow", "name": "a", "rate": 0.5, "folder": Path("x/y"), "tags": frozenset({1})}
    assert_same(bundle.load(name)["config"], plain)
    args, blank = Namespace(lr=0), Config(Mode.FAST, Name(), Rate(), Path(), frozenset())
    found = bundle.load(name, into={"config": blank, "args": args, "w": np.zeros(1)})["config"]
    assert found == config and (type(found.name), type(found.rate), args.lr) == (Name, Rate, 1)


def test_the_record_is_of_version_1_where_that_is_enough(torch, here):
    model = torch.nn.Linear(1, 1)
    for extra, expected in ((Mode.FAST, 1), (bytes(9), 1), ({1}, 2), (torch.int8, 2), (bytes(1 << 20), 2)):
        bundle.save("m", {"model": model, "random": bundle.RandomStates(), "extra": extra})
        assert version("m") == expected and bundle.load("m")["extra"] in (extra, "fast")
    assert bundle.open("m").info("extra").nbytes == 1 << 20


@pytest.mark.usefixtures("either_size")
def test_one_process_has_its_own_state_too(here):
    bundle.save("m", {"random": bundle.RandomStates(), "cursor": bundle.PerRank(7)})
    drawn = random.gauss(), np.random.randn()
    bundle.load("m", into=(state := {"random": bundle.RandomStates(), "cursor": bundle.PerRank(0)}))
    assert (random.gauss(), np.random.randn()) == drawn and state["cursor"].value == 7


@pytest.mark.usefixtures("either_size")
def test_a_mismatch_is_one_error_before_anything_changes(torch, here):
    def objects(width, optimizer):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, width))
        return {"model": model, "optimizer": optimizer(model.parameters()), "random": bundle.RandomStates()}

    bundle.save("m", objects(3, torch.optim.Adam))
    state = objects(4, torch.optim.SGD) | {"more": torch.ones(1)}

    def everything():
        return fingerprint(
            [state["model"].state_dict(), state["optimizer"].state_dict(), torch.get_rng_state()]
        )

    before = everything()
    with pytest.raises(bundle.BundleError) as error:
        bundle.load("m", into=state)
    assert (
        all(word in str(error.value) for word in ("1.weight", "optimizer", "more")) and everything() == before
    )


@pytest.mark.usefixtures("either_size")
def test_what_is_left_unfilled_is_named(torch, here):
    bundle.save("m", torch.nn.Linear(2, 2, bias=False))
    with pytest.warns(bundle.Notice, match="bias"):
        bundle.load("m", into=(model := torch.nn.Linear(2, 2)), strict=False)
    assert_same(model.weight, bundle.load("m")["weight"])


@pytest.mark.usefixtures("either_size")
def test_tensors_that_share_memory_get_their_own_values_or_a_refusal(torch, here):
    shared = torch.zeros(4)
    bundle.save("m", {"a": torch.ones(4), "b": torch.ones(4)})
    assert bundle.load("m", into={"a": shared, "b": shared})["b"].all()
    bundle.save("m", {"a": torch.zeros(4), "b": torch.full((2,), 2.0)})
    with pytest.raises(bundle.BundleError, match="memory"):
        bundle.load("m", into={"a": shared, "b": shared[2:]})
    assert shared.all()


@pytest.mark.usefixtures("either_size")
def test_a_save_leaves_torchs_tensors_as_they_were(torch, here):
    tensors = {"small": torch.ones(4), "large": torch.ones(1 << 18)}
    bundle.save("m", tensors), bundle.load("m", into=tensors)
    with bundle.CheckpointManager("d") as manager:
        manager.save(1, tensors)
        for key, tensor in tensors.items():
            tensor.untyped_storage().resize_(0)
            with pytest.raises(bundle.UnsupportedError, match=f"{key}.*freed"):
                manager.save(2, {key: tensor})


@pytest.mark.usefixtures("either_size")
def test_jax_keeps_weak_types_and_no_host_copy(jax, here):
    state = {"weak": jax.numpy.asarray(1.0), "strong": jax.numpy.ones(3, "bfloat16")}
    bundle.save("m", state)
    assert all(array._npy_value is None for array in state.values())
    for found in (bundle.load("m"), bundle.load("m", into=dict(state))):
        assert found["weak"].weak_type and not found["strong"].weak_type


def trackables(tf, seed):
    keras = need("keras")
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dropout(0.5)])
    optimizer = keras.optimizers.Adam()
    optimizer.apply([tf.ones_like(v) * seed for v in model.trainable_variables], model.trainable_variables)
    batches, table = (
        iter(tf.data.Dataset.range(9)),
        tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
    )
    for _ in range(seed):
        table.insert(f"word{(number := next(batches))}", number)
    return {"model": model, "optimizer": optimizer, "batches": batches, "table": table}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("route", ["ours to ours", "ours to theirs", "theirs to ours"])
@pytest.mark.usefixtures("either_size")
def test_trackables_cross_in_both_directions(tf, here, route):
    saved, target = trackables(tf, 3), trackables(tf, 1)
    if route.startswith("ours"):
        bundle.save("m", saved, object_graph=route.endswith("theirs"))
    else:
        tf.train.Checkpoint(**saved).write("m")
    if route.endswith("ours"):
        bundle.load("m", into=target)
    else:
        tf.train.Checkpoint(**target).read("m").assert_consumed()
    for name in ("model", "optimizer"):
        own = [
            [np.asarray(v) for v in getattr(side[name], "weights", side[name].variables)]
            for side in (target, saved)
        ]
        assert_same(*own)
    assert next(target["batches"]) == 3 and target["table"].lookup(tf.constant("word2")) == 2


def test_reading_imports_no_class(here):
    bundle.save("m", {"mode": Mode.SLOW, "config": dataclasses.make_dataclass("Gone", "a")(1)})
    before = set(sys.modules)
    assert bundle.load("m") == {"mode": "slow", "config": {"a": 1}}
    assert all(name.startswith("bundle") for name in set(sys.modules) - before)


@pytest.mark.usefixtures("either_size")
def test_plain_collections_may_have_grown(here):
    saved = {"seen": Counter(a=2), "losses": defaultdict(list, b=[1.5]), "best": {"top": 1}, "w": np.ones(1)}
    bundle.save("m", saved)
    members = Counter(a=1, z=1), defaultdict(list), {}, np.zeros(1)
    bundle.load("m", into=dict(zip(saved, members, strict=True)))
    assert members[:3] == tuple(saved.values())[:3]


@pytest.mark.usefixtures("either_size")
def test_an_nnx_module_is_restored_whole_in_place(jax, here):
    nnx = need("flax.nnx")

    class Net(nnx.Module):
        def __init__(self, seed):
            self.layer, self.count = nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), jax.numpy.asarray(seed)

    bundle.save("m", Net(1))
    assert bundle.load("m", into=(net := Net(2))) is net
    assert net.count == 1 and (net.layer.kernel[...] == Net(1).layer.kernel[...]).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.usefixtures("either_size")
def test_a_samplers_epoch_may_be_set_after_the_restore(torch, here, workers):
    def objects():
        sampler = torch.utils.data.DistributedSampler(range(20), 1, 0)
        make = need("torchdata.stateful_dataloader").StatefulDataLoader
        return {
            "data": make(range(20), 4, sampler=sampler, num_workers=workers),
            "random": bundle.RandomStates(),
        }

    (state := objects())["data"].sampler.set_epoch(1)
    next(batches := iter(state["data"]))
    bundle.save("m", state)
    rest = [(batch, torch.rand(1)) for batch in batches]
    bundle.load("m", into=(state := objects()))
    state["data"].sampler.set_epoch(1)
    assert_same([(batch, torch.rand(1)) for batch in state["data"]], rest)


def test_an_optimizers_tensors_are_filled_where_they_lie(torch, here):
    """A captured CUDA graph goes on using their addresses."""
    model = torch.nn.Linear(3, 2)
    state = {"model": model, "adam": (optimizer := torch.optim.Adam(model.parameters()))}

    def train():
        model(torch.ones(3)).sum().backward(), optimizer.step()
        return [tensor for moments in optimizer.state.values() for tensor in moments.values()]

    expected = [tensor.clone() for tensor in train()]
    bundle.save("m", state)
    held = train()
    bundle.load("m", into=state)
    torch.testing.assert_close(held, expected, atol=0, rtol=0)
    assert list(map(id, train())) == list(map(id, held))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "uncoalesced", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_tensor_is_restored_in_place(torch, here, layout):
    def sparse(seed):
        dense = torch.randn(4, 6, generator=torch.manual_seed(seed)).mul(torch.rand(4, 6) < 0.2 + 0.5 * seed)
        if layout == "uncoalesced":
            return torch.sparse_coo_tensor([[1, 1, seed], [2, 2, 0]], dense[0, :3] + 1, (4, 6))
        return dense.to_sparse(
            layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 2) if "b" in layout else None
        )

    def state(seed):
        (module := torch.nn.Module()).register_buffer("edges", sparse(seed))
        return {"module": module, "alone": sparse(seed)}

    with bundle.CheckpointManager("run") as manager:
        manager.save(1, state(0))
        held = (template := state(1))["alone"], template["module"].edges
        manager.restore(into=template)
    for tensor in held:
        assert tensor.layout == sparse(0).layout and torch.equal(tensor.to_dense(), sparse(0).to_dense())
    with pytest.raises(bundle.MismatchError, match=r"float64 .* but sparse_... float32"):
        bundle.load("run", into=state(1) | {"alone": sparse(0).double()})


def test_a_private_name_that_has_moved_is_an_error(torch, jax, here, monkeypatch):
    monkeypatch.delattr("jax._src.distributed.global_state")
    with pytest.raises(bundle.UnsupportedError, match=rf"jax {jax.__version__} has no .*; use jax \d"):
        bundle.CheckpointManager("run")
