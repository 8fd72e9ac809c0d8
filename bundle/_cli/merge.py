from typing import Any

import click

from bundle._checkpoint import model_folder as model_folders
from bundle._checkpoint.save import Destination, destination
from bundle._cli import editing, options, output
from bundle._cli.writing import refuse_existing, write
from bundle._formats.bundle import merge as merging
from bundle._formats.bundle import move_journal
from bundle._storage import Location, resolve
from bundle.ops._merging.joining import joined_by_key, with_slices_joined
from bundle.ops._merging.merge import can_link, expect_no_linking_options

_COPYING = ("max_shard_size", "split_any_dtype", "scheduler")


def _axes(_: object, __: object, texts: tuple[str, ...]) -> dict[str, int]:
    axes: dict[str, int] = {}
    for pattern, _, axis in (text.rpartition("=") for text in texts):
        if not (pattern and axis.removeprefix("-").isdecimal()) or axes.setdefault(pattern, int(axis)) != int(
            axis
        ):
            raise click.BadParameter(
                "expected PATTERN=AXIS, such as '*.q_proj.weight=0', with one axis for a pattern"
            )
    return axes


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@options.dest
@click.option(
    "--concat",
    "axes",
    multiple=True,
    metavar="PATTERN=AXIS",
    callback=_axes,
    help="Join these tensors along that axis.",
)
@click.option("--move", is_flag=True, help="Remove the inputs once DEST is committed.")
@click.option("--allow-missing", is_flag=True, help="Accept tensors that are not yet fully covered.")
@editing.flags
@options.writing
def merge(
    inputs: tuple[str, ...],
    axes: dict[str, int],
    move: bool,
    allow_missing: bool,
    edits: editing.Edits,
    **writing: Any,
) -> None:
    """Join checkpoints into one. Bundles go into a bundle by links, with no copying."""
    path = resolve(writing["dest"], writing["storage_options"])
    sources = [resolve(given, writing["storage_options"]) for given in inputs]
    is_plain = not (axes or any(edits) or any(writing[name] for name in _COPYING))
    is_plain = is_plain and bool(path.name) and not model_folders.is_model(path)
    if is_plain and can_link(sources, target := destination(path, None, writing["format_name"])):
        _link(sources, target, move, allow_missing, writing)
        return
    expect_no_linking_options(move, allow_missing)
    opened = with_slices_joined(editing.open_each(inputs, writing["storage_options"]))
    write(edits.of_result(joined_by_key(edits.of_inputs(opened), axes)), **writing)


def _link(
    sources: list[Location], target: Destination, move: bool, allow_missing: bool, writing: dict[str, Any]
) -> None:
    dest, is_resuming = (
        writing["dest"],
        move and move_journal.interrupted(target.location, sources) is not None,
    )
    refuse_existing(target, writing["force"] or is_resuming)
    if writing["dry_run"] and is_resuming:
        output.say(f"would finish removing the inputs of {dest}")
    elif writing["dry_run"]:
        plan, _ = merging.plan_merge(sources, allow_missing)
        tensors, shards = (
            output.counted(len(plan.tensor_keys()), "tensor"),
            output.counted(len(plan.data), "shard"),
        )
        output.say(f"would write {dest}: {tensors}, {shards}" + (", and remove the inputs" if move else ""))
    else:
        with output.progress("merging", None):
            merging.merge_bundles(sources, target.location, move, allow_missing, durable=True)
        output.say(f"wrote {dest}")
