"""What the verbs that write have in common."""

import errno
from collections.abc import Mapping

from bundle._checkpoint.destination import Destination, destination
from bundle._checkpoint.load import as_tensors
from bundle._checkpoint.save import plan_save
from bundle._cli import options, output
from bundle._cli.ls import list_tensors
from bundle._core.reporting import without_secrets
from bundle._core.tensors import Tensors
from bundle._formats.base import SaveOptions
from bundle._formats.bundle.index import stored_size
from bundle._models.companions import origin
from bundle._storage import Options, resolve
from bundle.ops._hub import open_named
from bundle.ops._partition import partitioned
from bundle.ops._serving import into_template


def refuse_existing(target: Destination, force: bool) -> None:
    if not force and target.replaces:
        raise FileExistsError(
            errno.EEXIST, "The destination exists; --force replaces it", str(target.replaces)
        )


def write(
    tensors: Tensors,
    *,
    dest: str,
    format_name: str | None,
    force: bool,
    dry_run: bool,
    max_shard_size: int | None,
    split_any_dtype: bool,
    allow_loss: bool,
    scheduler: str | None,
    slices: Mapping[str, int],
    template: str | None,
    compress: bool,
    against: str | None,
    storage_options: Options,
) -> None:
    """Closes the tensors."""
    if template is not None:
        tensors = into_template(tensors, as_tensors(template, storage_options))
    if slices:
        tensors = partitioned(tensors, slices)
    base = None if against is None else open_named(against, storage_options)
    with tensors:
        has_files = origin(tensors.context) or tensors.context.files
        target = destination(resolve(dest, storage_options), tensors.context, format_name)
        if slices and not target.writer.keeps_graph:
            raise ValueError(f"only a bundle holds slices, and {target.location} is not one")
        refuse_existing(target, force)
        with options.executor_at(scheduler) as executor:
            plan = plan_save(
                target,
                tensors,
                SaveOptions(
                    True, max_shard_size, split_any_dtype, allow_loss, None, executor, compress, base
                ),
            )
            keys = plan.tensors.keys()
            total = sum(info.nbytes for info in plan.tensors.infos(keys))
            if dry_run:
                list_tensors(plan.tensors)
            else:
                with output.progress("writing", total):
                    plan.write(target.location)
    summary = (
        f"{output.counted(len(keys), 'tensor')}, {output.size(total)}, {output.counted(plan.shards, 'shard')}"
    )
    if (compress or against) and not dry_run:
        summary += f", stored in {output.size(stored_size(target.location))}"
        summary += " with the model's other files" if has_files else ""
    output.say(f"{'would write' if dry_run else 'wrote'} {without_secrets(dest)}: {summary}")
