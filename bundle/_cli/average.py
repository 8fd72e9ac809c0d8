from typing import Any

import click

from bundle import ops
from bundle._api import opening
from bundle._bundle.locate import series_and_step
from bundle._cli import options
from bundle._cli.writing import write
from bundle._core.reporting import notify, some
from bundle._core.source import Source
from bundle._storage import Options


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
@options.writing
def average(inputs: tuple[str, ...], weights: list[float] | None, ema: float | None, **writing: Any) -> None:
    """Average floating-point tensors; the rest comes from the last input."""
    with ops.average(_open_each(inputs, writing["storage_options"]), weights=weights, ema=ema) as mean:
        write(mean, **writing)


def _open_each(paths: tuple[str, ...], storage_options: Options) -> list[Source]:
    """A shell's pattern gives every file of a bundle, and puts step 10 before step 9."""
    sources, spellings = [], dict[str, str]()
    for path in paths:
        source = opening.open(path, storage_options=storage_options)
        if spellings.setdefault(source._name, path) == path:
            sources.append(source)
    names = [source._name for source in sources]
    if len(sources) == 1:
        notify(f"the only input is {names[0]}")
    elif len(sources) < len(paths):
        notify(f"files of one checkpoint count once, so the inputs are {some(names)}")
    series, steps = zip(*map(series_and_step, names), strict=True)
    if len(set(series)) == 1 and None not in steps and list(steps) != sorted(steps):
        notify(f"the steps are in the order {some(steps)}, and the last counts as the newest")
    return sources
