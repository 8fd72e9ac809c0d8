"""What the rest of the package needs from a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from bundle._core.dtypes import Array, DType
from bundle._core.region import Box, Shape, whole

# Returns the stored values in a box, in the given array if there is one.
ReadBox = Callable[[Box, Array | None], Array]


class Shard(NamedTuple):
    box: Box
    tensor: Any


class Adapter(ABC):
    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def kind(self, tensor: Any) -> str:
        """What `convert` needs to give the tensor back."""

    @abstractmethod
    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        """Raises UnsupportedTypeError for a tensor that cannot be stored."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Array:
        """Shares the tensor's memory if it can."""

    @abstractmethod
    def from_numpy(self, array: Array, detail: str) -> Any:
        """Returns `array` itself if the framework cannot hold its dtype exactly."""

    @abstractmethod
    def fill(self, template: Any, read: ReadBox) -> Any:
        """The template with new values: the same object, unless it is immutable."""

    def is_fillable(self, template: Any) -> bool:
        return True

    def local_boxes(self, tensor: Any) -> list[Box]:
        """The parts that this process holds."""
        return [whole(self.describe(tensor)[1])]

    def own_shards(self, tensor: Any) -> list[Shard] | None:
        """The parts that this process should write, or None unless the tensor spans processes."""
        return None
