from typing import Any

import click

from bundle import ops
from bundle._api import opening
from bundle._cli import options
from bundle._cli.writing import write


def _weights(_: object, __: object, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(weight) for weight in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 1,1,2") from None


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@options.dest
@click.option("--weights", metavar="W,W,...", callback=_weights, help="One relative weight for each input.")
@click.option(
    "--ema", type=float, metavar="DECAY", help="An exponential average; give the oldest input first."
)
@options.max_shard_size
@options.split_any_dtype
@options.allow_loss
@options.force
@options.dry_run
@options.scheduler
@options.storage_options
def average(inputs: tuple[str, ...], weights: list[float] | None, ema: float | None, **writing: Any) -> None:
    """Average floating-point tensors; the rest comes from the last input."""
    sources = [opening.open(path, storage_options=writing["storage_options"]) for path in inputs]
    with ops.average(sources, weights=weights, ema=ema) as mean:
        write(mean, **writing)
