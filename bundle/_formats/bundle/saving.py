"""Plans the writing of a source as a bundle."""

from operator import attrgetter

from bundle._core.derived import Derived
from bundle._core.reporting import listed, notify
from bundle._core.tensors import Tensors
from bundle._formats.base import SaveOptions, SavePlan, Writer
from bundle._formats.bundle import entries, sharding
from bundle._formats.bundle.transaction import Transaction
from bundle._state.graph.completion import restorable
from bundle._state.ties import ties_among
from bundle._storage import Location


def _point_out_unjoinable(tensors: Tensors) -> None:
    """A cast keeps a tensor's slices, but TensorFlow joins the slices of only some dtypes."""
    if not isinstance(tensors, Derived):
        return
    infos = tensors.infos(keys := tensors.keys())
    if not any(map(attrgetter("slices"), infos)):
        return
    unjoinable = [
        key
        for key, info in zip(keys, infos, strict=True)
        if info.slices and not sharding.tensorflow_joins(info) and _was_joinable(tensors, key)
    ]
    if unjoinable:
        notify(
            f"TensorFlow can read {listed(unjoinable, 3)} only slice by slice in the new dtype; "
            "--slices '*=1' or ops.partition stores them whole"
        )


def _was_joinable(tensors: Tensors, key: str) -> bool:
    while isinstance(tensors, Derived):
        tensors, key = tensors.origin_of(key)
    info = tensors.info(key)
    return bool(info.slices) and sharding.tensorflow_joins(info)


def _plan(tensors: Tensors, prefix: Location, options: SaveOptions) -> SavePlan:
    tensors = restorable(tensors)
    _point_out_unjoinable(tensors)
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
