"""Notices, risks and progress, sent from deep inside an operation to whoever started it."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import repeat
from typing import Any, TypeVar

from bundle._core.errors import RiskError

T = TypeVar("T")

_MAX_BULLETS = 40
_DIGITS = re.compile(r"([0-9]+)")


class Notice(UserWarning):
    """The operation went ahead, with something that its caller should know."""


on_notice: ContextVar[Callable[[str], object] | None] = ContextVar("on_notice", default=None)
on_risk: ContextVar[Callable[[str], object] | None] = ContextVar("on_risk", default=None)
on_progress: ContextVar[Callable[[int], object] | None] = ContextVar("on_progress", default=None)


@contextmanager
def listening(channel: ContextVar[T], listener: T) -> Iterator[None]:
    token = channel.set(listener)
    try:
        yield
    finally:
        channel.reset(token)


def notify(text: str) -> None:
    if listener := on_notice.get():
        listener(text)
    else:
        warnings.warn(printable(text, keep="\n"), Notice, stacklevel=2)


def risk(*reasons: str) -> None:
    """Refuses a result that may be wrong, unless whoever asked for it has allowed that."""
    if listener := on_risk.get():
        for reason in reasons:
            listener(reason)
    elif reasons:
        heading = (
            "the result would lose something or be wrong; a save with allow_loss (--allow-loss) accepts that:"
        )
        raise RiskError(bullets(heading, reasons))


def without_secrets(text: str) -> str:
    """Takes the password and the query out of each URL."""
    return re.sub(
        r"(\w://[^\s?'\"]*)\?[^\s'\"]*",
        r"\1",
        re.sub(r"://[^/\s@:]*:[^/\s]*@|(?<=http)(s?)://[^/\s]*@", r"\1://", text),
    )


def advance(nbytes: int) -> None:
    if listener := on_progress.get():
        listener(nbytes)


def printable(text: str, keep: str = "") -> str:
    """Escape whatever a terminal would act on, except the characters in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def listed(names: Sequence[object], most: int = 8, spell: Callable[[Any], str] = repr) -> str:
    """A list for a message, cut short if it is long."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(spell, names[:most])) + rest


def bullets(heading: str, lines: Sequence[str]) -> str:
    rest = [f"and {len(lines) - _MAX_BULLETS:,} more"] if len(lines) > _MAX_BULLETS else []
    return "\n  ".join([heading, *lines[:_MAX_BULLETS], *rest])


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorts the names so that "layer 2" comes before "layer 10"."""
    given = list(names)
    # The numbers of all the names are padded in one pass over one text.
    parts = _DIGITS.split("\0".join(name.replace("\0", "\1") for name in given))
    parts[1::2] = map(str.zfill, parts[1::2], repeat(20))
    padded = "".join(parts).split("\0")
    return [given[at] for at in sorted(range(len(given)), key=padded.__getitem__)]


def unknown(what: str, name: Any, known: Collection[str]) -> str:
    """Describes a name that is not one of those known, with the nearest that is."""
    from difflib import get_close_matches

    completions = [word for word in known if word.startswith(str(name))]
    nearest = get_close_matches(str(name), completions or known, 1, 0.5)
    return f"there is no {what} {name!r}" + (
        f"; the nearest is {nearest[0]!r}" if nearest else f"; choose from {listed(list(known), 30)}"
    )
