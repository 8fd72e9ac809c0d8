"""What the rest of the package needs from a framework."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from bundle._core.dtypes import Array, DType
from bundle._core.region import Box, Shape, Spelling, index
from bundle._core.roles import Role

ANY: Any = object()  # In a template: take whatever was saved there, as new objects.
KEEP: Any = object()  # In a template: what was saved there is not this process's.
# Keys in a TensorFlow object's state: a member's own tensors, and those that TensorFlow does not track.
ATTRIBUTES_KEY, UNTRACKED_KEY = ".ATTRIBUTES", ".UNTRACKED"


LEARNED_KEY = ".LEARNED"  # In a Keras object's state, its layers' vocabularies and bins.


# Set by a manager while its ranks restore: the jobs that wait until all of them have succeeded.
awaiting_ranks: ContextVar[list[Callable[[], None]] | None] = ContextVar("awaiting_ranks", default=None)


def when_all_are_restored(job: Callable[[], None]) -> None:
    """For a collective call, which would hang if another rank had met damage and fallen back."""
    if (waiting := awaiting_ranks.get()) is None:
        job()
    else:
        waiting.append(job)


class LocalShard(NamedTuple):
    box: Box
    tensor: Any


# Where a tensor's elements lie: a space, outside which it shares no memory; a start in that; and its
# strides in bytes, or None for row-major.
Footprint = tuple[Hashable, int, Shape | None]


@dataclass(frozen=True)
class Named:
    """A framework's own sort of plain value, such as a dtype, in a form that needs no import."""

    kind: str  # The framework's name, a dot and the class's.
    value: Any


class Misfit(Exception):
    """What was saved cannot go into a live object. The message follows the object's path."""


class Unrestorable(Misfit):
    """The object can only stay as it is, which `strict=False` allows."""


class Links(NamedTuple):
    """Every edge between a TensorFlow object's members, of which its state is only a spanning tree."""

    edges: Mapping[int, Mapping[str, int]]
    places: Mapping[tuple[Any, ...], int]  # The member at each path of the state.
    members: Sequence[Any]  # Kept alive, as they are told apart by `id`.


class Live(ABC):
    """A caller's object that is saved as the plain state that stands for it, and restored from that."""

    is_last = False  # Whether restoring other objects could disturb it.
    may_reject = False  # Whether `put` runs the caller's own code, and reads nothing else of the template.
    # Set by whoever saves or restores it: the whole state, and whether all ranks are saving together.
    surroundings: Any = None
    is_joint = False
    is_staged = False  # Whether the ranks are a pipeline's stages, which hold different parameters.
    path: tuple[Any, ...] = ()  # Its place in the template, set by whoever restores it.
    # Set by whoever restores it from a flat checkpoint with no object graph: see `Context.places`.
    places: Mapping[str, str] | None = None

    def __init__(self, value: Any) -> None:
        self.value = value
        # Set by whoever restores it: what its caller's `skip` and `fresh` say of a path in the whole state.
        self.skips: Callable[[tuple[Any, ...]], bool] = lambda _: False
        self.may_stay: Callable[[tuple[Any, ...]], bool] = self.skips

    @abstractmethod
    def take(self) -> Any: ...

    def template(self, saved: Callable[[], Any]) -> Any:
        """What to fill, changing nothing. `saved` gives the stored state, with each tensor's `TensorInfo`."""
        return self.take()

    @abstractmethod
    def put(self, state: Any) -> Any:
        """The object with that state: the same one, unless it is immutable."""

    def lacking(self, path: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        """After `template`: the paths of its parts for which nothing was saved, if that hides them."""
        return []

    def links(self) -> Links | None:
        return None

    def roles(self) -> Mapping[int, Role]:
        """By their `id`, those of its variables that are no weights of a model."""
        return {}

    def members(self) -> Sequence[Any]:
        """The objects in it that must be seen before they run; see `live.watch`."""
        return ()

    def stage_mark(self) -> Hashable:
        """A value that differs between a pipeline's stages. Only a job of several ranks asks for it."""
        return None

    def buffers(self) -> Collection[Any]:
        """The keys of its state that are a model's buffers. Asked only in a job of several ranks."""
        return ()


class Adapter(ABC):
    stream_bytes = sys.maxsize  # The most host memory that `chunks` takes.
    pins_buffers = False  # Whether it has `pinned_buffers` for the tensors that are on a device.

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether it is a tensor. The answer must depend only on its type."""

    @abstractmethod
    def kind(self, tensor: Any) -> str:
        """What `convert` needs to give the tensor back."""

    @abstractmethod
    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        """Raises UnsupportedTypeError for a tensor that cannot be stored."""

    def label(self, tensor: Any) -> tuple[str, str] | None:
        """A variable's own name, and its role or "". None for a tensor that has no name."""
        return None

    def slices(self, tensor: Any) -> tuple[Spelling, ...]:
        """The slices in which the tensor is to be stored."""
        return ()

    def describe_all(self, tensors: Sequence[Any]) -> tuple[str, list[DType], list[Shape]] | None:
        """The tensors' kind, dtypes and shapes, in columns. None unless all the tensors are ordinary."""
        return None

    def small_arrays(self, tensors: Sequence[Any]) -> list[Array]:
        """As `to_numpy`, for small tensors that `describe_all` has taken. They may be copies."""
        return list(map(self.to_numpy, tensors))

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Array:
        """Shares the tensor's memory if it can, and leaves the tensor as it was."""

    @abstractmethod
    def from_numpy(self, array: Array, detail: str) -> Any:
        """Returns `array` itself if the framework cannot hold its dtype exactly."""

    def local_boxes(self, template: Any) -> Sequence[Box | None]:
        """The parts that this process holds, where None is the whole."""
        return (None,)

    def values_in(self, tensor: Any, box: Box) -> Array:
        """The values in one of the tensor's local boxes, or in any box if it is all here."""
        values: Array = self.to_numpy(tensor)[index(box)]
        return values

    def destinations(self, template: Any) -> Sequence[Array | None]:
        """For each local box, memory to read it into, or None for a new array."""
        return [None] * len(self.local_boxes(template))

    @abstractmethod
    def filled(self, template: Any, arrays: Sequence[Array], kind: str, are_in_place: bool) -> Any:
        """The template with those values, saved as that kind: the same object, unless it is immutable.

        They are in place if they were read into its `destinations`.
        """

    def can_fill_all(self, templates: Sequence[Any]) -> bool:
        """Whether it is quick to see that these, which `describe_all` took, are writable and lie apart."""
        return False

    def filled_with_copies(self, templates: Sequence[Any], arrays: Sequence[Array]) -> Sequence[Any]:
        """As `filled`, for templates of which `can_fill_all` is true, and an array of each one's values."""
        pairs = zip(templates, arrays, strict=True)
        return [self.filled(template, [array], "", False) for template, array in pairs]

    def is_fillable(self, template: Any) -> bool:
        return True

    def blank_like(self, tensor: Any) -> Any:
        """A template of the same kind and placement, whose filling leaves the tensor alone."""
        return tensor

    def footprint(self, tensor: Any) -> Footprint | None:
        """Where in memory the tensor's values lie, or None if that cannot be said."""
        return id(tensor), 0, None

    def place(self, tensor: Any) -> Hashable:
        """Equal for tensors that start at the same memory, sharded ones too. None if that cannot be said."""
        return self.footprint(tensor)

    def changes_in_place(self, template: Any) -> bool:
        return False

    def own_shards(self, tensor: Any) -> list[LocalShard] | None:
        """The parts that this process should write, or None unless the tensor spans processes."""
        return None

    def is_always_local(self, cls: type) -> bool:
        """Whether `own_shards` is None for every tensor of that class."""
        return False

    def is_on_device(self, tensor: Any) -> bool:
        """Whether its values have to be copied to the host, and `start_copy` can do that."""
        return False

    def start_copy(self, tensor: Any) -> Callable[[], Array]:
        """Returns a call that waits for the copy, and gives an array that is the caller's own."""
        raise NotImplementedError

    def chunks(self, tensor: Any, boxes: Iterable[Box]) -> Iterator[Array]:
        """The chunks of a tensor on a device. Another thread may draw them."""
        finish = cache(self.start_copy(tensor))
        return (finish()[index(box)] for box in boxes)

    def for_filling(self) -> "Adapter":
        """An adapter whose `filled` may return before its copy has ended."""
        return self

    def end_run(self, is_last: bool) -> None:
        """Says that all `destinations` so far are `filled`. After the last run, it waits for the copies."""
        return

    def snapshot_buffer(self, tensor: Any) -> tuple[Any, Array] | None:
        """For a tensor that `copy_to_buffers` copies better than NumPy would: a buffer, and its array."""
        return None

    def pinned_buffers(self, tensors: Sequence[Any]) -> list[tuple[Any, Array]]:
        """Makes snapshot buffers for tensors on a device. Their memory is freed with the last of them."""
        raise NotImplementedError

    def release_pinned_memory(self) -> None:
        """Gives the memory of freed buffers back to the system."""
        raise NotImplementedError

    def copy_to_buffers(self, buffers: Sequence[Any], tensors: Sequence[Any]) -> None:
        """Returns once all the copies have ended."""
        raise NotImplementedError

    def live(self, value: object) -> Live | None:
        """The `Live` for one of the framework's own objects that holds tensors."""
        return None

    def composite(self, tensor: Any) -> Live | None:
        """The `Live` for a tensor that is stored as several dense ones."""
        return None

    def global_generators(self, saved: Collection[str] | None) -> dict[str, Any]:
        """Those in use, by name; or those that there are here of the ones that were saved."""
        return {}

    def named(self, value: object) -> Named | None:
        return None

    def revive(self, named: Named) -> Any:
        return named.value
