"""Runs a merge method over one tensor of several models, a block at a time.

A method may first make passes over the whole tensor. It then returns a kernel, which gives the result for any
block. So the result does not depend on how the tensor is stored, read or shared out among workers.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bundle._core import dtypes, region
from bundle._core.derived import Chunk, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.errors import UnsupportedError
from bundle._core.floats import convert_into, converted
from bundle._core.parallel import stop_if_cancelled
from bundle._core.region import Box, Shape
from bundle._core.tensors import TensorInfo

Settings = Mapping[str, Any]
_NONE: Settings = {}
_BLOCK_BYTES = 1 << 20  # With smaller ones, threads lose more to the GIL than they gain from the cache.
SMALL_JOB = 1 << 17  # Elements. A job of no more is one block, and no job of several tensors has more.
LINE = 1 << 18  # Elements. A row that is longer is cut into lines of this length.


class Block(NamedTuple):
    """A part of a tensor, seen as a matrix whose rows run along its last axis. Its arrays must not change."""

    values: list[Array]  # The base's, if there is one, and then each model's.
    rows: Array  # The number of each, as a column.
    columns: slice
    width: int  # Of the whole tensor.

    def positions(self) -> Array:
        """Each element's place in the row-major order of the whole tensor."""
        places: Array = self.rows * np.uint64(self.width) + np.arange(
            self.columns.start, self.columns.stop, dtype=np.uint64
        )
        return places

    def changes(self) -> list[Array]:
        """Each model's difference from the base."""
        return [difference(model, self.values[0]) for model in self.values[1:]]


Kernel = Callable[[Block], Array]


def difference(model: Array, base: Array) -> Array:
    """It is 0 where the two are equal, as for an infinity in a mask."""
    change: Array = model - base
    if np.isnan(change.max(initial=0)):
        change[model == base] = 0
    return change


class Term(NamedTuple):
    operand: Operand
    settings: Settings
    number: int  # Among the models as they were given, which random choices go by.


@dataclass
class Job:
    key: str
    shape: Shape
    base: Operand | None
    terms: Sequence[Term]
    settings: Settings
    dtype: Any  # What it is computed in.
    seed: int
    # A job of several small tensors has them end to end, in one block. These give where each starts.
    starts: Array | None = None
    held: Mapping[Operand, Array] | None = None

    @property
    def operands(self) -> list[Operand]:
        return [*filter(None, [self.base]), *(term.operand for term in self.terms)]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sizes(self) -> Array:
        """The number of elements in each of the job's tensors."""
        return np.diff([0] if self.starts is None else self.starts, append=self.size)

    def each(self, name: str) -> list[Any]:
        return [term.settings[name] for term in self.terms]

    def state(self, term: Term) -> np.uint64:
        """What a model's random draws for this tensor start from."""
        name = f"{self.seed}/{term.number}/{self.key}".encode(errors="surrogatepass")
        return np.uint64(int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little"))

    def scan(self, operands: Sequence[Operand] | None = None) -> Iterator[Block]:
        """One pass over the whole tensor."""
        streams = [
            iter([self.held[operand]]) if self.held else operand[0].stream(operand[1], LINE)
            for operand in operands or self.operands
        ]
        for box, *arrays in zip(region.chunks(region.whole(self.shape), LINE), *streams, strict=True):
            stop_if_cancelled()
            yield from (block for _, block in self.blocks(box, arrays))

    def blocks(self, box: Box, arrays: Sequence[Array]) -> Iterator[tuple[Any, Block]]:
        """A box's blocks, each with its index in the box as a matrix. No block crosses a line's edge."""
        (first, stop), width = box[-1] if box else (0, 1), self.shape[-1] if box else 1
        rows: Array = np.zeros((), np.uint64)
        for (low, high), size in zip(box[:-1], self.shape, strict=False):
            rows = rows[..., np.newaxis] * np.uint64(size) + np.arange(low, high, dtype=np.uint64)
        rows, matrices = rows.reshape(-1, 1), [array.reshape(-1, stop - first) for array in arrays]
        height = max(1, _BLOCK_BYTES // np.dtype(self.dtype).itemsize // (stop - first))
        for row in range(0, len(rows), height):
            for line in range(first - first % LINE, stop, LINE):
                columns = slice(max(line, first), min(line + LINE, stop))
                index = slice(row, row + height), slice(columns.start - first, columns.stop - first)
                values = [converted(matrix[index], self.dtype) for matrix in matrices]
                yield index, Block(values, rows[index[0]], columns, width)


class Method(NamedTuple):
    prepare: Callable[[Job], Kernel]
    base: str  # "needed" or "optional" as the origin of differences; or "member", to be one of the models.
    each: Settings = _NONE  # The default of each parameter that a model has its own of. None if it has none.
    shared: Settings = _NONE
    models: tuple[int, float] = (1, math.inf)  # The least and the most of them, besides an origin.
    is_random: bool = False
    needs_lines: bool = False  # Whether its kernel looks along a block's rows.
    joins: Callable[[Settings], bool] | None = None  # Says whether it takes a job of several tensors.

    def recipe(self, job: Job, info: TensorInfo) -> Recipe:
        if dtypes.BY_NAME[info.dtype_name].family == "complex":
            raise UnsupportedError(f"tensor {job.key!r} is complex, and only real ones can be combined")
        return Recipe(info, job.operands, _Run(self, job, info), job.operands, stays_finite=True)


class _Run:
    def __init__(self, method: Method, job: Job, info: TensorInfo) -> None:
        self._method, self._job, self._info = method, job, info
        self._kernel: Kernel | None = None  # Kept for later regions of the tensor.
        is_random = method.is_random and any(density != 1 for density in job.each("density"))
        settings = [
            tuple(settings.items()) for settings in (job.settings, *(term.settings for term in job.terms))
        ]
        # Tied tensors stay tied only if they are merged alike.
        self.identity = id(method), info.dtype_name, *settings, is_random and job.key

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernel": None}

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        for box, arrays, _ in chunks:
            given, lines = list(arrays), self._lines_around(box)
            if not region.volume(box):
                yield np.empty(region.shape_of(box), self._info.dtype)
                continue
            if lines != box:
                given = [tensors.read([(key, lines, None)])[0] for tensors, key in self._job.operands]
            result = np.empty(region.shape_of(lines), self._info.dtype)
            matrix = result.reshape(-1, result.shape[-1] if box else 1)
            with np.errstate(all="ignore"):
                self._kernel = self._kernel or self._method.prepare(self._job)
                for index, block in self._job.blocks(lines, given):
                    values = self._kernel(block)
                    if (values.shape, values.dtype) == (matrix.shape, matrix.dtype) and values.flags.owndata:
                        result = values.reshape(result.shape)  # Saves a copy, which is 6% of a slerp.
                    else:
                        convert_into(values, matrix[index])
            yield result if lines == box else result[region.index(box, lines)].copy()

    def _lines_around(self, box: Box) -> Box:
        if not (self._method.needs_lines and box):
            return box
        first, stop = box[-1]
        return (*box[:-1], (first - first % LINE, min(-(-stop // LINE) * LINE, self._job.shape[-1])))
