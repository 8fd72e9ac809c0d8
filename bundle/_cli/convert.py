from typing import Any

import click

from bundle._cli import editing, options
from bundle._cli.bases import open_with_bases
from bundle._cli.writing import write
from bundle.ops._hub import open_adapter, open_named
from bundle.ops._lora.several import folded_together
from bundle.ops._translation.rules import read_rules
from bundle.ops._translation.translate import shaped_like, translated


@click.command()
@click.argument("path", type=options.PATH, metavar="INPUT")
@options.dest
@click.option(
    "--lora", "adapters", metavar="ADAPTER", multiple=True, help="Fold this LoRA adapter into INPUT."
)
@click.option(
    "--lora-weights", metavar="W,W,...", callback=options.numbers, help="One for each adapter; 1 by default."
)
@editing.flags
@click.option("--map", "rules", metavar="RULES", help="Rename, transpose, join and split by this YAML file.")
@click.option("--reverse", is_flag=True, help="Run the rules of --map backwards.")
@click.option(
    "--like", metavar="TARGET", help="Require the names and shapes of this checkpoint, and take its config."
)
@options.bases
@options.writing
def convert(
    path: str,
    adapters: tuple[str, ...],
    lora_weights: list[float] | None,
    rules: str | None,
    reverse: bool,
    like: str | None,
    bases: tuple[str, ...],
    edits: editing.Edits,
    **writing: Any,
) -> None:
    """Edit, reshard or change the format of a checkpoint.

    DEST's suffix picks the format: .pt, .pth, .bin, .safetensors, .npz, or else a bundle. DEST/ is a model
    folder. Adapters are folded first. Then tensors are selected, renamed, mapped, cast, put into a
    template and sliced, in that order.
    """
    if reverse and rules is None:
        raise click.UsageError("--reverse needs --map")
    parsed = None if rules is None else read_rules(rules, writing["storage_options"])
    tensors = open_with_bases(path, bases, writing["storage_options"])
    if adapters or lora_weights:
        opened = [open_adapter(adapter, writing["storage_options"]) for adapter in adapters]
        tensors = folded_together(tensors, opened, lora_weights, bool(edits.cast))
    (tensors,) = edits.of_inputs([tensors])
    if parsed:
        tensors = translated(tensors, parsed, reverse)
    if like is not None:
        with open_named(like, writing["storage_options"]) as target:
            tensors = shaped_like(tensors, target)
    write(edits.of_result(tensors), **writing)
