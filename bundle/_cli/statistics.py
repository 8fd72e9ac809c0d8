"""A tensor's statistics and histogram, in two passes and bounded memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bundle._core import dtypes
from bundle._core.dtypes import Array
from bundle._core.floats import converted
from bundle._core.tensors import Tensors

_BINS = 12


def _numbers(tensors: Tensors, key: str) -> Iterator[Array]:
    for chunk in tensors.stream(key, tensors.chunk_count(tensors.info(key))):
        with np.errstate(all="ignore"):
            values = (
                abs(chunk.astype(np.complex128)) if chunk.dtype.kind == "c" else converted(chunk, np.float64)
            )
        yield np.reshape(values, -1)


def summarise(tensors: Tensors, key: str) -> dict[str, Any]:
    """Of the finite values; for complex numbers, of their magnitudes."""
    count = nan = inf = zeros = 0
    low, high = math.inf, -math.inf
    for values in _numbers(tensors, key):
        finite = values[np.isfinite(values)]
        nan, inf = nan + int(np.isnan(values).sum()), inf + int(np.isinf(values).sum())
        count, zeros = count + len(finite), zeros + int((finite == 0).sum())
        low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
    summary: dict[str, Any] = {"nan": nan, "inf": inf, "zeros": zeros}
    if not count:
        return summary
    is_counted = (
        dtypes.BY_NAME[tensors.info(key).dtype_name].family in ("bool", "integer") and high - low < _BINS
    )
    bins = int(high - low) + 1 if is_counted or low == high else _BINS
    # Measured from the middle of the range, in units of the largest magnitude, so that nothing overflows.
    unit = max(abs(low), abs(high)) or 1.0
    middle, width = (low / unit + high / unit) / 2, high / unit - low / unit
    total = squares = 0.0
    counts = np.zeros(bins, np.int64)
    for values in _numbers(tensors, key):
        offsets = values[np.isfinite(values)] / unit - middle
        total, squares = total + float(offsets.sum()), squares + float(np.square(offsets).sum())
        places = ((offsets / (width or 1) + 0.5) * bins).astype(np.int64).clip(0, bins - 1)
        counts += np.bincount(places, minlength=bins)
    mean = total / count
    starts = [low + at if is_counted else low * (1 - at / bins) + high * (at / bins) for at in range(bins)]
    return summary | {
        "min": low,
        "max": high,
        "mean": (middle + mean) * unit,
        "std": math.sqrt(max(0.0, squares / count - mean**2)) * unit,
        "histogram": [{"from": start, "count": int(n)} for start, n in zip(starts, counts, strict=True)],
    }
