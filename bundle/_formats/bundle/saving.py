"""Plans the writing of a source as a bundle."""

from bundle._core.tensors import Tensors
from bundle._formats.base import SaveOptions, SavePlan, Writer
from bundle._formats.bundle import entries, sharding
from bundle._formats.bundle.transaction import Transaction
from bundle._state.graph.completion import restorable
from bundle._state.ties import ties_among
from bundle._storage import Location


def _plan(tensors: Tensors, prefix: Location, options: SaveOptions) -> SavePlan:
    tensors = restorable(tensors)
    context, versions = tensors.context, tensors.traits.versions
    # Ties need a record, and a flat mapping of a caller's arrays must give TensorFlow's own bytes.
    twins = ties_among(tensors) if context.tree or versions else {}
    has_record, shards = bool(context.tree or context.metrics or context.folded or twins), None
    executor = options.executor if options.against is None or options.against.traits.is_portable else None
    if options.max_shard_size or (executor and tensors.traits.is_portable):
        shards = sharding.plan_shards(tensors, twins, options.max_shard_size, options.split_any_dtype)
    blocks = has_record if options.block_checksums is None else options.block_checksums

    def write(target: Location) -> None:
        with Transaction(target, options.durable, blocks, versions, options.compression) as transaction:
            sharding.write(transaction, tensors, twins, shards, executor)

    return SavePlan(tensors, 1 if shards is None else len(shards) + has_record, write, twins)


WRITER = Writer(entries.CODES, _plan, keeps_graph=True)
