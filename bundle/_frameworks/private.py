"""The one way to other libraries' private names. A name that has moved is an error, never a silent skip."""

import sys
from importlib import import_module
from operator import attrgetter
from typing import Any

from bundle._core.errors import UnsupportedError

# The versions in which the tests have found each library's names.
TESTED = {
    "accelerate": "1.16",
    "deepspeed": "0.20",
    "jax": "0.10",
    "keras": "3.16",
    "tf_keras": "2.21",
    "torch": "2.13",
    "torchdata": "0.11",
    "transformers": "5.27",
}


def moved(library: str, name: str) -> UnsupportedError:
    found = getattr(sys.modules.get(library), "__version__", "of an unknown version")
    return UnsupportedError(
        f"{library} {found} has no {name}, which tensorbundle relies on; use {library} {TESTED[library]}, or "
        "upgrade tensorbundle"
    )


def attribute(library: str, owner: Any, name: str) -> Any:
    """The name may have dots in it."""
    try:
        return attrgetter(name)(owner)
    except AttributeError:
        raise moved(library, f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def imported(module: str, name: str) -> Any:
    library = module.partition(".")[0]
    try:
        return attribute(library, sys.modules.get(module) or import_module(module), name)
    except ImportError as error:
        raise moved(library, module) from error
