"""Chooses the slices in which a bundle stores a tensor."""

import operator
from collections.abc import Mapping

from bundle._checkpoint.load import Input, as_tensors
from bundle._core.derived import Derived, Recut
from bundle._core.region import Shape, Spelling, spelt_rows
from bundle._core.source import Source
from bundle._core.tensors import Tensors
from bundle._storage import Options
from bundle.ops._select import included_keys


def partition(source: Input, counts: Mapping[str, int], *, storage_options: Options = None) -> Source:
    """Cut the tensors that match each pattern along axis 0, as TensorFlow's partitioners do. 1 joins."""
    return Source(partitioned(as_tensors(source, storage_options), counts))


def partitioned(tensors: Tensors, counts: Mapping[str, int]) -> Tensors:
    chosen: dict[str, int] = {}
    for pattern, count in counts.items():
        if operator.index(count) < 1:
            raise ValueError(f"the number of slices must be at least 1, not {count}")
        for key in included_keys(tensors, pattern):
            if chosen.setdefault(key, count) != count:
                raise ValueError(f"the patterns give {key!r} both {chosen[key]} and {count} slices")
    infos = zip(chosen, tensors.infos(list(chosen)), strict=True)
    return Derived.of(tensors, Recut({key: row_slices(info.shape, chosen[key]) for key, info in infos}))


def row_slices(shape: Shape, count: int) -> tuple[Spelling, ...]:
    """The first ones get any rows that are left over."""
    if not shape or 0 in shape or (count := min(count, shape[0])) == 1:
        return ()
    size, extra = divmod(shape[0], count)
    return spelt_rows(shape, [size + (at < extra) for at in range(count)])
