"""The methods that choose among each model's differences from the base, element by element."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from bundle._core.dtypes import Array
from bundle.ops._merging.engine import Block, Job, Kernel, Term, difference
from bundle.ops._merging.selection import cut_at, kept, largest_of_each, short_draws

Mask = Callable[[Block, Array], Array]  # Which elements of a model's differences stay.
Pruning = Callable[[Job, Term], Mask]
_SAMPLE = 1_000_000


def _largest(job: Job, term: Term, counts: Array) -> Callable[[Array, Block], Array]:
    """What keeps that many of each tensor's largest changes."""

    def sizes() -> Iterator[tuple[Block, Array]]:
        return ((block, abs(block.changes()[0])) for block in job.scan([job.operands[0], term.operand]))

    if job.starts is not None:
        return partial(largest_of_each, job.starts, counts)
    return cut_at(sizes, int(counts[0]), job.size, job.dtype).keeps


def top(job: Job, term: Term) -> Mask:
    density = term.settings["density"]
    keeps = _largest(job, term, np.maximum(density > 0, (density * job.sizes).astype(int)))
    return lambda block, change: keeps(abs(change), block)


def band(job: Job, term: Term) -> Mask:
    counts, outliers = ((term.settings[name] * job.sizes).astype(int) for name in ("density", "gamma"))
    reach = np.minimum(job.sizes, counts + outliers)
    outer, inner = _largest(job, term, reach), _largest(job, term, reach - counts)
    return lambda block, change: outer(sizes := abs(change), block) & ~inner(sizes, block)


def at_random(job: Job, term: Term) -> Mask:
    state, density = job.state(term), term.settings["density"]
    return lambda block, _: short_draws(block, state) < min(round(density * 2**16), 0xFFFF)


def by_rank(job: Job, term: Term) -> Mask:
    state, density, spread = job.state(term), term.settings["density"], term.settings["epsilon"]

    def mask(block: Block, change: Array) -> Array:
        # Ranks are found by sorting each size's bits with its column in place of the last of them.
        width = change.shape[1]
        integer, column_bits = "u4" if width <= 1 << 13 else "u8", (width - 1).bit_length()
        keys = abs(change).astype(f"f{integer[1]}", copy=False).view(integer) >> column_bits << column_bits
        keys |= np.arange(width, dtype=integer)
        keys.sort(axis=1)
        chances = 2**16 * (density - spread + 2 * spread * np.linspace(0, 1, width))
        stays, chosen = short_draws(block, state) < chances.astype(np.uint16), np.empty(change.size, bool)
        starts = np.arange(0, change.size, width)[:, np.newaxis]
        chosen[(keys & (1 << column_bits) - 1).astype(np.intp) + starts] = stays
        return chosen.reshape(change.shape)

    return mask


def _total(arrays: Sequence[Array]) -> Any:
    return sum(arrays[1:], arrays[0]) if arrays else 0.0


def _elected(
    votes: Sequence[Array], ballots: Sequence[Array], weights: Sequence[float]
) -> tuple[Array, Array]:
    """The sum of the votes whose ballots have the sign of the ballots' sum, and the sum of their weights."""
    total = _total(ballots)
    is_plus, agreeing, shares = total >= 0, np.zeros_like(total), np.zeros_like(total)
    for vote, ballot, weight in zip(votes, ballots, weights, strict=True):
        agrees = (ballot != 0) & ((ballot > 0) == is_plus)
        agreeing += kept(vote, agrees)
        shares += agrees * total.dtype.type(weight)
    return np.where(np.isnan(total), np.nan, agreeing) if np.isnan(total.max()) else agreeing, shares


def task_vectors(pruning: Pruning | None, elects: bool, job: Job) -> Kernel:
    weights, settings = job.each("weight"), job.settings
    masks = [pruning(job, term) if pruning and term.settings["density"] < 1 else None for term in job.terms]
    norms = np.zeros((len(masks), 2))
    if settings["rescale"] is True and any(masks):
        for block in job.scan():
            for totals, mask, change in zip(norms, masks, block.changes(), strict=True):
                if mask:
                    totals += (sizes := abs(change)).sum(), kept(sizes, mask(block, change)).sum()
    factors = [w * float(a / b) if min(a, b) >= 1e-7 else w for w, (a, b) in zip(weights, norms, strict=True)]

    def kernel(block: Block) -> Array:
        votes = []
        for mask, factor, vote in zip(masks, factors, block.changes(), strict=True):
            if mask:
                vote = kept(vote, mask(block, vote))
            votes.append(np.multiply(vote, factor, out=vote) if factor != 1 else vote)
        total, divisor = (
            _elected(votes, votes, weights) if elects and votes else (_total(votes), sum(weights))
        )
        if settings["normalize"]:
            total /= divisor + (abs(divisor) < 1e-8)
        if settings["lambda"] != 1:
            total *= settings["lambda"]
        result: Array = np.add(total, block.values[0], out=total if votes else None)
        return result

    return kernel


def sce(job: Job) -> Kernel:
    def variance(changes: list[Array]) -> Array:
        mean = _total(changes) / len(changes)
        spread: Array = _total([np.square(change - mean) for change in changes]) / len(changes)
        return spread

    def sizes() -> Iterator[tuple[Block, Array]]:
        return ((block, variance(block.changes())) for block in job.scan())

    cut = None
    if (share := job.settings["select_topk"]) < 1:
        count = int(share * sum(np.count_nonzero(magnitudes) for _, magnitudes in sizes()))
        cut = cut_at(sizes, count, job.size, job.dtype)

    def remaining(block: Block) -> list[Array]:
        changes = block.changes()
        keeps = None if cut is None else cut.keeps(variance(changes), block)
        return changes if keeps is None else [kept(change, keeps) for change in changes]

    energies = sum(
        np.array([np.vecdot(rest, rest).sum(dtype=float) for rest in remaining(block)])
        for block in job.scan()
    )
    is_even = not np.sum(energies) / job.size >= 1e-6
    weights = (
        [1 / len(job.terms)] * len(job.terms) if is_even else np.divide(energies, np.sum(energies)).tolist()
    )

    def kernel(block: Block) -> Array:
        changes = remaining(block)
        total, shares = _elected(
            [change * weight for change, weight in zip(changes, weights, strict=True)], changes, weights
        )
        result: Array = block.values[0] + total / np.maximum(shares, 1e-6)
        return result

    return kernel


def ram(job: Job) -> Kernel:
    def kernel(block: Block) -> Array:
        changes = block.changes()
        actives = [~(abs(change) <= job.settings["epsilon"]) for change in changes]
        total, count = (
            _total(list(map(kept, changes, actives))),
            _total([active.view(np.uint8) for active in actives]),
        )
        total /= np.maximum(count, 1)
        total += block.values[0]
        return np.asarray(total)

    return kernel


def nearswap(job: Job) -> Kernel:
    limit = job.settings["t"]

    def kernel(block: Block) -> Array:
        (change,) = block.changes()
        # A difference moves the base by at most t.
        result: Array = (
            np.clip(change, -limit, limit, out=change)
            if limit >= 1e-6
            else change * np.clip(limit / np.maximum(abs(change), 1e-6), 0, 1)
        )
        result += block.values[0]
        return result

    return kernel


def arcee_fusion(job: Job) -> Kernel:
    def softmax(values: Array) -> Array:
        powers: Array = np.exp(values - values.max(axis=1, keepdims=True))
        powers /= powers.sum(axis=1, keepdims=True)
        powers += 1e-8
        return powers

    def scores(block: Block) -> Array:
        base, model = map(softmax, block.values)
        divergence = (model * np.log(model / base)).sum(axis=1, keepdims=True)
        found: Array = abs(difference(*block.values[::-1])) * divergence
        return found

    # A stride that shares no factor with the width visits every row and column alike.
    stride = next(
        n
        for n in range(-(-job.size // _SAMPLE), job.size + 2)
        if math.gcd(n, job.shape[-1] if job.shape else 1) == 1
    )
    parts = [
        scores(b).reshape(-1)[-(int(b.rows[0, 0]) * b.width + b.columns.start) % stride :: stride].copy()
        for b in job.scan()
    ]
    sample = np.sort(np.concatenate(parts))
    low, middle, high = (sample[int(share * (len(sample) - 1))] for share in (0.25, 0.5, 0.75))
    threshold = middle + 1.5 * (high - low)
    return lambda block: np.where(scores(block) >= threshold, *block.values[::-1])
