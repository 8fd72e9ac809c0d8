"""Finds infinities and NaN, at about the speed of memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bundle._core import dtypes, region
from bundle._core.dtypes import Array
from bundle._core.parallel import run_all, thread_count
from bundle._core.tensors import Tensors
from bundle._transfer.appender import in_batches

FINITE, INFINITE, NAN = 0, 1, 2  # How far from finite a tensor is: its level.
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_JOB_SIZE = 4 << 20


def level_of(array: Array) -> int:
    dtype = dtypes.from_numpy(array.dtype)
    if dtype.family not in ("float", "complex") or not array.size:
        return FINITE
    if array.nbytes > _JOB_SIZE:
        boxes = region.chunks(region.whole(array.shape), _JOB_SIZE // array.itemsize)
        return max(run_all([partial(level_of, array[region.index(box)]) for box in boxes], thread_count()))
    if dtype.name in _INFINITY_BITS and array.dtype.isnative:  # NumPy's own arithmetic on these is slow.
        largest = max(int(array.view(np.int16).max()), int(array.view(np.uint16).max()) - 0x8000)
        return (largest >= _INFINITY_BITS[dtype.name]) + (largest > _INFINITY_BITS[dtype.name])
    with np.errstate(invalid="ignore"):
        if dtype.family == "float" and not dtype.from_ml_dtypes:
            array = np.array([array.min(), array.max()])
        return FINITE if np.isfinite(array).all() else NAN if np.isnan(array).any() else INFINITE


def levels_in(tensors: Tensors) -> dict[str, int]:
    """The level of each tensor that is not finite."""
    keys, by_dtype = tensors.keys(), defaultdict[str, list[str]](list)
    for key, info in zip(keys, tensors.infos(keys), strict=True):
        by_dtype[info.dtype_name].append(key)
    levels: dict[str, int] = {}
    for name, own in by_dtype.items():
        for batch in in_batches(tensors, own) if dtypes.BY_NAME[name].family in ("float", "complex") else ():
            arrays: Sequence[Array] = batch.values  # type: ignore[assignment]
            if len(arrays) > 1 and not level_of(np.concatenate(arrays, axis=None)):
                continue
            for key, values in zip(batch.keys, batch.values, strict=True):
                # Every chunk is drawn, so that damage raises and is not taken for a NaN.
                levels[key] = max(map(level_of, values if isinstance(values, Iterator) else [values]))
    return {key: levels[key] for key in keys if levels.get(key)}
