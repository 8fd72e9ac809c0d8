"""The methods whose result is a weighted sum of the inputs. Most find the weights from the inputs' angles."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from bundle._core.dtypes import Array
from bundle._core.floats import add_weighted
from bundle.ops._merging.engine import SMALL_JOB, Block, Job, Kernel

_NEARLY_PARALLEL = 0.9995
_SUMMED = (
    4096  # Elements in a dot product. BLAS would share a longer one among threads, in an order of theirs.
)


class _Vectors:
    """The vectors into which tensors are cut: the whole, each row, or each run along the first axis."""

    def __init__(self, job: Job, axis: int | None = None, are_changes: bool = False) -> None:
        self._job, self._are_changes = job, are_changes
        self._axis = axis if len(job.shape) > 1 else None

    def _of(self, block: Block) -> list[Array]:
        return block.changes() if self._are_changes else block.values

    def _index(self, block: Block) -> tuple[Any, Any]:
        """Of a block's vectors, in an array that has a value for each and broadcasts."""
        if self._axis is None:
            return slice(None), slice(None)
        rows = block.rows[:, 0].astype(np.intp)
        return (rows, slice(None)) if self._axis else (rows % math.prod(self._job.shape[1:-1]), block.columns)

    def products(self) -> Array:
        """For each vector, the dot product of every two inputs. The inputs are the first two axes."""
        job, shape = self._job, self._job.shape
        count = len(job.operands) - self._are_changes
        sizes = (
            (1, 1)
            if self._axis is None
            else (math.prod(shape[:-1]), 1)
            if self._axis
            else (math.prod(shape[1:-1]), shape[-1])
        )
        totals = np.zeros((count, count, *sizes))
        starts = np.zeros(1, int) if job.starts is None else job.starts
        if is_small := self._axis is None and job.size <= SMALL_JOB:
            totals = np.zeros((count, count, 1, len(starts)))
        for block in job.scan():
            vectors, index = self._of(block), self._index(block)
            for a, b in combinations_with_replacement(range(count), 2):
                if is_small:  # Summed alike, whether it is alone or among others.
                    terms = np.multiply(vectors[a], vectors[b], dtype=np.float64).reshape(-1)
                    totals[a, b] = np.add.reduceat(terms, starts)
                elif self._axis is None:
                    totals[a, b] += _dot(vectors[a].reshape(-1), vectors[b].reshape(-1))
                elif self._axis:
                    totals[a, b][index] += np.einsum("ij,ij->i", vectors[a], vectors[b])[:, np.newaxis]
                else:
                    np.add.at(totals[a, b], index, vectors[a] * vectors[b])
        lower = np.tril_indices(count, -1)
        totals[lower] = totals[lower[::-1]]
        return totals

    def summing(self, weights: Sequence[Any]) -> Kernel:
        """A weighted sum, with a weight for each input or each of its vectors. Changes get the base added."""
        if self._are_changes:
            weights = [1 - sum(weights), *weights]
        # An input of weight zero is left out, or an infinity in it would make a NaN.
        factors = {
            at: np.atleast_2d(weight).astype(self._job.dtype)
            for at, weight in enumerate(weights)
            if np.any(weight)
        }

        if self._job.starts is not None:
            factors = {
                at: factor.repeat(self._job.sizes, 1) if factor.size > 1 else factor
                for at, factor in factors.items()
            }

        def kernel(block: Block) -> Array:
            if not factors:
                return np.zeros_like(block.values[0])
            terms = (
                (block.values[at], factor[self._index(block)] if factor.size > 1 else factor[0, 0])
                for at, factor in factors.items()
            )
            return add_weighted(terms, np.empty_like(block.values[0]))

        return kernel


def _dot(first: Array, second: Array) -> float:
    even = len(first) - len(first) % _SUMMED
    runs = np.vecdot(first[:even].reshape(-1, _SUMMED), second[:even].reshape(-1, _SUMMED))
    return float(runs.sum(dtype=np.float64) + np.vecdot(first[even:], second[even:]))


def _cosine(products: Array, a: int = 0, b: int = 1, floor: float = 0) -> Array:
    """Zero if either vector is."""
    norms = np.maximum(np.sqrt(products[a, a]) * np.sqrt(products[b, b]), floor)
    return np.asarray(np.clip(np.where(norms > 0, products[a, b] / norms, 0), -1, 1))


def _arc(cosine: Array, t: float, is_straight: Any) -> list[Array]:
    angle = np.arccos(cosine)
    return [np.where(is_straight, share, np.sin(share * angle) / np.sin(angle)) for share in (1 - t, t)]


def linear(job: Job) -> Kernel:
    weights = job.each("weight")
    return _Vectors(job).summing(
        [weight / sum(weights) if job.settings["normalize"] else weight for weight in weights]
    )


def passthrough(job: Job) -> Kernel:
    return _Vectors(job).summing(job.each("scale"))


def slerp(job: Job) -> Kernel:
    vectors, t = _Vectors(job), job.settings["t"]
    if t in (0, 1):
        return vectors.summing([1 - t, t])
    cosine = _cosine(products := vectors.products())
    is_straight = ~(abs(cosine) <= _NEARLY_PARALLEL) | ~np.isfinite(products).all(axis=(0, 1))
    return vectors.summing(_arc(cosine, t, is_straight))


def nuslerp(job: Job) -> Kernel:
    axis = None if job.settings["nuslerp_flatten"] else 0 if job.settings["nuslerp_row_wise"] else -1
    vectors, (first, second) = _Vectors(job, axis, job.base is not None), job.each("weight")
    cosine, t = _cosine(vectors.products()), second / (first + second) if abs(first + second) >= 1e-6 else 0.5
    return vectors.summing(_arc(cosine, t, 1 - cosine**2 <= 1e-16))


def model_stock(job: Job) -> Kernel:
    vectors, count = _Vectors(job, -1 if job.settings["filter_wise"] else None, True), len(job.terms)
    products = vectors.products()
    cosine = np.mean([_cosine(products, a, b, 1e-6) for a in range(count) for b in range(a)], axis=0)
    divisor = 1 + (count - 1) * cosine
    return vectors.summing([np.where(abs(divisor) < 1e-6, 0, cosine / divisor)] * count)


def _units(vectors: _Vectors) -> tuple[Array, Array, Array]:
    """The inputs' norms, the factors that make unit vectors of them, and the products of those."""
    products = vectors.products()[..., 0, 0]
    norms = np.sqrt(products.diagonal())
    factors = np.where(norms > 0, 1 / norms, 0)
    return norms, factors, products * np.outer(factors, factors)


def multislerp(job: Job) -> Kernel:
    vectors, weights = _Vectors(job, None, job.base is not None), np.array(job.each("weight"), float)
    weights /= weights.sum() if job.settings["normalize_weights"] else 1
    norms, factors, cosines = _units(vectors)
    length = math.sqrt(max(weights @ cosines @ weights, 0))
    return vectors.summing(list(weights * factors / length * (weights @ norms) if length > 1e-8 else weights))


def karcher(job: Job) -> Kernel:
    """The mean stays in the span of the inputs, so it is found as its weights on their unit vectors."""
    norms, factors, cosines = _units(vectors := _Vectors(job))

    def length(weights: Array) -> float:
        return math.sqrt(max(weights @ cosines @ weights, 0))

    shares = (norms > 0) / max(int(np.count_nonzero(norms)), 1)
    mean = (
        shares / size
        if (size := length(shares)) > job.settings["tol"]
        else np.eye(len(norms))[norms.argmax()]
    )
    for _ in range(int(job.settings["max_iter"]) if norms.any() else 0):
        alike = np.clip(cosines @ mean, -1, 1)
        angles = np.arccos(alike)
        pulls = np.where(angles < job.settings["tol"], 0, shares * angles / np.sin(angles))
        tangent = pulls - (pulls @ alike) * mean
        if not (size := length(tangent)) >= job.settings["tol"]:
            break
        mean = mean * math.cos(size) + tangent * math.sin(size) / size
        mean /= length(mean)
    return vectors.summing(list(mean * factors * norms.mean()))
