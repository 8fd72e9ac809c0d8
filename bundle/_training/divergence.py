"""Finds NaN, at about the speed of memory."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from bundle._core import dtypes, region
from bundle._core.dtypes import Array
from bundle._core.parallel import run_all, thread_count
from bundle._core.tensors import Tensors
from bundle._transfer.appender import in_batches

_INFINITIES = {"float16": 0x7C00, "bfloat16": 0x7F80}
_JOB_ELEMENTS = 1 << 22


def has_nan(array: Array) -> bool:
    dtype = dtypes.from_numpy(array.dtype)
    if dtype.family not in ("float", "complex") or not array.size:
        return False
    if dtype.name in _INFINITIES and array.dtype.isnative:  # NumPy's own arithmetic on these is slow.
        infinity = _INFINITIES[dtype.name]
        return bool(array.view(np.int16).max() > infinity or array.view(np.uint16).max() > 0x8000 | infinity)
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(array if dtype.from_ml_dtypes else array.max()).any())


def any_nan(arrays: Iterable[Array]) -> bool:
    parts = [
        a[region.index(box)] for a in arrays for box in region.chunks(region.whole(a.shape), _JOB_ELEMENTS)
    ]
    return any(run_all([partial(has_nan, part) for part in parts], thread_count()))


def keys_with_nan(tensors: Tensors) -> Iterator[str]:
    keys = tensors.keys()
    infos = zip(keys, tensors.infos(keys), strict=True)
    floats = [key for key, info in infos if dtypes.BY_NAME[info.dtype_name].family in ("float", "complex")]
    for batch in in_batches(tensors, floats):
        for key, values in zip(batch.keys, batch.values, strict=True):
            # Every chunk is drawn, so that damage raises and is not taken for a NaN.
            if sum(map(has_nan, values if isinstance(values, Iterator) else [values])):
                yield key
