"""Tells a checkpoint's damage from any other failure, and falls back over damaged steps."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from bundle._checkpoint import checksums
from bundle._core.errors import CorruptError, SliceError
from bundle._core.reporting import bullets, notify
from bundle._core.tensors import Tensors
from bundle._storage import Location

T = TypeVar("T")
C = TypeVar("C")

# Any other failure, such as a denied permission, says nothing against a step, so it is raised.
DAMAGE = (CorruptError, SliceError, FileNotFoundError)


def damage_in(open_it: Callable[[], Tensors]) -> Exception | None:
    """Reads every byte."""
    try:
        with open_it() as tensors:
            keys, problems, _ = tensors.audit()
            tensors.verify([(key, None, None) for key in keys])
            _ = tensors.context
    except DAMAGE as error:
        return error
    return CorruptError(problems[0]) if problems else None


def as_damage(error: Exception, open_it: Callable[[], Tensors], path: Location) -> Exception:
    """Returns the error of a restore if the checkpoint is damaged, and otherwise raises it.

    A restore runs the caller's own `load_state_dict`, which can raise anything that a reader can.
    """

    def open_checked() -> Tensors:
        checksums.expect_sound_weights(path)
        return open_it()

    if damage_in(open_checked) is None:
        raise error
    return error


def first_intact(choices: Sequence[C], attempt: Callable[[C], T | Exception], where: object) -> T:
    """The result for the first choice that is not damaged. `attempt` returns the damage that it finds."""
    skipped = []
    for choice in choices:
        if not isinstance(result := attempt(choice), Exception):
            return result
        skipped.append(f"{choice}: {result}")
        notify(f"skipped the damaged {skipped[-1]}")
    raise CorruptError(bullets(f"no checkpoint in {where} is intact:", skipped))
