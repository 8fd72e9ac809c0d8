"""The edit flags, which every verb that writes takes, and the opening of several inputs."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from bundle._cli import options
from bundle._core.dtypes import DType
from bundle._core.reporting import listed, notify
from bundle._core.tensors import Tensors
from bundle._storage import Options
from bundle.ops._cast import converted, float_named
from bundle.ops._hub import open_named
from bundle.ops._rename import rename_each
from bundle.ops._select import select_each
from bundle.ops._strip import stripped


class Edits(NamedTuple):
    strip_optimizer: bool
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    readable_names: bool
    rename: list[tuple[str, str]]
    cast: DType | None

    def of_inputs(self, inputs: Sequence[Tensors]) -> list[Tensors]:
        """Applies every edit to the inputs except the cast, which is for the result."""
        edited = [stripped(tensors) if self.strip_optimizer else tensors for tensors in inputs]
        if self.include or self.exclude:
            edited = select_each(edited, self.include, self.exclude)
        return (
            rename_each(edited, self.rename, self.readable_names)
            if self.readable_names or self.rename
            else edited
        )

    def of_result(self, tensors: Tensors) -> Tensors:
        return converted(tensors, self.cast) if self.cast else tensors


def _rules(_: object, __: object, texts: tuple[str, ...]) -> list[tuple[str, str]]:
    rules = []
    for text in texts:
        # Not at an escaped "=", nor at the one in (?=...), (?<=...) or (?P=...).
        parts = re.split(r"(?<!\\)(?<!\(\?)(?<!\(\?[<P])=", text, maxsplit=1)
        if len(parts) != 2:
            raise click.BadParameter(f"{text!r} is not OLD=NEW")
        rules.append((parts[0], parts[1]))
    return rules


def flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `edits`."""

    @click.option("--strip-optimizer", is_flag=True, help="Drop optimizer state.")
    @options.include
    @options.exclude
    @click.option(
        "--readable-names",
        is_flag=True,
        help="Name tensors after a TF2 object's variables, or as state_dict does.",
    )
    @click.option(
        "--rename", multiple=True, metavar="OLD=NEW", callback=_rules, help="Substitute a regular expression."
    )
    @click.option("--cast", metavar="DTYPE", help="Give floating-point tensors this dtype.")
    @functools.wraps(command)
    def with_edits(**given: Any) -> None:
        given["cast"] = None if given["cast"] is None else float_named(given["cast"])
        command(edits=Edits(*(given.pop(name) for name in Edits._fields)), **given)

    return with_edits


def open_each(paths: Sequence[str], storage_options: Options) -> list[Tensors]:
    """A shell's pattern gives every file of a bundle."""
    inputs, spellings = [], dict[str, str]()
    for path in paths:
        tensors = open_named(path, storage_options)
        if spellings.setdefault(tensors.name, path) == path:
            inputs.append(tensors)
    if 1 < len(inputs) < len(paths):
        notify(f"files of one checkpoint count once, so the inputs are {listed([t.name for t in inputs])}")
    return inputs


def open_other(path: str | None, edits: Edits, storage_options: Options) -> Tensors | None:
    return None if path is None else edits.of_inputs([open_named(path, storage_options)])[0]
