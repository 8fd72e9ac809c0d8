from collections.abc import Sequence
from typing import Any

import click

from bundle._checkpoint import load as opening
from bundle._checkpoint.folders import checkpoints_in, folders_of_checkpoints
from bundle._checkpoint.identify import numbers_in, series_and_step
from bundle._cli import editing, options
from bundle._cli.writing import write
from bundle._core.errors import BundleError
from bundle._core.reporting import listed, notify
from bundle._core.tensors import Tensors
from bundle._storage import Location, resolve
from bundle._training.folder import StepFolder
from bundle.ops._merging.average import averaged


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@options.dest
@click.option(
    "--last", type=click.IntRange(min=1), metavar="N", help="Take the N newest steps of the run INPUT."
)
@click.option(
    "--weights", metavar="W,W,...", callback=options.numbers, help="One relative weight for each input."
)
@click.option(
    "--ema", type=float, metavar="DECAY", help="An exponential average; give the oldest input first."
)
@editing.flags
@options.writing
def average(
    inputs: tuple[str, ...],
    last: int | None,
    weights: list[float] | None,
    ema: float | None,
    edits: editing.Edits,
    **writing: Any,
) -> None:
    """Average floating-point tensors; the rest comes from the last input."""
    if last is None:
        opened = editing.open_each(inputs, writing["storage_options"])
        _mention_order(opened)
    elif len(inputs) == 1:
        opened = [
            opening.as_tensors(step) for step in _newest(resolve(inputs[0], writing["storage_options"]), last)
        ]
    else:
        raise ValueError("--last takes one run's folder")
    write(
        edits.of_result(averaged(edits.of_inputs(opened), weights, ema, widened=bool(edits.cast))), **writing
    )


def _mention_order(inputs: Sequence[Tensors]) -> None:
    """A shell's pattern puts step 10 before step 9."""
    if len(inputs) == 1:
        notify(f"the only input is {inputs[0].name}")
    series, steps = zip(*(series_and_step(tensors.name) for tensors in inputs), strict=True)
    if len(set(series)) == 1 and None not in steps and list(steps) != sorted(steps):
        notify(f"the steps are in the order {listed(steps)}, and the last counts as the newest")


def _newest(run: Location, count: int) -> list[Location]:
    """Of a manager's steps; or else of another tool's, whose names differ only in their numbers."""
    survey = StepFolder(run).survey()
    names = [survey.steps[step] for step in survey.resumable()]
    if not names:
        files = survey.listing.names
        names = [
            name
            for name in (*checkpoints_in(run, files), *folders_of_checkpoints(run, files, None))
            if numbers_in(name)
        ]
        if len({"".join(c for c in name if not c.isdigit()) for name in names}) > 1:
            raise BundleError(
                f"{run} holds several series of checkpoints; name the inputs: {listed(sorted(names))}"
            )
        names.sort(key=numbers_in, reverse=True)
    if len(names) < count:
        raise BundleError(f"{run} has {len(names)} steps, which is fewer than {count}")
    chosen = names[:count][::-1]
    notify(f"averaging {listed(chosen, 20)}")
    return [run / name for name in chosen]
