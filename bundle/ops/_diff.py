import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bundle._checkpoint.load import Input, as_tensors
from bundle._core import dtypes
from bundle._core.batching import batches, collector_paused, is_streamed
from bundle._core.dtypes import Array
from bundle._core.floats import converted
from bundle._core.notebook import html_table
from bundle._core.parallel import run_all, stop_if_cancelled, thread_count
from bundle._core.reporting import advance, in_natural_order, listed, notify
from bundle._core.tensors import TensorInfo, Tensors
from bundle._state import tree as trees
from bundle._state.names import plain_values
from bundle._storage import Options

_CHUNK_ELEMENTS = 1 << 18


def distance_of(squares: Sequence[float]) -> float:
    return math.sqrt(squares[2] / squares[0]) if squares[0] else math.inf if squares[2] else 0.0


def cosine_of(squares: Sequence[float]) -> float:
    """1 for equal tensors, and 0 if only one is zero."""
    first, second, gap = squares
    norms = math.sqrt(first) * math.sqrt(second)
    return max(-1.0, min(1.0, (first + second - gap) / 2 / norms)) if norms and gap else float(not gap)


@dataclass(frozen=True)
class TensorDiff:
    """The figures are None if the two cannot be compared, and NaN if only one side has a NaN somewhere."""

    a: TensorInfo
    b: TensorInfo
    differing: int | None = None  # Elements beyond the tolerance.
    max_abs: float | None = None
    max_rel: float | None = None
    # The sums of the squares of a, of b, and of their differences, over the elements where both are finite.
    squares: tuple[float, ...] | None = field(default=None, repr=False)

    @property
    def distance(self) -> float | None:
        """The norm of the difference over the norm of `a`."""
        return distance_of(self.squares) if self.squares else None

    @property
    def cosine(self) -> float | None:
        return cosine_of(self.squares) if self.squares else None

    @property
    def equal(self) -> bool:
        return self.differing == 0 and self.a.dtype_name == self.b.dtype_name


@dataclass(frozen=True)
class Diff:
    only_in_a: list[str]
    only_in_b: list[str]
    tensors: dict[str, TensorDiff]  # Every key that both sides have.
    values: dict[str, tuple[Any, Any]]  # The plain values that differ.
    unread: list[str] = field(default_factory=list)  # What either side holds that cannot be read.

    @property
    def equal(self) -> bool:
        alike = not (self.only_in_a or self.only_in_b or self.values or self.unread)
        return alike and all(tensor.equal for tensor in self.tensors.values())

    def _repr_html_(self) -> str:
        rows: list[tuple[object, ...]] = [
            (key, tensor.differing, tensor.max_abs, tensor.distance)
            for key, tensor in self.tensors.items()
            if not tensor.equal
        ]
        others = {"only in a": self.only_in_a, "only in b": self.only_in_b, "unread": self.unread}
        rows += [(key, what, "", "") for what, keys in others.items() for key in keys]
        rows += [(key, f"{a!r:.60} and {b!r:.60}", "", "") for key, (a, b) in self.values.items()]
        return html_table(
            "equal" if self.equal else "different",
            ("key", "differing", "max abs", "distance"),
            rows,
            len(rows),
        )


def diff(
    a: Input, b: Input, *, atol: float = 0.0, rtol: float = 0.0, storage_options: Options = None
) -> Diff:
    """Compare two checkpoints. Values agree if `|a - b| <= atol + rtol * max(|a|, |b|)`, or both are NaN."""
    if not (atol >= 0 and rtol >= 0):
        raise ValueError(f"atol and rtol must not be negative: {atol}, {rtol}")
    first, second = as_tensors(a, storage_options), as_tensors(b, storage_options)
    for tensors in (first, second):
        if tensors.omitted:
            notify(f"{tensors.name}: not compared, as they cannot be read: {listed(list(tensors.omitted))}")
    ours, theirs = set(first.keys()), set(second.keys())
    common = in_natural_order(ours & theirs)
    results = _compare(first, second, common, _Tolerance(atol, rtol))
    left, right = plain_values(first), plain_values(second)
    return Diff(
        sorted((ours - theirs) | (left.keys() - right.keys())),
        sorted((theirs - ours) | (right.keys() - left.keys())),
        results,
        {
            path: (v, right[path])
            for path, v in left.items()
            if path in right and not trees.is_same(v, right[path])
        },
        sorted({*first.omitted, *second.omitted}),
    )


def unequal(first: Tensors, second: Tensors, keys: Sequence[str], ignores_dtype: bool = False) -> list[str]:
    compared = _compare(first, second, keys, _Tolerance(0, 0)).items()
    return [key for key, found in compared if (found.differing != 0 if ignores_dtype else not found.equal)]


@dataclass(frozen=True)
class _Tolerance:
    absolute: float
    relative: float


_Pair = tuple[str, TensorInfo, TensorInfo]


def _compare(
    first: Tensors, second: Tensors, keys: Sequence[str], tolerance: _Tolerance
) -> dict[str, TensorDiff]:
    with collector_paused(len(keys)):
        pairs = list(zip(keys, first.infos(keys), second.infos(keys), strict=True))
        results = {key: TensorDiff(a, b) for key, a, b in pairs if a is not b and not _are_comparable(a, b)}
        pairs = [pair for pair in pairs if pair[0] not in results]
        runs = [pairs[run] for run in batches([a for _, a, _ in pairs], first.traits)]
        large = [run[0] for run in runs if is_streamed(run[0][1])]
        for tensors in (first, second):  # So that what would stop the long part of the work stops it now.
            tensors.check([*results, *(key for key, _, _ in large)])
        for run in [run for run in runs if not is_streamed(run[0][1])]:
            results.update(_compare_batch(first, second, run, tolerance))
    jobs = [partial(_compare_streams, first, second, pair, tolerance) for pair in large]
    threads = thread_count() if first.traits.suits_any_thread and second.traits.suits_any_thread else 1
    results.update(zip([key for key, _, _ in large], run_all(jobs, threads), strict=True))
    return {key: results[key] for key in keys}


def _is_opaque(info: TensorInfo) -> bool:
    return dtypes.BY_NAME[info.dtype_name].family in ("bytes", "packed")


def _are_comparable(a: TensorInfo, b: TensorInfo) -> bool:
    return a.shape == b.shape and (a.dtype_name == b.dtype_name or not (_is_opaque(a) or _is_opaque(b)))


def _compare_batch(
    first: Tensors, second: Tensors, pairs: list[_Pair], tolerance: _Tolerance
) -> Iterator[tuple[str, TensorDiff]]:
    """Tensors of like dtypes are measured end to end, as one."""
    groups: dict[tuple[str, str], list[_Pair]] = defaultdict(list)
    for pair in pairs:
        groups[pair[1].dtype_name, pair[2].dtype_name].append(pair)
    for group in groups.values():
        keys = [key for key, _, _ in group]
        x, y = first.end_to_end(keys), second.end_to_end(keys)
        members = [pair for pair in group if 0 not in pair[1].shape]
        if len(members) < len(group):
            for key, a, b in [pair for pair in group if 0 in pair[1].shape]:
                yield key, TensorDiff(a, b, 0) if _is_opaque(a) else TensorDiff(a, b, 0, 0.0, 0.0, (0, 0, 0))
        if not members:
            continue
        starts = np.cumsum([0, *[math.prod(a.shape) for _, a, _ in members[:-1]]])
        figures = _measure(x, y, starts, _is_opaque(members[0][1]), tolerance)
        for (key, a, b), measures in zip(
            members, zip(*(column.tolist() for column in figures), strict=True), strict=True
        ):
            yield key, TensorDiff(a, b, *measures[:3], squares=measures[3:] or None)  # type: ignore[misc]
    advance(sum(a.nbytes for _, a, _ in pairs))


def _compare_streams(first: Tensors, second: Tensors, pair: _Pair, tolerance: _Tolerance) -> TensorDiff:
    key, a, b = pair
    differing, largest, squares = 0, np.zeros(2), np.zeros(3)
    for x, y in zip(first.stream(key, _CHUNK_ELEMENTS), second.stream(key, _CHUNK_ELEMENTS), strict=True):
        stop_if_cancelled()
        count, *figures = _measure(x.reshape(-1), y.reshape(-1), np.zeros(1, int), _is_opaque(a), tolerance)
        differing += int(count[0])
        if figures:
            largest, squares = np.maximum(largest, np.ravel(figures[:2])), squares + np.ravel(figures[2:])
        advance(a.nbytes * x.size // math.prod(a.shape))
    if _is_opaque(a):
        return TensorDiff(a, b, differing)
    return TensorDiff(a, b, differing, float(largest[0]), float(largest[1]), (*squares.tolist(),))


def _squares(values: Array, starts: Array) -> Array:
    """The sum for each run, of the finite ones."""
    with np.errstate(all="ignore"):
        terms = np.square(converted(abs(values) if values.dtype.kind == "c" else values, np.float64))
        sums: Array = np.add.reduceat(terms, starts)
        return (
            sums
            if np.isfinite(sums).all()
            else np.add.reduceat(np.where(np.isfinite(terms), terms, 0), starts)
        )


def _measure(x: Array, y: Array, starts: Array, is_opaque: bool, tolerance: _Tolerance) -> list[Array]:
    """For each run, how many elements differ; and, for numbers, the largest gaps and the sums of squares."""
    if is_opaque:
        return [np.add.reduceat(x != y, starts, dtype=np.int64)]
    if x.dtype == y.dtype and x.tobytes() == y.tobytes():
        zeros, squares = np.zeros(len(starts)), _squares(x, starts)
        return [zeros.astype(np.int64), zeros, zeros, squares, squares, zeros]
    # float64 cannot tell large 64-bit integers apart.
    is_long = any(array.dtype.kind in "iu" and array.itemsize == 8 for array in (x, y))
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.longdouble if is_long else np.float64
    with np.errstate(all="ignore"):
        exact: Array | None = None
        if is_long and x.dtype.kind == y.dtype.kind:  # On Windows and Apple's chips, longdouble is float64.
            exact = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
        x, y = converted(x, wide), converted(y, wide)
        distance: Array = abs(x - y) if exact is None else exact.astype(wide)
        scale = np.maximum(abs(x), abs(y))
        differs = (
            distance > tolerance.absolute + tolerance.relative * scale
            if tolerance.relative
            else distance > tolerance.absolute
        )
        relative = np.divide(distance, scale, out=np.zeros_like(distance), where=distance != 0)
        if not (is_finite := np.isfinite(distance)).all():
            same = (x == y) | (np.isnan(x) & np.isnan(y))
            differs = ~same & (differs | ~is_finite)
            relative[np.isinf(distance)] = np.inf
            distance[same] = relative[same] = 0
        largest = (np.maximum.reduceat(values, starts).astype(np.float64) for values in (distance, relative))
        return [
            np.add.reduceat(differs, starts, dtype=np.int64),
            *largest,
            *(_squares(array, starts) for array in (x, y, distance)),
        ]
