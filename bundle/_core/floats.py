"""Conversion between floating-point types, with one rounding, and the weighted sum.

NumPy converts float16 an element at a time. NumKong uses the processor's own instructions, and gives the
same bits, apart from a NaN's payload.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bundle._core.dtypes import Array

_HALVES = ("float16", "bfloat16")
_BY_NUMKONG = {("float16", "float32"), ("float32", "float16"), ("float32", "bfloat16")}
_LEAST = 256  # Elements. NumPy converts fewer as soon.
_NAMES: dict[np.dtype[Any], str] = {}


def _name(dtype: np.dtype[Any]) -> str:
    """Empty for another byte order. A dtype takes microseconds to work its name out."""
    if dtype not in _NAMES:
        _NAMES[dtype] = dtype.name if dtype.isnative else ""
    return _NAMES[dtype]


def converted(values: Array, dtype: Any) -> Array:
    """`values` itself, if it has that dtype."""
    return values if values.dtype == dtype else convert_into(values, np.empty(values.shape, dtype))


def convert_into(values: Array, out: Array) -> Array:
    source, target = _name(values.dtype), _name(out.dtype)
    with np.errstate(all="ignore"):
        if source == target:
            out[...] = values
        elif source != "float32" and out.itemsize < 4 and values.dtype.kind != "c":
            convert_into(_single(values), out)
        elif source in _HALVES and target != "float32" and values.size >= _LEAST:
            out[...] = converted(values, np.float32)
        elif (source, target) == ("bfloat16", "float32"):
            widen_bfloat16(values.view(np.uint16), out)
        elif (source, target) in _BY_NUMKONG and _is_quick(values, out, target):
            import numkong

            numkong.astype(values, target, out=out)  # type: ignore[arg-type]
        else:
            np.copyto(out, values, "unsafe")
    return out


def add_weighted(terms: Iterable[tuple[Array, Any]], total: Array, goes_on: bool = False) -> Array:
    """Sums each array times its weight, in the dtype of `total`. That is overwritten, unless it `goes_on`."""
    for values, weight in terms:
        is_one = isinstance(weight, int | float) and weight == 1
        if not is_one or values.itemsize < 4:
            values = converted(values, total.dtype)
        if goes_on:
            total += values if is_one else values * weight
        elif is_one:
            total[...] = values
        else:
            np.multiply(values, weight, out=total)
        goes_on = True
    return total


def widen_bfloat16(bits: Array, out: Array) -> Array:
    """A bfloat16 is the upper half of a float32."""
    np.left_shift(bits, 16, out=out.view(np.uint32), dtype=np.uint32)
    return out


def _is_quick(values: Array, out: Array, target: str) -> bool:
    are_plain = values.flags.c_contiguous and values.flags.aligned and out.flags.c_contiguous
    if values.size < _LEAST or not are_plain or values.shape != out.shape:
        return False
    return target != "bfloat16" or not np.isnan(values.max())  # It would round some NaNs to numbers.


def _single(values: Array) -> Array:
    """In float32, such that rounding again to a narrower type gives what one rounding would.

    Only a value that has landed halfway between two narrow ones could go wrong. It is moved off that point,
    towards where it came from.
    """
    single = converted(values, np.float32) if values.itemsize <= 4 else values.astype(np.float32, order="C")
    if values.itemsize > 4:
        flat = single.reshape(-1)
        bits = flat.view(np.uint32)
        landed = np.flatnonzero((bits & 0xFFF == 0) & (single != values).reshape(-1))
        landed = landed[np.isfinite(flat[landed])]
        bits[landed] -= abs(flat[landed]) > abs(values.reshape(-1)[landed])
        bits[landed] |= 1
    return single
