import click

from bundle._cli import options, output
from bundle._storage import Options, resolve
from bundle._training.copying import copy_run


@click.command()
@click.argument("run", type=options.PATH)
@click.argument("dest", type=options.PATH)
@click.option("--compress", is_flag=True, help="Compress the steps, and store what changed as deltas.")
@options.storage_options
def cp(run: str, dest: str, compress: bool, storage_options: Options) -> None:
    """Copy a run's steps and history, and verify them.

    Either folder may be in a store. The steps that DEST has already are not copied again, so the same
    command goes on after an interruption. Nothing is deleted.
    """
    source, target = resolve(run, storage_options), resolve(dest, storage_options)
    new = present = failed = 0
    for step in copy_run(source, target, compress):
        if step.problem:
            failed += 1
            output.warn(f"error: step {step.number} is damaged, and was not copied: {step.problem}")
        elif step.is_new:
            new += 1
            output.say(f"copied step {step.number}")
        else:
            present += 1
    output.say(
        f"copied {output.counted(new, 'step')}"
        + (f", and found {present:,} there already" if present > 0 else "")
    )
    if failed:
        raise SystemExit(1)
