"""orbax's folders and Flax's msgpack files, as those libraries write them."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import ops
from tests.support.oracles import need
from tests.support.samples import assert_same, files

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Sharding info")
GRID = np.arange(600, dtype=np.float32).reshape(20, 30)
STATE = {
    "w": GRID,
    "a.b/c": np.zeros(3, "bfloat16"),
    "more": [np.arange(3), 2.5, None, {}],
    "step": 7,
    "name": "text",
}


@pytest.fixture
def ocp():
    return need("orbax.checkpoint")


def save_in_chunks(ocp, path, **options):
    chunked = need("jax").tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=600), STATE)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(
        path, ocp.args.PyTreeSave(STATE, save_args=chunked)
    )


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_each_layout_loads_and_a_lost_file_is_never_zeros(ocp, here, use_ocdbt, use_zarr3):
    save_in_chunks(ocp, here / "m", use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    assert_same(bundle.load("m"), STATE)
    assert sorted(bundle.open("m")) == ["a.b/c", "more/0", "w"] and "no checksums" in ops.verify("m").notes[0]
    refusals = 0
    for path in [path for path in Path("m").rglob("*") if path.is_file()]:
        path.rename("aside")
        try:
            assert_same(bundle.load("m"), STATE)
        except bundle.CorruptError:
            refusals += 1
        Path("aside").rename(path)
    assert refusals > 3


def test_old_folders(ocp, here):
    serialization = need("flax.serialization")
    save_in_chunks(ocp, here / "m", use_ocdbt=False)
    metadata = json.loads(Path("m/_METADATA").read_text())
    Path("m/_METADATA").write_text(json.dumps({"tree_metadata": metadata["tree_metadata"]}))
    assert_same(bundle.load("m"), STATE)
    assert "a lost chunk reads as zeros" in str(ops.verify("m").notes)

    os.remove("m/_METADATA"), os.remove("m/_CHECKPOINT_METADATA")
    described = {"driver": "zarr", "kvstore": {"driver": "file", "path": "/gone/more.0"}}
    tree = {"w": "PLACEHOLDER://w", "t5x": described, "inline": np.ones(2), "step": 7}
    Path("m/checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    os.makedirs("run/7"), shutil.copytree("m", "run/7/default")
    for path in ("m", "run"):
        assert_same(bundle.load(path), tree | {"w": GRID, "t5x": np.arange(3)})
    Path("run/7/default/checkpoint").write_bytes(
        serialization.msgpack_serialize({"w": "PLACEHOLDER://../../../m/w"})
    )
    with pytest.raises(bundle.CorruptError, match="outside the folder"):
        bundle.open("run")


def train_state(seed):
    jax, optax = need("jax"), need("optax")
    params = {"w": jax.random.normal(jax.random.key(seed), (3, 2))}
    state = need("flax.training.train_state").TrainState.create(
        apply_fn=None, params=params, tx=optax.adamw(0.1)
    )
    return jax.jit(lambda state: state.apply_gradients(grads=state.params))(state) if seed else state


@pytest.mark.parametrize("items", ["one", "several", "v1", "msgpack"])
def test_a_manager_resumes_another_trainers_run(ocp, jax, here, items):
    with ocp.CheckpointManager(here / "run") as theirs:
        for step in (1, 2):
            state = ocp.args.StandardSave(train_state(step))
            if items == "v1":
                need("orbax.checkpoint.experimental.v1").save(here / "run" / str(step), train_state(step))
            elif items == "msgpack":
                Path(f"run/checkpoint_{step}").write_bytes(
                    need("flax.serialization").to_bytes(train_state(step))
                )
            else:
                both = ocp.args.Composite(state=state, data=ocp.args.JsonSave({"at": step}))
                theirs.save(step, args=state if items == "one" else both)
    if items == "one":
        shutil.copytree("run/1", "run/3.orbax-checkpoint-tmp-5")
        with pytest.raises(bundle.CorruptError, match="did not finish"):
            bundle.open("run/3.orbax-checkpoint-tmp-5")
    with bundle.CheckpointManager("run", max_to_keep=1) as manager:
        if items == "several":
            assert manager.restore(into={"state": train_state(0), "data": {"at": 0}}).state["data"] == {
                "at": 2
            }
            with pytest.warns(bundle.Notice, match="only the item 'state'"):
                found = manager.restore(into=train_state(0))
        else:
            found = manager.restore(into=train_state(0))
        assert found.step == 2
        np.testing.assert_equal(
            *(list(map(np.asarray, jax.tree.leaves(own))) for own in (found.state, train_state(2)))
        )
        manager.save(3, found.state)
    assert bundle.CheckpointManager("run").restore().step == 3 and any(Path("run").glob("*1"))


def test_a_manager_resumes_from_the_newest_intact_torch_file(torch, here):
    os.mkdir("run")
    for step in (9, 10, 11):
        torch.save({"w": torch.full([2], step), "step": step}, f"run/step_{step}.pt")
    os.truncate("run/step_11.pt", 300)
    with bundle.CheckpointManager("run") as manager, pytest.warns(bundle.Notice, match="damaged step 11"):
        found = manager.restore(into={"w": torch.zeros(2, dtype=torch.int64), "step": 0})
        assert (found.step, found.state["step"], found.state["w"].tolist()) == (10, 10, [10, 10])
        manager.save(11, found.state)
        assert manager.steps() == [11]


def test_msgpack_in_chunks_and_shards(here, monkeypatch):
    serialization = need("flax.serialization")
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 700)
    state = {
        "p": {"w": GRID.reshape(4, 5, 30), "h": np.ones(3, "bfloat16")},
        "n": np.int8(3),
        "z": 1j,
        "s": "a" * 200,
    }
    Path("any.name").write_bytes(data := serialization.to_bytes(state))
    assert_same(bundle.load("any.name"), state)
    for size in range(8, len(data), 97):
        Path("cut").write_bytes(data[:size])
        with pytest.raises(bundle.CorruptError):
            bundle.open("cut")
    os.mkdir("m")
    shards = {f"p/{key}": f"flax_model-0000{at}-of-00002.msgpack" for at, key in enumerate("wh", 1)}
    for key, name in shards.items():
        Path("m", name).write_bytes(serialization.to_bytes({"p": {key[2]: state["p"][key[2]]}}))
    Path("m/flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same(bundle.load("m"), {"p": state["p"]})
    monkeypatch.setitem(sys.modules, "msgpack", None)
    with pytest.raises(bundle.UnsupportedError, match=r"pip install 'tensorbundle\[flax]'"):
        bundle.open("m")


def test_a_folder_on_s3(ocp, s3_server, here, monkeypatch):
    save_in_chunks(ocp, here / "m")
    url = s3_server.folder()
    for name, data in files("m").items():
        s3_server.filesystem.pipe_file(f"{url}/{name}", data)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.options["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.options["secret"])
    assert_same(
        bundle.load(url, storage_options={"endpoint_url": s3_server.options["endpoint_url"]}),
        STATE,
    )


def test_nnx_objects_take_their_states_and_their_pure_dicts(ocp, here):
    nnx = need("flax.nnx")
    old, new = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    optimizers = [nnx.Optimizer(own, need("optax").adam(0.1), wrt=nnx.Param) for own in (old, new)]
    optimizers[0].update(old, nnx.state(old))
    ocp.PyTreeCheckpointer().save(here / "m", [nnx.to_pure_dict(nnx.state(old)), nnx.state(optimizers[0])])
    bundle.load("m", into=[new, optimizers[1]])
    assert (new.kernel[...] == old.kernel[...]).all() and optimizers[1].step[...] == 1
