import math
from collections.abc import Hashable
from datetime import datetime
from typing import Any

import click

from bundle._checkpoint.load import as_tensors
from bundle._checkpoint.run import Run
from bundle._cli import options, output
from bundle._core.errors import BundleError
from bundle._core.finite import NAN
from bundle._core.reporting import listed
from bundle._formats.bundle.index import data_files_among
from bundle._storage import Location, Options, resolve
from bundle._training.divergence import levels_in
from bundle._training.evaluators import score_files
from bundle._training.folder import StepFolder

_BAR_WIDTH = 8


@click.command()
@click.argument("run")
@click.option("--nan", "finds_nan", is_flag=True, help="Read each step, and name the tensors that hold NaN.")
@options.as_json
@options.storage_options
def steps(run: str, finds_nan: bool, as_json: bool, storage_options: Options) -> None:
    """List a run's steps, with their times, sizes and metrics."""
    found = Run.at(resolve(run, storage_options), is_declared=True)
    if not found.steps:
        raise BundleError(f"there are no steps in {found.location}")
    data, seen = data_files_among(found.listing.names), set[Hashable]()
    with output.progress("reading", None):
        rows: list[dict[str, Any]] = [
            {
                "step": step,
                "abandoned": step in found.abandoned,
                **_described(found.path(step), data[name], finds_nan, seen),
            }
            for step, name in found.steps.items()
        ]
    if score_files(found.listing.names):
        (folder := StepFolder(found.location)).survey(found.listing)
        for row in rows:
            row["metrics"] |= folder.scores(row["step"])
    if as_json:
        output.say_json({"steps": rows})
    else:
        _print(rows)
    if any(row["problem"] for row in rows):
        raise SystemExit(1)


def _described(path: Location, data: set[str], finds_nan: bool, seen: set[Hashable]) -> dict[str, Any]:
    """`seen` gathers the files of earlier steps, which this one may share."""
    files = [path + ".index", *(path.folder / name for name in data)] if data else _files_at(path)
    seconds = path.storage.modified(files[0].path) or path.storage.modified(files[-1].path)
    versions = [file.version() or (0,) for file in files]
    added = [own for own in versions if own not in seen or not path.storage.has_links]
    seen.update(versions)
    row: dict[str, Any] = {
        "time": datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
        if seconds
        else None,
        "nbytes": sum(version[0] for version in versions),
        "added": sum(version[0] for version in added),
        "metrics": {},
        "problem": None,
    }
    try:
        with as_tensors(path) as tensors:
            row["metrics"] = dict(tensors.context.metrics)
            if finds_nan:
                row["nan"] = [key for key, level in levels_in(tensors).items() if level == NAN]
    except (BundleError, FileNotFoundError) as error:
        row["problem"] = output.describe(error)
    return row


def _files_at(path: Location, depth: int = 0) -> list[Location]:
    if path.exists() or depth > 4:
        return [path]
    return [file for name in path.names() for file in _files_at(path / name, depth + 1)] or [path]


def _print(rows: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    charts = {name: _chart([row["metrics"].get(name) for row in rows]) for name in names}
    lines = [("STEP", "TIME", "SIZE", "ADDED", *(cell for name in names for cell in (name, "")), "")]
    for at, row in enumerate(rows):
        time, scores = (row["time"] or "")[:19].replace("T", " "), row["metrics"]
        cells = (
            cell
            for name in names
            for cell in (f"{scores[name]:.6g}" if name in scores else "", charts[name][at])
        )
        lines.append(
            (
                str(row["step"]),
                time,
                *map(output.size, (row["nbytes"], row["added"])),
                *cells,
                "abandoned" * row["abandoned"],
            )
        )
    output.table(lines, right=(0, 2, 3, *range(4, 4 + 2 * len(names), 2)))
    output.say(*(f"step {row['step']}: {row['problem']}" for row in rows if row["problem"]))
    for row in rows:
        if "nan" in row:
            output.say(
                f"step {row['step']}: "
                + (f"NaN in {listed(row['nan'], 20, str)}" if row["nan"] else "no NaN")
            )


def _chart(values: list[float | None]) -> list[str]:
    """From a sliver for the lowest to a full bar for the highest."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)

    def drawn(value: float) -> str:
        if not math.isfinite(value):
            return "!" * _BAR_WIDTH
        return output.bar(
            max(0.01, (value / 2 - low / 2) / (high / 2 - low / 2)) if high > low else 1, _BAR_WIDTH
        )

    return ["" if value is None else drawn(value) for value in values]
