"""Copies of a state's tensors, in buffers that later saves use again."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from bundle._core import region
from bundle._core.dtypes import Array
from bundle._core.parallel import run_all, thread_count
from bundle._state.memory import to_array

K = TypeVar("K", bound=Hashable)

_JOB_SIZE = 8 << 20
_MAX_PENDING = 256 << 20  # Bounds the host copies of an accelerator's tensors that are alive at once.


class Snapshot:
    """Reuse matters: the first touch of fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[Any, Array] = {}

    def take(self, tensors: Mapping[K, Any]) -> dict[K, Array]:
        """The result is valid until the next call."""
        buffers = self._buffers = {key: buffer for key, buffer in self._buffers.items() if key in tensors}
        jobs: list[Callable[[], None]] = []
        pending = 0
        for key, tensor in tensors.items():
            dtype, array = to_array(str(key), tensor)
            if (
                key not in buffers
                or buffers[key].dtype is not dtype.numpy
                or buffers[key].shape != array.shape
            ):
                buffers.pop(key, None)
                buffers[key] = np.empty(array.shape, dtype.numpy)
            if array.nbytes < _JOB_SIZE // 32:
                buffers[key][...] = array
                continue
            for block in region.blocks(region.whole(array.shape), _JOB_SIZE // array.itemsize):
                jobs.append(partial(np.copyto, buffers[key][region.index(block)], array[region.index(block)]))
            pending += array.nbytes
            if pending > _MAX_PENDING:
                run_all(jobs, thread_count())
                jobs, pending = [], 0
        run_all(jobs, thread_count())
        return {key: buffers[key] for key in tensors}
