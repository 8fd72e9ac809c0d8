"""Joins bundles by writing a new index over their data files."""

from collections.abc import Mapping, Sequence
from functools import partial

from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.tensors import Context, Tree
from bundle._formats.bundle import move_journal
from bundle._formats.bundle.merge_plan import MergePlan
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.transaction import Transaction
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.tree import where
from bundle._storage import Location
from bundle._storage.commit.leases import no_more_readable_than


def plan_merge(
    prefixes: Sequence[Location], allow_missing: bool, prefer_last: bool
) -> tuple[MergePlan, Context]:
    """Returns the checked plan, and the inputs' nested state and metrics, joined."""
    plan = MergePlan.of_bundles(prefixes, allow_missing, prefer_last)
    if not plan.recorded:
        return plan, Context()
    if plan.big_endian:
        raise UnsupportedError(f"{plan.recorded[0]} is big-endian and holds nested state; convert it first")
    folded, variables = dict[str, None](), dict[str, tuple[str, str]]()
    root, holders, metrics = None, dict[trees.Path, Location](), list[Mapping[str, float]]()
    for prefix in plan.recorded:
        with BundleTensors(prefix) as tensors:
            recorded = tensors.record or record.Record({})

        def conflict(path: trees.Path, prefix: Location = prefix) -> None:
            first = next((held for known, held in holders.items() if known[: len(path)] == path), prefixes[0])
            raise BundleError(f"{where(path)} differs between {first} and {prefix}")

        root = trees.union(root, recorded.root, conflict) if metrics else recorded.root
        metrics.append(recorded.metrics)
        variables |= recorded.variables
        folded |= dict.fromkeys(recorded.folded)
        for path, _ in trees.terminals(recorded.root):
            holders.setdefault(path, prefix)
    awaited = [leaf.key for leaf in trees.leaves(root) if allow_missing]
    record.reconcile(root, {*plan.tensor_keys(), *awaited}, "the merged bundle")
    return plan, Context(
        Tree(root), metrics=record.common_metrics(metrics), folded=tuple(folded), variables=variables
    )


def commit_merge(plan: MergePlan, context: Context, target: Location, move: bool, durable: bool) -> None:
    journal = partial(move_journal.begin, target, plan.bundles, durable) if move else lambda: None
    inputs = dict(plan.bundles)
    with (
        no_more_readable_than(inputs),
        Transaction(target, durable, inputs=set(inputs.values())) as transaction,
    ):
        transaction.commit_plan(plan, context, journal)
    if move:
        move_journal.finish(target, plan.bundles, durable)


def resume_move(target: Location, removals: move_journal.Removals, durable: bool) -> None:
    Transaction(target, durable).close()  # It clears the files of the merge that died.
    move_journal.finish(target, removals, durable)
