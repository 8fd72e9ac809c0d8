from contextlib import suppress
from typing import Any

import click

from bundle._cli import editing, options, output
from bundle._cli.writing import refuse_existing, write
from bundle._core.errors import BundleError, SliceError
from bundle._core.reporting import without_secrets
from bundle._formats.bundle.merge_plan import SlicesDifferError
from bundle._storage import Options, resolve
from bundle.ops._merging.joining import joined_by_key, with_slices_joined
from bundle.ops._merging.merge import plan_linking

_COPYING = ("max_shard_size", "split_any_dtype", "scheduler", "slices", "template", "compress", "against")


@click.command()
@click.argument("inputs", type=options.PATH, metavar="INPUT...", nargs=-1, required=True)
@options.dest
@click.option(
    "--concat",
    "axes",
    multiple=True,
    metavar="PATTERN=AXIS",
    callback=options.numbered_patterns,
    help="Join these tensors along that axis.",
)
@click.option("--move", is_flag=True, help="Remove the inputs once DEST is committed.")
@click.option("--allow-missing", is_flag=True, help="Accept tensors that are not yet fully covered.")
@click.option(
    "--prefer-last", is_flag=True, help="Let a later input replace an earlier one's tensor or slice."
)
@editing.flags
@options.writing
def merge(
    inputs: tuple[str, ...],
    axes: dict[str, int],
    move: bool,
    allow_missing: bool,
    prefer_last: bool,
    edits: editing.Edits,
    **writing: Any,
) -> None:
    """Join checkpoints into one. Bundles go into a bundle by links, with no copying."""
    try:
        _merge(inputs, axes, move, allow_missing, prefer_last, edits, writing)
    except BundleError as error:
        if isinstance(error, SlicesDifferError):
            raise SliceError(f"{error}\n  to let a restarted worker's part win, use --prefer-last") from None
        if axes or isinstance(error, SliceError) or not _are_alike(inputs, writing["storage_options"]):
            raise
        raise BundleError(f"{error}\n  to blend whole models, use `combine` or `average`") from None


def _are_alike(inputs: tuple[str, ...], storage_options: Options) -> bool:
    with suppress(BundleError, OSError, ValueError):
        first, second = editing.open_each(inputs[:2], storage_options)
        return any(key in second and not first.info(key).slices for key in first.keys())
    return False


def _merge(
    inputs: tuple[str, ...],
    axes: dict[str, int],
    move: bool,
    allow_missing: bool,
    prefer_last: bool,
    edits: editing.Edits,
    writing: dict[str, Any],
) -> None:
    path = resolve(writing["dest"], writing["storage_options"])
    sources = [resolve(given, writing["storage_options"]) for given in inputs]
    is_plain = not (axes or any(edits) or any(writing[name] for name in _COPYING))
    linking = plan_linking(sources, path, writing["format_name"], move, allow_missing, prefer_last, is_plain)
    if linking is None:
        opened = with_slices_joined(editing.open_each(inputs, writing["storage_options"]), prefer_last)
        write(edits.of_result(joined_by_key(edits.of_inputs(opened), axes, prefer_last)), **writing)
        return
    dest, plan = without_secrets(writing["dest"]), linking.plan
    refuse_existing(linking.target, writing["force"] or plan is None)
    if not writing["dry_run"]:
        with output.progress("merging", None):
            linking.write(True)
        output.say(f"wrote {dest}")
    elif plan is None:
        output.say(f"would finish removing the inputs of {dest}")
    else:
        counts = output.counted(len(plan.tensor_keys()), "tensor"), output.counted(len(plan.data), "shard")
        output.say(f"would write {dest}: {', '.join(counts)}" + (", and remove the inputs" if move else ""))
