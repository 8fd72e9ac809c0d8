"""`bundle.merge`: by links where everything is a bundle, and otherwise by copying."""

import os
from collections.abc import Iterable, Sequence

from bundle._checkpoint import folders
from bundle._checkpoint import identify as locate
from bundle._checkpoint.load import as_tensors
from bundle._checkpoint.save import Destination, destination, plan_save
from bundle._formats.base import SaveOptions
from bundle._formats.bundle.merge import merge_bundles
from bundle._storage import Location, Options, PathLike, resolve
from bundle.ops._merging.joining import joined_by_key, with_slices_joined


def merge(
    inputs: Iterable[PathLike],
    dest: PathLike,
    *,
    move: bool = False,
    allow_missing: bool = False,
    durable: bool = True,
    storage_options: Options = None,
) -> None:
    """Join checkpoints into `dest`. Bundles go into a bundle by links, where the storage has them.

    Dtypes, shapes, overlaps and gaps are checked before anything changes; `allow_missing` accepts
    gaps, for merging in stages. `move` removes the inputs once `dest` is committed.
    """
    if isinstance(inputs, str | bytes | os.PathLike):
        raise TypeError("inputs must be a list of paths, not one path")
    path, sources = resolve(dest, storage_options), [resolve(path, storage_options) for path in inputs]
    if not sources:
        raise ValueError("there is nothing to merge: inputs is empty")
    if path.name and can_link(sources, target := destination(path, None, None)):
        merge_bundles(sources, target.location, move, allow_missing, durable)
        return
    expect_no_linking_options(move, allow_missing)
    with joined_by_key(with_slices_joined([as_tensors(source) for source in sources]), {}) as tensors:
        target = target if path.name else destination(path, tensors, None)
        plan_save(target, tensors, SaveOptions(durable)).write(target.location)


def can_link(sources: Sequence[Location], target: Destination) -> bool:
    """An input that is absent counts as a bundle: a move that was interrupted may have removed it."""
    return not target.folder and target.writer.keeps_graph and all(map(_may_be_bundle, sources))


def _may_be_bundle(source: Location) -> bool:
    try:
        return locate.has_index(source) or locate.has_index(locate.find(source) or folders.find(source))
    except FileNotFoundError:
        return True


def expect_no_linking_options(move: bool, allow_missing: bool) -> None:
    if move or allow_missing:
        raise ValueError("move and allow_missing are only for a plain merge of bundles into a bundle")
