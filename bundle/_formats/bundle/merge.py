"""Joins bundles by writing a new index over their data files."""

import errno
from collections.abc import Sequence
from functools import partial

from bundle._checkpoint import identify as locate
from bundle._core.errors import BundleError, UnsupportedError
from bundle._formats.bundle import move_journal
from bundle._formats.bundle.merge_plan import MergePlan
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.transaction import Transaction
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.record import RECORD_KEY, Record
from bundle._state.tree import where
from bundle._storage import Location


def merge_bundles(
    sources: Sequence[Location], target: Location, move: bool, allow_missing: bool, durable: bool
) -> None:
    removals = move_journal.interrupted(target, sources) if move else None
    plan, joined = plan_merge(sources, allow_missing) if removals is None else (None, None)
    with Transaction(
        target, durable
    ) as transaction:  # Even with nothing to commit, it clears a dead one's files.
        if plan and move:
            removals = plan.bundles
            transaction.commit_plan(plan, joined, partial(move_journal.begin, target, removals, durable))
        elif plan:
            transaction.commit_plan(plan, joined)
    if removals is not None:
        move_journal.finish(target, removals, durable)


def plan_merge(sources: Sequence[Location], allow_missing: bool) -> tuple[MergePlan, Record | None]:
    """The checked plan; and if inputs hold nested state, the record that joins it."""
    prefixes, absent = [], []
    for source in sources:
        try:
            prefixes.append(locate.find_bundle(source))
        except FileNotFoundError:
            absent.append(str(source))
    if absent:
        raise FileNotFoundError(errno.ENOENT, "No bundle at these inputs of the merge", ", ".join(absent))
    plan = MergePlan()
    for prefix in dict.fromkeys(prefixes):
        plan.add_bundle(prefix, leave_out=RECORD_KEY.encode())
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
        with BundleTensors(prefix) as tensors:
            root = (tensors.record or Record({})).root

        def conflict(path: trees.Path, prefix: Location = prefix) -> None:
            first = next((held for known, held in holders.items() if known[: len(path)] == path), prefixes[0])
            raise BundleError(f"{where(path)} differs between {first} and {prefix}")

        joined = Record(root if joined is None else trees.union(joined.root, root, conflict))
        for path, _ in trees.terminals(root):
            holders.setdefault(path, prefix)
    return joined or Record({})
