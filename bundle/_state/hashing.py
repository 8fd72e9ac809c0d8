"""Tells whether tensors in memory have equal contents, by hashing them."""

import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from xxhash import xxh3_64_digest, xxh3_128_digest

from bundle._core import dtypes
from bundle._core.batching import SMALL, host_groups
from bundle._core.dtypes import Array, as_bytes, stored_form
from bundle._core.parallel import run_all, thread_count
from bundle._core.tensors import TensorInfo
from bundle._state.memory import chunks_of, device_of, to_array

K = TypeVar("K")

_HASHED_AT_ONCE = 4 << 20
_SAMPLE_SIZE = 256  # Elements, from all over a tensor.


def run_length(info: TensorInfo) -> int:
    """The elements in each hashed run. Each of a tensor's `region.chunks` of that length has a hash."""
    itemsize = dtypes.BY_NAME[info.dtype_name].itemsize
    return _HASHED_AT_ONCE // itemsize if itemsize else sys.maxsize


def digest(runs: Iterable[Array]) -> bytes:
    return b"".join([xxh3_128_digest(_bytes_of(run)) for run in runs])


def digests(tensors: Mapping[K, Any], infos: Mapping[K, TensorInfo]) -> dict[K, bytes]:
    """A 128-bit hash of each run of each tensor's bytes."""
    keys, result = list(tensors), dict[K, bytes]()
    for group in host_groups([infos[key].nbytes for key in keys]):
        jobs = {key: _jobs(str(key), tensors[key], infos[key]) for key in keys[group]}
        threads = thread_count() if sum(infos[key].nbytes for key in jobs) > _HASHED_AT_ONCE else 1
        found = iter(run_all([partial(digest, runs) for job in jobs.values() for runs in job], threads))
        result |= {key: b"".join([next(found) for _ in job]) for key, job in jobs.items()}
    return result


def _jobs(key: str, tensor: Any, info: TensorInfo) -> list[Iterable[Array]]:
    if info.nbytes <= SMALL:
        return [[to_array(key, tensor)[1]]]
    runs = chunks_of(key, tensor, run_length(info))
    return [runs] if device_of(tensor) else [[run] for run in runs]


def _bytes_of(array: Array) -> bytes | memoryview:
    if array.dtype == object:
        return b"".join([b"%d:%b" % (len(element), element) for element in array.flat])
    return as_bytes(stored_form(array))


def sample_hash(array: Array) -> bytes:
    sample = array if array.size <= _SAMPLE_SIZE else array.flat[:: array.size // _SAMPLE_SIZE | 1]
    return xxh3_64_digest(_bytes_of(sample))
