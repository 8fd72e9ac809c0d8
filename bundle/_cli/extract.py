from typing import Any

import click

from bundle import ops
from bundle._cli import options, output, tables
from bundle._cli.writing import write
from bundle._core.reporting import in_natural_order
from bundle._core.source import inside


@click.command()
@click.argument("tuned", type=options.PATH)
@options.dest
@click.option("--base", metavar="BASE", required=True, help="The model that TUNED was tuned from.")
@click.option("--rank", type=click.IntRange(1), required=True, help="The rank of each layer's update.")
@options.writing
def extract(tuned: str, base: str, rank: int, **writing: Any) -> None:
    """Make a peft LoRA adapter from a fine-tune, and show how much of each update it keeps."""
    if not (writing["compress"] or writing["against"]):  # peft loads an adapter only from a folder.
        writing["dest"] = writing["dest"].rstrip("/") + "/"
    with output.progress("extracting", None):
        adapter = ops.extract_lora(tuned, base, rank=rank, storage_options=writing["storage_options"])
    kept = [(key, adapter.kept[key]) for key in in_natural_order(adapter.kept)]
    tables.table_of_keys(
        [("KEY", "KEPT", ""), *((key, f"{share:.1%}", output.bar(share, 20)) for key, share in kept)],
        right=(1,),
    )
    write(inside(adapter), **writing)
