from typing import Any

import click

from bundle._checkpoint import load as opening
from bundle._checkpoint.run.names import Naming
from bundle._checkpoint.run.scan import ledger_at
from bundle._cli import editing, options, output
from bundle._cli.writing import write
from bundle._core.errors import BundleError
from bundle._core.reporting import listed
from bundle._storage import Location, resolve
from bundle.ops._merging.average import averaged
from bundle.ops._merging.heads import with_rest


@click.command()
@click.argument("inputs", type=options.PATH, metavar="INPUT...", nargs=-1, required=True)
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
@options.rest_from
@editing.flags
@options.writing
def average(
    inputs: tuple[str, ...],
    last: int | None,
    weights: list[float] | None,
    ema: float | None,
    rest_from: str | None,
    edits: editing.Edits,
    **writing: Any,
) -> None:
    """Average floating-point tensors; the rest comes from the last input."""
    if last is None:
        opened = editing.open_each(inputs, writing["storage_options"])
        if len(opened) == 1:
            raise ValueError(
                f"the only input is {opened[0].name}; name several, or give --last N for a run's newest steps"
            )
    elif len(inputs) == 1:
        opened = [
            opening.as_tensors(step) for step in _newest(resolve(inputs[0], writing["storage_options"]), last)
        ]
    else:
        raise ValueError("--last takes one run's folder")
    rest = editing.open_other(rest_from, edits, writing["storage_options"])
    mean = with_rest(
        edits.of_inputs(opened), rest, lambda parts: averaged(parts, weights, ema, widened=bool(edits.cast))
    )
    write(edits.of_result(mean), **writing)


def _newest(folder: Location, count: int) -> list[Location]:
    ledger = ledger_at(folder, naming=Naming.ANY)
    if ledger.head and ledger.is_lost(ledger.head):
        raise BundleError(
            f"{folder / ledger.head.name} is listed as the latest step but is gone; name the steps to average"
        )
    steps = [step for step in ledger.in_order() or ledger.abandoned if not ledger.is_lost(step)]
    if len(steps) < count:
        raise BundleError(f"{folder} has {len(steps)} steps, which is fewer than {count}")
    chosen = [step.name for step in reversed(steps[:count])]
    output.say(f"averaging {listed(chosen, 20)}")
    return [folder / name for name in chosen]
