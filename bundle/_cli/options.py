"""The options that several verbs share."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click

from bundle._core.errors import UnsupportedError

if TYPE_CHECKING:
    from concurrent.futures import Executor

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def _storage_options(_: object, __: object, pairs: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    for key, has_value, value in (pair.partition("=") for pair in pairs):
        if not has_value:
            raise click.BadParameter("expected KEY=VALUE")
        if key in options:
            raise click.BadParameter(f"{key} is given more than once")
        try:
            is_json = value in ("true", "false", "null") or value.startswith(("{", "[", '"'))
            options[key] = json.loads(value) if is_json else value
        except ValueError as error:
            raise click.BadParameter(f"the value of {key} is not valid JSON: {error}") from None
    return options


def numbered_patterns(_: object, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for pattern, _, text in (text.rpartition("=") for text in texts):
        if not (pattern and text.removeprefix("-").isdecimal()) or numbers.setdefault(
            pattern, int(text)
        ) != int(text):
            raise click.BadParameter(
                f"expected {option.metavar}, such as '*.weight=1', with one number for a pattern"
            )
    return numbers


def _size(_: object, __: object, text: str | None) -> int | None:
    if text is None:
        return None
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


PATH = click.Path(readable=False)  # It checks nothing, and makes a shell complete paths.
readable_names = click.option(
    "--readable-names", is_flag=True, help="Call variables by their own names, not by their keys."
)
storage_options = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_storage_options,
    help="An fsspec option for URLs, such as endpoint_url=... or anon=true.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dest = click.option(
    "-o", "--output", "dest", type=PATH, required=True, metavar="DEST", help="Where to write."
)
force = click.option("--force", is_flag=True, help="Replace DEST if it exists.")
dry_run = click.option("--dry-run", is_flag=True, help="Check and describe the result, but write nothing.")
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
allow_loss = click.option(
    "--allow-loss", is_flag=True, help="Accept the losses and risks that would refuse the write."
)
max_shard_size = click.option(
    "--max-shard-size", metavar="SIZE", callback=_size, help="Write shards of at most this size, such as 2GB."
)
split_any_dtype = click.option(
    "--split-any-dtype", is_flag=True, help="Also slice the tensors whose slices TensorFlow cannot join."
)


format_name = click.option(
    "--format",
    "format_name",
    metavar="FORMAT",
    help="bundle, torch, safetensors or npz, whatever DEST's name is.",
)
template = click.option(
    "--into", "template", metavar="TEMPLATE", help="Take this checkpoint's keys, graph and other files."
)
slices = click.option(
    "--slices",
    multiple=True,
    metavar="PATTERN=N",
    callback=numbered_patterns,
    help="Store these in N slices; 1 joins.",
)
compress = click.option("--compress", is_flag=True, help="Compress without loss; TensorFlow cannot read it.")
against = click.option("--against", type=PATH, metavar="BASE", help="Store only the differences from BASE.")
bases = click.option(
    "--base",
    "bases",
    type=PATH,
    multiple=True,
    metavar="BASE",
    help="A delta's base, if it has moved. Repeat it if that base is a delta too.",
)
rest_from = click.option(
    "--rest-from", metavar="MODEL", help="Take the config, and what the inputs do not share, from this."
)
include = click.option(
    "--include", multiple=True, metavar="PATTERN", help="Only keys that match, such as 'encoder/*'."
)
exclude = click.option("--exclude", multiple=True, metavar="PATTERN", help="Not the keys that match.")


def numbers(_: object, __: object, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(weight) for weight in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers such as 1,1,2") from None


def writing(command: Callable[..., None]) -> Callable[..., None]:
    """What `writing.write` takes, besides `dest`."""
    for option in (
        storage_options,
        scheduler,
        dry_run,
        force,
        allow_loss,
        against,
        compress,
        split_any_dtype,
        max_shard_size,
        format_name,
        template,
        slices,
    ):
        command = option(command)
    return command


@contextmanager
def executor_at(address: str | None) -> Iterator["Executor | None"]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise UnsupportedError(
            "--scheduler needs Dask: install the extra tensorbundle[distributed]"
        ) from None
    with Client(address, set_as_default=False) as client:
        yield client.get_executor(pure=False)
