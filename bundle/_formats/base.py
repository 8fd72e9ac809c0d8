"""What a format's package says of it. `_api` has the list of formats, and nothing else knows them apart."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from bundle._core.tensors import Tensors
from bundle._storage import Location, ReadFile

if TYPE_CHECKING:
    from concurrent.futures import Executor


class SaveOptions(NamedTuple):
    durable: bool = True
    max_shard_size: int | None = None
    split_any_dtype: bool = False
    allow_loss: bool = False
    block_checksums: bool | None = None
    executor: "Executor | None" = None


class SavePlan(NamedTuple):
    tensors: Tensors  # As they will be written.
    shards: int
    write: Callable[[Location], None]  # Takes the target, or its stand-in in another folder.


class Writer(NamedTuple):
    dtypes: Collection[str]
    plan: Callable[[Tensors, Location, SaveOptions], SavePlan]
    files: Callable[[Location], list[Location]]  # Any of which shows that there is a checkpoint to replace.
    refuses: Callable[[Any], str | None] | None = None  # Describes a plain value that it cannot hold.
    carries: Callable[[Tensors], Collection[str]] = lambda _: ()  # The omitted values that it copies unread.
    keeps_graph: bool = False
    keeps_metadata: bool = False


class Format(NamedTuple):
    name: str
    open: Callable[[Location], Tensors]
    recognises: Callable[[ReadFile, bytes], bool] = lambda *_: False  # Given a file and its first bytes.
    # The checkpoints among a folder's files, each with the files that it is made of.
    among: Callable[[Location, list[str]], Mapping[str, Collection[str]]] = lambda *_: {}
    suffixes: tuple[str, ...] = ()  # That pick it for writing.
    writer: Callable[[], Writer] | None = None  # A function, so that reading imports no writer.
