# Generated from protos/checkpoint.proto by tools/generate_protos.py. Do not edit.
from collections.abc import Iterable

from google.protobuf.internal import containers
from google.protobuf.message import Message

class CheckpointState(Message):
    model_checkpoint_path: str
    all_model_checkpoint_paths: containers.RepeatedScalarFieldContainer[str]
    all_model_checkpoint_timestamps: containers.RepeatedScalarFieldContainer[float]
    last_preserved_timestamp: float
    def __init__(self, *, model_checkpoint_path: str | None = ..., all_model_checkpoint_paths: Iterable[str] | None = ..., all_model_checkpoint_timestamps: Iterable[float] | None = ..., last_preserved_timestamp: float | None = ...) -> None: ...

class Child(Message):
    node_id: int
    local_name: str
    def __init__(self, *, node_id: int | None = ..., local_name: str | None = ...) -> None: ...

class Attribute(Message):
    name: str
    full_name: str
    checkpoint_key: str
    def __init__(self, *, name: str | None = ..., full_name: str | None = ..., checkpoint_key: str | None = ...) -> None: ...

class Slot(Message):
    original_variable_node_id: int
    slot_name: str
    slot_variable_node_id: int
    def __init__(self, *, original_variable_node_id: int | None = ..., slot_name: str | None = ..., slot_variable_node_id: int | None = ...) -> None: ...

class Flag(Message):
    value: bool
    def __init__(self, *, value: bool | None = ...) -> None: ...

class Node(Message):
    children: containers.RepeatedCompositeFieldContainer[Child]
    attributes: containers.RepeatedCompositeFieldContainer[Attribute]
    slot_variables: containers.RepeatedCompositeFieldContainer[Slot]
    registered_saver: bytes
    has_checkpoint_values: Flag
    def __init__(self, *, children: Iterable[Child] | None = ..., attributes: Iterable[Attribute] | None = ..., slot_variables: Iterable[Slot] | None = ..., registered_saver: bytes | None = ..., has_checkpoint_values: Flag | None = ...) -> None: ...

class ObjectGraph(Message):
    nodes: containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, *, nodes: Iterable[Node] | None = ...) -> None: ...
