"""Conversion between floating-point types, with one rounding."""

from collections.abc import Callable

import numpy as np

from bundle._core.derived import Derived
from bundle._core.dtypes import Array, DType, from_numpy
from bundle._core.tensors import Tensors


def rounded(values: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        if not dtype.from_ml_dtypes:
            return values.astype(dtype.numpy)
        # ml_dtypes converts by way of float32, which would round twice. Rounding that first step
        # to an odd last bit keeps what the second needs to break ties.
        single = values.astype(np.float32)
        if values.itemsize > single.itemsize:
            inexact = (single != values) & np.isfinite(single)
            bits = single.view(np.uint32)
            bits -= inexact & (np.abs(single) > np.abs(values))
            bits |= inexact
        return single.astype(dtype.numpy)


def round_into(values: Array, out: Array) -> None:
    dtype = from_numpy(out.dtype)
    with np.errstate(all="ignore"):
        out[...] = rounded(values, dtype) if dtype.from_ml_dtypes else values


class Rounded(Derived):
    """A result that can be had in float64 too, so that a cast of it rounds only once."""

    unrounded: Callable[[], Tensors]
