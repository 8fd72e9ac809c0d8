import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from bundle._core import dtypes
from bundle._core.dtypes import Array, DType
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Box, Shape, resolve
from bundle._frameworks import private
from bundle._frameworks.base import Adapter, Live, LocalShard


def _is_key(tensor: Any) -> bool:
    return bool(jax.dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key))


def _on_devices(sharding: Any) -> Any:
    """`eval_shape` names a mesh's axes but not its devices, so they are those of the mesh that is set."""
    mesh = jax.sharding.get_mesh()
    if mesh.shape_tuple != sharding.mesh.shape_tuple and not sharding.mesh.empty:
        raise UnsupportedTypeError("its mesh has no devices; restore under the `jax.set_mesh` that made it")
    return None if sharding.mesh.empty else jax.sharding.NamedSharding(mesh, sharding.spec)


def _data(tensor: Any) -> Any:
    """A random key's integers; any other tensor unchanged."""
    if isinstance(tensor, jax.ShapeDtypeStruct) and isinstance(
        getattr(tensor.sharding, "mesh", None), AbstractMesh
    ):
        tensor = tensor.update(sharding=_on_devices(tensor.sharding))
    if not _is_key(tensor):
        return tensor
    if isinstance(tensor, jax.ShapeDtypeStruct):
        data = jax.eval_shape(jax.random.key_data, tensor)
        return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=tensor.sharding)
    return jax.random.key_data(tensor)


def _alias(tensor: Any) -> Any:
    """An array keeps any host copy that is made of it, so the copy is made of another over its buffers."""
    data = _data(tensor)
    buffers = [shard.data for shard in data.addressable_shards]
    return jax.make_array_from_single_device_arrays(data.shape, data.sharding, buffers)


def _would_narrow(dtype: Any) -> bool:
    """Unless 64-bit types are enabled, JAX silently narrows them."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) != dtype)


def _box(index: Any, shape: Shape) -> Box:
    return resolve(index, shape, "")[0]


def _weakened(tensor: Any) -> Any:
    convert = private.imported(
        "jax._src.lax.lax", "_convert_element_type"
    )  # No public call makes a weak type.
    weak = convert(tensor, tensor.dtype, weak_type=True)
    return (
        weak
        if weak.sharding.memory_kind == tensor.sharding.memory_kind
        else jax.device_put(weak, tensor.sharding)
    )


def _is_own_node(value: Any) -> bool:
    return type(value) not in (dict, list, tuple)


def _is_code(value: Any) -> bool:
    """An activation function, say. It is no state, and stays as the template has it."""
    return callable(value) and bool(jax.tree_util.all_leaves([value]))


class _Pytree(Live):
    """One level of a registered class, by the names of its children."""

    _is_bare = False

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        pairs, self._structure = jax.tree_util.tree_flatten_with_path(value, lambda node: node is not value)
        self._children = {_name(path[0]): child for path, child in pairs}
        if len(self._children) < len(pairs):
            self._children = {at: child for at, (_, child) in enumerate(pairs)}

    def take(self) -> Any:
        return {name: _without_code(child) for name, child in self._children.items()}

    def template(self, saved: Callable[[], Any]) -> Any:
        """An nnx module and its `nnx.state` differ only in members that hold nothing, so each fills both."""
        present, nnx = self.take(), sys.modules.get("flax.nnx")
        if (
            nnx
            and isinstance(self.value, nnx.Variable)
            and len(present) == 1
            and hasattr(saved(), "dtype_name")
        ):
            self._is_bare = True  # As `nnx.to_pure_dict` leaves it.
            return next(iter(present.values()))
        if not (
            nnx
            and isinstance(self.value, getattr(nnx, "Pytree", ()))
            and isinstance(stored := saved(), Mapping)
        ):
            return present
        return {name: child for name, child in present.items() if name in stored or jax.tree.leaves(child)}

    def put(self, state: Any) -> Any:
        state = dict.fromkeys(self._children, state) if self._is_bare else state
        children = {
            name: _with_code(old, state[name]) if name in state else old
            for name, old in self._children.items()
        }
        new, nnx = self._structure.unflatten(children.values()), sys.modules.get("flax.nnx")
        # These are mutable, and others hold the very objects.
        if nnx and isinstance(self.value, nnx.Variable):
            self.value.update_from_state(new)
        elif nnx and isinstance(self.value, getattr(nnx, "Pytree", ())):
            vars(self.value).update(vars(new))
        else:
            return new
        return self.value


def _without_code(child: Any) -> Any:
    return jax.tree.map(lambda value: None if _is_code(value) else value, child, is_leaf=_is_own_node)


def _with_code(old: Any, new: Any) -> Any:
    if not any(map(_is_code, jax.tree.leaves(old, is_leaf=_is_own_node))):
        return new
    return jax.tree.map(lambda a, b: a if _is_code(a) else b, old, new, is_leaf=_is_own_node)


def _name(step: Any) -> Any:
    name = next((getattr(step, field) for field in ("name", "key", "idx") if hasattr(step, field)), step)
    return name if type(name) in (str, int) else str(name)


class _Jax(Adapter):
    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array | jax.ShapeDtypeStruct)

    def kind(self, tensor: Any) -> str:
        if isinstance(tensor, jax.ShapeDtypeStruct):
            raise UnsupportedTypeError("a ShapeDtypeStruct has no values")
        if _is_key(tensor):
            return f"jax:{jax.random.key_impl(tensor)}"
        return "jax:weak" if tensor.weak_type else "jax"

    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        if getattr(tensor, "is_deleted", bool)():
            raise UnsupportedTypeError("its buffer was deleted or donated")
        data = _data(tensor)
        if isinstance(data, jax.ShapeDtypeStruct) and data.sharding and _would_narrow(data.dtype):
            raise UnsupportedTypeError(f"JAX would narrow {data.dtype} on a device; set jax_enable_x64")
        return dtypes.from_numpy(data.dtype), tuple(data.shape)

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(_alias(tensor))

    def is_on_device(self, tensor: Any) -> bool:
        return isinstance(tensor, jax.Array) and next(iter(tensor.sharding.device_set)).platform != "cpu"

    def start_copy(self, tensor: Any) -> Callable[[], Array]:
        (alias := _alias(tensor)).copy_to_host_async()
        # What lies in the host's memory already may be lent, and not copied.
        is_lent = "host" in (alias.sharding.memory_kind or "")
        return lambda: np.array(alias, copy=is_lent or None)

    def from_numpy(self, array: Array, detail: str) -> Any:
        if array.dtype == object or _would_narrow(array.dtype):
            return array
        tensor = jax.device_put(array)
        if detail == "weak":
            return _weakened(tensor)
        return jax.random.wrap_key_data(tensor, impl=detail) if detail else tensor

    def filled(self, template: Any, arrays: Sequence[Array], kind: str, are_in_place: bool) -> Any:
        data, boxes = _data(template), self.local_boxes(template)
        if boxes == (None,):
            tensor = self.from_numpy(arrays[0], "")
        else:
            parts = dict(zip(boxes, arrays, strict=True))
            tensor = jax.make_array_from_callback(
                data.shape, data.sharding, lambda index: parts[_box(index, data.shape)], dtype=data.dtype
            )
        if not _is_key(template):
            # A checkpoint that JAX did not write says nothing of weak types, so there the template does.
            is_weak = kind == "jax:weak" or (kind != "jax" and getattr(template, "weak_type", False))
            return _weakened(tensor) if is_weak and isinstance(tensor, jax.Array) else tensor
        impls: list[Any] = []  # Tracing gives a ShapeDtypeStruct's implementation as well as a key's.
        jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), template)
        return jax.random.wrap_key_data(tensor, impl=impls[0])

    def live(self, value: object) -> Live | None:
        return None if jax.tree_util.all_leaves([value]) else _Pytree(value)

    def local_boxes(self, template: Any) -> Sequence[Box | None]:
        data = _data(template)
        if data.sharding is None or not getattr(data, "committed", True):
            return (None,)
        indices = data.sharding.addressable_devices_indices_map(data.shape).values()
        return sorted({_box(index, data.shape) for index in indices})

    def values_in(self, tensor: Any, box: Box) -> Array:
        shards = {_box(shard.index, tensor.shape): shard.data for shard in tensor.addressable_shards}
        return self.to_numpy(shards[box]) if box in shards else super().values_in(tensor, box)

    def own_shards(self, tensor: Any) -> list[LocalShard] | None:
        data = _data(tensor)
        if data.is_fully_addressable:
            return None
        return [
            LocalShard(_box(s.index, data.shape), s.data)
            for s in data.addressable_shards
            if s.replica_id == 0
        ]


ADAPTER = _Jax()
