import re
from typing import Any

import click

from bundle import ops
from bundle._api import opening
from bundle._cli import options
from bundle._cli.writing import write


def _rules(_: object, __: object, texts: tuple[str, ...]) -> list[tuple[str, str]]:
    rules = []
    for text in texts:
        # Not at an escaped "=", nor at the one in (?=...), (?<=...) or (?P=...).
        parts = re.split(r"(?<!\\)(?<!\(\?)(?<!\(\?[<P])=", text, maxsplit=1)
        if len(parts) != 2:
            raise click.BadParameter(f"{text!r} is not OLD=NEW")
        rules.append((parts[0], parts[1]))
    return rules


@click.command()
@click.argument("path", metavar="INPUT")
@options.dest
@click.option("--strip-optimizer", is_flag=True, help="Drop optimizer state.")
@click.option(
    "--include", multiple=True, metavar="PATTERN", help="Keep only keys that match, such as 'encoder/*'."
)
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Drop keys that match.")
@click.option(
    "--readable-names", is_flag=True, help="Name an object checkpoint's tensors after its variables."
)
@click.option(
    "--rename", multiple=True, metavar="OLD=NEW", callback=_rules, help="Substitute a regular expression."
)
@click.option("--cast", metavar="DTYPE", help="Give floating-point tensors this dtype.")
@options.writing
def convert(
    path: str,
    strip_optimizer: bool,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    readable_names: bool,
    rename: list[tuple[str, str]],
    cast: str | None,
    **writing: Any,
) -> None:
    """Edit, reshard or change the format of a checkpoint.

    DEST's suffix picks the format: .pt, .pth, .safetensors, or else a bundle. Edits apply in the
    order listed below.
    """
    with opening.open(path, storage_options=writing["storage_options"]) as source:
        if strip_optimizer:
            source = ops.strip_optimizer(source)
        if include or exclude:
            source = ops.select(source, include=include, exclude=exclude)
        if readable_names or rename:
            source = ops.rename(source, rename, readable=readable_names)
        if cast is not None:
            source = ops.cast(source, cast)
        write(source, **writing)
