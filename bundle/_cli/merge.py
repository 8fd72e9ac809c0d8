import click

from bundle._api.formats import format_of
from bundle._bundle import locate, move_journal
from bundle._bundle import merge as merging
from bundle._cli import options, output
from bundle._cli.writing import refuse_existing
from bundle._storage import Options, resolve


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@options.dest
@click.option("--move", is_flag=True, help="Remove the inputs once DEST is committed.")
@click.option("--allow-missing", is_flag=True, help="Accept tensors that are not yet fully covered.")
@options.force
@options.dry_run
@options.storage_options
def merge(
    inputs: tuple[str, ...],
    dest: str,
    move: bool,
    allow_missing: bool,
    force: bool,
    dry_run: bool,
    storage_options: Options,
) -> None:
    """Join workers' bundles into one, linking their data files."""
    target = locate.destination(resolve(dest, storage_options))
    sources = [resolve(path, storage_options) for path in inputs]
    if format_of(target) != "bundle":
        raise ValueError(f"merge writes a bundle; convert it afterwards to get {dest}")
    is_resuming = move and move_journal.interrupted(target, sources) is not None
    refuse_existing(target, force or is_resuming)
    if dry_run and is_resuming:
        output.say(f"would finish removing the inputs of {dest}")
    elif dry_run:
        plan, _ = merging.plan_merge(sources, allow_missing)
        tensors, shards = (
            output.counted(len(plan.tensor_keys()), "tensor"),
            output.counted(len(plan.data), "shard"),
        )
        output.say(f"would write {dest}: {tensors}, {shards}" + (", and remove the inputs" if move else ""))
    else:
        with output.progress("merging", None):
            merging.merge(sources, target, move=move, allow_missing=allow_missing)
        output.say(f"wrote {dest}")
