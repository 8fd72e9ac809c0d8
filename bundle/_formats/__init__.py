"""The list of formats. To add one, write a package that exports a `FORMAT`, and name it here."""

from functools import cache
from importlib import import_module

from bundle._formats.base import Format, Probe
from bundle._storage import Location

_PACKAGES = (
    "bundle",
    "safetensors",
    "npz",
    "torch",
    "dcp",
    "tf_v1",
    "keras",
    "orbax",
    "flax",
    "zero",
    "rank_files",
)


@cache
def formats() -> list[Format]:
    """The last stands for every format that is known by sight but is not read."""
    return [import_module(f"bundle._formats.{name}").FORMAT for name in (*_PACKAGES, "foreign")]


def named(name: str) -> Format:
    writable = {form.name: form for form in formats() if form.writer}
    if name not in writable:
        raise ValueError(f"format must be one of {', '.join(writable)}, not {name!r}")
    return writable[name]


def format_of(location: Location) -> Format | None:
    """Goes by the file's content. None if it is no checkpoint, or is too damaged to tell."""
    probe = Probe(location)
    return next((form for form in formats() if form.claims(probe)), None)


def by_suffix(name: str) -> Format | None:
    return next((form for form in formats() if name.lower().endswith(form.suffixes)), None)
