"""Keras' files, as Keras writes them."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import ops
from tests.support.oracles import need
from tests.support.samples import assert_same, flip

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = np.arange(12).reshape(2, 6) % 5


def network(seed):
    keras = need("keras")
    keras.utils.set_random_seed(seed)
    layers, shared = keras.layers, keras.layers.Dense(4)
    x = layers.Embedding(5, 4, name="words")(inputs := keras.Input((6,), dtype="int32"))
    x = layers.BatchNormalization(name="norm")(shared(shared(x)))
    x = layers.Bidirectional(layers.GRU(2))(layers.MultiHeadAttention(2, 2)(x, x))
    x = keras.Sequential([layers.Dense(2) for _ in range(11)])(layers.Dropout(0.1)(x))
    model = keras.Model(inputs, layers.Dense(1, name="head")(x))
    model.compile("adam", "mse")
    return model


def values(owner):
    return [variable.numpy() for variable in owner.variables if "seed" not in variable.name]


def test_every_form_opens_by_name_and_fills_a_model(tf, here):
    model = network(0)
    model.train_on_batch(X, np.ones(2))
    model.save("m.keras"), model.save("legacy.h5"), model.save_weights("m.weights.h5")
    model.save("folder", zipped=False), model.save_weights("s.weights.json", max_shard_size=4e-7)
    with zipfile.ZipFile("m.keras") as old, zipfile.ZipFile("again.keras", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for path in ("m.keras", "again.keras", "legacy.h5", "m.weights.h5", "folder", "s.weights.json"):
        with bundle.open(path) as source:
            for variable in (v for name in ("words", "norm", "head") for v in model.get_layer(name).weights):
                assert_same(source[variable.path], variable.numpy())
        fresh = bundle.load(path, into=network(1))
        assert_same([values(fresh), values(fresh.optimizer)], [values(model), values(model.optimizer)])
        assert bool(ops.verify(path).notes) == (not path.endswith(".keras"))

    flip("m.keras", Path("m.keras").read_bytes().index(model.get_layer("words").embeddings.numpy().tobytes()))
    with pytest.raises(bundle.CorruptError, match="checksum"):
        bundle.open("m.keras")["head/kernel"]
    with pytest.raises(bundle.UnsupportedError, match="only one shard"):
        bundle.open("s_00001.weights.h5")
    os.remove("s_00001.weights.h5")
    with pytest.raises(FileNotFoundError, match="shard"):
        bundle.open("s.weights.json")
    keras = need("keras")
    other = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)])
    before = values(other)
    for path in ("legacy.h5", "m.weights.h5"):
        with pytest.raises(bundle.MismatchError):
            bundle.load(path, into=other)
    assert_same(values(other), before)


def test_old_spellings(here):
    with need("h5py").File("old.h5", "w") as file:
        file.attrs["layer_names0"], file.attrs["layer_names1"] = np.array([b"a"]), np.array([b"b/c"])
        for layer in ("a", "b/c"):
            file.create_group(layer).attrs["weight_names"] = np.array([f"{layer}/kernel:0".encode()])
            file[layer].create_dataset(
                f"{layer}/kernel:0", data=np.arange(4, dtype=">f4"), compression="gzip"
            )
    assert_same(
        bundle.load("old.h5"), dict.fromkeys(["a/kernel", "b/c/kernel"], np.arange(4, dtype=np.float32))
    )
    with need("h5py").File("model.weights.h5", "w") as file:
        file["_layer_checkpoint_dependencies/conv2d_1/vars/0"] = np.ones(2)
    Path("config.json").write_text(
        '{"config": {"layers": [{"class_name": "Conv2D", "config": {"name": "x"}},'
        ' {"class_name": "Conv2D", "config": {"name": "mine"}}]}}'
    )
    assert list(bundle.open("model.weights.h5")) == ["mine/kernel"]


@pytest.mark.parametrize("way", ["link", "storage", "virtual", "unwritten"])
def test_values_that_are_not_in_the_file_are_refused(here, way):
    h5py = need("h5py")
    Path("secret").write_bytes(b"12345678")
    with h5py.File("other.h5", "w") as other, h5py.File("m.h5", "w") as file:
        other["w"] = np.ones(8, np.uint8)
        if way == "link":
            file["w"] = h5py.ExternalLink("other.h5", "w")
        elif way == "virtual":
            (layout := h5py.VirtualLayout((8,), "u1"))[:] = h5py.VirtualSource(other["w"])
            file.create_virtual_dataset("w", layout)
        else:
            file.create_dataset("w", (8,), "u1", external=[("secret", 0, 8)] if way == "storage" else None)
    with pytest.raises(bundle.BundleError, match=r"link|another file|not all written"):
        bundle.open("m.h5")


def test_another_backends_counters_load_and_a_vocabulary_is_never_dropped_silently(tf, here):
    keras = need("keras")
    models = [
        keras.Sequential(
            [keras.Input((1,), dtype="int64"), keras.layers.IntegerLookup(), keras.layers.Normalization()]
        )
        for _ in range(2)
    ]
    for number, model in enumerate(models):
        model.layers[0].adapt([number]), model.layers[1].adapt(np.array([[number], [4]]))
    models[0].save("m.keras")
    with pytest.raises(bundle.MismatchError, match="vocabulary"):
        bundle.load("m.keras", into=models[1])
    weights = {
        key: array if array.shape else array.astype("int32") for key, array in bundle.open("m.keras").items()
    }
    bundle.save(
        "m.npz",
        {key.replace(models[0].layers[1].name, models[1].layers[1].name): v for key, v in weights.items()},
    )
    assert_same(bundle.load("m.npz", into=models[1]).get_weights(), models[0].get_weights())
