"""TensorFlow's trackable objects, as nested state under the names that its object graph gives them.

A member that saves tensors of its own, such as a table or an iterator, has them under ".ATTRIBUTES":
by attribute, and then by what follows the attribute's name in the tensor's key.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.checkpoint.saveable_compat import get_saveable_name
from tensorflow.python.training.saving.saveable_object_util import trackable_has_serialize_to_tensor

from bundle._core import dtypes
from bundle._core.errors import UnsupportedTypeError
from bundle._core.roles import Role
from bundle._frameworks import adapter, adapter_for
from bundle._frameworks.base import ANY, ATTRIBUTES_KEY, UNTRACKED_KEY, Links, Live, Misfit
from bundle._frameworks.keras_roles import training_roles

Path = tuple[str, ...]


class Trackable(Live):
    def __init__(self, value: Any, untracked: Sequence[Any] = ()) -> None:
        super().__init__(value)
        self._untracked = list(untracked)

    @cached_property
    def _walk(self) -> tuple[dict[Path, Any], dict[int, dict[str, int]]]:
        """Each member at the first path that reaches it, and every edge."""
        members, edges = dict[Path, Any](), dict[int, dict[str, int]]()
        queue, later = deque[tuple[Path, Any]]([((), self.value)]), deque[tuple[Path, Any]]()
        while queue or later:
            path, member = (queue or later).popleft()
            if id(member) in edges:
                continue
            if getattr(member, "get_slot_names", list)():
                raise UnsupportedTypeError(
                    f"the slots of a {type(member).__name__} are not saved; use Keras 3's"
                )
            children = {} if adapter_for(member) else tf.train.TrackableView.children(member)
            members[path], edges[id(member)] = member, {name: id(child) for name, child in children.items()}
            for name, child in children.items():
                # Last, so that a model's weights have the same names with an optimizer as without.
                (later if name == "optimizer" else queue).append(((*path, name), child))
        return members, edges

    def _tree(self, own_tensors: Callable[[Any], Any]) -> Any:
        root: dict[str, Any] = {}
        for path, member in self._walk[0].items():
            if adapter_for(member):
                _put(root, path, member)
            elif trackable_has_serialize_to_tensor(member):
                _put(root, (*path, ATTRIBUTES_KEY), own_tensors(member))
            elif member._gather_saveables_for_checkpoint():
                raise UnsupportedTypeError(f"only TensorFlow can save the {type(member).__name__} at {path}")
        return root

    def take(self) -> Any:
        tree = self._tree(lambda member: _attributes(member, _storable))
        return tree | ({UNTRACKED_KEY: self._untracked} if self._untracked else {})

    def template(self, saved: Callable[[], Any]) -> Any:
        """A table's size is whatever was saved."""
        checkpoints = [member for member in self._walk[0].values() if isinstance(member, tf.train.Checkpoint)]
        for checkpoint in checkpoints if "save_counter" in _names_in(saved()) else checkpoints[:1]:
            _ = checkpoint.save_counter  # This makes it, as TensorFlow's own restore does.
        del self._walk
        tree = self._tree(lambda member: _attributes(member, _Unsized))
        return tree | ({UNTRACKED_KEY: self._untracked} if self._untracked else {})

    def put(self, state: Any) -> Any:
        for path, member in self._walk[0].items():
            if not adapter_for(member) and trackable_has_serialize_to_tensor(member):
                node = state
                for name in (*path, ATTRIBUTES_KEY):
                    node = node[name]
                legacy = get_saveable_name(member)
                tensors = node[legacy] if legacy else node
                if not any(isinstance(tensor, _Unsized) for tensor in tensors.values()):
                    _restore(member, tensors)
        return self.value

    def roles(self) -> Mapping[int, Role]:
        return training_roles(self._walk[0].values())

    def links(self) -> Links | None:
        members, edges = self._walk
        return Links(edges, {path: id(member) for path, member in members.items()}, list(members.values()))


class _Unsized(Live):
    """In a template, a tensor of any shape. It stays there if nothing was saved for it."""

    def take(self) -> Any:
        return self.value

    def template(self, saved: Callable[[], Any]) -> Any:
        if getattr(saved(), "dtype_name", None) != self.value.dtype.name:
            raise Misfit(f"is a tensor of {self.value.dtype.name}, but something else was saved")
        return ANY

    def put(self, state: Any) -> Any:
        if self.value.dtype != tf.variant:
            return state if tf.is_tensor(state) else adapter("tensorflow").from_numpy(np.asarray(state), "")
        message = tensor_pb2.TensorProto(
            dtype=tf.variant.as_datatype_enum, tensor_shape=tf.TensorShape(state.shape).as_proto()
        )
        for element in state.flat:
            message.variant_val.add().ParseFromString(element)
        return tf.io.parse_tensor(message.SerializeToString(), tf.variant)


def _names_in(saved: Any) -> set[Any]:
    inner = saved.values() if isinstance(saved, Mapping) else ()
    return {name for child in inner for name in _names_in(child)}.union(saved if inner else ())


def _restore(member: Any, tensors: Mapping[str, Any]) -> None:
    if isinstance(member, tf.train.experimental.PythonState):
        (text,) = tensors.values()
        member.deserialize(text.numpy())
    else:
        member._restore_from_tensors(tensors)


def _put(root: dict[str, Any], path: Path, value: Any) -> None:
    for name in path[:-1]:
        root = root.setdefault(name, {})
    root[path[-1]] = value


def _attributes(member: Any, convert: Callable[[Any], Any]) -> dict[str, Any]:
    tensors = member._serialize_to_tensors()
    if not all(map(tf.is_tensor, tensors.values())):
        raise UnsupportedTypeError(f"only TensorFlow can save the slices of a {type(member).__name__}")
    converted, legacy = {name: convert(tensor) for name, tensor in tensors.items()}, get_saveable_name(member)
    return {legacy: converted} if legacy else converted


def _storable(tensor: Any) -> Any:
    if tensor.dtype != tf.variant:
        return tensor
    # Each element's size as a varint, and then the elements: the same layout as strings have.
    message = tensor_pb2.TensorProto.FromString(tf.io.serialize_tensor(tensor).numpy())
    message.dtype = tf.string.as_datatype_enum
    elements = (
        np.asarray(tf.io.parse_tensor(message.SerializeToString(), tf.string).numpy(), object)
        .reshape(-1)
        .tolist()
    )
    return np.array(elements, dtypes.BY_NAME["variant"].numpy).reshape(tensor.shape)
