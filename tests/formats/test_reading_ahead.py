"""Lookups in key order are served from batches, and give what each would give alone."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._transfer.stored import StoredTensors
from tests.support.samples import assert_same

NAMES = ["m", "m.pt", "m.safetensors", "m.npz"]


def tensors_of(count):
    rng = np.random.default_rng(0)
    sizes = [20_000 if number % 97 == 5 else int(rng.integers(0, 40)) for number in range(count)]
    return {f"t{number:04}": rng.random(size).astype("f4") for number, size in enumerate(sizes)}


@pytest.fixture
def batches(monkeypatch):
    """The number of keys in each batch that is read."""
    sizes, read_whole = [], StoredTensors.read_whole

    def counting(self, keys):
        sizes.append(len(keys))
        return read_whole(self, keys)

    monkeypatch.setattr(StoredTensors, "read_whole", counting)
    return sizes


@pytest.mark.parametrize("name", NAMES)
def test_a_walk_in_key_order_takes_few_batches_and_another_order_none(here, batches, name):
    tensors = tensors_of(1000)
    bundle.save(name, tensors)
    with bundle.open(name) as source:
        keys = list(source)
        batches.clear()
        assert_same({key: source[key] for key in reversed(keys)}, tensors)
        assert sum(batches) < 10
        assert_same({key: source[key] for key in keys}, tensors)
        assert sum(batches) > 900 and len(batches) < 10


@pytest.mark.parametrize("name", NAMES)
def test_each_lookup_gets_an_array_of_its_own(here, name):
    tensors = tensors_of(300)
    bundle.save(name, tensors)
    with bundle.open(name) as source:
        for key in source:
            source[key][...] = -1
            assert_same(source[key], tensors[key])
        with ThreadPoolExecutor(4) as pool:
            walks = list(pool.map(lambda _: dict(source), range(4)))
    assert len({id(array) for walk in walks for array in walk.values()}) == 4 * len(tensors)
    for walk in walks:
        assert_same(walk, tensors)


@pytest.mark.parametrize(("name", "data_file"), [("m", "m.data-00000-of-00001"), ("m.pt", "m.pt")])
def test_damage_fails_only_the_lookup_of_its_tensor(here, name, data_file):
    tensors = tensors_of(600) | {"t0300": np.full(8, 1234.5, "f4")}
    bundle.save(name, tensors)
    Path(data_file).write_bytes(Path(data_file).read_bytes().replace(tensors["t0300"].tobytes(), bytes(32)))
    with bundle.open(name) as source:
        for key in source:
            if key == "t0300":
                with pytest.raises(bundle.CorruptError):
                    source[key]
            else:
                assert_same(source[key], tensors[key])


def test_what_was_read_ahead_is_neither_pickled_nor_given_after_closing(here, batches):
    bundle.save("m", tensors_of(1000))
    with bundle.open("m") as source:
        keys, size = list(source), len(pickle.dumps(source))
        for key in keys[:100]:
            source[key]
        assert sum(batches) > 100
        assert len(pickle.dumps(source)) == size
    with pytest.raises(ValueError, match="closed"):
        source[keys[100]]
