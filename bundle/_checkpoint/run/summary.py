"""The state file's summary of a run, which spares a scan from opening each step; see docs/format.md.

It also outlives the steps. So it keeps the tip when the newest step is deleted, and tells what a damaged
step held.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bundle._checkpoint.run.names import series_and_step
from bundle._checkpoint.run.note import MALFORMED, Note, decoded, id_from, nonfinite_from
from bundle._checkpoint.run.side_files import score_named
from bundle._checkpoint.run.step import Score, Step
from bundle._core.checksum import crc32c
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._formats.weight_maps import is_plain_name

_VERSION = 1
_MAX_SIZE = 4 << 20  # Every save writes it. Whatever does not fit is read from its own file.


class Summary(NamedTuple):
    tip: Note
    steps: Mapping[str, Step]  # By name.
    scores: Mapping[str, Score]  # By the name of their file.


def encoded(tip: Note, steps: Sequence[Step], scores: Mapping[str, Score]) -> tuple[str, Summary]:
    """Returns one line of text, and the part of what was given that it holds. The newest step is first."""
    rows = [(step.name, step[2:]) for step in steps if not step.is_unread]
    files = [(name, score.metrics) for name, score in scores.items() if not score.is_damaged]
    while True:
        fields = {"version": _VERSION, "tip": tip.fields(), "steps": dict(rows), "scores": dict(files)}
        text = json.dumps(fields, separators=(",", ":"))
        if len(text) <= _MAX_SIZE or not (rows or files):
            break
        rows, files = rows[: len(rows) // 2], files[: len(files) // 2]
    by_name = {step.name: step for step in steps}
    summary = Summary(
        tip, {name: by_name[name] for name, _ in rows}, {name: scores[name] for name, _ in files}
    )
    return f"{crc32c(text.encode()):08x} {text}", summary


def parsed(line: str, where: object) -> Summary:
    checksum, _, text = line.partition(" ")
    if checksum != f"{crc32c(text.encode(errors='replace')):08x}":
        raise CorruptError(f"{where}: its summary of the run fails its checksum")
    try:
        fields = json.loads(text)
        if (version := fields["version"]) != _VERSION:
            raise UnsupportedError(
                f"{where}: its summary has format version {version!r}; upgrade tensorbundle"
            )
        return Summary(
            decoded(fields["tip"], where),
            {name: _step(name, *row) for name, row in fields["steps"].items()},
            {name: score_named(name, metrics) for name, metrics in fields["scores"].items()},
        )
    except (*MALFORMED, AssertionError):
        raise CorruptError(f"{where}: its summary of the run is malformed") from None


def _step(name: str, key: str, serial: int, run: str, branch: str, is_ours: bool, *numbers: Any) -> Step:
    (metrics, nonfinite), number = numbers, series_and_step(name)[1]
    if number is None or not (is_plain_name(name) and key):
        raise ValueError(f"{name!r} is no step")
    metrics = None if metrics is None else {metric: float(value) for metric, value in metrics.items()}
    return Step(
        number,
        name,
        id_from(key),
        int(serial),
        str(run),
        str(branch),
        bool(is_ours),
        metrics,
        nonfinite_from(nonfinite),
    )
