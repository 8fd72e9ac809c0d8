"""Finds a template's tensors that share memory, and so could not all hold what was saved for them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from bundle._core import dtypes
from bundle._core.dtypes import Array
from bundle._core.region import Shape
from bundle._core.tensors import TensorInfo, Tensors
from bundle._frameworks.base import Footprint
from bundle._state.restore.matching import Targets
from bundle._state.tree import Path, where


class _Extent(NamedTuple):
    low: int
    high: int
    number: int
    start: int
    strides: Shape | None


def clashes(tensors: Tensors, targets: Targets, infos: Sequence[TensorInfo]) -> list[tuple[Path, str]]:
    leaves, templates, adapters, paths = targets
    footprints = [adapter.footprint(template) for template, adapter in zip(templates, adapters, strict=True)]
    crowds = Counter(map(itemgetter(0), filter(None, footprints)))
    spaces: dict[Hashable, list[tuple[int, Footprint]]] = defaultdict(list)
    for number in [at for at, found in enumerate(footprints) if found and (found[2] or crowds[found[0]] > 1)]:
        if (
            infos[number].nbytes
            and adapters[number].changes_in_place(templates[number])
            and (found := footprints[number])
        ):
            spaces[found[0]].append((number, found))
    problems = []
    for members in spaces.values():
        extents = [_extent(number, infos[number], *found[1:]) for number, found in members]
        for group in _overlapping(extents, infos):
            keys = [leaves[extent.number].key for extent in group]
            if not _can_hold(tensors, keys, group, infos):
                others = "".join(f"and {where(paths[extent.number])} " for extent in group[1:8])
                problem = f"{others}share memory, but different values were saved for it"
                problems.append((paths[group[0].number], problem))
    return problems


def _extent(number: int, info: TensorInfo, start: int, strides: Shape | None) -> _Extent:
    if strides is None:
        return _Extent(start, start + info.nbytes, number, start, None)
    reaches = [(size - 1) * step for size, step in zip(info.shape, strides, strict=True)]
    low, high = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
    return _Extent(start + low, start + high + info.dtype.itemsize, number, start, strides)


def _overlapping(extents: list[_Extent], infos: Sequence[TensorInfo]) -> Iterator[list[_Extent]]:
    groups: list[list[_Extent]] = []
    reach = 0
    for extent in sorted(extents):
        if not groups or extent.low >= reach:
            groups.append([])
            reach = extent.high
        groups[-1].append(extent)
        reach = max(reach, extent.high)
    # A tensor alone overlaps itself if it spans fewer bytes than it has.
    return (g for g in groups if len(g) > 1 or g[0].high - g[0].low < infos[g[0].number].nbytes)


def _can_hold(tensors: Tensors, keys: list[str], group: list[_Extent], infos: Sequence[TensorInfo]) -> bool:
    """Tries it on scratch memory, unless they are one tensor both here and where they were saved."""
    identities = set(tensors.identities(keys))
    is_one_view = len(group) > 1 and len({(e.start, e.strides, infos[e.number].shape) for e in group}) == 1
    if is_one_view and len(identities) == 1 and None not in identities:
        return True
    if not all(dtypes.BY_NAME[infos[extent.number].dtype_name].itemsize for extent in group):
        first, *others = (array.tolist() for array in tensors.read_whole(keys))
        return all(other == first for other in others)
    low = group[0].low
    scratch = np.empty(max(extent.high for extent in group) - low, np.uint8)
    views: list[Array] = [
        np.ndarray(info.shape, f"V{info.dtype.itemsize}", scratch.data, extent.start - low, extent.strides)
        for extent, info in ((extent, infos[extent.number]) for extent in group)
    ]
    for key, view in zip(keys, views, strict=True):
        view[...] = tensors.read_whole([key])[0].view(view.dtype)
    return all(
        view.tobytes() == tensors.read_whole([key])[0].tobytes()
        for key, view in zip(keys, views, strict=True)
    )
