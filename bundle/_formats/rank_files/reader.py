"""Joins the ranks' parts of each DTensor."""

import errno
import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from typing import Any

from bundle._core import dtypes, region
from bundle._core.derived import Operand, Recipe
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.region import Box, Shape
from bundle._core.tensors import TensorInfo, Tensors, Tree
from bundle._core.tiling import find_gap
from bundle._formats.composite import Composite, pooled
from bundle._formats.rank_files import sets_among
from bundle._formats.torch.reader import TorchTensors
from bundle._formats.torch.unpickle import fields_of
from bundle._state import tree as trees
from bundle._storage import Location


def open_rank_files(location: Location) -> Tensors:
    folder = location.folder
    ranks = sets_among(folder.names())[location.name]
    stated = re.search(r"world_size[-_]?(\d{1,6})", location.name)
    count = max(len(ranks), int(stated[1]) if stated else 1)
    if absent := [rank for rank in range(count) if rank not in ranks]:
        raise FileNotFoundError(errno.ENOENT, f"The file of rank {absent[0]} is missing", str(location))
    names = [ranks[rank] for rank in range(count)]
    files = [
        TorchTensors(folder / name, file, opens_parts=True)
        for name, file in zip(names, pooled(folder, names), strict=True)
    ]
    holders = defaultdict(list)
    for file in files:
        for key in file.keys():
            holders[key].append(file)
    try:
        # A plain tensor, such as a buffer, is on every rank. The first rank's counts, as it does for torch.
        tensors = {
            key: _joined(key, ranks) if key in ranks[0].parts else (ranks[0], key)
            for key, ranks in holders.items()
        }
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise CorruptError(f"{location}: a DTensor's layout is malformed ({error!r})") from None
    root = reduce(lambda a, b: trees.union(a, b, lambda _: None), map(trees.root_of, files))
    context = replace(files[0].context, tree=Tree(root), home=location)
    return Composite(open_rank_files, location, files, tensors, context)


def _joined(key: str, files: list[TorchTensors]) -> Operand | Recipe:
    specs = [fields_of(file.parts[key][1]) for file in files]
    coordinates = [fields_of(spec["mesh"])["_coordinate_on_dim"] for spec in specs]
    mesh = [1 + max(axis) for axis in zip(*filter(None, coordinates), strict=True)]
    shape, dtype_name = tuple(files[0].parts[key][0]), files[0].info(key).dtype_name
    cuts = _cuts(specs[0], mesh, shape, f"{files[0].name}: tensor {key!r}")
    parts: dict[Box, Operand] = {}
    for file, coordinate in zip(files, coordinates, strict=True):
        if coordinate is None:  # This rank is outside the tensor's mesh.
            continue
        spans, info = list(region.whole(shape)), file.info(key)
        for mesh_axis, axis in cuts:  # As torch.chunk cuts.
            first, stop = spans[axis]
            step, at = -(-(stop - first) // mesh[mesh_axis]), coordinate[mesh_axis]
            spans[axis] = min(stop, first + at * step), min(stop, first + (at + 1) * step)
        box = tuple(spans)
        if info.dtype_name != dtype_name or (
            info.shape != region.shape_of(box) and (info.nbytes or region.volume(box))
        ):
            raise CorruptError(
                f"{file.name}: its part of tensor {key!r} is not {dtype_name} {region.describe(box)}; "
                "a rank's file is missing, or is of another save"
            )
        if region.volume(box) or not math.prod(shape):
            parts.setdefault(box, (file, key))
    if gap := find_gap(list(parts), region.whole(shape)):
        raise CorruptError(f"{files[0].name}: no rank's file holds {region.describe(gap)} of tensor {key!r}")
    if list(parts) == [region.whole(shape)]:
        return parts[region.whole(shape)]
    info = TensorInfo(dtype_name, shape, math.prod(shape) * dtypes.BY_NAME[dtype_name].itemsize)
    return Recipe(info, list(parts.values()), places=list(parts))


def _cuts(spec: dict[str, Any], mesh: list[int], shape: Shape, subject: str) -> list[tuple[int, int]]:
    """Each axis of the mesh that cuts the tensor, with the axis that it cuts, in the order of cutting."""
    plain: list[tuple[int, int]] = []
    strided: list[tuple[int, int]] = []
    for mesh_axis, placement in reversed(list(enumerate(spec["placements"]))):
        kind, fields = placement.name.rpartition(".")[2], fields_of(placement)
        if kind == "Replicate" or mesh[mesh_axis] == 1:
            continue
        axis = range(len(shape))[fields["dim"]] if "dim" in fields else -1
        later = math.prod(mesh[mesh_axis] for mesh_axis, cut in (*plain, *strided) if cut == axis)
        if kind == "Shard":
            plain.insert(0, (mesh_axis, axis))
        elif kind == "_StridedShard" and fields.get("split_factor") == later:  # FSDP over tensor parallelism.
            strided.append((mesh_axis, axis))
        else:
            raise UnsupportedError(
                f"{subject} has the placement {kind}; redistribute it to Shard before saving"
            )
    orders = [list(entry.arguments[1]) for entry in spec.get("shard_order") or ()]
    if not strided and any(order != sorted(order) for order in orders):
        raise UnsupportedError(f"{subject} has a shard order of its own; redistribute it before saving")
    return [*plain, *strided]
