"""Lookups that walk a checkpoint's keys in order are served from batches, which cost far less per tensor."""

from contextlib import suppress
from functools import cached_property
from itertools import compress, count
from typing import Any

import numpy as np

from bundle._core.batching import TINY, runs_within, sizes_of
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError
from bundle._core.tensors import Tensors

_MIN_STREAK = 32
_GROWTH = 4  # At most this many tensors are read ahead for each one that was asked for in order.
_MAX_COUNT, _MAX_BYTES = 8192, 4 << 20


class ReadAhead:
    """Threads may share it. They can spoil a streak, but no array is given out twice."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self.ready: dict[str, Array] = {}  # Verified tensors that have not been asked for yet.
        self._passed = range(0)  # The positions of the last lookup and of the batch that followed it.
        self._streak = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._tensors,)

    @cached_property
    def _keys(self) -> list[str]:
        return self._tensors.keys()

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(self._keys, count()))

    def follow(self, key: str) -> None:
        """Notes a lookup that found nothing ready, and reads on from there if it continues a streak."""
        position = self._positions.get(key)
        if position is None or position in self._passed:
            return
        self._streak = self._streak + 1 if position == self._passed.stop else 1
        batch_size = self._read_from(position + 1) if self._streak >= _MIN_STREAK else 0
        self._streak += batch_size
        self._passed = range(position, position + 1 + batch_size)

    def _read_from(self, start: int) -> int:
        """Returns the number of keys that the batch spans, with the large tensors that it leaves out."""
        keys, self.ready = self._keys[start : start + min(_GROWTH * self._streak, _MAX_COUNT)], {}
        # Damage is for the lookup of the damaged tensor to report, and must not fail its neighbours.
        with suppress(BundleError, OSError):
            sizes = sizes_of(self._tensors.infos(keys))
            is_small = sizes <= TINY
            keys = keys[next(runs_within(np.where(is_small, sizes, 0), _MAX_BYTES), slice(0))]
            small_keys = list(compress(keys, is_small.tolist()))
            self.ready = dict(zip(small_keys, self._tensors.read_whole(small_keys), strict=True))
            return len(keys)
        self._streak = 0
        return 0
