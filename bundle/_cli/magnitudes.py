"""The RMS, the largest magnitude and the count of non-finite values of every tensor, in one pass."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bundle._core import dtypes
from bundle._core.batching import batches, is_streamed, runs_within
from bundle._core.dtypes import Array
from bundle._core.floats import converted, widen_bfloat16
from bundle._core.parallel import run_all, thread_count
from bundle._core.ragged import starts_of
from bundle._core.tensors import Tensors

_STEP = 1 << 16  # Elements at a time, which keeps the temporaries in the processor's cache.
_SUMMED = 1 << 10  # Squares that are added in float32.
_TINY, _HUGE = 1e-12, 1e12  # Between these, the squares that count fit in float32.


class Magnitudes(NamedTuple):
    """The first two are of the finite values, and are None if there are none."""

    rms: float | None = None
    max_abs: float | None = None
    nonfinite: int = 0


def magnitudes(tensors: Tensors, keys: Sequence[str]) -> dict[str, Magnitudes]:
    found, alone = dict.fromkeys(keys, Magnitudes()), list[str]()
    small = defaultdict[str, list[str]](list)
    for key, info in zip(keys, tensors.infos(keys), strict=True):
        if info.nbytes and dtypes.BY_NAME[info.dtype_name].family not in ("bytes", "packed"):
            (alone if is_streamed(info) else small[info.dtype_name]).append(key)
    for name, small_keys in small.items():
        infos = tensors.infos(small_keys)
        counts = np.array([info.nbytes for info in infos]) // dtypes.BY_NAME[name].itemsize
        for run in batches(infos, tensors.traits):
            rms, largest = _of_each(_numbers(tensors.packed(small_keys[run]), name), counts[run])
            found.update(zip(small_keys[run], map(Magnitudes, rms.tolist(), largest.tolist()), strict=True))
            is_ordinary = (largest == 0) | ((largest > _TINY**8) & (largest < _HUGE**8))
            alone += [small_keys[run.start + at] for at in np.flatnonzero(~is_ordinary).tolist()]
    found.update(
        zip(alone, run_all([partial(_of_one, tensors, key) for key in alone], thread_count()), strict=True)
    )
    return found


def _numbers(data: Array, dtype_name: str) -> Array:
    """bfloat16 is widened here, since its NumPy dtype takes longer to import than a model takes to read."""
    if dtype_name == "bfloat16":
        return widen_bfloat16(data.view(np.uint16), np.empty(len(data) // 2, np.float32))
    return data.view(dtypes.BY_NAME[dtype_name].numpy)


def _real(values: Array, dtype: type) -> Array:
    return converted(abs(values.astype(np.complex128)) if values.dtype.kind == "c" else values, dtype)


def _of_each(values: Array, counts: Array) -> Array:
    """The RMS and the largest magnitude of tensors that lie end to end."""
    starts, found = starts_of(counts), np.empty((2, len(counts)))
    with np.errstate(all="ignore"):
        for run in runs_within(counts, _STEP):
            edges = starts[run] - starts[run.start]
            sizes = abs(_real(values[starts[run.start] :][: counts[run].sum()], np.float64))
            found[1, run] = np.maximum.reduceat(sizes, edges)
            found[0, run] = np.sqrt(np.add.reduceat(np.square(sizes, out=sizes), edges) / counts[run])
    return found


def _of_one(tensors: Tensors, key: str) -> Magnitudes:
    count = nonfinite = 0
    largest = squares = 0.0  # The second is in units of the first, so that it cannot overflow.
    name = tensors.info(key).dtype_name
    for data in tensors.stream_bytes(key, tensors.traits.chunk_bytes):
        with np.errstate(all="ignore"):
            finite, own_largest, own_squares = _quickly(chunk := _numbers(data, name)) or _carefully(chunk)
        count, nonfinite = count + finite, nonfinite + chunk.size - finite
        if unit := max(largest, own_largest):
            largest, squares = unit, squares * (largest / unit) ** 2 + own_squares * (own_largest / unit) ** 2
    return (
        Magnitudes(largest * math.sqrt(squares / count), largest, nonfinite)
        if count
        else Magnitudes(None, None, nonfinite)
    )


def _quickly(values: Array) -> tuple[int, float, float] | None:
    """Measures ordinary weights. The result is that of `_carefully`, to six digits."""
    if values.itemsize > 4 or dtypes.from_numpy(values.dtype).family != "float":
        return None
    single = converted(values, np.float32)
    largest, even = max(float(single.max()), -float(single.min())), len(single) - len(single) % _SUMMED
    if not _TINY < largest < _HUGE:
        return None
    rows, rest = single[:even].reshape(-1, _SUMMED), single[even:]
    return (
        len(single),
        largest,
        (float(np.vecdot(rows, rows).sum(dtype=float)) + float(rest @ rest)) / largest**2,
    )


def _carefully(values: Array) -> tuple[int, float, float]:
    """How many are finite; the largest magnitude of those; and the sum of their squares, in units of that."""
    values = _real(values, np.float64)
    finite = values if (are_finite := np.isfinite(values)).all() else values[are_finite]
    largest = max(float(finite.max(initial=0)), -float(finite.min(initial=0)))
    return len(finite), largest, float(np.square(finite / (largest or 1)).sum())
