"""The mean of half-precision arrays, summed in float32, within one unit in the last place."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from bundle._core.dtypes import Array
from bundle._core.floats import convert_into, converted

PRECISION = {"float16": 11, "bfloat16": 8}  # Bits.
_MAX_INPUTS = 8  # Their arrays are held together.
_LEAST_SHARE = 2.0**-60
_STEP = 1 << 18  # Elements at a time. With fewer, threads lose more to the GIL than they gain from the cache.


def suits(shares: Sequence[float]) -> bool:
    return len(shares) <= _MAX_INPUTS and min(shares) > _LEAST_SHARE


def mean_into(arrays: Sequence[Array], shares: Sequence[float], out: Array) -> None:
    """Averages flat arrays. Where terms nearly cancel, float32 is too coarse, so they are summed again."""
    # Each early rounding errs by at most 2**-24 of the largest partial sum; a product's, by twice that.
    is_weighted = set(shares) != {1}
    roundings = 5 * len(shares) if is_weighted else len(shares) - 2
    margin, scale = roundings * 2.0 ** (PRECISION[out.dtype.name] + 2 - 24), 1 / math.fsum(shares)
    scratch = np.empty((3, min(len(out), _STEP)), np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, len(out), _STEP):
            terms = [array[start : start + _STEP] for array in arrays]
            total, term, largest = scratch[:, : len(terms[0])]
            for number, (values, share) in enumerate(zip(terms, shares, strict=True)):
                if number == 2 - is_weighted:
                    np.abs(total, out=largest)
                elif number > 1:
                    np.maximum(largest, np.abs(total, out=term), out=largest)
                weighted = convert_into(values, term if number else total)
                if share != 1:
                    weighted *= share
                if number:
                    total += weighted
            np.abs(total, out=term)
            is_doubted = [] if math.isfinite(term.max()) else [~np.isfinite(total)]
            if roundings > 0 and len(terms) > 1:
                is_doubted.append(term < np.multiply(largest, margin, out=largest))
            total *= scale
            result = convert_into(total, out[start : start + _STEP])
            if is_doubted and len(doubted := np.flatnonzero(reduce(np.logical_or, is_doubted))):
                result[doubted] = converted(_exact([values[doubted] for values in terms], shares), out.dtype)


def _exact(arrays: Sequence[Array], shares: Sequence[float]) -> Array:
    """The largest terms go first. Once a sum is inexact, what is left is too small to cancel it."""
    terms = np.array(
        [converted(values, np.float64) * share for values, share in zip(arrays, shares, strict=True)]
    )
    ordered = np.take_along_axis(terms, (-abs(terms)).argsort(axis=0, kind="stable"), axis=0)
    mean: Array = sum(ordered[1:], ordered[0]) / math.fsum(shares)
    return mean
