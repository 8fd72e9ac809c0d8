import click

from bundle._cli import options, output, tables
from bundle._storage import Options, resolve
from bundle._training.pruning import prune_run


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--keep", required=True, type=click.IntRange(1), metavar="N", help="Keep the N latest steps.")
@click.option(
    "--keep-every",
    type=click.IntRange(1),
    metavar="N",
    help="Keep the multiples of N, in place of the run's own milestones.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be deleted, but delete nothing.")
@options.storage_options
def prune(run: str, keep: int, keep_every: int | None, dry_run: bool, storage_options: Options) -> None:
    """Delete a run's older steps.

    The milestones, the best steps, the last finite step and any abandoned step stay. The latest steps are
    verified before any other is deleted.
    """
    with output.progress("verifying", None):
        verdicts = prune_run(resolve(run, storage_options), keep, keep_every, dry_run)
    action = "would delete" if dry_run else "deleted"
    tables.table(
        [("keep" if why else action, str(step.number), ", ".join(why)) for step, why in verdicts], right=(1,)
    )
    kept = sum(bool(why) for _, why in verdicts)
    output.say(f"{action} {output.counted(len(verdicts) - kept, 'step')}, leaving {kept:,}")
