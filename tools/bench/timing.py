"""The method: interleaved contenders, warmed memory, checked results."""

import gc
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

RUNS = 7
MIB = 1 << 20
OURS = "ours"


@dataclass
class Row:
    """`ours` and `theirs` are each the best and the median. With no peer, the target is an amount."""

    work: str
    unit: str
    ours: tuple[float, float]
    peer: str = ""
    theirs: tuple[float, float] | None = None
    target: float | None = None


def warm_memory(size: int = 1200 * MIB) -> None:
    """On a virtual machine, the first touch of a page costs more than the I/O that fills it."""
    np.ones(size, np.uint8)
    # malloc sorts freed blocks during later calls, which would charge one contender for another's frees.
    for _ in range(200):
        bytearray(100_000)


def fresh_folder(name: str) -> None:
    shutil.rmtree(name, ignore_errors=True)
    os.mkdir(name)
    os.sync()


def summary(values: list[float]) -> tuple[float, float]:
    return min(values), statistics.median(values)


def race(
    contenders: Mapping[str, Callable[[], Any]],
    before: Callable[[], object] = lambda: None,
    check: Callable[[str, Any], object] = lambda *_: None,
    runs: int = RUNS,
    warm: int = 1200 * MIB,
) -> dict[str, tuple[float, float]]:
    """Milliseconds for each contender. The first round is checked, and is not counted."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for run in range(runs + 1):
        for name, contender in contenders.items():
            before()
            gc.collect()
            warm_memory(warm)
            start = time.perf_counter()
            result = contender()
            times[name].append(1000 * (time.perf_counter() - start))
            if run == 0:
                check(name, result)
            del result
    return {name: summary(values[1:]) for name, values in times.items()}


def against(
    work: str, times: Mapping[str, tuple[float, float]], targets: Mapping[str, float]
) -> Iterator[Row]:
    for peer, theirs in times.items():
        if peer != OURS:
            yield Row(work, "ms", times[OURS], peer, theirs, targets.get(peer))


def expect_equal(found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if found.keys() != expected.keys() or not all(
        np.array_equal(found[key], expected[key]) for key in expected
    ):
        raise AssertionError("a contender returned the wrong values")


_PEAK = """
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) / 1024
"""


def peak_mib(code: str, setup: str | None = None) -> tuple[float, float]:
    """A fresh process's peak resident memory; with `setup`, the growth after it."""
    reset = "open('/proc/self/clear_refs', 'w').write('5'); start = peak()" if setup else "start = 0"
    script = "\n".join(
        [_PEAK, "import bundle, numpy as np", setup or "", reset, code, "print(peak() - start)"]
    )
    peak = float(subprocess.check_output([sys.executable, "-c", script], text=True).split()[-1])
    return peak, peak


def verb(*arguments: str) -> str:
    """Code that runs the command line."""
    return f"from bundle._cli import command; command({list(arguments)!r}, standalone_mode=False)"
