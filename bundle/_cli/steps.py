import math
from datetime import datetime
from typing import Any

import click

from bundle._cli import options, output
from bundle._core.errors import BundleError
from bundle._core.reporting import listed
from bundle._formats.bundle.index import data_files_among
from bundle._formats.bundle.reader import BundleTensors
from bundle._storage import Location, Options, resolve
from bundle._training.divergence import keys_with_nan
from bundle._training.folder import StepFolder

_BAR_WIDTH = 8


@click.command()
@click.argument("run")
@click.option("--nan", "finds_nan", is_flag=True, help="Read each step, and name the tensors that hold NaN.")
@options.as_json
@options.storage_options
def steps(run: str, finds_nan: bool, as_json: bool, storage_options: Options) -> None:
    """List a run's steps, with their times, sizes and metrics."""
    folder = StepFolder(resolve(run, storage_options))
    survey = folder.survey()
    if not survey.steps:
        folder.explain_emptiness(survey)
        raise BundleError(f"there are no steps in {folder.location}")
    data = data_files_among(survey.listing.names)
    with output.progress("reading", None):
        rows = [
            {
                "step": step,
                "abandoned": step in survey.state.abandoned,
                **_described(folder.location, name, data[name], finds_nan),
            }
            for step, name in survey.steps.items()
        ]
    if as_json:
        output.say_json({"steps": rows})
    else:
        _print(rows)
    if any(row["problem"] for row in rows):
        raise SystemExit(1)


def _described(folder: Location, name: str, data: set[str], finds_nan: bool) -> dict[str, Any]:
    index = folder / f"{name}.index"
    seconds = folder.storage.modified(index.path)
    row: dict[str, Any] = {
        "time": datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
        if seconds
        else None,
        "nbytes": sum(((folder / file).version() or (0,))[0] for file in (index.name, *data)),
        "metrics": {},
        "problem": None,
    }
    try:
        with BundleTensors(folder / name) as tensors:
            row["metrics"] = dict((tensors.record and tensors.record.metrics) or {})
            if finds_nan:
                row["nan"] = list(keys_with_nan(tensors))
    except (BundleError, FileNotFoundError) as error:
        row["problem"] = output.describe(error)
    return row


def _print(rows: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    charts = {name: _chart([row["metrics"].get(name) for row in rows]) for name in names}
    lines = [("STEP", "TIME", "SIZE", *(cell for name in names for cell in (name, "")), "")]
    for at, row in enumerate(rows):
        time, scores = (row["time"] or "")[:19].replace("T", " "), row["metrics"]
        cells = (
            cell
            for name in names
            for cell in (f"{scores[name]:.6g}" if name in scores else "", charts[name][at])
        )
        lines.append(
            (str(row["step"]), time, output.size(row["nbytes"]), *cells, "abandoned" * row["abandoned"])
        )
    output.table(lines, right=(0, 2, *range(3, 3 + 2 * len(names), 2)))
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
