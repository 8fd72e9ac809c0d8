"""Decides what goes into a bundle besides the tensors' bytes."""

from collections.abc import Mapping
from contextlib import suppress

from bundle._core.errors import BundleError
from bundle._core.tensors import Tensors
from bundle._formats.base import SaveOptions, SavePlan, Writer
from bundle._formats.bundle import entries, sharding
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.transaction import Transaction
from bundle._state import tree as trees
from bundle._state.graph.object_graph import restorable
from bundle._state.record import Record
from bundle._state.view import twins_among
from bundle._storage import Location

MIN_TIED_SIZE = 4 << 10  # Tying smaller tensors would save little, and cost the record its oldest version.


def contents(tensors: Tensors, metrics: Mapping[str, float] | None) -> tuple[Record | None, dict[str, str]]:
    """The record, and the tensors that name another's bytes.

    Without a record, the bundle is TensorFlow's own.
    """
    if tensors.context.tree is None and metrics is None:
        return None, {}
    twins = twins_among(tensors, tensors.keys(), MIN_TIED_SIZE)
    return Record(trees.root_of(tensors), metrics, bool(twins)), twins


def stored_metrics(prefix: Location) -> Mapping[str, float] | None:
    """None unless a manager wrote the bundle."""
    with BundleTensors(prefix) as old:
        return old.record.metrics if old.record else None


def _plan(tensors: Tensors, prefix: Location, options: SaveOptions) -> SavePlan:
    tensors, metrics = restorable(tensors), None
    if tensors.traits.versions and (prefix + ".index").version() in tensors.traits.versions:
        with suppress(BundleError):  # A step that is edited in place stays that step.
            metrics = stored_metrics(prefix)
    state, twins = contents(tensors, metrics)
    shards = None
    if options.max_shard_size or (options.executor and tensors.traits.is_portable):
        shards = sharding.plan_shards(tensors, twins, options.max_shard_size, options.split_any_dtype)
    blocks = bool(state) if options.block_checksums is None else options.block_checksums

    def write(target: Location) -> None:
        with Transaction(target, options.durable, blocks) as transaction:
            sharding.write(transaction, tensors, state, twins, shards, options.executor)

    return SavePlan(tensors, 1 if shards is None else len(shards) + bool(state), write)


WRITER = Writer(entries.CODES, _plan, lambda prefix: [prefix, prefix + ".index"], keeps_graph=True)
