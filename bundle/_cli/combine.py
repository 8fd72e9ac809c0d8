from typing import Any

import click

from bundle._checkpoint import load as opening
from bundle._cli import editing, options
from bundle._cli.writing import write
from bundle.ops._merging.combine import METHODS, combined


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@options.dest
@click.option("--method", required=True, type=click.Choice(list(METHODS)))
@click.option("--base", metavar="BASE", help="The model that the others were tuned from.")
@click.option(
    "--weights", metavar="W,W,...", callback=options.numbers, help="One for each model; 1 by default."
)
@click.option(
    "--density", type=float, help="The share of each difference that ties and dare keep; 1 by default."
)
@click.option(
    "--t", type=float, help="How far slerp goes from the first model to the second; 0.5 by default."
)
@click.option("--scale", type=float, help="Multiplies what is added to the base; 1 by default.")
@click.option("--seed", type=int, help="For dare's choices; 0 by default.")
@editing.flags
@options.writing
def combine(
    models: tuple[str, ...], method: str, base: str | None, edits: editing.Edits, **given: Any
) -> None:
    """Merge fine-tuned models; whatever is not floating-point comes from the last."""
    settings = {name: given.pop(name) for name in ("weights", "density", "t", "scale", "seed")}
    inputs = editing.open_each(models, given["storage_options"])
    bases = [] if base is None else [opening.as_tensors(base, given["storage_options"])]
    edited = edits.of_inputs([*bases, *inputs])
    result = combined(
        edited[len(bases) :], method, edited[0] if bases else None, bool(edits.cast), **settings
    )
    write(edits.of_result(result), **given)
