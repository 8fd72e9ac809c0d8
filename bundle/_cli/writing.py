"""What the verbs that write have in common."""

import errno

from bundle._api.formats import format_of
from bundle._api.saving import plan_save
from bundle._bundle import locate
from bundle._cli import options, output
from bundle._cli.ls import list_tensors
from bundle._core.source import Source
from bundle._safetensors.layout import INDEX_SUFFIX
from bundle._storage import Location, Options, resolve


def refuse_existing(target: Location, force: bool) -> None:
    single = Location(target.storage, target.path.removesuffix(INDEX_SUFFIX))
    names = [target, target + ".index"] if format_of(target) == "bundle" else [single, single + INDEX_SUFFIX]
    if not force and any(name.exists() for name in names):
        raise FileExistsError(errno.EEXIST, "The destination exists; --force replaces it", str(target))


def write(
    source: Source,
    *,
    dest: str,
    force: bool,
    dry_run: bool,
    max_shard_size: int | None,
    split_any_dtype: bool,
    allow_loss: bool,
    scheduler: str | None,
    storage_options: Options,
) -> None:
    target = locate.destination(resolve(dest, storage_options))
    refuse_existing(target, force)
    with options.executor_at(scheduler) as executor:
        plan = plan_save(target, source, True, max_shard_size, split_any_dtype, allow_loss, executor)
        keys = plan.source._tensor_keys()
        total = sum(plan.source.info(key).nbytes for key in keys)
        if dry_run:
            list_tensors(plan.source, with_slices=False)
        else:
            with output.progress("writing", total):
                plan.write()
    summary = (
        f"{output.counted(len(keys), 'tensor')}, {output.size(total)}, {output.counted(plan.shards, 'shard')}"
    )
    output.say(f"{'would write' if dry_run else 'wrote'} {dest}: {summary}")
