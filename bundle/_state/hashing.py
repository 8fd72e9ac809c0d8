"""Tells whether tensors in memory have equal contents, by hashing them."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from xxhash import xxh3_64_digest, xxh3_128_digest

from bundle._core import dtypes, region
from bundle._core.batching import host_groups
from bundle._core.dtypes import Array, as_bytes, stored_form
from bundle._core.parallel import run_all, thread_count
from bundle._core.tensors import TensorInfo
from bundle._state.memory import to_array

K = TypeVar("K")

_HASHED_AT_ONCE = 4 << 20
_SAMPLE_SIZE = 256  # Elements, from all over a tensor.


def digests(tensors: Mapping[K, Any], infos: Mapping[K, TensorInfo]) -> dict[K, bytes]:
    """A 128-bit hash of each run of each tensor's bytes."""

    def digest(run: Array) -> bytes:
        return xxh3_128_digest(_bytes_of(run))

    keys, result = list(tensors), dict[K, bytes]()
    for group in host_groups([infos[key].nbytes for key in keys]):
        runs = {key: _runs(to_array(str(key), tensors[key])[1]) for key in keys[group]}
        every = [run for own in runs.values() for run in own]
        threads = thread_count() if sum(run.nbytes for run in every) > _HASHED_AT_ONCE else 1
        found = iter(run_all([partial(digest, run) for run in every], threads))
        result |= {key: b"".join([next(found) for _ in own]) for key, own in runs.items()}
    return result


def _runs(array: Array) -> list[Array]:
    if array.nbytes <= _HASHED_AT_ONCE:
        return [array]
    boxes = region.chunks(region.whole(array.shape), _HASHED_AT_ONCE // array.itemsize)
    return [array[region.index(box)] for box in boxes]


def _bytes_of(array: Array) -> bytes | memoryview:
    if array.dtype == object:
        return b"".join([b"%d:%b" % (len(element), element) for element in array.flat])
    return as_bytes(stored_form(array))


def sample_hash(array: Array) -> bytes:
    """With the dtype, which equal bytes do not imply."""
    sample = array if array.size <= _SAMPLE_SIZE else array.flat[:: array.size // _SAMPLE_SIZE | 1]
    return dtypes.from_numpy(array.dtype).name.encode() + xxh3_64_digest(_bytes_of(sample))
