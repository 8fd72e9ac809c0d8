"""Merges of fine-tuned models. docs/merging.md defines the methods."""

import hashlib
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from bundle._checkpoint.load import Input, as_tensors
from bundle._core import dtypes, region
from bundle._core.derived import Chunk, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.errors import UnsupportedError
from bundle._core.region import Box, Shape
from bundle._core.source import Source
from bundle._core.tensors import TensorInfo, Tensors
from bundle._storage import Options
from bundle.ops._merging.blending import blended, in_shell_order, open_each
from bundle.ops._merging.reductions import Cut, cut_at, difference, draws, products
from bundle.ops._rounding import round_into

_TASK = ("base", "weights", "scale")
METHODS = {
    "task_arithmetic": _TASK,
    "ties": (*_TASK, "density"),
    "dare_linear": (*_TASK, "density", "seed"),
    "dare_ties": (*_TASK, "density", "seed"),
    "slerp": ("t",),
}
_STEP = 1 << 16  # Elements at a time, which keeps the float64 temporaries in the processor's cache.
_NEARLY_PARALLEL = 0.9995


def combine(
    models: Iterable[Input],
    *,
    method: str,
    base: Input | None = None,
    weights: Sequence[float] | None = None,
    density: float | None = None,
    t: float | None = None,
    scale: float | None = None,
    seed: int | None = None,
    storage_options: Options = None,
) -> Source:
    """Merge models by task_arithmetic, ties, dare_linear, dare_ties or slerp.

    The rest comes from the last.
    """
    inputs = open_each(models, storage_options)
    options: dict[str, Any] = {"weights": weights, "density": density, "t": t, "scale": scale, "seed": seed}
    return Source(
        combined(inputs, method, None if base is None else as_tensors(base, storage_options), **options)
    )


def combined(
    models: Sequence[Tensors], method: str, base: Tensors | None, widened: bool = False, **options: Any
) -> Tensors:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    given = {name: value for name, value in {"base": base, **options}.items() if value is not None}
    if unused := [name for name in given if name not in METHODS[method]]:
        raise ValueError(f"{method} does not use {', '.join(unused)}")
    if method == "slerp":
        if len(models) != 2:
            raise ValueError(f"slerp takes two models, not {len(models)}")
        return blended(models, partial(_Slerp, t=_finite("t", given.get("t", 0.5))), "combined", widened)
    if base is None or not models:
        raise ValueError(f"{method} needs a base, and at least one model")
    weights = [_finite("a weight", weight) for weight in given.get("weights", [1] * len(models))]
    if len(weights) != len(models):
        raise ValueError(f"there are {len(weights)} weights for {len(models)} models")
    if method.endswith("ties") and min(weights) < 0:
        raise ValueError(f"{method} takes no negative weight, since its division would cancel the sign")
    if not 0 < (density := float(given.get("density", 1))) <= 1:
        raise ValueError(f"density must be above 0 and at most 1, not {density}")
    scale, seed = _finite("scale", given.get("scale", 1)), operator.index(given.get("seed", 0))

    def recipes(inputs: Sequence[Tensors]) -> _TaskVectors:
        # A model of weight zero is left out, or an infinity in it would make a NaN.
        terms = [_Term(at, *term) for at, term in enumerate(zip(inputs[1:], weights, strict=True)) if term[1]]
        return _TaskVectors(method, inputs[0], terms, density, scale, seed)

    risks = in_shell_order(models) if len(set(weights)) > 1 else []
    return blended([base, *models], recipes, "combined", widened, has_base=True, risks=risks)


def _finite(name: str, value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def _real(key: str, info: TensorInfo) -> TensorInfo:
    if dtypes.BY_NAME[info.dtype_name].family == "complex":
        raise UnsupportedError(f"tensor {key!r} is complex, and only real ones can be combined")
    return info


def _steps(chunk: Chunk, info: TensorInfo) -> tuple[Array, Iterator[tuple[slice, list[Array], Array]]]:
    """A chunk's result; and, a step at a time, the span, the operands' values, and where the result goes."""
    result, arrays = (
        np.empty(region.shape_of(chunk.box), info.dtype),
        [array.reshape(-1) for array in chunk.arrays],
    )
    spans = (slice(start, start + _STEP) for start in range(0, result.size, _STEP))
    return result, ((span, [array[span] for array in arrays], result.reshape(-1)[span]) for span in spans)


@dataclass(frozen=True)
class _Term:
    number: int
    model: Tensors
    weight: float


@dataclass
class _TaskVectors:
    method: str
    base: Tensors
    terms: list[_Term]
    density: float
    scale: float
    seed: int
    _thresholds: dict[str, list[Cut]] = field(default_factory=dict)  # Kept for later regions of a tensor.

    def __call__(self, key: str, info: TensorInfo) -> Recipe:
        operands = [(self.base, key), *((term.model, key) for term in self.terms)]
        function = partial(self._apply, key, _real(key, info))
        if not self.method.startswith("dare") or self.density == 1:  # Tied tensors then stay tied.
            function.identity = id(self), info.dtype_name  # type: ignore[attr-defined]
        return Recipe(info, operands, function, operands if self._trims else (), stays_finite=True)

    @property
    def _trims(self) -> bool:
        return self.method == "ties" and self.density < 1

    def _apply(self, key: str, info: TensorInfo, chunks: Iterable[Chunk]) -> Iterator[Array]:
        if self._trims and key not in self._thresholds and (size := math.prod(info.shape)):
            rank = max(1, int(self.density * size))
            self._thresholds[key] = [cut_at((t.model, key), (self.base, key), rank, size) for t in self.terms]
        drops = self.method.startswith("dare") and self.density < 1
        for chunk in chunks:
            result, steps = _steps(chunk, info)
            positions = cache(partial(_positions, chunk.box, info.shape))
            for span, (base, *models), out in steps:
                with np.errstate(all="ignore"):
                    base, votes = base.astype(np.float64), []
                    for at, (term, model) in enumerate(zip(self.terms, models, strict=True)):
                        change = difference(model, base)
                        if self._trims:
                            cut, sizes = self._thresholds[key][at], abs(change)
                            change = _kept(change, ~(sizes < cut.size))
                            if cut.last_draw is not None:
                                equal = np.flatnonzero(sizes == cut.size)
                                change[equal[draws(positions()[span][equal]) > cut.last_draw]] = 0
                        elif drops:
                            change = _kept(change / self.density, self._draws(term, key, positions()[span]))
                        votes.append(change * term.weight if term.weight != 1 else change)
                    total = (
                        self._elected(votes) if self.method.endswith("ties") else sum(votes[1:], *votes[:1])
                    )
                    round_into(base + self.scale * total, out)
            yield result

    def _draws(self, term: _Term, key: str, positions: Array) -> Array:
        """Whether the top 53 bits of SplitMix64 at each position, as a fraction, are below the density."""
        name = f"{self.seed}/{term.number}/{key}".encode(errors="surrogatepass")
        state = np.uint64(int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little"))
        kept: Array = draws(positions, state) < np.uint64(math.ceil(self.density * 2**53) << 11)
        return kept

    def _elected(self, votes: list[Array]) -> Any:
        if not votes:
            return 0.0
        total = sum(votes[1:], votes[0])
        is_plus, agreeing, weights = total >= 0, np.zeros_like(total), np.zeros_like(total)
        for vote, term in zip(votes, self.terms, strict=True):
            agrees = (vote != 0) & ((vote > 0) == is_plus)
            agreeing += _kept(vote, agrees)
            weights += agrees * term.weight
        elected = agreeing / (weights + (weights == 0))
        return np.where(is_nan, np.nan, elected) if (is_nan := np.isnan(total)).any() else elected


def _kept(values: Array, keeps: Array) -> Array:
    """Zero elsewhere. By their bits, which takes no branch and makes no NaN of an infinity."""
    kept: Array = (values.view(np.int64) * keeps).view(np.float64)
    return kept


def _positions(box: Box, shape: Shape) -> Array:
    """Each element's place in the row-major order of the whole tensor."""
    positions = np.zeros((), np.uint64)
    for (start, stop), size in zip(box, shape, strict=True):
        positions = positions[..., np.newaxis] * np.uint64(size) + np.arange(start, stop, dtype=np.uint64)
    return positions.reshape(-1)


@dataclass
class _Slerp:
    models: Sequence[Tensors]
    t: float
    _shares: dict[str, tuple[float, float]] = field(
        default_factory=dict
    )  # Kept for later regions of a tensor.

    def __call__(self, key: str, info: TensorInfo) -> Recipe:
        operands = [(model, key) for model in self.models]
        function = partial(self._apply, key, _real(key, info), operands)
        function.identity = id(self), info.dtype_name  # type: ignore[attr-defined]
        return Recipe(info, operands, function, operands, stays_finite=True)

    def _apply(
        self, key: str, info: TensorInfo, operands: list[Operand], chunks: Iterable[Chunk]
    ) -> Iterator[Array]:
        if key not in self._shares:
            across, first, second = products(*operands)
            norms, t = math.sqrt(first) * math.sqrt(second), self.t
            if norms and abs(cosine := across / norms) <= _NEARLY_PARALLEL:
                angle = math.acos(cosine)
                self._shares[key] = (
                    math.sin((1 - t) * angle) / math.sin(angle),
                    math.sin(t * angle) / math.sin(angle),
                )
            else:
                self._shares[key] = 1 - t, t
        for chunk in chunks:
            result, steps = _steps(chunk, info)
            for _, arrays, out in steps:
                with np.errstate(all="ignore"):
                    terms = [
                        (a.astype(np.float64), s) for a, s in zip(arrays, self._shares[key], strict=True) if s
                    ]
                    total, *others = (np.multiply(term, share, out=term) for term, share in terms)
                    for other in others:
                        total += other
                    round_into(total, out)
            yield result
