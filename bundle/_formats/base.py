"""The interface of a format. Its package exports a `FORMAT`, and nothing else tells formats apart."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from bundle._core.tensors import Tensors
from bundle._storage import Location

if TYPE_CHECKING:
    from concurrent.futures import Executor


class SaveOptions(NamedTuple):
    durable: bool = True
    max_shard_size: int | None = None
    split_any_dtype: bool = False
    allow_loss: bool = False
    block_checksums: bool | None = None
    executor: "Executor | None" = None
    compress: bool = False
    against: Tensors | None = None
    compression: Any = None  # For the bundle's writer: what `plan_save` has made of those two.


class SavePlan(NamedTuple):
    tensors: Tensors  # As they will be written.
    shards: int
    write: Callable[[Location], None]  # Takes the target, or its stand-in in another folder.
    twins: Mapping[str, str] = {}  # Each tensor that will share an earlier one's bytes.


class Writer(NamedTuple):
    dtypes: Collection[str]
    plan: Callable[[Tensors, Location, SaveOptions], SavePlan]  # Raises for whatever its reader would refuse.
    refuses: Callable[[Any], str | None] | None = None  # Describes a plain value that it cannot hold.
    carries: Callable[[Tensors], Collection[str]] = lambda _: ()  # The omitted values that it copies unread.
    keeps_graph: bool = False
    keeps_metadata: bool = False


class Probe:
    """A file that is being identified."""

    def __init__(self, location: Location) -> None:
        self.name, self.file = location.name, location.open()
        self.start = self.file.read(0, min(self.file.size, 512))

    @cached_property
    def first_member(self) -> str | None:
        """The name of a zip's first member, which can be read even if the file is cut short."""
        if not self.start.startswith(b"PK\x03\x04"):
            return None
        return self.start[30:][: int.from_bytes(self.start[26:28], "little")].decode(errors="replace")

    @cached_property
    def members(self) -> list[str]:
        """The names of all of a zip's members."""
        from bundle._formats.zips import members_of

        return [] if self.first_member is None else [m.orig_filename for m in members_of(self.file)]


# The checkpoints among a folder's files: the name that opens each, and its other files. A set of files
# that has no index goes by a name with a star in it.
Among = Callable[[Location, list[str]], Mapping[str, Collection[str]]]


class Format(NamedTuple):
    """Its reader and writer are given as "module:name", so that identifying a file imports neither."""

    name: str
    reader: str
    claims: Callable[[Probe], bool] = lambda _: False  # No two formats may claim one file.
    among: Among = lambda *_: {}
    suffixes: tuple[str, ...] = ()  # A destination with one of these names this format.
    writer: str | None = None

    def writing(self) -> Writer:
        writer: Writer = resolve_name(self.writer or "")
        return writer

    def open(self, location: Location) -> Tensors:
        tensors: Tensors = resolve_name(self.reader)(location)
        return tensors
