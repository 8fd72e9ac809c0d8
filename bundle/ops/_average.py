import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bundle._core import dtypes, region
from bundle._core.dtypes import Array, DType
from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.region import Box
from bundle._core.reporting import bullets, some
from bundle._core.source import Source, TensorInfo, delivered
from bundle._state import tree as trees
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._state.view import Rekeyed
from bundle._storage import Options
from bundle.ops._inputs import Input, as_source
from bundle.ops._rounding import rounded

_WIDE = {"float64": np.longdouble, "complex64": np.complex128, "complex128": np.clongdouble}
_STEP = 1 << 15  # Elements added at a time, which keeps the wide temporaries in the processor's cache.


def average(
    sources: Iterable[Input],
    *,
    weights: Sequence[float] | None = None,
    ema: float | None = None,
    storage_options: Options = None,
) -> Source:
    """The mean of each floating-point tensor; everything else comes from the last input.

    `weights` are relative. `ema` is a decay: starting from the first input, each later one `x`
    makes the mean `ema * mean + (1 - ema) * x`.
    """
    if isinstance(sources, str | os.PathLike | Mapping):
        raise TypeError("sources must be a list of checkpoints, not one checkpoint")
    opened = [as_source(source, storage_options) for source in sources]
    shares = _shares(len(opened), weights, ema)
    _expect_alike(opened)
    return _Average(opened, shares)


def _shares(count: int, weights: Sequence[float] | None, ema: float | None) -> list[float]:
    if not count:
        raise ValueError("there is nothing to average")
    if ema is not None:
        if weights is not None:
            raise ValueError("give weights or ema, not both")
        if not 0 <= ema <= 1:
            raise ValueError(f"ema must be from 0 to 1, not {ema}")
        return [ema ** (count - 1 - at) * (1 - ema if at else 1) for at in range(count)]
    shares = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(shares) != count:
        raise ValueError(f"there are {len(shares)} weights for {count} inputs")
    if not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"weights must be finite, not negative, and not all zero: {shares}")
    # Scaled by a power of two, which is exact, so that a large weight cannot overflow the sums.
    scale = 1 - math.frexp(max(shares))[1]
    return [math.ldexp(share, scale) for share in shares]


def _expect_alike(sources: list[Source]) -> None:
    last, problems = sources[-1], []
    infos = {key: last.info(key) for key in last._tensor_keys() if key != OBJECT_GRAPH_KEY}
    if packed := [key for key, info in infos.items() if dtypes.BY_NAME[info.dtype_name].family == "packed"]:
        raise UnsupportedError(f"{last._name}: tensors of a packed dtype cannot be averaged: {some(packed)}")
    for source in sources[:-1]:
        keys = set(source._tensor_keys()) - {OBJECT_GRAPH_KEY}
        for one, other, only in ((source, last, keys - infos.keys()), (last, source, infos.keys() - keys)):
            if only:
                problems.append(f"in {one._name} but not in {other._name}: {some(sorted(only))}")
        for key in sorted(keys & infos.keys()):
            ours, theirs = (f"{info.dtype_name} {info.shape}" for info in (source.info(key), infos[key]))
            if ours != theirs:
                problems.append(f"{key!r} is {ours} in {source._name}, but {theirs} in {last._name}")
    if problems:
        raise BundleError(bullets("the inputs cannot be averaged:", problems))


def _accumulator(dtype: DType, count: int) -> Array:
    return np.empty(count, _WIDE.get(dtype.name, np.float64))


class _Average(Rekeyed):
    def __init__(self, sources: list[Source], shares: list[float]) -> None:
        last = sources[-1]
        super().__init__(last, {key: key for key in last._tensor_keys()}, last._context)
        self._sources, self._plain = sources, trees.python_numbers(last)
        # An input of weight zero is left out, or an infinity in it would make a NaN.
        self._terms = [(source, share) for source, share in zip(sources, shares, strict=True) if share]
        self._has_location = all(source._has_location for source in sources)

    def _averaged(self, key: str) -> DType | None:
        dtype = dtypes.BY_NAME[self.info(key).dtype_name]
        return dtype if dtype.family in ("float", "complex") and key not in self._plain else None

    def _mean(self, dtype: DType, arrays: Iterable[Array], sums: Array) -> Array:
        """Takes one input's array at a time, so memory does not grow with the number of inputs."""
        with np.errstate(all="ignore"):
            for number, (array, (_, share)) in enumerate(zip(arrays, self._terms, strict=True)):
                values = array.reshape(-1)
                sums = sums[: len(values)]
                for start in range(0, len(values), _STEP):
                    term, total = values[start : start + _STEP], sums[start : start + _STEP]
                    if share != 1:
                        term = term.astype(sums.dtype) * share
                    if number:
                        total += term.astype(sums.dtype, copy=False)
                    else:
                        total[...] = term
            sums /= np.sum([share for _, share in self._terms], dtype=sums.real.dtype)
        return rounded(sums, dtype).reshape(array.shape)

    def _find(self, key: str) -> TensorInfo | None:
        info = super()._find(key)
        return replace(info, slices=()) if info and info.slices else info

    def _read(self, key: str, box: Box, out: Array | None) -> Array:
        if (dtype := self._averaged(key)) is None:
            return super()._read(key, box, out)
        arrays = (source._read(key, box, None) for source, _ in self._terms)
        return delivered(self._mean(dtype, arrays, _accumulator(dtype, region.volume(box))), out)

    def _read_all(self, keys: Sequence[str]) -> dict[str, Array]:
        return {key: self[key] for key in keys}

    def _chunks(self, key: str, count: int) -> Iterator[Array]:
        if (dtype := self._averaged(key)) is None:
            return super()._chunks(key, count)
        streams = [source._chunks(key, count) for source, _ in self._terms]
        whole = region.whole(self.info(key).shape)
        sums = _accumulator(dtype, min(count, region.volume(whole)))
        return (self._mean(dtype, map(next, streams), sums) for _ in region.blocks(whole, count))

    def _check(self, keys: Sequence[str]) -> None:
        super()._check(keys)
        averaged = [key for key in keys if self._averaged(key)]
        for source, _ in self._terms:
            source._check(averaged)

    def _caveats(self) -> list[str]:
        return list(dict.fromkeys(caveat for source in self._sources for caveat in source._caveats()))

    def close(self) -> None:
        for source in self._sources:
            source.close()
