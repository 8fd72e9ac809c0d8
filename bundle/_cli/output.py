"""Everything that reaches the terminal passes through here, so that a file's text stays text."""

import json
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import numpy as np

from bundle._core.reporting import listening, on_notice, on_progress, printable
from bundle._frameworks.base import Named

_MAX_NOTICES = 20
EIGHTHS = " ▏▎▍▌▋▊▉"


def write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def say(*lines: str) -> None:
    for line in lines:
        write(sys.stdout, printable(line))


def warn(message: str) -> None:
    """Only an indented line may continue a message, so a file's text cannot pose as a new one."""
    write(sys.stderr, "\n  ".join(map(printable, message.split("\n  "))))


@contextmanager
def notices() -> Iterator[None]:
    """Prints them as they come, up to a point."""
    count = 0

    def tell(text: str) -> None:
        nonlocal count
        count += 1
        if count <= _MAX_NOTICES:
            warn(f"note: {text}")

    try:
        with listening(on_notice, tell):
            yield
    finally:
        if count > _MAX_NOTICES:
            warn(f"note: and {counted(count - _MAX_NOTICES, 'more note')}")


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def say_json(document: Any) -> None:
    write(sys.stdout, json.dumps(_jsonable(document), indent=2))


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Named):
        value = value.value
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, dict):
        return {str(key): _jsonable(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(child) for child in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int) and value.bit_length() > 1000:
        return hex(value)
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)  # JSON has no such number.
    return value if value is None or isinstance(value, str | int | float) else str(value)


def brief(value: Any, most: int = 60) -> str:
    value = value.value if isinstance(value, Named) else value
    text = (
        hex(value)
        if isinstance(value, int) and value.bit_length() > 1000
        else " ".join(repr(value).split("\n"))
    )
    return text if len(text) <= most else text[: most - 3] + "..."


def bar(fraction: float, width: int) -> str:
    """Anything above zero shows."""
    eighths = math.ceil(8 * width * fraction)
    if not (sys.stdout.encoding or "utf-8").lower().startswith("utf"):
        return "#" * math.ceil(eighths / 8)
    return ("█" * (eighths // 8) + EIGHTHS[eighths % 8]).rstrip()


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{nbytes} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spelt(region: Sequence[slice]) -> str:
    return (
        "[" + ", ".join(":" if axis.start is None else f"{axis.start}:{axis.stop}" for axis in region) + "]"
    )


@contextmanager
def progress(action: str, total: int | None) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from tqdm import tqdm

    drawn = tqdm(desc=action, total=total, unit="B", unit_scale=True, unit_divisor=1024, leave=False)
    lock = threading.Lock()

    def advance(nbytes: int) -> None:
        with lock:
            drawn.update(nbytes)

    held: list[str] = []
    tell = on_notice.get() or warn
    try:
        with listening(on_progress, advance), listening(on_notice, held.append):
            yield
    finally:
        drawn.close()
        for notice in held:
            tell(notice)
