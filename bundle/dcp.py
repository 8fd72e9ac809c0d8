"""Bundles as the storage of `torch.distributed.checkpoint`. Importing this module imports torch."""

import io
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.planner import LoadItemType, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from bundle._api import opening
from bundle._bundle.index import stage
from bundle._bundle.merge import commit_parts
from bundle._bundle.part import staged_part
from bundle._core import dtypes
from bundle._core.errors import OverwrittenError, UnsupportedError
from bundle._core.region import Box
from bundle._core.source import Source
from bundle._frameworks import adapter, convert
from bundle._frameworks.for_torch import torch_dtype
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.flatten import flatten
from bundle._state.record import Record
from bundle._state.tree import Leaf
from bundle._storage import Location, Options, PathLike, resolve
from bundle._storage.staging import Staging

__all__ = ["StorageReader", "StorageWriter"]


def _done(value: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(value)
    return future


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """Each rank writes its shards as slices; the coordinator checks them and commits one bundle."""

    def __init__(self, prefix: PathLike, *, durable: bool = True, storage_options: Options = None) -> None:
        self._prefix = resolve(prefix, storage_options)
        self._durable, self._options = durable, storage_options
        self._staging: Staging | None = None

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id:
            self._prefix = resolve(checkpoint_id, self._options)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return bool(str(checkpoint_id))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError(
                "a bundle is committed once for all ranks, which needs use_collectives=True"
            )

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if not all(plan.usable for plan in plans):
            raise UnsupportedError(
                "each save sends the ranks new file names, so enable_plan_caching must be off"
            )
        self._staging = stage(self._prefix, self._durable)
        return [replace(plan, storage_data=self._staging.lease.path) for plan in plans]

    def write_data(self, plan: Any, planner: Any) -> Any:
        values = {}
        with staged_part(Location(self._prefix.storage, plan.storage_data), self._durable) as (part, prefix):
            for item in plan.items:
                if item.type == WriteItemType.BYTE_IO:  # Resolving it would give a pickle.
                    root, tensors = flatten({item.index.fqn: planner.lookup_object(item.index)})
                    values.update(root)
                    for key, tensor in tensors.items():
                        part.add(key, tensor)
                    continue
                shape, chunk = tuple(item.tensor_data.size), item.tensor_data.chunk
                # An empty shard may start past the tensor's end.
                if math.prod(chunk.sizes) or not math.prod(shape):
                    box = _box(chunk.offsets, chunk.sizes)
                    part.add_box(item.index.fqn, shape, box, planner.resolve_data(item))
        return _done([WriteResult(meta.MetadataIndex(""), 0, (prefix.path, record.encode(Record(values))))])

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        staging, self._staging = self._staging, None
        assert staging is not None
        with staging:
            written = [result.storage_data for rank in results for result in rank]
            values = {name: Leaf(name, "torch") for name in metadata.state_dict_metadata}
            for _, encoded in written:
                values.update(record.decode(encoded, str(self._prefix)).root)
            paths = metadata.planner_data
            root = unflatten_state_dict({name: values[name] for name in paths}, paths) if paths else values
            commit_parts(staging, [Location(self._prefix.storage, path) for path, _ in written], Record(root))


def _box(starts: Iterable[int], sizes: Iterable[int]) -> Box:
    return tuple((start, start + size) for start, size in zip(starts, sizes, strict=True))


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """Each rank reads the regions that it holds, however the tensors were sliced."""

    def __init__(self, prefix: PathLike, *, storage_options: Options = None) -> None:
        self._prefix, self._options = prefix, storage_options
        self._values: dict[str, Any] = {}
        self._source: Source

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        self._prefix = checkpoint_id or self._prefix

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return bool(str(checkpoint_id))

    def read_metadata(self) -> Any:
        source = self._source = opening.open(self._prefix, storage_options=self._options)
        is_flat = source._context.tree is None

        def placeholder(leaf: Leaf) -> Any:
            """torch's flattening tells tensors from other values, and takes a NumPy array for the latter."""
            dtype = torch_dtype(source.info(leaf.key).dtype_name)
            if dtype is None or (leaf.kind.startswith("numpy") and not is_flat):
                return leaf
            tensor = torch.empty(source.info(leaf.key).shape, dtype=dtype, device="meta")
            tensor.leaf = leaf
            return tensor

        self._values, paths = flatten_state_dict(trees.map_leaves(trees.root_of(source), placeholder))
        return meta.Metadata(
            {name: _describe(value) for name, value in self._values.items()}, planner_data=paths
        )

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return replace(plan, storage_data=getattr(self._source, "_version", ())[:2])

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise OverwrittenError(
                f"the ranks opened different versions of {self._source._name}; load it again"
            )
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        with self._source:
            for item in plan.items:
                value = self._values[item.storage_index.fqn]
                if item.type == LoadItemType.BYTE_IO:
                    stream = io.BytesIO()  # The planner takes a pickle. This one is made here, of plain data.
                    torch.save(trees.transform(value, self._materialise), stream)
                    stream.seek(0)
                    planner.load_bytes(item, stream)
                else:
                    target = planner.resolve_tensor(item).detach()
                    self._fill(target, value, item)
                    planner.commit_tensor(item, target)
        return _done(None)

    def _materialise(self, _: trees.Path, value: Any) -> Any:
        leaf = getattr(value, "leaf", value)
        return convert(self._source[leaf.key], leaf.kind) if isinstance(leaf, Leaf) else value

    def _fill(self, target: Any, stored: Any, item: Any) -> None:
        box = _box(item.storage_offsets, item.lengths)

        def read(_: Any, out: dtypes.Array | None) -> dtypes.Array:
            return self._source._read(stored.leaf.key, box, out)

        if target.dtype == stored.dtype:
            adapter("torch").fill(target, read)
        else:  # torch's own reader converts too.
            target.copy_(convert(read(box, None), "torch"))


def _describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return meta.BytesStorageMetadata()
    whole = meta.ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
    return meta.TensorStorageMetadata(meta.TensorProperties(value.dtype), value.shape, [whole])
