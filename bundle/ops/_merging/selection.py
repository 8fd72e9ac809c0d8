"""Chooses among a tensor's elements, by size or by chance, in bounded memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bundle._core.dtypes import Array
from bundle.ops._merging.engine import Block

Sizes = Callable[[], Iterator[tuple[Block, Array]]]  # Makes a pass, giving a magnitude for each element.
_MAX_COLLECTED = 10 << 20  # Bytes.
_DIGIT = 16
_MAX_TIES_SORTED = 1 << 12


def draws(positions: Array, state: np.uint64 | int = 0) -> Array:
    """SplitMix64 at each position."""
    mixed: Array = (positions + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + state
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def short_draws(block: Block, state: np.uint64) -> Array:
    """16 random bits for each element. Four share a draw, which makes DARE twice as fast."""
    first, stop = block.columns.start, block.columns.stop
    fours = block._replace(columns=slice(first // 4, -(-stop // 4)))
    return (
        draws(fours.positions(), state)
        .astype("<u8", copy=False)
        .view("<u2")[:, first % 4 :][:, : stop - first]
    )


def kept(values: Array, keeps: Array) -> Array:
    """Zero elsewhere. By their bits, which takes no branch and makes no NaN of an infinity."""
    result: Array = (values.view(f"i{values.itemsize}") * keeps).view(values.dtype)
    return result


class Cut(NamedTuple):
    """What keeps a number of the largest elements. Narrow dtypes give many that are equal."""

    size: Any  # The smallest that is kept.
    last_draw: np.uint64 | None = (
        None  # If more are of that size than may be kept, those with a higher draw go.
    )

    def keeps(self, sizes: Array, block: Block) -> Array:
        chosen: Array = ~(sizes < self.size)
        if self.last_draw is not None and (equal := np.flatnonzero(sizes == self.size)).size:
            chosen.reshape(-1)[equal] = draws(_positions_of(equal, block)) <= self.last_draw
        return chosen


def _positions_of(found: Array, block: Block) -> Array:
    rows, columns = np.divmod(found, block.columns.stop - block.columns.start)
    positions: Array = block.rows[rows, 0] * np.uint64(block.width) + (columns + block.columns.start).astype(
        np.uint64
    )
    return positions


def cut_at(sizes: Sizes, rank: int, count: int, dtype: Any) -> Cut:
    """The cut that keeps the `rank` largest of `count` elements."""
    if not 0 < rank < count:
        return Cut(np.inf if rank < count else 0)
    least, wanted, equal = _kth_largest(sizes, rank, count, np.dtype(dtype))
    if wanted == equal or not least > 0:
        return Cut(least)
    if equal > _MAX_TIES_SORTED:  # Among so many, a share by chance is close enough, and saves a pass.
        return Cut(least, np.uint64((wanted << 64) // equal))
    found = [_positions_of(np.flatnonzero(magnitudes == least), block) for block, magnitudes in sizes()]
    return Cut(least, np.sort(draws(np.concatenate(found)))[wanted - 1])


def largest_of_each(starts: Array, ranks: Array, sizes: Array, block: Block) -> Array:
    """For a block of tensors that lie end to end, what each one's own cut would keep."""
    flat, stops = sizes.reshape(-1), np.append(starts[1:], sizes.size)
    bits, is_cut = flat.view(f"i{flat.itemsize}").copy(), (ranks > 0) & (ranks < stops - starts)
    for start, stop, rank in np.column_stack([starts, stops, ranks])[is_cut].tolist():
        bits[start:stop].partition(stop - start - rank)
    least = np.where(
        is_cut, bits.view(flat.dtype).take(stops - ranks, mode="clip"), np.where(ranks > 0, 0, np.inf)
    )
    chosen: Array = ~(flat < least.astype(flat.dtype).repeat(stops - starts))
    is_tied = is_cut & (least > 0) & (np.add.reduceat(chosen, starts, dtype=int) > ranks)
    for start, stop, rank in np.column_stack([starts, stops, ranks])[is_tied].tolist():
        tensor_sizes, alone = sizes[:, start:stop], block._replace(columns=slice(0, stop - start))
        chosen[start:stop] = cut_at(
            partial(iter, [(alone, tensor_sizes)]), rank, tensor_sizes.size, tensor_sizes.dtype
        ).keeps(tensor_sizes, alone)
    return chosen.reshape(sizes.shape)


def _kth_largest(sizes: Sizes, rank: int, count: int, dtype: np.dtype[Any]) -> tuple[Any, int, int]:
    """That magnitude; how many equal ones are within the rank; and how many there are.

    Magnitudes sort as their bits do, so each pass fixes a digit.
    """
    integer = np.dtype(f"i{dtype.itemsize}")
    prefix, shift = 0, 8 * dtype.itemsize

    def candidates() -> Iterator[Array]:
        for _, magnitudes in sizes():
            bits = magnitudes.reshape(-1).view(integer)
            yield bits if shift == 8 * dtype.itemsize else bits[bits >> shift == prefix]

    while count * dtype.itemsize > _MAX_COLLECTED and shift:
        counts = np.zeros(1 << _DIGIT, np.int64)
        for bits in candidates():
            found = np.bincount(bits >> shift - _DIGIT & (1 << _DIGIT) - 1)
            counts[: len(found)] += found
        from_top = np.cumsum(counts[::-1])
        place = int(np.searchsorted(from_top, rank))
        digit = len(counts) - 1 - place
        count = int(counts[digit])
        prefix, shift, rank = prefix << _DIGIT | digit, shift - _DIGIT, rank - (int(from_top[place]) - count)
    if shift:
        collected, filled = np.empty(count, integer), 0
        for bits in candidates():
            collected[filled : (filled := filled + len(bits))] = bits
        collected.partition(count - rank)
        prefix = int(collected[count - rank])
        rank, count = (
            rank - int(np.count_nonzero(collected > prefix)),
            int(np.count_nonzero(collected == prefix)),
        )
    return np.array(prefix, integer).view(dtype)[()], rank, count
