"""Agreement between the processes of a job, through their framework's own collectives."""

import itertools
import pickle
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from bundle._core.errors import BundleError
from bundle._state.ranked import RankInJob, job, place_in_job
from bundle._storage import Location
from bundle._storage.commit import stage

T = TypeVar("T")
R = TypeVar("R")

_TIMEOUT_MS = 30 * 60 * 1000  # torch's default.
_SHARING_SECONDS = 5  # For a network mount to show a new file.


class _Outcome(NamedTuple):
    value: Any
    error: Exception | None = None


class Ranks:
    """A job of one process."""

    rank = 0
    size = 1
    are_stages: bool | None = None  # Whether they are a pipeline's, once a save has shown that.

    @property
    def place(self) -> RankInJob:
        return RankInJob(self.rank, self.size)

    def gather_and_broadcast(self, report: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Every rank reports, rank 0 decides, and all get the decision. Any failure raises everywhere."""
        return decide([report()])

    def on_first(self, job: Callable[[], T]) -> T:
        """The first rank does the job. Every rank gets its result, or its error."""
        return self.gather_and_broadcast(lambda: None, lambda _: job())

    def highest(self, number: int) -> int:
        """The highest of the ranks' numbers. The exchange is cheap enough for every step of a loop."""
        return number

    def close(self) -> None:
        pass


class _Several(Ranks, ABC):
    @abstractmethod
    def _gather(self, message: bytes) -> list[bytes]:
        """Every rank's message on rank 0; nothing elsewhere."""

    @abstractmethod
    def _broadcast(self, message: bytes) -> bytes:
        """Rank 0's message."""

    def gather_and_broadcast(self, report: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        reported = _attempt(report)
        reports: list[_Outcome] = [
            pickle.loads(message) for message in self._gather(self._portable(reported))
        ]
        decision = _Outcome(None)
        if self.rank == 0:
            failed = next((outcome for outcome in reports if outcome.error), None)
            decision = failed or _attempt(lambda: decide([outcome.value for outcome in reports]))
        shared: _Outcome = pickle.loads(self._broadcast(self._portable(decision)))
        if error := reported.error or decision.error or shared.error:
            raise error
        result: R = shared.value
        return result

    def highest(self, number: int) -> int:
        numbers = self._gather(b"%d" % number)
        return int(self._broadcast(b"%d" % max(map(int, numbers), default=0)))

    def _portable(self, outcome: _Outcome) -> bytes:
        error = outcome.error
        if error is not None and not getattr(error, "__notes__", None):
            if not isinstance(error, BundleError | OSError | ValueError | TypeError):
                error = BundleError(repr(error))  # Its own class may not survive a pickle.
            error.add_note(f"on rank {self.rank}")
        return pickle.dumps(outcome._replace(error=error))


def _attempt(action: Callable[[], Any]) -> _Outcome:
    try:
        return _Outcome(action())
    except Exception as error:
        return _Outcome(None, error)


def _timeout_of_job(distributed: Any) -> timedelta:
    """A new group would wait 30 minutes, however much longer the job allows."""
    world, waits = distributed.group.WORLD, [timedelta(milliseconds=_TIMEOUT_MS)]
    for device in getattr(world, "_device_types", ()):
        with suppress(AttributeError, RuntimeError):
            waits.append(world._get_backend(device).options._timeout)
    return max(waits)


class _Torch(_Several):
    def __init__(self, distributed: Any) -> None:
        self._distributed, self.rank, self.size = (
            distributed,
            distributed.get_rank(),
            distributed.get_world_size(),
        )
        # Its own group, or a background save would interleave with the training loop's collectives.
        self._group = distributed.new_group(backend="gloo", timeout=_timeout_of_job(distributed))

    def _gather(self, message: bytes) -> list[bytes]:
        messages = [b""] * self.size if self.rank == 0 else None
        self._distributed.gather_object(message, messages, dst=0, group=self._group)
        return messages or []

    def _broadcast(self, message: bytes) -> bytes:
        messages = [message]
        self._distributed.broadcast_object_list(messages, src=0, group=self._group)
        return messages[0]

    def highest(self, number: int) -> int:
        value = sys.modules["torch"].tensor([number], device="cpu")
        self._distributed.all_reduce(value, self._distributed.ReduceOp.MAX, self._group)
        return int(value)

    def close(self) -> None:
        with suppress(ValueError, AssertionError):  # It went with the job's own group.
            if self._distributed.is_initialized():
                self._distributed.destroy_process_group(self._group)
        self._group = None


class _Jax(_Several):
    """Uses the coordination service's key-value store, which is safe off the main thread."""

    _groups = itertools.count()

    def __init__(self, state: Any) -> None:
        self._client, (self.rank, self.size) = state.client, place_in_job()
        self._name, self._rounds = f"tensorbundle/{next(self._groups)}", itertools.count()

    def _take(self, key: str) -> bytes:
        message: bytes = self._client.blocking_key_value_get_bytes(key, _TIMEOUT_MS)
        self._client.key_value_delete(key)
        return message

    def _gather(self, message: bytes) -> list[bytes]:
        stem = f"{self._name}/{next(self._rounds)}"
        if self.rank:
            self._client.key_value_set_bytes(f"{stem}/{self.rank}", message)
            return []
        return [message, *(self._take(f"{stem}/{rank}") for rank in range(1, self.size))]

    def _broadcast(self, message: bytes) -> bytes:
        stem = f"{self._name}/{next(self._rounds)}"
        if self.rank:
            return self._take(f"{stem}/{self.rank}")
        for rank in range(1, self.size):
            self._client.key_value_set_bytes(f"{stem}/{rank}", message)
        return message


def expect_shared(ranks: Ranks, folder: Location) -> None:
    """Raises on every rank unless each finds, in the folder that it names, a file that the first makes."""

    def make() -> str:
        staging = cleanup.enter_context(stage(folder / "ranks", durable=False))
        (mark := staging.share().fresh_name()).write(b"?", durable=False)
        return mark.name

    def find() -> tuple[str, bool]:
        deadline = time.monotonic() + _SHARING_SECONDS
        while not (is_seen := (folder / name).exists()) and time.monotonic() < deadline:
            time.sleep(0.2)
            folder.names()  # A listing refreshes what a network mount has cached.
        return str(folder), is_seen

    def judge(reports: list[tuple[str, bool]]) -> None:
        for rank, (path, is_seen) in enumerate(reports):
            if not is_seen:
                raise BundleError(
                    f"the ranks do not share one folder: {path} on rank {rank} is not rank 0's {folder}. "
                    "Name a shared folder or a store, or pass distributed=False for a run of each rank's own"
                )

    with ExitStack() as cleanup:
        name = ranks.on_first(make)
        ranks.gather_and_broadcast(find, judge)


def of_this_job() -> Ranks:
    """Every rank must call this at the same point."""
    framework, handle = job()
    return _Torch(handle) if framework == "torch" else _Jax(handle) if framework == "jax" else Ranks()
