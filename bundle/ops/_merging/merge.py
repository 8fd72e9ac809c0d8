"""`bundle.merge`: by links where everything is a bundle, and otherwise by copying."""

import errno
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from bundle._checkpoint.destination import Destination, destination
from bundle._checkpoint.identify import Found
from bundle._checkpoint.load import as_tensors, find
from bundle._checkpoint.save import plan_save
from bundle._core.errors import BundleError
from bundle._formats.base import SaveOptions
from bundle._formats.bundle import FORMAT as BUNDLE
from bundle._formats.bundle import move_journal
from bundle._formats.bundle.merge import commit_merge, plan_merge, resume_move
from bundle._formats.bundle.merge_plan import (
    CompressedInputError,
    GraphsDifferError,
    MergePlan,
    WholeAndSlicedError,
)
from bundle._storage import Location, Options, PathLike, resolve
from bundle._storage.commit.staging import run_requests
from bundle.ops._merging.joining import joined_by_key


def merge(
    inputs: Iterable[PathLike],
    dest: PathLike,
    *,
    move: bool = False,
    allow_missing: bool = False,
    prefer_last: bool = False,
    durable: bool = True,
    storage_options: Options = None,
) -> None:
    """Join checkpoints into `dest`. Bundles go into a bundle by links, where the storage has them.

    Dtypes, shapes, overlaps and gaps are checked before anything changes; `allow_missing` accepts
    gaps, for merging in stages. With `prefer_last`, a later tensor or slice replaces an earlier one.
    `move` removes the inputs once `dest` is committed.
    """
    if isinstance(inputs, str | bytes | os.PathLike):
        raise TypeError("inputs must be a list of paths, not one path")
    path, sources = resolve(dest, storage_options), [resolve(path, storage_options) for path in inputs]
    if not sources:
        raise ValueError("there is nothing to merge: inputs is empty")
    if linking := plan_linking(sources, path, None, move, allow_missing, prefer_last):
        linking.write(durable)
        return
    with joined_by_key([as_tensors(source) for source in sources], {}, prefer_last) as tensors:
        target = destination(path, tensors.context, None)
        plan_save(target, tensors, SaveOptions(durable)).write(target.location)


class Linking(NamedTuple):
    target: Destination
    plan: MergePlan | None  # None if an interrupted move has only its inputs left to remove.
    write: Callable[[bool], None]  # Takes `durable`.


def plan_linking(
    sources: Sequence[Location],
    path: Location,
    format_name: str | None,
    move: bool,
    allow_missing: bool,
    prefer_last: bool,
    is_plain: bool = True,
) -> Linking | None:
    """None if the merge has to copy, as it does unless it `is_plain` and joins bundles into a bundle."""
    target = destination(path, None, format_name) if is_plain and path.name else None
    if target and target.format is BUNDLE and not target.folder:
        if move and (removals := move_journal.interrupted(target.location, sources)) is not None:
            return Linking(target, None, partial(resume_move, target.location, removals))
        found = run_requests(path, [partial(_found_or_none, source) for source in sources])
        if absent := [str(source) for source, prefix in zip(sources, found, strict=True) if prefix is None]:
            raise FileNotFoundError(errno.ENOENT, "No bundle at these inputs of the merge", ", ".join(absent))
        if len(
            prefixes := [prefix.location for prefix in found if prefix and prefix.format is BUNDLE]
        ) == len(sources):
            try:
                plan, context = plan_merge(prefixes, allow_missing, prefer_last)
            except CompressedInputError:
                if move or allow_missing:
                    raise
                return None
            except GraphsDifferError as error:
                if move or allow_missing:
                    raise BundleError(
                        f"{error}; graphs are joined only without move and allow_missing"
                    ) from None
                return None
            except WholeAndSlicedError:
                if move or allow_missing or not _can_join(prefixes, prefer_last):
                    raise
                return None
            return Linking(target, plan, partial(commit_merge, plan, context, target.location, move))
    if move or allow_missing:
        raise ValueError("move and allow_missing are only for a plain merge of bundles into a bundle")
    return None


def _can_join(prefixes: Sequence[Location], prefer_last: bool) -> bool:
    with suppress(BundleError), joined_by_key(list(map(as_tensors, prefixes)), {}, prefer_last):
        return True
    return False


def _found_or_none(source: Location) -> Found | None:
    try:
        return find(source)._replace(opened=None)
    except FileNotFoundError:
        return None
