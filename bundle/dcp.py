"""Bundles as the storage of `torch.distributed.checkpoint`. Importing this module imports torch."""

import inspect
import io
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.planner import LoadItemType, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from bundle._checkpoint import load as opening
from bundle._checkpoint.destination import sole_destination
from bundle._core.batching import host_groups
from bundle._core.errors import MismatchError, OverwrittenError, UnsupportedError
from bundle._core.region import Box
from bundle._core.reporting import listed
from bundle._core.tensors import Context, Request, Tensors, Tree
from bundle._formats.bundle import slicing
from bundle._formats.bundle.transaction import Transaction
from bundle._frameworks import adapter, convert, private
from bundle._frameworks.for_torch import torch_dtype
from bundle._state import ranked, record
from bundle._state import tree as trees
from bundle._state.capture import BUFFER_NAME, Captured
from bundle._state.hashing import digests
from bundle._state.live import live_for
from bundle._state.memory import to_array
from bundle._state.record import Record
from bundle._state.remap import rekeyed
from bundle._state.restore import restore
from bundle._state.tree import Leaf, Path
from bundle._storage import Options, PathLike, resolve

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
        self._transaction: Transaction | None = None
        self._integer_keys: set[Path] = set()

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
        state = _state_being_saved()
        is_shared = isinstance(state, Mapping) and ranked.place_in_job().size > 1
        return replace(plan, storage_data=(_integer_keys(state), _contents(state) if is_shared else {}))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if not all(plan.usable for plan in plans):
            raise UnsupportedError(
                "each save sends the ranks new file names, so enable_plan_caching must be off"
            )
        reports: list[Any] = [plan.storage_data or ((), {}) for plan in plans]
        self._integer_keys, firsts = {path for paths, _ in reports for path in paths}, dict[str, Any]()
        if differing := {
            n for _, report in reports for n, value in report.items() if firsts.setdefault(n, value) != value
        }:
            raise UnsupportedError(
                f"{listed(sorted(differing))} differ between ranks, and torch would save only one rank's; "
                "give each rank a key of its own, or use CheckpointManager"
            )
        self._transaction = Transaction(sole_destination(self._prefix, "bundle"), self._durable, blocks=True)
        return [replace(plan, storage_data=self._transaction.ticket()) for plan in plans]

    def write_data(self, plan: Any, planner: Any) -> Any:
        """A failure is sent to `finish` as the result, since torch tells the coordinator of no other."""
        try:
            outcome = self._write(plan, planner)
        except Exception as error:
            outcome = (
                error
                if type(error).__module__.partition(".")[0] in ("builtins", "bundle")
                else RuntimeError(repr(error))
            )
        return _done([WriteResult(meta.MetadataIndex(""), 0, outcome)])

    def _write(self, plan: Any, planner: Any) -> Any:
        values = {}
        with plan.storage_data.part(self._prefix) as part:
            for item in plan.items:
                name = item.index.fqn
                if item.type == WriteItemType.BYTE_IO:
                    flattened = Captured({name: _plain_value(item, planner)})
                    if flattened.ranked:
                        raise UnsupportedError(
                            f"{name!r} is kept for each rank, which torch would not do; use CheckpointManager"
                        )
                    values.update(flattened.root)
                    for key, tensor in flattened.tensors.items():
                        part.add(key, tensor)
                    continue
                shape, chunk = tuple(item.tensor_data.size), item.tensor_data.chunk
                # An empty shard may start past the tensor's end.
                if math.prod(chunk.sizes) or not math.prod(shape):
                    dtype, array = to_array(name, planner.resolve_data(item))
                    if array.shape != tuple(chunk.sizes):
                        raise UnsupportedError(
                            f"tensor {name!r}: its local shard {array.shape} is not one box"
                        )
                    part.add_slice(
                        name, dtype, slicing.of_box(shape, _box(chunk.offsets, chunk.sizes)), array
                    )
            return part.finish(), record.encode(Record(values))

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        transaction, self._transaction = self._transaction, None
        assert transaction is not None
        with transaction:
            outcomes = [result.storage_data for rank in results for result in rank]
            if failure := next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None):
                raise failure
            values = {name: Leaf(name, "torch") for name in metadata.state_dict_metadata}
            for _, encoded in outcomes:
                values.update(record.decode(encoded, str(self._prefix)).root)
            root = _nested(values, metadata.planner_data, self._integer_keys)
            transaction.commit_parts([written for written, _ in outcomes], Context(Tree(root)))


def _inherits(planner: Any, default: type, *methods: str) -> bool:
    return all(getattr(type(planner), name, None) is getattr(default, name) for name in methods)


def _plain_value(item: Any, planner: Any) -> Any:
    """What the planner offers is a pickle. One that the default planner makes need not be opened again."""
    if _inherits(planner, dcp.DefaultSavePlanner, "resolve_data", "transform_object"):
        value = planner.lookup_object(item.index)
    else:
        stream = planner.resolve_data(item)
        stream.seek(0)
        value = torch.load(stream, weights_only=False)  # This process has just made it.
    return value


def _contents(state: Any) -> dict[str, Any]:
    """A hash of each value that this rank holds whole. A model's buffers may differ, as they do under DDP."""
    contents = {}
    for name, value in flatten_state_dict(state)[0].items():
        if not (
            hasattr(value, "__create_write_items__")
            or hasattr(value, "local_shards")
            or BUFFER_NAME.search(name)
        ):
            with suppress(UnsupportedError):  # Writing it will say so, unless the planner changes it.
                captured = Captured(value)
                contents[name] = (
                    record.encode(Record(captured.root)),
                    digests(captured.tensors, captured.infos),
                )
    return contents


def _state_being_saved() -> Any:
    """torch turns every key into text before a storage writer sees it, but its own frame has the state."""
    frame = inspect.currentframe()
    while frame is not None:
        if (
            frame.f_globals.get("__name__", "").endswith("checkpoint.state_dict_saver")
            and "state_dict" in frame.f_locals
        ):
            return frame.f_locals["state_dict"]
        frame = frame.f_back
    raise private.moved("torch", "state_dict in a frame of checkpoint.state_dict_saver")


def _integer_keys(node: Any, path: Path = ()) -> set[Path]:
    """The paths of the keys that are integers, as torch spells them."""
    found = set()
    if isinstance(node, Mapping | list):
        for key, child in trees.children(node) or ():
            child_path = (*path, key if isinstance(node, list) else str(key))
            found |= _integer_keys(child, child_path) | (
                {child_path} if type(key) is int and isinstance(node, Mapping) else set()
            )
    return found


def _nested(values: dict[str, Any], paths: Any, integer_keys: set[Path]) -> Any:
    """`paths` is the planner's own data, which only for the default one maps each name to its place."""
    is_map = isinstance(paths, Mapping) and all(
        isinstance(paths.get(name), tuple) and paths[name] for name in values
    )
    root = trees.nested({paths[name]: values[name] for name in paths if name in values}) if is_map else None

    def with_integers(node: Any, path: Path) -> Any:
        if type(node) is list:
            return [with_integers(child, (*path, at)) for at, child in enumerate(node)]
        if type(node) is not dict:
            return node
        return {
            int(k) if (*path, k) in integer_keys else k: with_integers(v, (*path, k)) for k, v in node.items()
        }

    return values if root is None else with_integers(root, ())


def _box(starts: Iterable[int], sizes: Iterable[int]) -> Box:
    return tuple((start, start + size) for start, size in zip(starts, sizes, strict=True))


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """Each rank reads the regions that it holds, however the tensors were sliced."""

    def __init__(self, prefix: PathLike, *, storage_options: Options = None) -> None:
        self._prefix, self._options = prefix, storage_options
        self._values: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}
        self._tensors: Tensors

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        self._prefix = checkpoint_id or self._prefix

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return bool(str(checkpoint_id))

    def read_metadata(self) -> Any:
        tensors = self._tensors = opening.as_tensors(resolve(self._prefix, self._options))
        is_flat = tensors.context.tree is None

        def placeholder(leaf: Leaf) -> Any:
            """torch's flattening tells tensors from other values, and takes a NumPy array for the latter."""
            info = tensors.info(leaf.key)
            dtype = torch_dtype(info.dtype_name)
            if dtype is None or (leaf.kind.startswith("numpy") and not is_flat):
                return _Held(leaf)
            tensor = torch.empty(info.shape, dtype=dtype, device="meta")
            tensor.leaf = leaf
            return tensor

        root = trees.map_leaves(trees.root_of(tensors), placeholder)
        flat, self._paths = flatten_state_dict(root)
        # A planner that does not flatten asks for each value at the top whole.
        self._values = {str(name): value for name, value in root.items()} | flat
        return meta.Metadata(_Described(flat, self._values), planner_data=self._paths)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return replace(plan, storage_data=sorted(version[:2] for version in self._tensors.traits.versions))  # type: ignore[index]

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if any(plan.storage_data != plans[0].storage_data for plan in plans):
            raise OverwrittenError(
                f"the ranks opened different versions of {self._tensors.name}; load it again"
            )
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        self._expect_no_empty(getattr(planner, "original_state_dict", None))
        items = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        sizes = [
            self._values[item.storage_index.fqn].element_size() * math.prod(item.lengths) for item in items
        ]
        # Another planner may stage every tensor in one buffer.
        is_default = _inherits(
            planner, dcp.DefaultLoadPlanner, "resolve_tensor", "transform_tensor", "commit_tensor"
        )
        with self._tensors:
            self._tensors.verify([self._request(item, None) for item in items])  # Before anything changes.
            for item in plan.items:
                if item.type == LoadItemType.BYTE_IO:
                    now = getattr(planner, "state_dict", {}).get(item.dest_index.fqn)
                    planner.load_bytes(item, self._pickled(self._values[item.storage_index.fqn], now))
            for group in (
                host_groups(sizes) if is_default else (slice(at, at + 1) for at in range(len(items)))
            ):
                self._fill(items[group], planner)
        return _done(None)

    def _pickled(self, value: Any, now: Any) -> io.BytesIO:
        """The planner takes a pickle.

        This one is made here: of plain data, or of the object that is there.
        """
        root = trees.map_terminals(value, lambda node: getattr(node, "leaf", node))
        view = rekeyed(
            self._tensors,
            {leaf.key: leaf.key for leaf in trees.leaves(root)},
            Context(Tree(root)),
            omitted={},
        )
        is_live = any(
            live_for(terminal) for _, terminal in trees.terminals(now) if not torch.is_tensor(terminal)
        )
        stream = io.BytesIO()
        torch.save(restore(view, None, now if is_live else None, True, True), stream)
        stream.seek(0)
        return stream

    def _request(self, item: Any, out: Any) -> Request:
        return self._values[item.storage_index.fqn].leaf.key, _box(item.storage_offsets, item.lengths), out

    def _fill(self, items: list[Any], planner: Any) -> None:
        torchs, targets = adapter("torch"), [planner.resolve_tensor(item).detach() for item in items]
        stored = [self._values[item.storage_index.fqn] for item in items]
        requests = [
            self._request(item, torchs.destinations(target)[0] if target.dtype == info.dtype else None)
            for item, target, info in zip(items, targets, stored, strict=True)
        ]
        for item, target, info, array in zip(
            items, targets, stored, self._tensors.read(requests), strict=True
        ):
            if target.dtype == info.dtype:
                torchs.filled(target, [array], "torch", are_in_place=True)
            else:  # torch's own reader converts too.
                target.copy_(convert(array, "torch"))
            planner.commit_tensor(item, target)

    def _expect_no_empty(self, state: Any) -> None:
        """torch loads only what the state already has, so a new optimizer would get nothing."""
        terminals = trees.terminals(state) if isinstance(state, Mapping) else ()
        empty = {tuple(map(str, path)) for path, value in terminals if isinstance(value, Mapping) and path}
        saved = (
            {tuple(map(str, path[:depth])) for path in self._paths.values() for depth in range(len(path))}
            if empty
            else set()
        )
        if unloaded := sorted(empty & saved):
            raise MismatchError(
                f"{listed(list(map(trees.where, unloaded)), spell=str)} is empty, "
                "so torch would load nothing "
                "of what was saved there; for an optimizer, use torch's get_state_dict, or "
                "`bundle.load(path, into=...)`",
                unexpected=unloaded,
            )


class _Held:
    """Keeps torch from taking a leaf for a tuple."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf


class _Described(dict[str, Any]):
    """Lists the flattened names, and also answers to those at the top."""

    def __init__(self, flat: Mapping[str, Any], every: Mapping[str, Any]) -> None:
        super().__init__({name: _describe(value) for name, value in flat.items()})
        self._others = every.keys() - flat.keys()

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._others

    def __missing__(self, name: str) -> Any:
        if name not in self._others:
            raise KeyError(name)
        return meta.BytesStorageMetadata()


def _describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return meta.BytesStorageMetadata()
    whole = meta.ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
    return meta.TensorStorageMetadata(meta.TensorProperties(value.dtype), value.shape, [whole])
