"""Byte for byte against TensorFlow's own kernels. The inputs avoid those on which it aborts."""

from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._core import dtypes
from bundle._formats.bundle.entries import TENSORFLOW_JOINS
from bundle._formats.bundle.table import Table
from bundle._storage import resolve
from tests.support import handmade
from tests.support.samples import (
    BUNDLE_DTYPES,
    assert_same,
    files,
    python,
    random_array,
    random_grid,
    random_shape,
)

ZERO_MASKED_CRC = bytes.fromhex("45a3e71f")
PLAIN_DTYPES = [name for name in BUNDLE_DTYPES if name != "variant"]
V1_DTYPES = [
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "bool",
    "complex64",
    "complex128",
    "float16",
    "string",
    "qint8",
]


def to_tf(tf, array):
    name = dtypes.from_numpy(array.dtype).name
    return (
        tf.bitcast(array, tf.as_dtype(name))
        if name.startswith("q")
        else tf.constant(array, tf.as_dtype(name))
    )


def from_tf(tensor):
    name = tensor.dtype.name
    return (
        np.array(tensor.numpy(), object)
        if name == "string"
        else np.asarray(tensor.numpy()).view(dtypes.BY_NAME[name].numpy)
    )


def spec(shape, region):
    if region is None:
        return ""
    axes = ("-" if axis.start is None else f"{axis.start},{axis.stop - axis.start}" for axis in region)
    return f"{' '.join(map(str, shape))} {':'.join(axes)}"


def piece(array, region):
    return array if region is None else array[region]


def random_items(rng, names):
    """(key, whole array, region or None), in random order."""
    items = []
    for number, name in enumerate(names):
        key = "".join(rng.choice(["a", "b/", "é", "\0", "layer_1/", "~"], rng.integers(0, 4))) + str(number)
        is_sliced = rng.random() < 0.5
        array = random_array(rng, name, random_shape(rng, 1, (1, 2, 3)) if is_sliced else random_shape(rng))
        items += [(key, array, region) for region in (random_grid(rng, array.shape) if is_sliced else [None])]
    return [items[at] for at in rng.permutation(len(items))]


def save_both(tf, name, items):
    keys, specs = [key for key, _, _ in items], [spec(array.shape, region) for _, array, region in items]
    tensors = [to_tf(tf, piece(array, region)) for _, array, region in items]
    tf.raw_ops.SaveV2(prefix=f"theirs/{name}", tensor_names=keys, shape_and_slices=specs, tensors=tensors)
    with bundle.BundleWriter(f"ours/{name}", durable=False) as writer:
        for key, array, region in items:
            writer.add(key, array) if region is None else writer.add_slice(
                key, array.shape, region, array[region]
            )


def check_both_read(tf, name, items):
    assert files("ours") == files("theirs")
    assert_same(bundle.load(f"theirs/{name}"), {key: array for key, array, _ in items})
    for key, array, region in items[:150]:
        dtype = dtypes.from_numpy(array.dtype).name
        asked = None if dtype in TENSORFLOW_JOINS else region
        (tensor,) = tf.raw_ops.RestoreV2(
            prefix=f"ours/{name}",
            tensor_names=[key],
            shape_and_slices=[spec(array.shape, asked)],
            dtypes=[tf.as_dtype(dtype)],
        )
        assert_same(from_tf(tensor), piece(array, asked))


@pytest.mark.parametrize("seed", range(12))
def test_save(tf, here, seed):
    items = random_items(np.random.default_rng(seed), PLAIN_DTYPES)
    save_both(tf, "m", items)
    check_both_read(tf, "m", items)


@pytest.mark.parametrize("seed", range(3))
def test_an_index_of_several_blocks(tf, here, seed):
    rng = np.random.default_rng(seed)
    items = [(rng.bytes(rng.integers(4, 400)).hex(), np.array(n), None) for n in range(2500)]
    items.append(("large", rng.random((1200, 700)), None))
    save_both(tf, "m", items)
    assert Table(resolve("ours/m.index").open()).block_count > 2
    check_both_read(tf, "m", items)


def test_many_small_tensors(tf, here):
    rng = np.random.default_rng(0)
    names = (
        ["float32", "bool", "int64", "complex64"] * 600 + ["qint8", "bfloat16", "string"] + ["uint8"] * 200
    )
    tensors = {f"t{n}": random_array(rng, name, random_shape(rng)) for n, name in enumerate(names)}
    tensors["t9"] = np.frombuffer(ZERO_MASKED_CRC, np.uint8)
    items = [(key, array, None) for key, array in tensors.items()]
    save_both(tf, "m", items)
    bundle.save("ours/m", tensors)
    assert b"\x35" not in handmade.records("ours/m")[b"t9"][-5:]
    check_both_read(tf, "m", items)


@pytest.mark.parametrize("seed", range(12))
def test_merge_in_two_stages(tf, here, seed):
    rng = np.random.default_rng(seed)
    items = random_items(rng, PLAIN_DTYPES)
    for worker in range(5):
        save_both(tf, f"p{worker}", items[worker::5])
    for inputs, dest in ((["p3", "p0", "p1"], "stage"), (["p2", "stage", "p4"], "m")):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=[f"theirs/{n}" for n in inputs], destination_prefix=f"theirs/{dest}"
        )
        bundle.merge([f"ours/{n}" for n in inputs], f"ours/{dest}", move=True, allow_missing=dest == "stage")
        assert files("ours") == files("theirs")
    check_both_read(tf, "m", items)


def test_variants_survive_a_copy(tf, here):
    iterator = iter(tf.data.Dataset.range(10))
    next(iterator)
    tf.train.Checkpoint(iterator=iterator).write("theirs/m")
    bundle.save("ours/m", bundle.load("theirs/m"))
    assert "variant" in {bundle.open("ours/m").info(key).dtype_name for key in bundle.open("ours/m")}
    fresh = iter(tf.data.Dataset.range(10))
    tf.train.Checkpoint(iterator=fresh).read("ours/m").assert_consumed()
    assert next(fresh) == 1


def test_tensorflow_reads_padded_data(tf, here):
    with bundle.BundleWriter("m", alignment=4096) as writer:
        writer.add("a", np.ones(3))
        writer.add("b", np.arange(3))
    assert tf.train.load_checkpoint("m").get_tensor("b").tolist() == [0, 1, 2]


def test_overlapping_slices_from_tensorflow_are_refused(tf, here):
    tf.raw_ops.SaveV2(
        prefix="./m",
        tensor_names=["w", "w"],
        shape_and_slices=["4 0,3", "4 2,2"],
        tensors=[[1, 2, 3], [4, 5]],
    )
    with pytest.raises(bundle.SliceError, match="overlap"):
        bundle.load("m")


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_v1_checkpoints(tf, here, cli, seed, shards):
    items = [i for i in random_items(np.random.default_rng(seed), V1_DTYPES * 2) if i[1].size]
    # The old kernel converts numbers one by one, which does not keep a NaN's bits.
    for array in {id(array): array for _, array, _ in items if array.dtype.kind in "fc"}.values():
        array[np.isnan(array)] = 1
    for shard in range(shards):
        keys, arrays, regions = zip(*items[shard::shards], strict=True)
        tf.raw_ops.SaveSlices(
            filename="m" if shards == 1 else f"m-{shard:05d}-of-{shards:05d}",
            tensor_names=keys,
            shapes_and_slices=[spec(a.shape, r) for a, r in zip(arrays, regions, strict=True)],
            data=[to_tf(tf, piece(a, r)) for a, r in zip(arrays, regions, strict=True)],
        )
    Path("checkpoint").write_text(
        'model_checkpoint_path: "%s"' % ("m" if shards == 1 else "m-?????-of-00003")
    )
    expected = {key: array for key, array, _ in items}
    assert_same(bundle.load("m"), expected)
    assert_same(bundle.load(here), expected)
    cli("verify", "m")
    cli("convert", "m", "-o", "new/m")
    cli("diff", "m", "new/m")
    assert_same(dict(bundle.BundleReader("new/m")), expected)


def test_v1_shards_open_beside_a_checkpoint_called_checkpoint(tf, here):
    tf.raw_ops.Save(filename="m-00000-of-00001", tensor_names=["w"], data=[[1, 2]])
    tf.raw_ops.Save(filename="checkpoint", tensor_names=["w"], data=[[3, 4]])
    assert bundle.load(here)["w"].tolist() == [1, 2]
    assert bundle.load("checkpoint")["w"].tolist() == [3, 4]


@pytest.mark.parametrize("order", ["bundle, tensorflow", "tensorflow, bundle"])
def test_the_schemas_import_beside_tensorflows(tf, here, order):
    script = (
        f"import {order}; bundle.save('m', {{'a': tensorflow.ones(2)}}); print(bundle.load('m')['a'].numpy())"
    )
    assert python("-c", script).stdout == "[1. 1.]\n"
