"""Writes a source as a torch.save file."""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bundle._core.tensors import Tensors, Tree
from bundle._formats.base import SaveOptions, SavePlan, Writer
from bundle._formats.torch import emit as pickles
from bundle._formats.torch import unpickle
from bundle._formats.torch.carrying import Carrier, Uncarriable
from bundle._formats.torch.dtypes import STORAGES
from bundle._formats.torch.emit import MAX_INT_BITS, Pickled
from bundle._formats.torch.reader import STATE_RECORD
from bundle._formats.torch.values import Unpacker
from bundle._formats.zip_writer import ALIGNMENT, ZipWriter
from bundle._frameworks.base import Named
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.kinds import Unread
from bundle._state.remap import rekeyed
from bundle._state.ties import ties_among
from bundle._state.tree import BYTES, MAX_DEPTH, SCALAR, Leaf, Path
from bundle._storage import Location, WriteFile
from bundle._storage.commit import replacing


def _plan(tensors: Tensors, target: Location, options: SaveOptions) -> SavePlan:
    if options.max_shard_size:
        raise ValueError(f"{target} is a single file, so it cannot take a shard size")
    inlined = _with_plain_values_inlined(tensors)
    context, keys, ties = inlined.context, inlined.keys(), ties_among(inlined, min_size=1)
    infos = dict(zip(keys, inlined.infos(keys), strict=True))
    numbers: dict[str, int] = {}
    carried: list[str] = []

    def tensor(leaf: Leaf) -> Pickled:
        number = numbers.setdefault(ties.get(leaf.key, leaf.key), len(numbers))
        return pickles.tensor(infos[leaf.key], number, for_script=False)

    pickled = pickles.document(_pickled(inlined, tensor, carried))
    if context.tree and trees.depth(context.tree.root) > MAX_DEPTH // 2:
        # A pickle spends more levels on some values than a tree does, so the reader is asked.
        try:
            Unpacker("/").unpack(unpickle.parse(io.BytesIO(pickled)), "data/")
        except ValueError as error:
            raise ValueError(f"{target} could not be read back: {error}") from None
    # The record could not describe an object that is carried.
    has_record = (context.tree or context.folded or context.kind != "torch") and not carried
    state = record.of_context(replace(context, tree=Tree(trees.root_of(inlined)))) if has_record else None

    def write(location: Location) -> None:
        with replacing(location, options.durable) as file:
            write_archive(file, pickled, inlined, list(numbers), state)

    return SavePlan(tensors, 1, write)


def _refuses(value: Any) -> str | None:
    if isinstance(value, io.BytesIO):
        return "a BytesIO"
    is_huge = isinstance(value, int) and value.bit_length() > MAX_INT_BITS
    return "an integer too long for torch's safe loader" if is_huge else None


def _pickled(tensors: Tensors, tensor: Callable[[Leaf], Pickled], carried: list[str]) -> Pickled:
    """Adds to `carried` the label of each unopened object that is written again as it was."""
    objects, carrier = tensors.context.carried, Carrier()

    def with_objects(node: Any, path: Path) -> Any:
        if type(node) is Leaf and path not in objects:
            return node
        if (
            (found := objects.get(path))
            and len(leaves := trees.leaves(node)) == len(found.tensors)
            and found.is_like(node)
        ):
            try:
                Carrier().pickled(found.node, dict.fromkeys(map(id, found.tensors), Pickled()))
            except Uncarriable:
                pass
            else:
                carried.append(found.label)
                inside = zip(found.tensors, leaves, strict=True)
                # NumPy's values are in the pickle itself, and go back as they are.
                return carrier.pickled(
                    found.node, {id(c): tensor(leaf) for c, leaf in inside if leaf.kind == "torch"}
                )
        if type(node) is Named and node.kind.startswith("numpy."):
            return node.value
        items = trees.children(node)
        return (
            trees.rebuild(node, [(key, with_objects(child, (*path, key))) for key, child in items])
            if items
            else node
        )

    root = trees.root_of(tensors)
    return pickles.emit(with_objects(root, ()), tensor)


def _carries(tensors: Tensors) -> list[str]:
    carried: list[str] = []
    if tensors.context.carried:
        plain = trees.map_terminals(
            trees.root_of(tensors), lambda value: None if type(value) is Unread or _refuses(value) else value
        )
        _pickled(
            rekeyed(tensors, {}, replace(tensors.context, tree=Tree(plain))), lambda _: Pickled(), carried
        )
    return carried


def _with_plain_values_inlined(tensors: Tensors) -> Tensors:
    """Large `bytes` and NumPy's scalars are tensors only in our other formats."""
    tree, carried = tensors.context.tree, tensors.context.carried
    if not tree or not any(leaf.kind in (BYTES, SCALAR) for leaf in trees.leaves(tree.root)):
        return tensors
    kinds = {
        leaf.key: leaf.kind
        for path, leaf in trees.terminals(tree.root)
        if type(leaf) is Leaf and leaf.kind in (BYTES, SCALAR)
        if not any(path[:depth] in carried for depth in range(len(path) + 1))
    }
    values = {
        key: array.tobytes() if kinds[key] == BYTES else Named(f"numpy.{array.dtype.name}", array.item())
        for key, array in zip(kinds, tensors.read_whole(list(kinds)), strict=True)
        if kinds[key] == BYTES or (array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1)
    }
    root = trees.map_leaves(tree.root, lambda leaf: values.get(leaf.key, leaf))
    kept = {key: key for key in tensors.keys() if key not in values}
    return rekeyed(tensors, kept, replace(tensors.context, tree=Tree(root)))


def write_archive(
    file: WriteFile, pickled: bytes, tensors: Tensors, storages: list[str], state: bytes | None = None
) -> None:
    """Lays the file out as torch.save does.

    `storages` are the keys of the records data/0, data/1 and so on.
    """
    archive = ZipWriter(file, "archive/")
    archive.add("data.pkl", pickled)
    archive.add(".format_version", b"1")
    archive.add(".storage_alignment", b"%d" % ALIGNMENT)
    archive.add("byteorder", b"little")
    archive.add_tensors(tensors, storages, map("data/{}".format, range(len(storages))))
    if state:
        archive.add(STATE_RECORD, state)
    archive.add("version", b"3\n")
    archive.add(".data/serialization_id", archive.serialization_id())
    archive.finish()


WRITER = Writer(STORAGES, _plan, _refuses, _carries)
