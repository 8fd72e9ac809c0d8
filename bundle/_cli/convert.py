from typing import Any

import click

from bundle._checkpoint import load as opening
from bundle._cli import editing, options
from bundle._cli.writing import write
from bundle.ops._lora.adapters import open_adapter
from bundle.ops._lora.folding import folded


@click.command()
@click.argument("path", metavar="INPUT")
@options.dest
@click.option("--lora", metavar="ADAPTER", help="Fold this peft LoRA adapter into INPUT.")
@editing.flags
@options.writing
def convert(path: str, lora: str | None, edits: editing.Edits, **writing: Any) -> None:
    """Edit, reshard or change the format of a checkpoint.

    DEST's suffix picks the format: .pt, .pth, .bin, .safetensors, or else a bundle. DEST/ is a model
    folder. Edits apply in the order listed below.
    """
    tensors = opening.as_tensors(path, writing["storage_options"])
    if lora is not None:
        tensors = folded(tensors, open_adapter(lora, writing["storage_options"]), bool(edits.cast))
    write(edits.of_result(*edits.of_inputs([tensors])), **writing)
