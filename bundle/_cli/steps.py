import math
from collections.abc import Hashable
from datetime import datetime
from typing import Any

import click

from bundle._checkpoint.load import as_tensors
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.plan import Reason
from bundle._cli import options, output, tables
from bundle._core.errors import BundleError
from bundle._core.finite import Finiteness
from bundle._core.reporting import listed
from bundle._formats.bundle.index import data_files_among
from bundle._storage import Location, Options, resolve
from bundle._training import foreign_steps
from bundle._training.place import Place
from bundle._training.pruning import reasons_in
from bundle._transfer.divergence import nonfinite_in

_BAR_WIDTH = 8


@click.command()
@click.argument("run", type=options.PATH)
@click.option(
    "--nan", "finds_nan", is_flag=True, help="Read each step, and name the tensors that are not finite."
)
@options.as_json
@options.storage_options
def steps(run: str, finds_nan: bool, as_json: bool, storage_options: Options) -> None:
    """List a run's steps, and why each is kept."""
    holding = Place(resolve(run, storage_options)).with_steps()
    ledger, reasons = Ledger.of(holding), reasons_in(holding)
    data, seen = data_files_among(holding.listing.names), set[Hashable]()
    is_managed, rows = any(step.is_ours for step in holding.steps), list[dict[str, Any]]()
    with output.progress("reading", None):
        for step in holding.steps:
            row = _described(holding.path(step), data[step.name], finds_nan, seen)
            row["metrics"] |= ledger.metrics(step)
            row["problem"] = holding.damage.get(step.id) or row["problem"]
            kept = [
                why for why in dict.fromkeys(reasons.get(step.id, ())) if is_managed or why != Reason.FOREIGN
            ]
            rows.append({"step": step.number, "abandoned": not ledger.is_alive(step), **row, "kept": kept})
    total = sum(row["added"] for row in rows)
    if as_json:
        output.say_json({"steps": rows, "nbytes": total})
    else:
        _print(rows, "expired" if is_managed else "")
        output.say(f"{output.counted(len(rows), 'step')}, {output.size(total)} in all")
    if any(row["problem"] for row in rows):
        raise SystemExit(1)


def _described(path: Location, data: set[str], finds_nan: bool, seen: set[Hashable]) -> dict[str, Any]:
    """`seen` gathers the files of earlier steps, which this one may share."""
    files = [path + ".index", *(path.folder / name for name in data)] if data else []
    files = files or list(foreign_steps.files_of(path).values()) or [path]
    seconds = path.storage.modified(files[0].path) or path.storage.modified(files[-1].path)
    versions = [file.version() or (0,) for file in files]
    added = [version for version in versions if version not in seen or not path.storage.has_links]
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
                nonfinite = nonfinite_in(tensors)
                row["nan"] = [key for key, finiteness in nonfinite.items() if finiteness == Finiteness.NAN]
                row["infinite"] = [
                    key for key, finiteness in nonfinite.items() if finiteness == Finiteness.INFINITE
                ]
    except (BundleError, FileNotFoundError) as error:
        row["problem"] = output.describe(error)
    return row


def _print(rows: list[dict[str, Any]], unkept: str) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    charts = {name: _chart([row["metrics"].get(name) for row in rows]) for name in names}
    lines = [("STEP", "TIME", "SIZE", "ADDED", *(cell for name in names for cell in (name, "")), "KEPT AS")]
    for at, row in enumerate(rows):
        time, scores = (row["time"] or "")[:19].replace("T", " "), row["metrics"]
        cells = (
            cell
            for name in names
            for cell in (f"{scores[name]:.6g}" if name in scores else "", charts[name][at])
        )
        sizes = map(output.size, (row["nbytes"], row["added"]))
        lines.append((str(row["step"]), time, *sizes, *cells, ", ".join(row["kept"]) or unkept))
    tables.table(lines, right=(0, 2, 3, *range(4, 4 + 2 * len(names), 2)))
    output.say(*(f"step {row['step']}: {row['problem']}" for row in rows if row["problem"]))
    for row in (row for row in rows if "nan" in row):
        kinds = {"NaN": row["nan"], "infinities": row["infinite"]}
        found = "; ".join(f"{kind} in {listed(keys, 20, str)}" for kind, keys in kinds.items() if keys)
        output.say(f"step {row['step']}: {found or 'no NaN, and no infinity'}")


def _chart(values: list[float | None]) -> list[str]:
    """A bar for each value, from a sliver for the lowest to a full one for the highest."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)

    def drawn(value: float) -> str:
        if not math.isfinite(value):
            return "!" * _BAR_WIDTH
        return output.bar(
            max(0.01, (value / 2 - low / 2) / (high / 2 - low / 2)) if high > low else 1, _BAR_WIDTH
        )

    return ["" if value is None else drawn(value) for value in values]
