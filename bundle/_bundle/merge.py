"""Joins bundles by writing a new index over their data files."""

import errno
import os
from collections.abc import Iterable, Sequence

from bundle._bundle import locate, move_journal
from bundle._bundle.index import BundleFiles, stage, tidy
from bundle._bundle.merge_plan import MergePlan
from bundle._bundle.part import staged_part
from bundle._bundle.reader import BundleReader, find_bundle
from bundle._core.errors import BundleError, UnsupportedError
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.flatten import where
from bundle._state.record import RECORD_KEY, Record
from bundle._storage import Location, Options, PathLike, resolve
from bundle._storage.commit import Data, commit
from bundle._storage.staging import Staging, locked, sweep


def merge(
    inputs: Iterable[PathLike],
    dest: PathLike,
    *,
    move: bool = False,
    allow_missing: bool = False,
    durable: bool = True,
    storage_options: Options = None,
) -> None:
    """Join bundles into `dest`, linking their data files where the storage can.

    Dtypes, shapes, overlaps and gaps are checked before anything changes; `allow_missing` accepts
    gaps, for merging in stages. `move` removes the inputs once `dest` is committed.
    """
    if isinstance(inputs, str | bytes | os.PathLike):
        raise TypeError("inputs must be a list of paths, not one path")
    target = locate.destination(resolve(dest, storage_options))
    sources = [resolve(path, storage_options) for path in inputs]
    if not sources:
        raise ValueError("there is nothing to merge: inputs is empty")
    removals = move_journal.interrupted(target, sources) if move else None
    if removals is None:
        plan, joined = plan_merge(sources, allow_missing)
        originals = list(plan.inputs)
        with stage(target, durable) as staging:
            if joined:
                plan.add(_record_part(staging, joined))
            with locked(target):
                _commit(staging, plan)
                removals = move_journal.begin(target, originals, durable) if move else None
    else:
        sweep(target.folder, tidy=tidy)
    if removals is not None:
        move_journal.finish(target, removals, durable)


def plan_merge(sources: Sequence[Location], allow_missing: bool) -> tuple[MergePlan, Record | None]:
    """The checked plan; and if inputs hold nested state, the record that joins it."""
    prefixes, absent = [], []
    for source in sources:
        try:
            prefixes.append(find_bundle(source))
        except FileNotFoundError:
            absent.append(str(source))
    if absent:
        raise FileNotFoundError(errno.ENOENT, "No bundle at these inputs of the merge", ", ".join(absent))
    plan = MergePlan()
    for prefix in dict.fromkeys(prefixes):
        plan.add(prefix, leave_out=RECORD_KEY.encode())
    plan.check_coverage(allow_missing)
    if not plan.left_out:
        return plan, None
    if plan.big_endian:
        raise UnsupportedError(f"{plan.left_out[0]} is big-endian and holds nested state; convert it first")
    joined = _join_records(plan.left_out)
    awaited = [leaf.key for leaf in trees.leaves(joined.root) if allow_missing]
    record.reconcile(joined.root, {*plan.tensor_keys(), *awaited}, "the merged bundle")
    return plan, joined


def _join_records(prefixes: list[Location]) -> Record:
    joined = None
    holders: dict[trees.Path, Location] = {}
    for prefix in prefixes:
        with BundleReader(prefix) as reader:
            root = (reader._record() or Record({})).root

        def conflict(path: trees.Path, prefix: Location = prefix) -> None:
            first = next((held for known, held in holders.items() if known[: len(path)] == path), prefixes[0])
            raise BundleError(f"{where(path)} differs between {first} and {prefix}")

        joined = Record(root if joined is None else trees.union(joined.root, root, conflict))
        for path, _ in trees.terminals(root):
            holders.setdefault(path, prefix)
    return joined or Record({})


def _record_part(staging: Staging, state: Record) -> Location:
    with staged_part(staging.lease, staging.durable) as (part, prefix):
        part.add(RECORD_KEY, record.encode(state))
    return prefix


def commit_parts(staging: Staging, parts: Iterable[Location], state: Record | None) -> None:
    """Check the parts that were staged under this lease, and publish them as one bundle."""
    plan = MergePlan()
    for prefix in parts:
        plan.add(prefix)
    plan.check_coverage(allow_missing=False)
    if state:
        record.reconcile(state.root, plan.tensor_keys(), f"the new {staging.target}")
        plan.add(_record_part(staging, state))
    with locked(staging.target):
        _commit(staging, plan)


def _commit(staging: Staging, plan: MergePlan) -> None:
    data = [Data(location, disposable=False) for location in plan.data]
    commit(staging, BundleFiles(staging.target), data, lambda names: plan.index(len(names)), plan.confirm)
