"""Copies of a state's tensors, in buffers that later saves use again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bundle._core import dtypes, region
from bundle._core.batching import HOST_COPIES, collector_paused
from bundle._core.dtypes import Array
from bundle._core.parallel import run_all, thread_count
from bundle._core.tensors import TensorInfo
from bundle._frameworks import Adapter, adapter_for
from bundle._state.memory import device_of, identity, to_array
from bundle._state.ties import MIN_TIED_SIZE
from bundle._storage.backends.system import release_freed_memory

K = TypeVar("K", bound=Hashable)

_JOB_SIZE = 8 << 20
_WORTH_RELEASING = 16 << 20


class _Buffer(NamedTuple):
    form: tuple[Any, ...]  # What a tensor must be like to use it.
    array: Array
    copier: Adapter | None = None  # The framework that copies into it, through its own `handle` on it.
    handle: Any = None
    is_pinned: bool = False


class Snapshot:
    """Reuse matters: the first touch of fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[Any, _Buffer] = {}
        self._pinner: Adapter | None = None  # The framework that has pinned some of them.
        self._pinned_bytes = 0  # With those that were dropped, since the others keep their memory alive.

    def take(self, tensors: Mapping[K, Any], infos: Mapping[K, TensorInfo]) -> dict[K, Array]:
        """The result is valid until the next call. Tied tensors share one copy."""
        buffers = self._buffers
        self.keep_only(tensors)
        copies: dict[K, Array] = {}
        tied: dict[Hashable, Array] = {}
        by_framework: dict[Adapter, list[Any]] = defaultdict(list)  # Each buffer, then its tensor.
        jobs: list[Callable[[], None]] = []
        arriving: dict[int, Callable[[], Array]] = {}  # By the id of an array that was never touched.
        pending = 0
        with collector_paused(len(tensors)):
            for key, tensor in tensors.items():
                info = infos[key]
                same = identity(tensor, info) if info.nbytes >= MIN_TIED_SIZE else None
                if same and same in tied:
                    buffers.pop(key, None)
                    copies[key] = tied[same]
                    continue
                form = _form(tensor, info)
                if (buffer := buffers.get(key)) is None or buffer[0] != form:
                    buffer = None  # So that the old one is freed before the new is made.
                    buffers.pop(key, None)
                    if (device := device_of(tensor)) and device.pins_buffers:
                        self._pin(device, tensors, infos)
                    buffer = buffers[key] = buffers.get(key) or _allocated(form, tensor, info)
                _, copies[key], copier, handle, _ = buffer
                if same:
                    tied[same] = copies[key]
                if copier:
                    by_framework[copier] += handle, tensor
                    continue
                if device := device_of(tensor):  # Its framework makes a new host copy each time.
                    arriving[id(copies[key])] = device.start_copy(tensor)
                    continue
                array = to_array(str(key), tensor)[1]
                if array.nbytes < _JOB_SIZE // 32:
                    copies[key][...] = array
                    continue
                for box in region.chunks(region.whole(array.shape), _JOB_SIZE // array.itemsize):
                    jobs.append(partial(np.copyto, copies[key][region.index(box)], array[region.index(box)]))
                pending += array.nbytes
                if pending > HOST_COPIES:
                    run_all(jobs, thread_count())
                    jobs, pending = [], 0
        for copier, pairs in by_framework.items():
            copier.copy_to_buffers(pairs[::2], pairs[1::2])
        run_all(jobs, thread_count())
        arrived = {place: finish() for place, finish in arriving.items()}
        return {key: arrived.get(id(copy), copy) for key, copy in copies.items()} if arrived else copies

    def _pin(self, device: Adapter, tensors: Mapping[K, Any], infos: Mapping[K, TensorInfo]) -> None:
        """Gives a buffer to each tensor of the device that lacks one. They are made together."""
        firsts: dict[Hashable, K] = {}
        for key, tensor in tensors.items():
            if device_of(tensor) is device:
                same = infos[key].nbytes >= MIN_TIED_SIZE and identity(tensor, infos[key])
                firsts.setdefault(same or (key,), key)
        forms = {key: _form(tensors[key], infos[key]) for key in firsts.values()}
        keys = [key for key in forms if key not in self._buffers or self._buffers[key].form != forms[key]]
        for key, (handle, array) in zip(keys, device.pinned_buffers([tensors[k] for k in keys]), strict=True):
            self._buffers[key] = _Buffer(forms[key], array, device, handle, True)
            self._pinner, self._pinned_bytes = device, self._pinned_bytes + array.nbytes

    def trim(self, keys: Collection[Any]) -> None:
        """Does what `keep_only` does, from another thread. Pinned memory stays until the next call:
        freeing it would break a CUDA graph that the caller is capturing.
        """
        self._drop([key for key, buffer in self._buffers.items() if key not in keys and not buffer.is_pinned])

    def _drop(self, keys: list[Any]) -> None:
        if sum(self._buffers.pop(key).array.nbytes for key in keys) > _WORTH_RELEASING:
            release_freed_memory()

    def keep_only(self, keys: Collection[Any]) -> None:
        self._drop(list(filterfalse(keys.__contains__, self._buffers)))
        if self._pinner:
            pinned = [key for key, buffer in self._buffers.items() if buffer.is_pinned]
            if 2 * sum(self._buffers[key].array.nbytes for key in pinned) <= self._pinned_bytes:
                for key in pinned:
                    del self._buffers[key]
                self._pinner.release_pinned_memory()
                self._pinner, self._pinned_bytes = None, 0


def _form(tensor: Any, info: TensorInfo) -> tuple[Any, ...]:
    return type(tensor), info.dtype_name, info.shape, getattr(tensor, "is_cpu", True)


def _allocated(form: tuple[Any, ...], tensor: Any, info: TensorInfo) -> _Buffer:
    adapter = adapter_for(tensor)
    if adapter and (found := adapter.snapshot_buffer(tensor)):
        return _Buffer(form, found[1], adapter, found[0])
    return _Buffer(form, np.empty(info.shape, dtypes.BY_NAME[info.dtype_name].numpy))
