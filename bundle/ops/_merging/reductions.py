"""Figures of whole tensors, in bounded memory. None depends on how a tensor is stored."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bundle._core.derived import Operand
from bundle._core.dtypes import Array
from bundle._core.parallel import stop_if_cancelled

_CHUNK, _STEP = 1 << 18, 1 << 16
_MAX_COLLECTED = 1 << 20
_DIGIT = 16
_MAX_TIES_SORTED = 1 << 12


def in_steps(*operands: Operand) -> Iterator[list[Array]]:
    for chunks in zip(*(tensors.stream(key, _CHUNK) for tensors, key in operands), strict=True):
        stop_if_cancelled()
        arrays = [chunk.reshape(-1) for chunk in chunks]
        yield from (
            [array[start : start + _STEP] for array in arrays] for start in range(0, len(arrays[0]), _STEP)
        )


def difference(model: Array, base: Array) -> Array:
    """In float64. It is 0 where the two are equal, as for an infinity in a mask."""
    with np.errstate(all="ignore"):
        change: Array = model.astype(np.float64)
        change -= base
        if np.isnan(change.max(initial=0)):
            change[model.astype(np.float64) == base] = 0
    return change


def products(first: Operand, second: Operand) -> list[float]:
    """The dot products of the two, of the first with itself, and of the second with itself."""
    totals = np.zeros(3)
    with np.errstate(all="ignore"):
        for arrays in in_steps(first, second):
            a, b = (array.astype(np.float64) for array in arrays)
            # Not by BLAS, which would sum in an order of its threads'.
            totals += [np.einsum("i,i", x, y) for x, y in ((a, b), (a, a), (b, b))]
    return list(map(float, totals))


def draws(positions: Array, state: np.uint64 | int = 0) -> Array:
    """SplitMix64 at each position."""
    mixed: Array = (positions + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + state
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


class Cut(NamedTuple):
    size: float  # Of the smallest difference that is kept.
    last_draw: np.uint64 | None  # If more are of that size than may be kept, those with a higher draw go.


def cut_at(model: Operand, base: Operand, rank: int, size: int) -> Cut:
    """What keeps the `rank` largest differences. Narrow dtypes give many that are equal."""
    least, wanted, equal = _kth_largest(model, base, rank, size)
    if wanted == equal or not least > 0:
        return Cut(least, None)
    if equal > _MAX_TIES_SORTED:  # Among so many, a share by chance is close enough, and saves a pass.
        return Cut(least, np.uint64((wanted << 64) // equal))
    found, start = [], 0
    for values, origin in in_steps(model, base):
        found.append(start + np.flatnonzero(abs(difference(values, origin.astype(np.float64))) == least))
        start += len(values)
    return Cut(least, np.sort(draws(np.concatenate(found).astype(np.uint64)))[wanted - 1])


def _kth_largest(model: Operand, base: Operand, rank: int, size: int) -> tuple[float, int, int]:
    """That magnitude of their differences; how many equal ones are within the rank; and how many there are.

    Magnitudes sort as their bits do, so each pass fixes a digit.
    """
    prefix, shift = 0, 64

    def candidates() -> Iterator[Array]:
        for values, origin in in_steps(model, base):
            bits = abs(difference(values, origin.astype(np.float64))).view(np.int64)
            yield bits if shift == 64 else bits[bits >> shift == prefix]

    while size > _MAX_COLLECTED and shift:
        counts, pending = np.zeros(1 << _DIGIT, np.int64), list[Array]()
        for bits in candidates():
            pending.append(bits >> shift - _DIGIT & (1 << _DIGIT) - 1)
            if len(pending) == _CHUNK // _STEP:  # A count's table costs as much as a step.
                counts, pending = counts + np.bincount(np.concatenate(pending), minlength=len(counts)), []
        counts += np.bincount(np.concatenate([*pending, counts[:0]]), minlength=len(counts))
        from_top = np.cumsum(counts[::-1])
        place = int(np.searchsorted(from_top, rank))
        digit = len(counts) - 1 - place
        size = int(counts[digit])
        prefix, shift, rank = prefix << _DIGIT | digit, shift - _DIGIT, rank - (int(from_top[place]) - size)
    if shift:
        collected = np.concatenate(list(candidates()))
        collected.partition(size - rank)
        prefix = int(collected[size - rank])
        rank, size = (
            rank - int(np.count_nonzero(collected > prefix)),
            int(np.count_nonzero(collected == prefix)),
        )
    return float(np.int64(prefix).view(np.float64)), rank, size
