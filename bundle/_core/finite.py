"""Finds infinities and NaN, at about the speed of memory."""

from enum import IntEnum
from functools import partial

import numpy as np

from bundle._core import dtypes, region
from bundle._core.dtypes import Array
from bundle._core.parallel import run_all, thread_count

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_JOB_SIZE = 4 << 20


class Finiteness(IntEnum):
    """The worst value that a tensor holds. A step's note stores these numbers."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


def is_finite(array: Array) -> bool:
    return finiteness_of(array) is Finiteness.FINITE


def finiteness_of(array: Array) -> Finiteness:
    dtype = dtypes.from_numpy(array.dtype)
    if dtype.family not in ("float", "complex") or not array.size:
        return Finiteness.FINITE
    if array.nbytes > _JOB_SIZE:
        boxes = region.chunks(region.whole(array.shape), _JOB_SIZE // array.itemsize)
        return max(
            run_all([partial(finiteness_of, array[region.index(box)]) for box in boxes], thread_count())
        )
    if dtype.name in _INFINITY_BITS and array.dtype.isnative:  # NumPy's own arithmetic on these is slow.
        largest = max(int(array.view(np.int16).max()), int(array.view(np.uint16).max()) - 0x8000)
        if largest < _INFINITY_BITS[dtype.name]:
            return Finiteness.FINITE
        return Finiteness.INFINITE if largest == _INFINITY_BITS[dtype.name] else Finiteness.NAN
    with np.errstate(all="ignore"):
        # A sum is finite only if every term is, and einsum makes one in a single fast pass.
        has_finite_sum = not dtype.from_ml_dtypes and np.isfinite(np.einsum("i->", array.ravel("K")))
        if has_finite_sum or np.isfinite(array).all():
            return Finiteness.FINITE
        return Finiteness.NAN if np.isnan(array).any() else Finiteness.INFINITE


def runs_not_finite(values: Array, starts: Array) -> Array:
    """For each run of a flat array, whether it holds a NaN or an infinity."""
    if is_finite(values):
        return np.zeros(len(starts), bool)
    with np.errstate(invalid="ignore"):
        found: Array = np.logical_or.reduceat(~np.isfinite(values), starts)
    return found
