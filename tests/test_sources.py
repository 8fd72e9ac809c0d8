"""One contract, for every reader and every edit, alone and stacked."""

import io
import json
import pickle
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import ops
from bundle._core.source import inside
from bundle._core.tensors import Tensors
from tests.support.oracles import need
from tests.support.samples import assert_same, flip, save_sliced

pytestmark = pytest.mark.filterwarnings("ignore::bundle.Notice", "ignore:torch.distributed is")

MARK = np.float32(1234.5678)


def model(rows):
    rng = np.random.default_rng(0)
    tensors = {"w.weight": rng.random((rows, 1024), np.float32), "b": rng.random((6, 3), np.float32)}
    tensors["w.weight"][rows // 2, 7] = MARK
    return tensors


def write_distcp(tensors):
    torch = need("torch")
    need("torch.distributed.checkpoint").save(
        {key: torch.from_numpy(array) for key, array in tensors.items()}, checkpoint_id="in/m"
    )


def write_v1(tensors):
    Path("in").mkdir()
    need("tensorflow").raw_ops.Save(filename="in/m", tensor_names=list(tensors), data=list(tensors.values()))


def write_bin_shards(tensors):
    names = {key: f"pytorch_model-0000{at}-of-00002.bin" for at, key in enumerate(tensors, 1)}
    for key, name in names.items():
        bundle.save(f"in/m/{name}", {key: tensors[key]}, format="torch")
    Path("in/m/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))


def write_flax(tensors):
    Path("in").mkdir()
    Path("in/m").write_bytes(need("flax.serialization").to_bytes(tensors))


def write_keras(tensors):
    Path("in/m").mkdir(parents=True)
    with need("h5py").File(weights := io.BytesIO(), "w") as file:
        file.update(tensors)
    with zipfile.ZipFile("in/m/m.keras", "w") as archive:
        archive.writestr("model.weights.h5", weights.getvalue())


def write_orbax(tensors):
    ocp = need("orbax.checkpoint")
    chunked = {key: ocp.SaveArgs(chunk_byte_size=1 << 19) for key in tensors}
    ocp.PyTreeCheckpointer().save(Path("in/m").absolute(), tensors, save_args=chunked)


def write_zero(tensors):
    """As stage 2 lays it out. tests/formats has DeepSpeed's own files."""
    flat = np.concatenate(list(tensors.values()), axis=None)
    for rank, part in enumerate(np.array_split(flat, 3)):
        state = {"single_partition_of_fp32_groups": [part], "partition_count": [3]}
        bundle.save(f"in/m/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", {"optimizer_state_dict": state})
    shapes = {key: array.shape for key, array in tensors.items()}
    bundle.save(
        "in/m/mp_rank_00_model_states.pt", {"module": {}, "buffer_names": [], "param_shapes": [shapes]}
    )


def write_rank_files(tensors):
    torch, distributed = need("torch"), need("torch.distributed.tensor")
    Path("in/m").mkdir(parents=True)
    for rank in range(3):
        store = need("torch.testing._internal.distributed.fake_pg").FakeStore()
        torch.distributed.init_process_group("fake", rank=rank, world_size=3, store=store)
        mesh, columns = distributed.init_device_mesh("cpu", (3,)), [distributed.Shard(1)]
        state = {
            key: distributed.distribute_tensor(torch.from_numpy(array), mesh, columns, src_data_rank=None)
            for key, array in tensors.items()
        }
        torch.save(state, f"in/m/model_world_size_3_rank_{rank}.pt")
        torch.distributed.destroy_process_group()


def write_deflated(tensors):
    Path("in/m").mkdir(parents=True)
    with zipfile.ZipFile("in/m/m.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        for key, array in tensors.items():
            with archive.open(f"{key}.npy", "w") as member:
                np.save(member, array)


# How each writes "in/m", and how it is opened.
READERS = {
    "bundle": (lambda t: bundle.save("in/m", t), bundle.open),
    "unverified": (lambda t: bundle.save("in/m", t), lambda path: bundle.BundleReader(path, verify=False)),
    "mapped": (lambda t: bundle.save("in/m", t), lambda path: bundle.BundleReader(path, mmap=True)),
    "blocks": (lambda t: bundle.save("in/m", t, block_checksums=True), bundle.open),
    "sliced": (lambda t: save_sliced("in/m", t, np.random.default_rng(5)), bundle.open),
    "torch": (lambda t: bundle.save("in/m", t, format="torch"), bundle.open),
    "bin shards": (write_bin_shards, bundle.open),
    "safetensors": (lambda t: bundle.save("in/m", t, format="safetensors"), bundle.open),
    "DCP": (write_distcp, bundle.open),
    "V1": (write_v1, bundle.open),
    "npz": (lambda t: bundle.save("in/m", t, format="npz"), bundle.open),
    "deflated npz": (write_deflated, bundle.open),
    "Flax": (write_flax, bundle.open),
    "Keras": (write_keras, bundle.open),
    "orbax": (write_orbax, bundle.open),
    "ZeRO": (write_zero, bundle.open),
    "rank files": (write_rank_files, bundle.open),
}
UNCHECKED = ("safetensors", "Flax", "orbax")


def other(source):
    """A sound checkpoint of the same shapes."""
    name = f"other{len(list(Path().glob('other*')))}"
    bundle.save(
        name, {key: np.full(source.info(key).shape, 0.5, np.float32) for key in source}, durable=False
    )
    return name


def with_lora(source):
    rows = source.info("w.weight").shape[0]
    factors = {
        "w.lora_A.weight": np.ones((2, 1024), np.float32),
        "w.lora_B.weight": np.ones((rows, 2), np.float32),
    }
    bundle.save(
        "lora/adapter_model.safetensors", factors | {"w.lora_magnitude_vector": np.ones(rows, np.float32)}
    )
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_dora": True}
    Path("lora/adapter_config.json").write_text(json.dumps(config))
    return ops.fold_lora(source, "lora")


def doubled(_, array):
    return 2 * array


SPLIT = {"from": "w.weight", "to": ["w.weight", "x"], "transpose": True, "axis": 0, "sizes": [1000, 24]}
EDITS = {
    "none": lambda s: s,
    "select": lambda s: ops.select(s, exclude="b"),
    "rename": lambda s: ops.rename(s, {"^b": "c"}),
    "strip": ops.strip_optimizer,
    "cast": lambda s: ops.cast(s, "float16"),
    "average": lambda s: ops.average([s, other(s)]),
    "map": lambda s: ops.map(doubled, s),
    "map elementwise": lambda s: ops.map(doubled, s, elementwise=True),
    "task_arithmetic": lambda s: ops.combine([s], method="task_arithmetic", base=other(s), weights=[-1]),
    "ties": lambda s: ops.combine([other(s)], method="ties", base=s, density=0.3),
    "dare": lambda s: ops.combine([s], method="dare_ties", base=other(s), density=0.5),
    "slerp": lambda s: ops.combine([s, other(s)], method="slerp"),
    "lora": with_lora,
    "translate": lambda s: ops.translate(s, [SPLIT, {"from": "b", "to": "c", "transpose": True}]),
    "update": lambda s: ops.update(s, {"added": np.ones(3, np.float32)}),
    "partition": lambda s: ops.partition(s, {"w.weight": 7}),
    "union": lambda s: ops.union([s, ops.rename(other(s), {"^": "x"})]),
    "concat": lambda s: ops.concat([other(s), s], {"w.weight": 1, "b": 0}),
}
EDITS["stacked"] = lambda s: ops.cast(
    ops.rename(ops.select(EDITS["concat"](EDITS["ties"](s))), {"^b": "c"}), "float64"
)
PAIRS = [(reader, edit) for reader in READERS for edit in ("none", "stacked")]
PAIRS += [("unverified", edit) for edit in EDITS if edit not in ("none", "stacked")]
every_pair = pytest.mark.parametrize(("reader", "edit"), PAIRS)


def opened(reader, edit, rows=300, before=lambda: None):
    write, open_ = READERS[reader]
    write(model(rows))
    before()
    source = open_("in/m")
    return source, EDITS[edit](source)


def damage():
    (path,) = [p for p in Path("in").rglob("*") if p.is_file() and MARK.tobytes() in p.read_bytes()]
    flip(path, path.read_bytes().index(MARK.tobytes()))


def test_every_edit_is_in_the_suite_and_the_interface_has_no_defaults():
    # A recipe opens its own inputs, and an adapter is extracted at once.
    edits = set(ops.__all__) - {"diff", "verify", "recipe", "extract_lora"}
    assert {name for name in edits if f"ops.{name}" not in Path(__file__).read_text("utf-8")} == set()
    assert Tensors.__abstractmethods__ >= {"check", "read", "stream", "verify", "audit", "close", "omitted"}


@pytest.mark.parametrize(("reader", "edit"), [pair for pair in PAIRS if pair[0] not in UNCHECKED])
def test_damage_shows(here, either_size, reader, edit):
    _, view = opened(reader, edit, before=damage)
    assert "w.weight" in ops.verify(view).bad_tensors
    template = {key: np.zeros(view.info(key).shape, view.info(key).dtype) for key in view}

    def by_manager(state):
        with bundle.CheckpointManager("out") as manager:
            manager.save(1, state)

    for use in (
        lambda: bundle.load(view),
        lambda: bundle.load(view, into=template),
        lambda: bundle.save("out/m", view),
        lambda: bundle.save("out/m", view, max_shard_size=300_000, split_any_dtype=True),
        lambda: bundle.save("out/m.pt", view),
        lambda: bundle.save("out/m.safetensors", view),
        lambda: bundle.save("out/m", {"inner": view}),
        lambda: by_manager(view),
        lambda: by_manager({"inner": view}),
        lambda: ops.diff(view, view),
        lambda: (
            view.take("w.weight", range(view.info("w.weight").shape[0]))
            if reader != "unverified"
            else ops.diff(view, view)
        ),
    ):
        with pytest.raises(bundle.CorruptError):
            use()
    assert not any(array.any() for array in template.values()) and not list(Path("out").iterdir())


@every_pair
def test_regions_streams_and_pickles_agree_with_the_whole(here, reader, edit):
    _, view = opened(reader, edit)
    whole, rng = bundle.load(view, framework="numpy"), np.random.default_rng(1)
    assert edit != "none" or all(np.array_equal(whole[key], array) for key, array in model(300).items())
    for key, array in whole.items():
        for _ in range(4):
            region = tuple(slice(*sorted(rng.integers(0, size + 1, 2))) for size in array.shape)
            assert_same(view.lookup_slice(key, region), array[region])
            out = np.empty(array[region].shape[::-1], array.dtype).T
            assert_same(view.lookup_slice(key, region, out=out), array[region])
        for rows in (rng.integers(-len(array), len(array), (2, 9)), [len(array) - 1], []):
            assert_same(view.take(key, rows), array[rows])
    assert_same(
        inside(view).end_to_end(twice := [key, key]), np.concatenate([whole[k] for k in twice], axis=None)
    )
    bundle.save("copy", view, max_shard_size=100_000, split_any_dtype=True, durable=False)
    assert_same(dict(bundle.load("copy", framework="numpy")), dict(whole))
    recipe = pickle.dumps(view)
    assert len(recipe) < 40_000
    assert_same(dict(bundle.load(pickle.loads(recipe), framework="numpy")), dict(whole))


@every_pair
def test_a_pickle_refuses_another_version_and_closing_closes_the_input(here, reader, edit):
    source, view = opened(reader, edit, rows=4)
    recipe = pickle.dumps(view)
    view.close()
    with pytest.raises(ValueError, match="closed"):
        source["b"]
    shutil.rmtree("in")
    READERS[reader][0](model(400))
    with pytest.raises(bundle.BundleError, match="overwritten"):
        pickle.loads(recipe)


@pytest.mark.parametrize(("reader", "edit"), [pair for pair in PAIRS if pair[0] != "V1" and pair[1] != "map"])
def test_memory_stays_bounded(here, reader, edit):
    _, view = opened(reader, edit, rows=12_000)
    tracemalloc.start()
    bundle.save("out", view, durable=False)
    assert ops.verify(view).ok
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 << 20 < max(view.info("w.weight").shape) * 4096
