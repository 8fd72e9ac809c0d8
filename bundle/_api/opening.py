"""Opens and loads a checkpoint of any format."""

from typing import Any

from bundle._bundle import locate
from bundle._bundle.reader import BundleReader
from bundle._core.errors import BundleError
from bundle._core.source import Source
from bundle._restore import restore
from bundle._storage import Options, PathLike, resolve


def open(path: PathLike, *, storage_options: Options = None) -> Source:
    """A checkpoint of any format, as a read-only mapping of key to array that reads on demand."""
    location = resolve(path, storage_options)
    found = locate.find(location)
    if found is not None and (found + ".index").exists():
        if (
            found == location
            and location.name.endswith((".pt", ".pth", ".safetensors"))
            and location.exists()
        ):
            raise BundleError(f"{location} is both a file and the prefix of a bundle; rename one of them")
        return BundleReader(found)
    from bundle._api.sniffing import open_other  # The other formats' readers take time to import.

    return open_other(location, found)


def load(
    path: PathLike,
    *,
    framework: str | None = None,
    into: Any = None,
    strict: bool = True,
    storage_options: Options = None,
) -> Any:
    """What was saved, verified.

    `framework` is "numpy", "torch", "jax" or "tensorflow". `into` is a template whose tensors are
    filled in place; unless `strict` is false, its keys must be exactly the saved ones.
    """
    with open(path, storage_options=storage_options) as source:
        return restore(source, framework, into, strict)
