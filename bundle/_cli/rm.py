import click

from bundle._checkpoint.run.names import Naming
from bundle._cli import options, output
from bundle._storage import Options, resolve
from bundle._training.places import Places


def _numbers(_: object, __: object, texts: tuple[str, ...]) -> tuple[int, ...]:
    if odd := [text for text in texts if not text.isdecimal()]:
        raise click.BadParameter(f"{odd[0]!r} is not a step's number; `steps` lists those")
    return tuple(map(int, texts))


@click.command()
@click.argument("run", type=options.PATH)
@click.argument("numbers", metavar="STEP...", nargs=-1, required=True, callback=_numbers)
@options.storage_options
def rm(run: str, numbers: tuple[int, ...], storage_options: Options) -> None:
    """Delete steps of a run, by their numbers.

    Nothing is deleted unless every one of them exists.
    """
    wanted = sorted(set(numbers))
    Places(resolve(run, storage_options), None).delete(wanted, Naming.ANY)
    output.say(*(f"deleted step {number}" for number in wanted))
